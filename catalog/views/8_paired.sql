-- Both sides' scores, found by the start of their ids. What cannot be paired is an error.
CREATE MACRO internal.pair(score_a, score_b) AS TABLE
WITH asked AS (
    SELECT unnest([1, 2]) AS side, unnest([score_a::VARCHAR, score_b::VARCHAR]) AS start
), found AS (
    SELECT side, CASE
        WHEN count(DISTINCT score_id) = 1 AND length(trim(start)) >= 4 THEN arg_max({
            'score_id': score_id, 'model': model, 'dataset': dataset, 'setting': setting, 'tokens': tokens,
            'warnings': warnings, 'title': format('{} on {} ({}, length {})', model, dataset, protocol, length)
        }, (is_current, run_at))
        ELSE error(concat(
            coalesce('''' || start || '''', 'NULL'),
            CASE WHEN count(score_id) > 0 THEN ' does not single out a score' ELSE ' is no score''s id' END,
            '. List them: SELECT score_id, model, dataset FROM perplexity'
        ))
    END AS score
    FROM asked LEFT JOIN internal.score_rows ON starts_with(score_id, lower(trim(start))) GROUP BY side, start
)
FROM (SELECT arg_min(score, side) AS a, arg_max(score, side) AS b FROM found)
WHERE CASE WHEN a.setting = b.setting THEN true ELSE error(format(
    '{} and {} were not scored on the same tokens, so they cannot be paired. Score both with the same data, protocol, '
    'length and tokenizer, which gives them one `setting`. Across tokenizers, compare bits_per_byte.', a.title, b.title
)) END;

-- They are counted anew, as one source may have empty documents that the other lacks.
CREATE MACRO internal.scored_units(score_ids) AS TABLE
SELECT tokens, nll_sum, row_number() OVER (ORDER BY unit) AS place FROM internal.unit_nll(score_ids) WHERE tokens > 0;

CREATE MACRO paired(score_a, score_b) AS TABLE
WITH pair AS MATERIALIZED (
    FROM internal.pair(score_a, score_b)
), losses AS (
    SELECT count(*) AS units, sum(x.tokens) AS tokens, bool_and(x.nll_sum = y.nll_sum) AS is_identical,
        internal.mean(x.tokens, x.nll_sum - y.nll_sum) AS difference
    FROM internal.scored_units((SELECT [a.score_id] FROM pair)) x
    JOIN internal.scored_units((SELECT [b.score_id] FROM pair)) y ON x.place = y.place AND x.tokens = y.tokens
), shared AS (
    SELECT e.reference_score_id, arg_max(e.body ->> 'reference', (e.is_current, e.run_at)) AS reference
    FROM internal.entries e, pair WHERE e.kind = 'comparison' AND e.score_id IN (a.score_id, b.score_id)
    GROUP BY ALL HAVING bool_or(e.score_id = a.score_id) AND bool_or(e.score_id = b.score_id)
), kls AS (
    SELECT x.reference_score_id, bool_and(x.kl_sum = y.kl_sum) AS is_identical,
        internal.mean(x.tokens, x.kl_sum - y.kl_sum) AS difference
    FROM internal.unit_kl((SELECT [a.score_id] FROM pair)) x JOIN internal.unit_kl((SELECT [b.score_id] FROM pair)) y
        ON x.reference_score_id = y.reference_score_id AND x.unit = y.unit
    GROUP BY x.reference_score_id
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
FROM pair CROSS JOIN losses l LEFT JOIN shared s ON true LEFT JOIN kls k ON k.reference_score_id = s.reference_score_id
WHERE CASE WHEN l.tokens = a.tokens THEN true ELSE error(format(
    'The documents of {} and {} differ, or their sums are gone from the store. Score both again in one command.',
    a.title, b.title
)) END
ORDER BY s.reference;
