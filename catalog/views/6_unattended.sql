CREATE VIEW registrations AS
SELECT arg_max(body ->> 'name', run_at) AS model, digest AS model_digest,
    arg_max(body ->> 'base', run_at) AS base, body ->> 'base_digest' AS base_digest,
    arg_max(body ->> 'calibration', run_at) AS calibration, body ->> 'calibration_digest' AS calibration_digest,
    body -> 'tags' AS tags, min(first_at) AS first_seen, bool_or(is_current) AS latest
FROM internal.entries WHERE kind = 'registration' GROUP BY ALL;

-- A failure stands until a later run scores a model of that name, or fails on other bytes under it.
-- Where there were no bytes, as after a quantizer's failure, registering some is enough.
CREATE VIEW internal.failure_rows AS
WITH failed AS (
    SELECT body ->> 'model' AS model, nullif(digest, '') AS model_digest, body ->> 'cause' AS cause,
        'unusable:' || coalesce(model_digest, body ->> 'files') AS key, arg_max(given ->> 'model', run_at) AS given_model,
        min(first_at) AS first_seen,
        arg_max(run_id, run_at) AS run_id, max(run_at) AS last
    FROM internal.entries WHERE kind = 'failure' AND is_current GROUP BY ALL
), scored AS (
    SELECT body ->> 'model' AS model, max(run_at) AS until FROM internal.entries
    WHERE kind = 'score' AND is_current GROUP BY ALL
), registered AS (
    SELECT body ->> 'name' AS model, max(run_at) AS made FROM internal.entries
    WHERE kind = 'registration' AND is_current GROUP BY ALL
)
SELECT model, model_digest, cause, run_id, last AS run_at, key, given_model, first_seen
FROM failed LEFT JOIN scored USING (model) LEFT JOIN registered USING (model)
WHERE coalesce(last >= until, true) AND (model_digest IS NOT NULL OR coalesce(last >= made, true))
QUALIFY last = max(last) OVER (PARTITION BY model)
    OR model_digest = first(model_digest) OVER (PARTITION BY model ORDER BY last DESC);

CREATE VIEW internal.acceptances AS
SELECT body ->> 'key' AS key, body ->> 'reason' AS reason FROM internal.entries WHERE kind = 'acceptance' AND is_current;

CREATE VIEW failures AS
SELECT model, model_digest, cause, run_id, run_at, if(reason IS NULL, 'failed', 'accepted') AS status, reason
FROM internal.failure_rows LEFT JOIN internal.acceptances USING (key);
