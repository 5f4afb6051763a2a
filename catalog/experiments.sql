UPDATE internal.entries e SET experiment = found.experiment, training_step = found.step
FROM trainings LEFT JOIN (
    SELECT unnest(from_json(?, '[{"key": "UBIGINT", "experiment": "VARCHAR", "step": "BIGINT"}]'), recursive := true)
) found ON found.key = checkpoint
WHERE e.entry_id = trainings.entry_id AND (e.experiment, e.training_step) IS DISTINCT FROM (found.experiment, found.step);
