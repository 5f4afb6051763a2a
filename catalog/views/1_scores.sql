CREATE VIEW internal.score_rows AS
WITH sums AS (
    SELECT e.*, r.facts, r.created_at, (r.facts ->> 'tokens')::BIGINT AS tokens, (r.facts ->> 'nll_sum')::DOUBLE AS nll_sum,
        nll_sum / tokens AS mean
    FROM internal.results e JOIN internal.records r USING (record_id)
    WHERE e.kind = 'score'
)
SELECT
    score_id,
    body ->> 'model' AS model,
    body ->> 'model_digest' AS model_digest,
    body ->> 'dataset' AS dataset,
    body ->> 'dataset_digest' AS dataset_digest,
    body ->> 'protocol' AS protocol,
    (body ->> 'length')::BIGINT AS length,
    body -> 'options' AS options,
    body ->> 'dtype' AS dtype,
    body ->> 'setting' AS setting,
    tokens,
    nll_sum,
    exp(mean) AS perplexity,
    exp(mean - internal.margin(facts, mean)) AS ci_low,
    exp(mean + internal.margin(facts, mean)) AS ci_high,
    exp(mean) * sqrt(greatest(0, (facts ->> 'nll_squares')::DOUBLE / tokens - mean * mean) / nullif(tokens - 1, 0))
        AS token_stderr,
    nll_sum / (nullif((facts ->> 'bytes')::BIGINT, 0) * ln(2)) AS bits_per_byte,
    exp(nll_sum / nullif((facts ->> 'words')::BIGINT, 0)) AS word_perplexity,
    body ->> 'tokenizer_digest' AS tokenizer_digest,
    body ->> 'device' AS device,
    (body ->> 'seconds')::DOUBLE AS seconds,
    run_id, run_at, entry_id, row_id, is_current,
    warnings,
    body -> 'columns' AS columns,
    origin,
    experiment,
    training_step AS step,
    coalesce(body ->> 'engine', 'transformers') AS engine,
    mean AS loss,
    created_at AS scored_at
FROM sums;

CREATE VIEW perplexity AS
SELECT * EXCLUDE (run_id, run_at, entry_id, row_id, is_current) FROM internal.score_rows WHERE is_current;

CREATE VIEW perplexity_history AS
SELECT s.* EXCLUDE (
        run_id, run_at, entry_id, row_id, is_current, warnings, columns, origin, experiment, step, engine, loss, scored_at
    ),
    r.run_id, r.finished_at AS run_at, l.cached, s.warnings, s.columns, s.origin, s.experiment, s.step, s.engine,
    s.loss, s.scored_at
FROM internal.score_rows s JOIN internal.lists l USING (entry_id) JOIN internal.runs r USING (list_id);

-- A score that was computed more than once, as with --force, is read from the record that was last asked for.
CREATE VIEW internal.score_files AS
SELECT e.score_id, o.kind, arg_max(o.file, e.run_at) AS file
FROM internal.entries e JOIN internal.objects o USING (record_id)
WHERE e.kind = 'score'
GROUP BY ALL;

CREATE TABLE shapes.score (document BIGINT, tokens BIGINT, nll_sum DOUBLE, bytes BIGINT, meta VARCHAR);

CREATE VIEW document_nll AS
SELECT f.score_id, d.document, d.tokens, d.nll_sum, exp(d.nll_sum / nullif(d.tokens, 0)) AS perplexity,
    d.meta::JSON AS meta, d.bytes
FROM $objects(score) d JOIN internal.score_files f ON d.filename = $store || f.file
WHERE d.document IS NOT NULL AND f.kind = 'score';

CREATE TABLE shapes.text (text VARCHAR);

-- Reads that differ only in how far they went, or in options that left the text as it was, count as one.
CREATE VIEW document_text AS
WITH scored AS (
    SELECT digest FROM internal.inputs WHERE role = 'documents'
        AND record_id IN (SELECT record_id FROM internal.entries WHERE is_current)
), sizes AS (
    SELECT record_id, sum(count) AS documents FROM internal.objects WHERE kind = 'text' GROUP BY ALL
), reads AS (
    SELECT record_id, i.digest AS dataset_digest, facts -> 'columns' AS columns,
        json_merge_patch('{}', json_object(
            'field', CASE WHEN columns IS NULL THEN parameters -> '$.reading.field' END,
            'delimiter', parameters -> '$.reading.delimiter',
            'raw', nullif((parameters ->> '$.reading.raw')::BOOLEAN, false),
            'detokenize', parameters -> 'detokenize'
        )) AS reading
    FROM internal.records r JOIN internal.inputs i USING (record_id) JOIN sizes USING (record_id)
    WHERE r.step = 'read' AND i.role = 'source'
    QUALIFY row_number() OVER (
        PARTITION BY dataset_digest, columns, reading, parameters ->> 'exchanges'
        ORDER BY r.digest IN (FROM scored) DESC, documents DESC, created_at DESC
    ) = 1
), chunks AS (
    SELECT reads.*, file, (sum(count) OVER (PARTITION BY record_id ORDER BY place) - count)::BIGINT AS first
    FROM reads JOIN internal.objects USING (record_id) WHERE kind = 'text'
)
SELECT c.dataset_digest, c.first + t.file_row_number AS document, t.text, c.columns, c.reading
FROM $objects(text) t JOIN chunks c ON t.filename = $store || c.file;

CREATE TABLE shapes.token_nll (
    document BIGINT, position BIGINT, window_index BIGINT, token_id INTEGER, token VARCHAR,
    nll FLOAT, entropy FLOAT, top_correct BOOLEAN
);

CREATE TABLE shapes.windows (document BIGINT, start BIGINT, tokens BIGINT, bytes BIGINT, words BIGINT);

-- A token's context is its position less the start of its window. In most protocols that follows from the options.
-- In `rolling` a document's last window starts early, so the start is looked up in the list of windows, if that is there.
CREATE VIEW internal.tokens_in_context AS
WITH options AS (
    SELECT o.file, bool_and((e.body ->> 'protocol') = 'rolling') AS is_rolling,
        max((e.body ->> 'length')::BIGINT) AS length,
        arg_max(coalesce(e.body ->> '$.options.stride', e.body ->> 'length')::BIGINT, (e.body ->> 'length')::BIGINT) AS stride,
        min(hash(l.file)) FILTER ((e.body ->> 'protocol') = 'rolling' AND l.file IS NOT NULL) AS listing
    FROM internal.entries e JOIN internal.objects o USING (record_id) LEFT JOIN (
        SELECT i.record_id, m.file FROM internal.inputs i JOIN internal.objects m USING (digest)
        WHERE i.role = 'windows' AND $store || m.file IN (FROM glob($files(windows)))
    ) l USING (record_id)
    WHERE o.kind = 'token_nll' GROUP BY o.file
), starts AS (
    SELECT xor(hash(l.file), (row_number() OVER (PARTITION BY l.file ORDER BY w.file_row_number) - 1)::UBIGINT) AS place, w.start
    FROM $objects(windows) w JOIN (
        SELECT DISTINCT m.file FROM internal.entries e JOIN internal.inputs i USING (record_id)
        JOIN internal.objects m ON m.digest = i.digest WHERE m.kind = 'windows' AND (e.body ->> 'protocol') = 'rolling'
    ) l ON w.filename = $store || l.file
    WHERE w.tokens > 0
    UNION ALL SELECT 0::UBIGINT, NULL
)
SELECT t.*, CASE
    WHEN o.is_rolling THEN t.position - s.start
    WHEN t.position < o.length THEN t.position
    ELSE (t.position - o.length) % o.stride + o.length - o.stride
END AS context
FROM $objects(token_nll) t JOIN options o ON t.filename = $store || o.file
JOIN starts s ON s.place = coalesce(xor(o.listing, t.window_index::UBIGINT), 0);

-- With an expression here, or an outer join above, a query about one model would read every model's file.
CREATE VIEW token_nll AS
SELECT f.score_id, t.document, t.position, t.window_index, t.token_id, t.token, t.nll, t.entropy, t.top_correct, t.context
FROM internal.tokens_in_context t JOIN internal.score_files f ON t.filename = $store || f.file
WHERE f.kind = 'token_nll';
