-- The occurrences (see places.py) of the models that may be checkpoints, with what was said of each.
SELECT training, bool_or(is_current), checkpoint, name, m.digest, m.origin, merged_from, arg_max(host, run_at),
    coalesce(arg_max(root, run_at), ''), epoch(min(first_at)), epoch(max(run_at))
FROM trainings JOIN internal.mentions m USING (entry_id) JOIN internal.entries USING (entry_id)
WHERE key = 'model' AND (training IS NOT NULL OR regexp_matches(name || m.origin, 'checkpoint|ckpt|step|iter'))
GROUP BY ALL ORDER BY checkpoint;
