-- A row is a slot, the places of the things that it names, and the step that its model was given. Its newest entry is
-- current, but of rows that differ in nothing but those, only one is shown.
-- Forgetting a score hides the entries made before then.
CREATE TEMP TABLE current_rows AS
WITH forgotten AS (
    SELECT score_id, max(run_at) AS until FROM internal.entries WHERE kind = 'forget' GROUP BY ALL
), named AS (
    SELECT entry_id, bit_xor(hash(key, places.value)) FILTER (places.value IS NOT NULL) AS places,
        bit_xor(hash(key, digest)) AS contents
    FROM internal.mentions LEFT JOIN places USING (occurrence) WHERE namespace IS NOT NULL GROUP BY entry_id
), newest AS (
    SELECT entry_id, e.kind, e.slot, e.digest, e.merged_from, e.run_at, contents,
        hash(e.kind, e.slot, places, given_step) AS row_key,
        coalesce(e.run_at > own.until, true) AND coalesce(e.run_at > reference.until, true) AS is_kept,
        -- A long run repeats the registrations that it began with, and must not undo what was registered meanwhile.
        CASE WHEN e.kind = 'registration' THEN [
            coalesce((given ->> 'corrections')::BIGINT, 0),
            json_exists(given, '$.base_digest')::BIGINT + json_exists(given, '$.calibration_digest')::BIGINT
        ] END AS knows,
        -- Without a given step, a row is replaced by any later one from its place, as ever.
        is_kept AND if(
            given_step IS NULL,
            row_number() OVER (
                PARTITION BY e.kind, e.slot, places ORDER BY is_kept DESC, knows DESC, e.run_at DESC, e.position DESC
            ),
            row_number() OVER (PARTITION BY row_key ORDER BY is_kept DESC, e.run_at DESC, e.position DESC)
        ) = 1 AS is_newest
    FROM internal.entries e LEFT JOIN named USING (entry_id) LEFT JOIN trainings USING (entry_id)
    LEFT JOIN forgotten own ON own.score_id = e.score_id
    LEFT JOIN forgotten reference ON reference.score_id = e.reference_score_id
)
SELECT entry_id, kind, row_key AS row_id,
    is_newest AND row_number() OVER (
        PARTITION BY kind, slot, digest, contents ORDER BY is_newest DESC, merged_from <> '', run_at DESC, entry_id
    ) = 1 AS is_current
FROM newest;

UPDATE internal.entries e SET row_id = s.row_id, is_current = s.is_current FROM current_rows s
WHERE e.entry_id = s.entry_id AND (e.row_id <> s.row_id OR e.is_current <> s.is_current);

SELECT DISTINCT occurrence FROM internal.mentions JOIN places USING (occurrence) JOIN current_rows USING (entry_id)
WHERE is_current AND kind <> 'model';
