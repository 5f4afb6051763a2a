-- For each registered model and source: the largest share of 13-grams in common that the latest check found.
CREATE VIEW internal.model_overlaps AS
SELECT m.digest AS model_digest, e.body ->> 'dataset_digest' AS dataset_digest, arg_max(greatest(
    (r.facts ->> 'dataset_shared')::BIGINT / nullif((r.facts ->> 'dataset_ngrams')::BIGINT, 0), list_max([
        part.shared / nullif(part.ngrams, 0)
        FOR part IN from_json(r.facts -> 'parts', '[{"ngrams": "BIGINT", "shared": "BIGINT"}]')
    ])
), e.run_at) AS overlap
FROM internal.entries e JOIN internal.records r USING (record_id)
JOIN internal.entries m ON (m.body ->> 'calibration_digest') = (e.body ->> 'calibration_digest')
WHERE e.kind = 'overlap' AND m.kind = 'registration' AND m.is_current GROUP BY ALL;

CREATE VIEW internal.comparison_rows AS
WITH sums AS (
    SELECT e.*, r.facts, r.created_at, (r.facts ->> 'tokens')::BIGINT AS tokens,
        (r.facts ->> 'nll_sum')::DOUBLE / tokens AS mean,
        (r.facts ->> 'reference_nll_sum')::DOUBLE / tokens AS reference_mean,
        mean - reference_mean AS difference,
        (r.facts ->> 'kl_sum')::DOUBLE / tokens AS kl,
        (r.facts ->> 'same_top')::DOUBLE / tokens AS top
    FROM internal.results e JOIN internal.records r USING (record_id)
    WHERE e.kind = 'comparison'
), margins AS (
    SELECT *, internal.margin(facts, difference) AS margin, internal.margin(facts, kl, prefix := 'kl') AS kl_margin,
        internal.margin(facts, top, prefix := 'same_top') AS top_margin
    FROM sums
)
SELECT
    score_id,
    reference_score_id,
    body ->> 'model' AS model,
    body ->> 'reference' AS reference,
    body ->> 'dataset' AS dataset,
    body ->> 'setting' AS setting,
    tokens,
    exp(mean) AS perplexity,
    exp(reference_mean) AS reference_perplexity,
    exp(difference) AS ratio,
    exp(difference - margin) AS ratio_low,
    exp(difference + margin) AS ratio_high,
    kl AS kl_mean,
    (facts -> 'kl_percentiles' ->> '50')::DOUBLE AS kl_median,
    (facts -> 'kl_percentiles' ->> '90')::DOUBLE AS kl_p90,
    (facts -> 'kl_percentiles' ->> '99')::DOUBLE AS kl_p99,
    (facts -> 'kl_percentiles' ->> '100')::DOUBLE AS kl_max,
    top AS same_top,
    (facts ->> 'delta_p_sum')::DOUBLE / tokens AS delta_p_mean,
    sqrt((facts ->> 'delta_p_squares')::DOUBLE / tokens) AS delta_p_rms,
    internal.verdict(kl_max = 0, difference, margin) AS verdict,
    facts -> 'kl_percentiles' AS kl_percentiles,
    facts -> 'delta_p_percentiles' AS delta_p_percentiles,
    body ->> 'protocol' AS protocol,
    (body ->> 'length')::BIGINT AS length,
    body -> 'options' AS options,
    body ->> 'dtype' AS dtype,
    body ->> 'model_digest' AS model_digest,
    body ->> 'reference_digest' AS reference_digest,
    body ->> 'dataset_digest' AS dataset_digest,
    run_id, run_at, entry_id, row_id, is_current,
    warnings,
    body -> 'columns' AS columns,
    origin,
    body ->> 'reference_dtype' AS reference_dtype,
    experiment,
    training_step AS step,
    coalesce(body ->> 'engine', 'transformers') AS engine,
    coalesce(body ->> 'reference_engine', 'transformers') AS reference_engine,
    internal.clipped(kl - kl_margin, 'inf') AS kl_low,
    kl + kl_margin AS kl_high,
    internal.clipped(top - top_margin, 1) AS same_top_low,
    internal.clipped(top + top_margin, 1) AS same_top_high,
    o.overlap,
    mean AS loss,
    created_at AS scored_at
FROM margins LEFT JOIN internal.model_overlaps o
    ON o.model_digest = (body ->> 'model_digest') AND o.dataset_digest = (body ->> 'dataset_digest');

CREATE VIEW comparisons AS
SELECT * EXCLUDE (run_id, run_at, entry_id, row_id, is_current) FROM internal.comparison_rows WHERE is_current;

CREATE VIEW comparisons_history AS
SELECT c.* EXCLUDE (run_id, run_at, entry_id, row_id, is_current), r.run_id, r.finished_at AS run_at, l.cached
FROM internal.comparison_rows c JOIN internal.lists l USING (entry_id) JOIN internal.runs r USING (list_id);

CREATE TABLE shapes.token_kl (
    document BIGINT, position BIGINT, window_index BIGINT, token_id INTEGER, token VARCHAR,
    kl FLOAT, same_top BOOLEAN, delta_p FLOAT
);

CREATE VIEW token_kl AS
WITH files AS (
    SELECT e.score_id, e.reference_score_id, arg_max(o.file, e.run_at) AS file
    FROM internal.entries e JOIN internal.objects o USING (record_id)
    WHERE e.kind = 'comparison' AND o.kind = 'token_kl'
    GROUP BY ALL
)
SELECT f.score_id, f.reference_score_id, t.* EXCLUDE (filename, file_row_number)
FROM $objects(token_kl) t JOIN files f ON t.filename = $store || f.file;
