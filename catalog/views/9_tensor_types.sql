CREATE VIEW internal.candidates AS
SELECT *, generate_subscripts(body -> '$.candidates[*]', 1) - 1 AS candidate, unnest(body -> '$.candidates[*]') AS described
FROM internal.entries WHERE kind = 'allocation';

-- A record's figures are by candidate, then by source, and last for all the sources together.
CREATE VIEW internal.allocation_rows AS
WITH figures AS (
    SELECT * EXCLUDE (ours, firsts), generate_subscripts(ours, 1) - 1 AS place, unnest(ours) AS own, unnest(firsts) AS chosen
    FROM (
        SELECT c.*, from_json(facts -> 'figures' -> candidate, '["JSON"]') AS ours, facts -> '$.figures[0][*]' AS firsts
        FROM internal.candidates c JOIN internal.records USING (record_id)
    )
)
SELECT
    body ->> 'name' AS model,
    (body ->> 'budget')::BIGINT AS budget_bytes,
    described ->> 'scheme' AS scheme,
    (described ->> 'size')::BIGINT AS size_bytes,
    body -> 'datasets' ->> place AS dataset,
    (own ->> 'windows')::BIGINT AS windows,
    (own ->> 'kl_mean')::DOUBLE AS kl_mean,
    CASE WHEN candidate > 0 THEN (chosen ->> 'kl_mean')::DOUBLE / nullif(kl_mean, 0) END AS ratio,
    CASE WHEN candidate > 0 THEN (own ->> 'difference')::DOUBLE END AS difference,
    CASE WHEN candidate > 0 THEN (own ->> 'difference_low')::DOUBLE END AS difference_low,
    CASE WHEN candidate > 0 THEN (own ->> 'difference_high')::DOUBLE END AS difference_high,
    CASE WHEN candidate > 0 THEN own ->> 'verdict' END AS verdict,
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
), predicted AS (
    SELECT digest, unnest(json_keys(by_tensor)) AS name, unnest(by_tensor ->> '$.*')::DOUBLE AS predicted_kl FROM latest
)
SELECT digest AS model_digest, name AS tensor, type, size AS size_bytes, predicted_kl
FROM tensors LEFT JOIN predicted USING (digest, name);
