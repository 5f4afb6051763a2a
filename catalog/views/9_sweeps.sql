CREATE VIEW internal.sweep_rows AS
WITH ranked AS (
    SELECT e.*, json_extract(facts, '$.recipes[' || (body ->> 'index') || ']') AS figures,
        from_json(body -> 'builds', '[{
            "seed": "BIGINT", "model": "VARCHAR", "calibration": "VARCHAR", "score_id": "VARCHAR", "kl": "DOUBLE",
            "nll": "DOUBLE", "size": "BIGINT", "bits_per_weight": "DOUBLE"
        }]') AS builds,
        -- For each recipe of the ranking: whether its spread over seeds is unknown, so that it cannot be tested.
        [
            one[1] = 1 AND one[2] FOR one IN
            list_zip(from_json(parameters -> 'seeds', '["BIGINT"]'), from_json(parameters -> 'calibrated', '["BOOLEAN"]'))
        ] AS untested
    FROM internal.results e JOIN internal.records USING (record_id) WHERE e.kind = 'sweep'
), theirs AS (
    SELECT s.entry_id, list_sort(list_distinct(flatten(list(c.warnings)))) AS texts
    FROM (SELECT entry_id, reference_score_id, unnest(builds) AS one FROM ranked) s
    JOIN internal.results c ON c.score_id = s.one.score_id AND c.reference_score_id = s.reference_score_id
        AND (c.given ->> 'model') = s.one.model AND c.is_current
    GROUP BY ALL
)
SELECT
    body ->> 'base' AS base,
    body ->> 'tool' AS tool,
    body ->> 'scheme' AS scheme,
    body ->> 'recipe' AS recipe,
    body ->> 'dataset' AS dataset,
    len(builds) AS seeds,
    (figures ->> 'kl_mean')::DOUBLE AS kl_mean,
    (figures ->> 'kl_sd')::DOUBLE AS kl_sd,
    (figures ->> 'kl_low')::DOUBLE AS kl_low,
    (figures ->> 'kl_high')::DOUBLE AS kl_high,
    exp(list_avg([one.nll FOR one IN builds])) AS perplexity,
    list_max([one.size FOR one IN builds]) AS size,
    list_max([one.bits_per_weight FOR one IN builds]) AS bits_per_weight,
    figures ->> 'verdict' AS verdict,
    from_json(body -> 'rivals', '["VARCHAR"]') AS rivals,
    builds,
    coalesce(body ->> 'engine', 'transformers') AS engine,
    body ->> 'protocol' AS protocol,
    (body ->> 'length')::BIGINT AS length,
    body -> 'options' AS options,
    body -> 'quantizer_options' AS quantizer_options,
    body ->> 'setting' AS setting,
    body ->> 'base_digest' AS base_digest,
    reference_score_id,
    list_concat(warnings, coalesce(texts, [])) AS warnings,
    coalesce(
        len(untested) > 1 AND (untested[(body ->> 'index')::BIGINT + 1] OR len(untested) - list_sum(untested::INT[]) < 2), false
    ) AS too_few_seeds,
    run_id, run_at, entry_id, row_id, is_current
FROM ranked LEFT JOIN theirs USING (entry_id);

-- A verdict holds among the recipes of one sweep. So a recipe that a later sweep left out is no longer the best.
CREATE VIEW sweeps AS
WITH hidden AS (
    SELECT entry_id FROM (SELECT entry_id, run_at, unnest(builds).score_id AS score_id FROM internal.sweep_rows) s
    JOIN (SELECT score_id, run_at AS until FROM internal.entries WHERE kind = 'forget') USING (score_id)
    WHERE run_at < until
), ranked AS (
    SELECT *, run_at < max(run_at) OVER (
        PARTITION BY base, tool, scheme, dataset, engine, protocol, length, options, quantizer_options
    ) AS is_earlier
    FROM internal.sweep_rows WHERE is_current AND entry_id NOT IN (FROM hidden)
)
SELECT * EXCLUDE (run_id, run_at, entry_id, row_id, is_current, is_earlier) REPLACE (
    CASE WHEN is_earlier AND verdict = 'best' THEN 'no clear difference' ELSE verdict END AS verdict,
    CASE WHEN is_earlier THEN list_append(warnings, format(
        'The latest sweep of {} left the recipe {} out, so it was not ranked with those.', scheme, recipe
    )) ELSE warnings END AS warnings
)
FROM ranked;
