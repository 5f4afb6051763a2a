-- Moves the runs in `staged` (see entries.py) into the tables. What is there already is skipped.
INSERT INTO internal.texts
SELECT id::BIGINT, from_json(body, '["VARCHAR"]') FROM staged
WHERE type = 'texts' AND id NOT IN (SELECT texts_id::VARCHAR FROM internal.texts);

INSERT INTO internal.lists
SELECT id::BIGINT, generate_subscripts(l.entries, 1), unnest(l.entries), unnest(l.cached)
FROM (SELECT id, from_json(body, '{"entries": "BIGINT[]", "cached": "BOOLEAN[]"}') AS l FROM staged WHERE type = 'list');

CREATE OR REPLACE TEMP TABLE new_runs AS
SELECT DISTINCT ON (staged.id) unnest(from_json(body, '{
    "id": "VARCHAR", "command": "VARCHAR", "status": "VARCHAR", "started_at": "TIMESTAMPTZ",
    "finished_at": "TIMESTAMPTZ", "computed": "BIGINT", "cached": "BIGINT", "host": "VARCHAR", "version": "VARCHAR",
    "flow_run_id": "VARCHAR", "schedule": "VARCHAR", "root": "VARCHAR",
    "notes": "BIGINT", "errors": "BIGINT", "list_id": "BIGINT"
}'))
FROM staged WHERE type = 'run' AND staged.id NOT IN (SELECT run_id FROM internal.runs);

INSERT INTO internal.runs FROM new_runs;

CREATE OR REPLACE TEMP TABLE asked AS
WITH ends AS (
    SELECT list_id, min(finished_at) AS first_at, max(finished_at) AS run_at, arg_max(run_id, finished_at) AS run_id
    FROM internal.runs WHERE list_id IN (SELECT list_id FROM new_runs) GROUP BY list_id
), last AS (
    SELECT entry_id, min(first_at) AS first_at, max({'run_at': run_at, 'run_id': run_id, 'position': position}) AS one
    FROM ends JOIN internal.lists USING (list_id) GROUP BY entry_id
)
SELECT entry_id, first_at, one.run_id AS run_id, one.run_at AS run_at, one.position AS position, host, root
FROM last JOIN internal.runs r ON r.run_id = one.run_id;

UPDATE internal.entries e SET run_id = a.run_id, run_at = a.run_at, position = a.position, host = a.host, root = a.root
FROM asked a WHERE e.entry_id = a.entry_id AND a.run_at > e.run_at;

UPDATE internal.entries e SET first_at = a.first_at FROM asked a WHERE e.entry_id = a.entry_id AND a.first_at < e.first_at;

CREATE OR REPLACE TEMP TABLE new_entries AS
SELECT DISTINCT ON (id) id::BIGINT AS entry_id, unnest(from_json(body, '{
    "kind": "VARCHAR", "slot": "VARCHAR", "digest": "VARCHAR", "record_id": "VARCHAR", "body": "JSON",
    "merged_from": "VARCHAR",
    "mentions": "STRUCT(key VARCHAR, namespace VARCHAR, name VARCHAR, digest VARCHAR, origin VARCHAR)[]"
}'))
FROM staged WHERE type = 'entry' AND id NOT IN (SELECT entry_id::VARCHAR FROM internal.entries);

INSERT INTO internal.entries BY NAME
SELECT * EXCLUDE (mentions), body AS given, body ->> 'score_id' AS score_id,
    body ->> 'reference_score_id' AS reference_score_id,
    [one.origin FOR one IN mentions IF one.key = 'model'][1] AS origin
FROM new_entries JOIN asked USING (entry_id);

INSERT INTO internal.mentions
SELECT entry_id, hash(one.namespace, one.name, one.digest, one.origin, merged_from), unnest(one)
FROM (SELECT entry_id, merged_from, unnest(mentions) AS one FROM new_entries);
