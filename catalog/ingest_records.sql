-- Moves the records in `staged` into the tables. A file that is there already is skipped, so a publish that was
-- killed before it cleared its notes can simply be repeated.
CREATE OR REPLACE TEMP TABLE new_records AS
SELECT id, from_json(body, '{
    "step": "VARCHAR", "parameters": "JSON", "libraries": "JSON", "facts": "JSON", "details": "JSON",
    "run_id": "VARCHAR", "created_at": "TIMESTAMPTZ", "seconds": "DOUBLE",
    "inputs": "MAP(VARCHAR, STRUCT(kind VARCHAR, digest VARCHAR)[])",
    "output": "STRUCT(digest VARCHAR, kind VARCHAR, file VARCHAR, size BIGINT, count BIGINT)",
    "pieces": "STRUCT(digest VARCHAR, kind VARCHAR, file VARCHAR, size BIGINT, count BIGINT)[]"
}') AS r
FROM staged WHERE type = 'record' AND id NOT IN (SELECT record_id FROM internal.records);

INSERT INTO internal.records
SELECT id, r.step, r.parameters, r.libraries, r.facts, r.details, r.run_id, r.created_at, r.seconds,
    r.output.digest, r.output.kind
FROM new_records;

INSERT INTO internal.inputs
SELECT id, role, item.digest, item.kind
FROM (SELECT id, e.key AS role, unnest(e.value) AS item FROM (SELECT id, unnest(map_entries(r.inputs)) AS e FROM new_records));

INSERT INTO internal.objects
SELECT id, false, unnest(r.output), NULL FROM new_records
UNION ALL
SELECT id, true, unnest(r.pieces, recursive := true), generate_subscripts(r.pieces, 1) FROM new_records;
