CREATE VIEW internal.comparison_rows AS
WITH sums AS (
    SELECT e.*, r.facts, (r.facts ->> 'tokens')::BIGINT AS tokens,
        (r.facts ->> 'nll_sum')::DOUBLE / tokens AS mean,
        (r.facts ->> 'reference_nll_sum')::DOUBLE / tokens AS reference_mean,
        mean - reference_mean AS difference
    FROM internal.results e JOIN internal.records r USING (record_id)
    WHERE e.kind = 'comparison'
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
    exp(difference - internal.margin(facts, difference)) AS ratio_low,
    exp(difference + internal.margin(facts, difference)) AS ratio_high,
    (facts ->> 'kl_sum')::DOUBLE / tokens AS kl_mean,
    (facts -> 'kl_percentiles' ->> '50')::DOUBLE AS kl_median,
    (facts -> 'kl_percentiles' ->> '90')::DOUBLE AS kl_p90,
    (facts -> 'kl_percentiles' ->> '99')::DOUBLE AS kl_p99,
    (facts -> 'kl_percentiles' ->> '100')::DOUBLE AS kl_max,
    (facts ->> 'same_top')::DOUBLE / tokens AS same_top,
    (facts ->> 'delta_p_sum')::DOUBLE / tokens AS delta_p_mean,
    sqrt((facts ->> 'delta_p_squares')::DOUBLE / tokens) AS delta_p_rms,
    CASE
        WHEN kl_max = 0 THEN 'identical'
        WHEN ratio_low IS NULL THEN 'too little text to tell'
        WHEN ratio_low > 1 THEN 'worse'
        WHEN ratio_high < 1 THEN 'better'
        ELSE 'no clear difference'
    END AS verdict,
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
    coalesce(body ->> 'reference_engine', 'transformers') AS reference_engine
FROM sums;

CREATE VIEW comparisons AS
SELECT * EXCLUDE (run_id, run_at, entry_id, row_id, is_current) FROM internal.comparison_rows WHERE is_current;

CREATE TABLE shapes.token_kl (
    document BIGINT, position BIGINT, window_index BIGINT, token_id INTEGER, token VARCHAR,
    kl FLOAT, same_top BOOLEAN, delta_p FLOAT
);

CREATE VIEW token_kl AS
WITH files AS (
    SELECT e.score_id, e.reference_score_id, arg_max(o.file, e.run_at) AS file
    FROM internal.entries e JOIN internal.objects o USING (record_id)
    WHERE e.kind = 'comparison' AND o.kind = 'token_kl' AND record_id NOT IN (FROM internal.doubted)
    GROUP BY ALL
)
SELECT f.score_id, f.reference_score_id, t.* EXCLUDE (filename)
FROM $objects(token_kl) t JOIN files f ON t.filename = $store || f.file;
