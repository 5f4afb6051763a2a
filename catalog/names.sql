-- Puts the names that tell places apart into the bodies. A name that has no origin goes by its bytes.
UPDATE internal.entries e
SET renames = patch, body = if(patch IS NULL, given, json_merge_patch(given, patch))
FROM (
    WITH by_bytes AS (
        SELECT name, digest, arg_max(names.value, (merged_from = '', last)) AS value
        FROM occurrences JOIN names USING (occurrence) GROUP BY ALL
    ), shown AS (
        SELECT entry_id, key, name, if(namespace IS NULL, by_bytes.value, names.value) AS value
        FROM internal.mentions LEFT JOIN names USING (occurrence) LEFT JOIN by_bytes USING (name, digest)
    ), patches AS (
        SELECT entry_id,
            json_group_object(key, if(key = 'options', json_object('tokenizer', value), to_json(value))) AS patch
        FROM shown WHERE value <> name GROUP BY entry_id
    )
    SELECT entry_id, patch::VARCHAR AS patch FROM internal.entries LEFT JOIN patches USING (entry_id)
) wanted
WHERE e.entry_id = wanted.entry_id AND e.renames IS DISTINCT FROM patch;
