-- The schema `internal` mirrors the store's JSON files. It is derived from them and may change in any release;
-- users' queries belong on the views in `main`.
CREATE SCHEMA internal;

CREATE TABLE internal.records (
    record_id VARCHAR, step VARCHAR, parameters JSON, libraries JSON, facts JSON, details JSON,
    run_id VARCHAR, created_at TIMESTAMPTZ, seconds DOUBLE, digest VARCHAR, kind VARCHAR
);
CREATE TABLE internal.inputs (record_id VARCHAR, role VARCHAR, digest VARCHAR, kind VARCHAR);
CREATE TABLE internal.objects (
    record_id VARCHAR, is_piece BOOLEAN, digest VARCHAR, kind VARCHAR, file VARCHAR, size BIGINT, count BIGINT,
    place BIGINT -- among its record's pieces
);
CREATE TABLE internal.runs (
    run_id VARCHAR, command VARCHAR, status VARCHAR, started_at TIMESTAMPTZ, finished_at TIMESTAMPTZ,
    computed BIGINT, cached BIGINT, host VARCHAR, version VARCHAR, flow_run_id VARCHAR, schedule VARCHAR,
    root VARCHAR, notes_id BIGINT, errors_id BIGINT, list_id BIGINT
);
-- Runs share these, so the tables grow with what changes and hardly with the number of runs.
CREATE TABLE internal.texts (texts_id BIGINT, texts VARCHAR[]);
CREATE TABLE internal.lists (list_id BIGINT, position INTEGER, entry_id BIGINT, cached BOOLEAN);
-- Each distinct entry, with the run that last had it. `given` is its body as written, and `body` has `renames` too.
CREATE TABLE internal.entries (
    entry_id BIGINT, kind VARCHAR, slot VARCHAR, digest VARCHAR, record_id VARCHAR, given JSON, body JSON,
    score_id VARCHAR, reference_score_id VARCHAR, origin VARCHAR, merged_from VARCHAR,
    first_at TIMESTAMPTZ, run_id VARCHAR, run_at TIMESTAMPTZ, position INTEGER, host VARCHAR, root VARCHAR,
    row_id UBIGINT DEFAULT 0, is_current BOOLEAN DEFAULT false, renames VARCHAR, derived_warnings VARCHAR DEFAULT '[]',
    experiment VARCHAR, training_step BIGINT
);
-- The names in each entry's body. See places.py.
CREATE TABLE internal.mentions (
    entry_id BIGINT, occurrence UBIGINT,
    key VARCHAR, namespace VARCHAR, name VARCHAR, digest VARCHAR, origin VARCHAR
);

CREATE VIEW internal.results AS
SELECT * EXCLUDE (origin),
    list_concat(from_json(coalesce(body -> 'warnings', '[]'), '["VARCHAR"]'), from_json(derived_warnings, '["VARCHAR"]'))
        AS warnings,
    CASE
        WHEN starts_with(origin, 'hf:') OR starts_with(origin, host || ':') THEN origin
        WHEN merged_from = '' AND (origin IS NULL OR origin = 'memory' OR starts_with(origin, '/')) THEN origin
        ELSE host || ':' || coalesce(nullif(origin, ''), given ->> 'model')
    END AS origin
FROM internal.entries;

-- A view reads a kind of object through $objects(KIND), and a table KIND here gives that kind's columns.
CREATE SCHEMA shapes;

-- The 97.5% point of Student's t: tabulated where the series in 1/df is poor, and good to 1e-5 elsewhere.
CREATE MACRO internal.student_t(df) AS CASE
    WHEN df < 1 THEN NULL
    WHEN df <= 8 THEN
        [12.70620474, 4.30265273, 3.18244631, 2.77644511, 2.57058184, 2.44691185, 2.36462425, 2.30600414][df]::DOUBLE
    ELSE 1.95996398 + (2.37227123 + (2.82249862 + (2.55584968 + 1.58953405 / df) / df) / df) / df
END;

-- Into the range from 0. Unlike with greatest and least alone, NULL stays NULL.
CREATE MACRO internal.clipped(x, top) AS CASE WHEN x IS NOT NULL THEN least(greatest(x, 0), top::DOUBLE) END;

-- Half the width of the 95% interval of sum(v) / sum(n), taking the units as independent, from their sums of n, n*n,
-- n*v and v*v. NULL below two units.
CREATE MACRO internal.half_width(units, n, nn, nv, vv, mean) AS internal.student_t(units - 1)
    * sqrt(internal.clipped(vv - 2 * mean * nv + mean * mean * nn, 'inf') * units / nullif(units - 1, 0)) / n;

-- The same from a record's facts: for its loss, or for the figure whose sums have that prefix.
CREATE MACRO internal.margin(facts, mean, prefix := 'unit') AS internal.half_width(
    (facts ->> 'units')::BIGINT, (facts ->> 'tokens')::DOUBLE, (facts ->> 'unit_nn')::DOUBLE,
    (facts ->> (prefix || '_nv'))::DOUBLE, (facts ->> (prefix || '_vv'))::DOUBLE, mean
);

-- For a difference in which less is better.
CREATE MACRO internal.verdict(is_identical, difference, margin) AS CASE
    WHEN is_identical THEN 'identical'
    WHEN margin IS NULL THEN 'too little text to tell'
    WHEN difference > margin THEN 'worse'
    WHEN difference < -margin THEN 'better'
    ELSE 'no clear difference'
END;
