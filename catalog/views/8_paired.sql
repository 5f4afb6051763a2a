-- Each side is a model's name, for its current scores, or else the start of a score's id. A row for each two scores on
-- one setting. If there are none, that is an error.
CREATE MACRO internal.pairs(one, other) AS TABLE
WITH asked AS (
    SELECT unnest([1, 2]) AS side, unnest([one::VARCHAR, other::VARCHAR]) AS wanted
), named AS (
    SELECT side, wanted, true AS is_named, s.* FROM asked JOIN internal.score_rows s ON model = wanted AND is_current
), matches AS (
    SELECT side, wanted, is_named, score_id, arg_max({
        'score_id': score_id, 'model': model, 'dataset': dataset, 'setting': setting, 'tokens': tokens,
        'warnings': warnings, 'title': format('{} on {} ({}, length {})', model, dataset, protocol, length)
    }, (is_current, run_at, dataset)) AS score
    FROM (
        FROM named UNION ALL
        SELECT side, wanted, false, s.* FROM asked LEFT JOIN internal.score_rows s ON starts_with(score_id, lower(trim(wanted)))
        WHERE side NOT IN (SELECT side FROM named)
    )
    GROUP BY ALL
), found AS (
    SELECT side, CASE
        WHEN is_named OR (count(score_id) = 1 AND length(trim(wanted)) >= 4) THEN list(score ORDER BY score_id)
        ELSE error(concat(
            coalesce('''' || wanted || '''', 'NULL'),
            CASE WHEN count(score_id) > 0 THEN ' does not single out a score' ELSE ' is no score''s id or model''s name' END,
            '. List them: SELECT score_id, model, dataset FROM perplexity'
        ))
    END AS scores
    FROM matches GROUP BY side, wanted, is_named
), sides AS (
    SELECT arg_min(scores, side) AS ours, arg_max(scores, side) AS theirs FROM found
), alike AS (
    SELECT *, flatten([[{'a': x, 'b': y} FOR y IN theirs IF x.setting = y.setting] FOR x IN ours]) AS pairs FROM sides
)
SELECT unnest(CASE WHEN len(pairs) > 0 THEN pairs ELSE error(format(
    '{} and {} were not scored on the same tokens, so they cannot be paired. Score both with the same data, protocol, '
    'length and tokenizer, which gives them one `setting`. Across tokenizers, compare bits_per_byte.',
    ours[1].title, theirs[1].title
)) END, max_depth := 2)
FROM alike;

-- They are counted anew, as one source may have empty documents that the other lacks.
CREATE MACRO internal.scored_units(score_ids) AS TABLE
SELECT score_id, tokens, nll_sum, row_number() OVER (PARTITION BY score_id ORDER BY unit) AS place
FROM internal.unit_nll(score_ids) WHERE tokens > 0;

CREATE MACRO paired(score_a, score_b) AS TABLE
WITH pairs AS MATERIALIZED (
    SELECT a, b, a.score_id AS id_a, b.score_id AS id_b FROM internal.pairs(score_a, score_b)
), losses AS (
    SELECT id_a, id_b, count(*) AS units, sum(x.tokens) AS tokens, bool_and(x.nll_sum = y.nll_sum) AS is_identical,
        internal.mean(x.tokens, x.nll_sum - y.nll_sum) AS difference
    FROM pairs JOIN internal.scored_units((SELECT list(id_a) FROM pairs)) x ON x.score_id = id_a
    JOIN internal.scored_units((SELECT list(id_b) FROM pairs)) y
        ON y.score_id = id_b AND x.place = y.place AND x.tokens = y.tokens
    GROUP BY id_a, id_b
), shared AS (
    SELECT id_a, id_b, e.reference_score_id, arg_max(e.body ->> 'reference', (e.is_current, e.run_at)) AS reference
    FROM internal.entries e, pairs WHERE e.kind = 'comparison' AND e.score_id IN (id_a, id_b)
    GROUP BY ALL HAVING bool_or(e.score_id = id_a) AND bool_or(e.score_id = id_b)
), kls AS (
    SELECT id_a, id_b, x.reference_score_id, bool_and(x.kl_sum = y.kl_sum) AS is_identical,
        internal.mean(x.tokens, x.kl_sum - y.kl_sum) AS difference
    FROM pairs JOIN internal.unit_kl((SELECT list(id_a) FROM pairs)) x ON x.score_id = id_a
    JOIN internal.unit_kl((SELECT list(id_b) FROM pairs)) y
        ON y.score_id = id_b AND x.reference_score_id = y.reference_score_id AND x.unit = y.unit
    GROUP BY id_a, id_b, x.reference_score_id
)
SELECT a.score_id AS score_id, b.score_id AS other_score_id, a.model AS model, b.model AS other_model,
    a.dataset AS dataset, a.setting AS setting, a.tokens AS tokens, l.units,
    l.difference.mean AS loss_difference,
    l.difference.mean - l.difference.margin AS loss_low,
    l.difference.mean + l.difference.margin AS loss_high,
    internal.verdict(l.is_identical, l.difference.mean, l.difference.margin) AS verdict,
    s.reference, s.reference_score_id,
    k.difference.mean AS kl_difference,
    k.difference.mean - k.difference.margin AS kl_low,
    k.difference.mean + k.difference.margin AS kl_high,
    CASE WHEN k.is_identical IS NOT NULL THEN internal.verdict(k.is_identical, k.difference.mean, k.difference.margin) END
        AS kl_verdict,
    list_sort(list_distinct(list_concat(a.warnings, b.warnings))) AS warnings,
    CASE WHEN s.reference IS NOT NULL AND k.is_identical IS NULL THEN internal.kl_remedy() END AS problem
FROM pairs LEFT JOIN losses l USING (id_a, id_b) LEFT JOIN shared s USING (id_a, id_b)
LEFT JOIN kls k USING (id_a, id_b, reference_score_id)
WHERE CASE WHEN l.tokens = a.tokens THEN true ELSE error(format(
    'The documents of {} and {} differ, or their sums are gone from the store. Score both again in one command.',
    a.title, b.title
)) END
ORDER BY a.dataset, a.setting, id_a, id_b, s.reference;
