-- A gate or a metric belongs to a result, and is shown for as long as that result is current, under its names.
CREATE VIEW internal.of_results AS
SELECT e.entry_id, r.entry_id AS result_id, r.body ->> 'model' AS model, r.given ->> 'model' AS given_model,
    r.body ->> 'model_digest' AS model_digest, r.body ->> 'dataset' AS dataset, r.body ->> 'reference' AS reference,
    r.experiment, r.training_step AS step
FROM internal.entries e JOIN internal.entries r ON r.slot = (e.body ->> 'result') AND r.score_id = e.score_id
    AND r.reference_score_id IS NOT DISTINCT FROM e.reference_score_id
WHERE e.kind IN ('gate', 'metric') AND e.is_current AND r.kind IN ('score', 'comparison') AND r.is_current;

CREATE MACRO internal.metric_figures(sums) AS {
    'tokens': (sums ->> 'tokens')::BIGINT,
    'value': (sums ->> 'mean')::DOUBLE,
    'low': (sums ->> 'mean')::DOUBLE - internal.margin(sums, (sums ->> 'mean')::DOUBLE),
    'high': (sums ->> 'mean')::DOUBLE + internal.margin(sums, (sums ->> 'mean')::DOUBLE)
};

CREATE VIEW internal.metric_rows AS
SELECT e.score_id, e.body ->> 'metric' AS metric, r.parameters ->> 'expression' AS expression,
    unnest(internal.metric_figures(r.facts)),
    [
        struct_insert(internal.metric_figures(one), by_value := one ->> 'by_value')
        FOR one IN from_json(r.facts -> 'by', '["JSON"]')
    ] AS breakdown,
    e.run_id, e.run_at, e.entry_id, e.row_id, e.is_current
FROM internal.entries e JOIN internal.records r USING (record_id) WHERE e.kind = 'metric';

CREATE VIEW metrics AS
SELECT score_id, model, dataset, experiment, step, metric, expression, tokens, value, low, high, reference, model_digest
FROM internal.metric_rows JOIN internal.of_results USING (entry_id)
QUALIFY row_number() OVER (PARTITION BY result_id, metric ORDER BY run_at DESC) = 1;

-- `key` is what an acceptance settles (see flows/verdicts.py). A model that cannot be scored has failed its gate.
CREATE VIEW internal.gate_rows AS
WITH outcomes AS (
    SELECT *, min(first_at) OVER (PARTITION BY key, passed) AS first_seen FROM (
        SELECT entry_id, score_id, first_at, run_at, body ->> 'project' AS project, unnest(from_json(body -> 'limits', '[{
            "key": "VARCHAR", "metric": "VARCHAR", "side": "VARCHAR", "bound": "DOUBLE", "by_column": "VARCHAR",
            "by_value": "VARCHAR", "value": "DOUBLE", "passed": "BOOLEAN"
        }]'), recursive := true)
        FROM internal.entries WHERE kind = 'gate'
    )
), judged AS (
    SELECT DISTINCT ON (key, result_id) * EXCLUDE (entry_id, first_at, experiment, step), [entry_id] AS entry_ids
    FROM outcomes JOIN internal.of_results USING (entry_id) ORDER BY run_at DESC
)
SELECT * EXCLUDE (passed, reason), CASE WHEN NOT passed THEN reason END AS reason,
    CASE WHEN passed THEN 'passed' WHEN reason IS NULL THEN 'failed' ELSE 'accepted' END AS status
FROM (
    FROM judged UNION ALL BY NAME
    SELECT key, model, given_model, model_digest, 'scored' AS metric, false AS passed, min(first_seen) AS first_seen,
        max(run_at) AS run_at, list(cause ORDER BY run_at DESC, cause) AS causes, flatten(list(entry_ids)) AS entry_ids,
        bool_and(is_outgrown) AS is_outgrown
    FROM internal.failure_rows GROUP BY ALL
) LEFT JOIN internal.acceptances USING (key);

CREATE VIEW gates AS
SELECT model, model_digest, dataset, score_id, metric, by_value, value, bound, status, reason, first_seen,
    side, by_column, reference
FROM internal.gate_rows;
