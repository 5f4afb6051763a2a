-- Marks the newest entry of each slot as current. Forgetting a score hides the entries made before then.
CREATE OR REPLACE TEMP TABLE newest AS
WITH forgotten AS (SELECT score_id, max(run_at) AS until FROM internal.entries WHERE kind = 'forget' GROUP BY ALL)
SELECT arg_max(e.rowid, (e.run_at, e.position)) AS entry
FROM internal.entries e
LEFT JOIN forgotten own ON own.score_id = e.score_id
LEFT JOIN forgotten reference ON reference.score_id = e.reference_score_id
WHERE coalesce(e.run_at > own.until, true) AND coalesce(e.run_at > reference.until, true)
GROUP BY e.kind, e.slot;

UPDATE internal.entries SET is_current = NOT is_current WHERE is_current <> (rowid IN (SELECT entry FROM newest));
