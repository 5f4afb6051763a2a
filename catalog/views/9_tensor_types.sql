CREATE VIEW internal.candidates AS
SELECT e.*, key::BIGINT AS candidate, value AS described
FROM internal.entries e, json_each(body, '$.candidates') WHERE kind = 'allocation';

-- A record's figures are by candidate, then by source, and last for all the sources together.
CREATE VIEW internal.allocation_rows AS
WITH figures AS (
    SELECT c.*, key::BIGINT AS place, value AS own, facts -> '$.figures[0]' -> key::BIGINT AS chosen
    FROM internal.candidates c JOIN internal.records USING (record_id), json_each(facts -> 'figures' -> candidate)
)
SELECT
    body ->> 'name' AS model,
    (body ->> 'budget')::BIGINT AS budget_bytes,
    described ->> 'scheme' AS scheme,
    (described ->> 'size')::BIGINT AS size_bytes,
    body -> 'datasets' ->> place AS dataset,
    (own ->> 'windows')::BIGINT AS windows,
    (own ->> 'kl_mean')::DOUBLE AS kl_mean,
    if(candidate > 0, (chosen ->> 'kl_mean')::DOUBLE / nullif(kl_mean, 0), NULL) AS ratio,
    if(candidate > 0, (own ->> 'difference')::DOUBLE, NULL) AS difference,
    if(candidate > 0, (own ->> 'difference_low')::DOUBLE, NULL) AS difference_low,
    if(candidate > 0, (own ->> 'difference_high')::DOUBLE, NULL) AS difference_high,
    if(candidate > 0, own ->> 'verdict', NULL) AS verdict,
    candidate = (body ->> 'written')::BIGINT AS written,
    body ->> 'reason' AS reason,
    body ->> 'engine' AS engine,
    described ->> 'digest' AS model_digest,
    run_id, run_at, entry_id, row_id, is_current
FROM figures ORDER BY entry_id, place, candidate;

CREATE VIEW allocations AS
SELECT * EXCLUDE (run_id, run_at, entry_id, row_id, is_current) FROM internal.allocation_rows WHERE is_current;

CREATE VIEW tensor_types AS
WITH files AS (
    SELECT digest, any_value(facts -> 'tensors') AS tensors FROM internal.records
    WHERE kind = 'model' AND json_exists(facts, '$.tensors')
        AND digest IN (SELECT digest FROM internal.entries WHERE kind = 'registration')
    GROUP BY digest
), tensors AS (
    SELECT digest, unnest(
        from_json(tensors, '[{"name": "VARCHAR", "type": "VARCHAR", "size": "BIGINT"}]'), recursive := true
    )
    FROM files
), latest AS (
    SELECT described ->> 'digest' AS digest, arg_max(described -> 'predicted_kl', run_at) AS by_tensor
    FROM internal.candidates GROUP BY 1
), predicted AS (SELECT digest, key AS name, value::DOUBLE AS predicted_kl FROM latest, json_each(by_tensor))
SELECT digest AS model_digest, name AS tensor, type, size AS size_bytes, predicted_kl
FROM tensors LEFT JOIN predicted USING (digest, name);
