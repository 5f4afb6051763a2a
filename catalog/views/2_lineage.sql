CREATE VIEW runs AS
SELECT run_id, command, status, started_at, finished_at, epoch(finished_at) - epoch(started_at) AS seconds,
    computed, cached, host, version, flow_run_id, schedule, n.texts AS notes, e.texts AS errors
FROM internal.runs
LEFT JOIN internal.texts n ON n.texts_id = notes_id LEFT JOIN internal.texts e ON e.texts_id = errors_id;

-- Without the name that they begin with. Only `quantize` gives a registration warnings, so `register` takes none away.
CREATE VIEW internal.quantizer_warnings AS
SELECT digest, arg_max([
    CASE WHEN starts_with(text, (given ->> 'name') || ': ') THEN text[length(given ->> 'name') + 3:] ELSE text END
    FOR text IN from_json(given -> 'warnings', '["VARCHAR"]')
], (run_at, position)) AS texts
FROM internal.entries WHERE kind = 'registration' AND json_exists(given, '$.warnings') GROUP BY digest;

CREATE VIEW models AS
WITH seen AS (
    SELECT digest, arg_max(body, (run_at, position)) AS body, list_sort(list(DISTINCT body ->> 'name')) AS names,
        min(first_at) AS first_seen
    FROM internal.entries WHERE kind = 'model' GROUP BY digest
), registered AS (SELECT digest, body FROM internal.entries WHERE kind = 'registration' AND is_current)
SELECT
    coalesce(r.body ->> 'name', s.body ->> 'name') AS model,
    digest AS model_digest,
    s.names,
    s.body ->> 'location' AS location,
    s.body ->> 'architecture' AS architecture,
    s.body ->> 'quantization' AS quantization,
    s.body ->> 'checkpoint_dtype' AS checkpoint_dtype,
    (s.body ->> 'context')::BIGINT AS context,
    (s.body ->> 'parameters')::BIGINT AS parameters,
    (s.body ->> 'size')::BIGINT AS size_bytes,
    coalesce((s.body ->> 'bits_per_weight')::DOUBLE, 8 * size_bytes / nullif(parameters, 0)) AS bits_per_weight,
    coalesce(r.body ->> 'base', s.body ->> 'base') AS base,
    coalesce(r.body ->> 'base_digest', s.body ->> 'base_digest') AS base_digest,
    r.body ->> 'calibration' AS calibration,
    r.body ->> 'calibration_digest' AS calibration_digest,
    coalesce(r.body -> 'tags', '{}'::JSON) AS tags,
    s.first_seen,
    nullif(concat_ws(' ', r.body ->> '$.out_of_date.base', r.body ->> '$.out_of_date.calibration'), '') AS out_of_date,
    [coalesce(r.body ->> 'name', s.body ->> 'name') || ': ' || text FOR text IN coalesce(w.texts, [])] AS warnings
FROM seen s LEFT JOIN registered r USING (digest) LEFT JOIN internal.quantizer_warnings w USING (digest);

CREATE VIEW artifacts AS
WITH names AS (
    SELECT digest, arg_max(body ->> 'name', (kind = 'registration', run_at, position)) AS name
    FROM internal.entries WHERE kind <> 'score' AND (body ->> 'name') IS NOT NULL GROUP BY digest
), made AS (
    SELECT o.digest, o.kind, o.file, o.size AS size_bytes, o.count, r.step, r.parameters, r.libraries, r.details,
        r.run_id, r.created_at, r.facts ->> 'score_id' AS score_id
    FROM internal.objects o JOIN internal.records r USING (record_id)
    QUALIFY row_number() OVER (PARTITION BY o.digest, o.file ORDER BY r.created_at DESC) = 1
), outside AS (
    SELECT digest, min(kind) AS kind
    FROM (
        SELECT digest, kind FROM internal.inputs
        UNION SELECT digest, kind FROM internal.entries WHERE kind = 'model'
        UNION SELECT digest, 'source' FROM internal.entries WHERE kind = 'selection'
        UNION SELECT calibration_digest, 'calibration' FROM models WHERE calibration_digest IS NOT NULL
    )
    WHERE digest NOT IN (SELECT digest FROM internal.objects)
    GROUP BY digest
)
SELECT a.digest, a.kind, names.name, a.* EXCLUDE (digest, kind)
FROM (FROM made UNION ALL BY NAME FROM outside) a LEFT JOIN names USING (digest);

-- A step's pieces hang from its output rather than from each of its inputs, which would square the number of edges.
CREATE VIEW lineage AS
SELECT r.digest AS child, i.digest AS parent, r.kind AS child_kind, i.kind AS parent_kind, r.step, i.role,
    r.facts ->> 'score_id' AS score_id
FROM internal.records r JOIN internal.inputs i USING (record_id)
UNION
SELECT o.digest, r.digest, o.kind, r.kind, r.step, 'piece', r.facts ->> 'score_id'
FROM internal.records r JOIN internal.objects o USING (record_id) WHERE o.is_piece
UNION
SELECT digest, given -> 'parents' ->> role AS parent, 'source', CASE WHEN role = 'source' THEN role ELSE 'score' END,
    'filter', role, NULL
FROM internal.entries, (VALUES ('source'), ('score'), ('reference_score')) roles (role)
WHERE kind = 'selection' AND parent <> digest
UNION
SELECT model_digest, base_digest, 'model', 'model', 'register', 'base', NULL FROM models WHERE base_digest IS NOT NULL
UNION
SELECT model_digest, calibration_digest, 'model', 'calibration', 'register', 'calibration', NULL
FROM models WHERE calibration_digest IS NOT NULL;

CREATE VIEW internal.registration_rows AS
SELECT models.* EXCLUDE (first_seen), run_id, run_at, entry_id, row_id, is_current
FROM internal.entries JOIN models ON model_digest = digest
WHERE kind = 'registration';
