-- A name is a column's own, or else reaches into a nested one as a.b does. JSON pointers take any character.
CREATE MACRO internal.pointer(column_name) AS '/' || replace(replace(column_name, '~', '~0'), '/', '~1');

CREATE MACRO internal.units_by(score_ids, column_name) AS TABLE
SELECT f.score_id, d.document, d.tokens, d.nll_sum, d.bytes, d.meta,
    coalesce(
        json_extract_string(d.meta, internal.pointer(column_name)),
        json_extract_string(d.meta, replace(internal.pointer(column_name), '.', '/'))
    ) AS value,
    CASE WHEN value IS NOT NULL THEN true ELSE json_exists(d.meta, internal.pointer(column_name))
        OR json_exists(d.meta, replace(internal.pointer(column_name), '.', '/')) END AS has_column
FROM $objects(score) d JOIN (
    SELECT score_id, file FROM internal.score_files WHERE kind = 'score' AND score_id IN (SELECT unnest(score_ids))
) f ON d.filename = $store || f.file
WHERE d.document IS NOT NULL;

-- Of the entry that is wanted, or with NULL of the current ones.
CREATE MACRO internal.score_ids(entry_kind, wanted) AS (
    SELECT list(score_id) FROM internal.entries WHERE kind = entry_kind AND coalesce(entry_id = wanted, is_current)
);

CREATE MACRO internal.stream_remedy(protocol_name) AS
    'The windows of the protocol ' || protocol_name || ' cross documents, so they have no columns. '
    || 'Score with --protocol documents or rolling.';

CREATE MACRO internal.is_stream(protocol_name) AS protocol_name IN ('blocks', 'strided', 'llamacpp');

-- A result that cannot be broken down keeps a row, which says why.
CREATE MACRO internal.breakdown_problem(result, sums, column_name) AS CASE
    WHEN internal.is_stream(result.protocol) THEN internal.stream_remedy(result.protocol)
    WHEN sums.tokens IS NULL THEN 'The sums of its documents are gone from the store. Run its command again.'
    WHEN NOT sums.has_column AND sums.tokens = result.tokens
        THEN result.dataset || ' has no column ''' || column_name || ''', so all its values are missing.'
END;

CREATE MACRO internal.require_column(entry_kind, column_name) AS CASE
    WHEN internal.score_ids(entry_kind, NULL) IS NULL
        OR EXISTS (FROM internal.units_by(internal.score_ids(entry_kind, NULL), column_name) WHERE has_column) THEN true
    ELSE error(concat(
        'No current ', entry_kind, ' has a column ''', column_name, '''. ',
        (
            SELECT 'Choose from: ' || string_agg(DISTINCT key, ', ' ORDER BY key) || '. ' FROM (
                SELECT unnest(json_keys(meta)) AS key
                FROM internal.units_by(internal.score_ids(entry_kind, NULL), column_name) WHERE document < 100
            )
        ),
        (
            SELECT internal.stream_remedy(min(body ->> 'protocol')) FROM internal.entries
            WHERE kind = entry_kind AND is_current AND internal.is_stream(body ->> 'protocol')
        )
    ))
END;

-- Only `rolling` counts words, and only its list of windows has them.
CREATE MACRO internal.unit_words(score_ids) AS TABLE
SELECT f.score_id, w.document, sum(w.words) AS words
FROM $objects(windows) w JOIN (
    SELECT e.score_id, min(m.file) AS file
    FROM internal.entries e JOIN internal.inputs i USING (record_id) JOIN internal.objects m ON m.digest = i.digest
    WHERE e.kind = 'score' AND (e.body ->> 'protocol') = 'rolling' AND m.kind = 'windows'
        AND e.score_id IN (SELECT unnest(score_ids))
    GROUP BY ALL
) f ON w.filename = $store || f.file
GROUP BY ALL;

CREATE MACRO internal.score_rows_by(column_name, wanted) AS TABLE
WITH sums AS (
    SELECT score_id, value, bool_or(has_column) AS has_column, count(*) AS documents, sum(u.tokens)::BIGINT AS tokens,
        sum(u.nll_sum) AS nll_sum, sum(u.bytes) AS bytes, sum(w.words) AS words,
        internal.mean(u.tokens, u.nll_sum) AS loss
    FROM internal.units_by(internal.score_ids('score', wanted), column_name) u
    LEFT JOIN internal.unit_words(internal.score_ids('score', wanted)) w USING (score_id, document)
    GROUP BY score_id, value
)
SELECT r.score_id, r.model, r.dataset, s.value, s.documents, s.tokens, s.nll_sum,
    exp(s.loss.mean) AS perplexity,
    exp(s.loss.mean - s.loss.margin) AS ci_low,
    exp(s.loss.mean + s.loss.margin) AS ci_high,
    s.nll_sum / (nullif(s.bytes, 0) * ln(2)) AS bits_per_byte,
    exp(s.nll_sum / nullif(s.words, 0)) AS word_perplexity,
    r.* EXCLUDE (
        score_id, model, dataset, tokens, nll_sum, perplexity, ci_low, ci_high, bits_per_byte, token_stderr,
        word_perplexity, loss, scored_at, run_id, run_at, entry_id, row_id, is_current
    ),
    internal.breakdown_problem(r, s, column_name) AS problem,
    s.loss.mean AS loss,
    r.scored_at
FROM internal.score_rows r LEFT JOIN sums s ON s.score_id = r.score_id
WHERE coalesce(r.entry_id = wanted, r.is_current)
ORDER BY r.dataset, r.model, r.score_id, try_cast(s.value AS DOUBLE), s.value;

CREATE MACRO perplexity_by(column_name) AS TABLE
FROM internal.score_rows_by(column_name, NULL) WHERE internal.require_column('score', column_name);

CREATE MACRO internal.comparison_rows_by(column_name, wanted) AS TABLE
WITH pairs AS (
    SELECT DISTINCT score_id, reference_score_id FROM internal.entries
    WHERE kind = 'comparison' AND coalesce(entry_id = wanted, is_current)
), sums AS (
    SELECT p.score_id, p.reference_score_id, u.value, bool_or(u.has_column) AS has_column, count(*) AS documents,
        sum(u.tokens)::BIGINT AS tokens, sum(u.nll_sum) AS nll_sum,
        internal.mean(u.tokens, u.nll_sum - theirs.nll_sum) AS difference,
        internal.mean(k.tokens, k.kl_sum) AS kl, internal.mean(k.tokens, k.same_top) AS top, max(k.kl_max) AS kl_max,
        sum(k.delta_p_sum) AS delta_p_sum, sum(k.delta_p_squares) AS delta_p_squares
    FROM pairs p
    JOIN internal.units_by(internal.score_ids('comparison', wanted), column_name) u ON u.score_id = p.score_id
    JOIN internal.unit_nll((SELECT list(reference_score_id) FROM pairs)) theirs
        ON theirs.score_id = p.reference_score_id AND theirs.unit = u.document
    LEFT JOIN internal.unit_kl(internal.score_ids('comparison', wanted)) k
        ON k.score_id = p.score_id AND k.reference_score_id = p.reference_score_id AND k.unit = u.document
    GROUP BY p.score_id, p.reference_score_id, u.value
), small AS (
    -- Quantiles hold every token in memory. DuckDB skips them if the query has no use for them.
    SELECT DISTINCT score_id FROM internal.comparison_rows WHERE coalesce(entry_id = wanted, is_current) AND tokens <= 2000000
), quantiles AS (
    SELECT score_id, reference_score_id, concat('=' || u.value) AS label, quantile_cont(k.kl, [0.5, 0.9, 0.99])::DOUBLE[] AS kl
    FROM small JOIN token_kl k USING (score_id)
    JOIN internal.units_by((SELECT list(score_id) FROM small), column_name) u USING (score_id, document)
    GROUP BY ALL
)
SELECT r.score_id, r.reference_score_id, r.model, r.reference, r.dataset, s.value, s.documents, s.tokens,
    exp(s.nll_sum / nullif(s.tokens, 0)) AS perplexity,
    exp(s.nll_sum / nullif(s.tokens, 0) - s.difference.mean) AS reference_perplexity,
    exp(s.difference.mean) AS ratio,
    exp(s.difference.mean - s.difference.margin) AS ratio_low,
    exp(s.difference.mean + s.difference.margin) AS ratio_high,
    s.kl.mean AS kl_mean,
    internal.clipped(s.kl.mean - s.kl.margin, 'inf') AS kl_low,
    s.kl.mean + s.kl.margin AS kl_high,
    q.kl[1] AS kl_median,
    q.kl[2] AS kl_p90,
    q.kl[3] AS kl_p99,
    s.kl_max,
    s.top.mean AS same_top,
    internal.clipped(s.top.mean - s.top.margin, 1) AS same_top_low,
    internal.clipped(s.top.mean + s.top.margin, 1) AS same_top_high,
    s.delta_p_sum / s.tokens AS delta_p_mean,
    sqrt(s.delta_p_squares / s.tokens) AS delta_p_rms,
    CASE WHEN s.tokens IS NOT NULL THEN internal.verdict(s.kl_max = 0, s.difference.mean, s.difference.margin) END
        AS verdict,
    r.* EXCLUDE (
        score_id, reference_score_id, model, reference, dataset, tokens, perplexity, reference_perplexity, ratio,
        ratio_low, ratio_high, kl_mean, kl_low, kl_high, kl_median, kl_p90, kl_p99, kl_max, same_top, same_top_low,
        same_top_high, delta_p_mean, delta_p_rms, verdict, kl_percentiles, delta_p_percentiles,
        loss, scored_at, run_id, run_at, entry_id, row_id, is_current
    ),
    coalesce(
        internal.breakdown_problem(r, s, column_name),
        CASE WHEN s.tokens > 0 AND s.kl_max IS NULL THEN internal.kl_remedy() END
    ) AS problem,
    s.nll_sum / nullif(s.tokens, 0) AS loss,
    r.scored_at
FROM internal.comparison_rows r LEFT JOIN sums s ON s.score_id = r.score_id AND s.reference_score_id = r.reference_score_id
LEFT JOIN quantiles q ON q.score_id = r.score_id AND q.reference_score_id = r.reference_score_id AND q.label = concat('=' || s.value)
WHERE coalesce(r.entry_id = wanted, r.is_current)
ORDER BY r.dataset, r.reference, r.model, r.score_id, try_cast(s.value AS DOUBLE), s.value;

CREATE MACRO comparisons_by(column_name) AS TABLE
FROM internal.comparison_rows_by(column_name, NULL) WHERE internal.require_column('comparison', column_name);
