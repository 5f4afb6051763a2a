CREATE VIEW registrations AS
SELECT arg_max(body ->> 'name', run_at) AS model, digest AS model_digest,
    arg_max(body ->> 'base', run_at) AS base, body ->> 'base_digest' AS base_digest,
    arg_max(body ->> 'calibration', run_at) AS calibration, body ->> 'calibration_digest' AS calibration_digest,
    body -> 'tags' AS tags, min(first_at) AS first_seen, bool_or(is_current) AS latest
FROM internal.entries WHERE kind = 'registration' GROUP BY ALL;

CREATE VIEW internal.acceptances AS
SELECT body ->> 'key' AS key, body ->> 'reason' AS reason FROM internal.entries WHERE kind = 'acceptance' AND is_current;

-- A failure stands until a later run scores that name, that place or those bytes, or fails on other bytes under the name.
-- Where there were no bytes, as after a quantizer's failure, registering some is enough.
-- One that a project's run found is outgrown once a later run passes with all the same scores: nobody asks for it any more.
CREATE VIEW internal.failure_rows AS
WITH failed AS (
    SELECT body ->> 'model' AS model, nullif(digest, '') AS model_digest, body ->> 'cause' AS cause,
        'unusable:' || coalesce(model_digest, body ->> 'files') AS key, arg_max(given ->> 'model', run_at) AS given_model,
        min(first_at) AS first_seen, arg_max(run_id, run_at) AS run_id, max(run_at) AS last,
        arg_max(origin, run_at) AS origin, list(entry_id) AS entry_ids
    FROM internal.entries WHERE kind = 'failure' AND is_current GROUP BY ALL
), successes AS (
    SELECT run_at, unnest(CASE
        WHEN kind = 'score'
        THEN ['name ' || (body ->> 'model'), 'bytes ' || (body ->> 'model_digest'), 'place ' || nullif(nullif(origin, ''), 'memory')]
        ELSE ['made ' || (body ->> 'name')]
    END) AS subject
    FROM internal.entries WHERE kind IN ('score', 'registration')
), repaired AS (
    SELECT entry_ids FROM (
        SELECT entry_ids, last, unnest([
            'name ' || model, 'bytes ' || model_digest, 'place ' || origin,
            CASE WHEN model_digest IS NULL THEN 'made ' || model END
        ]) AS subject FROM failed
    ) JOIN (SELECT subject, max(run_at) AS until FROM successes GROUP BY ALL) USING (subject) WHERE until > last
), scored_then AS (
    SELECT run_id, finished_at, entry_id, count(*) OVER (PARTITION BY run_id) AS scores
    FROM internal.runs r JOIN internal.lists USING (list_id)
    WHERE command = 'run' AND run_id IN (SELECT run_id FROM failed)
        AND entry_id IN (SELECT entry_id FROM internal.entries WHERE kind = 'score')
), passes AS (
    SELECT list_id, max(finished_at) AS until FROM internal.runs WHERE command = 'run' AND status = 'done' GROUP BY ALL
), outgrown AS (
    SELECT run_id FROM scored_then JOIN internal.lists USING (entry_id) JOIN passes USING (list_id)
    WHERE until > finished_at GROUP BY run_id, list_id, scores HAVING count(*) = scores
), latest AS (
    FROM failed QUALIFY last = max(last) OVER (PARTITION BY model)
        OR model_digest = first(model_digest) OVER (PARTITION BY model ORDER BY last DESC)
)
SELECT model, model_digest, cause, run_id, last AS run_at, key, given_model, first_seen, entry_ids, reason,
    reason IS NULL AND run_id IN (FROM outgrown) AS is_outgrown
FROM latest ANTI JOIN repaired USING (entry_ids) LEFT JOIN internal.acceptances USING (key);

CREATE VIEW failures AS
SELECT model, model_digest, cause, run_id, run_at, CASE WHEN reason IS NULL THEN 'failed' ELSE 'accepted' END AS status, reason
FROM internal.failure_rows;
