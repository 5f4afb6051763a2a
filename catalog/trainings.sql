-- What was said of each result's model (see tasks/models/training.py). What the user gave last holds for all results
-- of those weights under that name, but a model in memory has only what came with each result.
CREATE TEMP TABLE trainings AS
WITH said AS (
    SELECT entry_id, occurrence, name, m.digest, m.origin, run_at, given ->> 'training' AS own,
        json_exists(own, 'is_given') AS is_given
    FROM internal.mentions m JOIN internal.entries USING (entry_id) WHERE key = 'model' AND kind IN ('score', 'comparison')
), labels AS (
    SELECT name, digest, arg_max(own, run_at) AS label FROM said WHERE is_given AND origin <> 'memory' GROUP BY ALL
)
SELECT entry_id, coalesce(label, own) AS training, hash(occurrence, training) AS checkpoint,
    if(label IS NOT NULL OR is_given, training ->> ['experiment', 'folder', 'step'], NULL) AS given_step
FROM said LEFT JOIN labels USING (name, digest);
