-- A result's warnings are those that its run gave it, and then those that only the whole store can show.
-- Those under `unconfirmed` stand until another run has given the same result without them.
CREATE TEMP TABLE derived AS
SELECT entry_id, unnest(from_json(given -> 'unconfirmed', '["VARCHAR"]')) AS text FROM internal.entries
WHERE json_exists(given, 'unconfirmed') AND (kind, digest) NOT IN (
    SELECT (kind, digest) FROM internal.entries WHERE NOT json_exists(given, 'unconfirmed')
);

CREATE TEMP TABLE results AS
SELECT entry_id, kind, is_current, run_at, unnest(from_json(body, '{
    "model": "VARCHAR", "model_digest": "VARCHAR", "reference": "VARCHAR", "reference_digest": "VARCHAR",
    "dataset": "VARCHAR", "dataset_digest": "VARCHAR", "tokenizer_digest": "VARCHAR",
    "calibration_digest": "VARCHAR", "setting": "VARCHAR", "protocol": "VARCHAR", "length": "BIGINT",
    "options": "VARCHAR", "warnings": "VARCHAR[]"
}'))
FROM internal.entries WHERE kind IN ('score', 'comparison', 'overlap');

-- The threshold and the words are those of flows/pipelines/overlap.py, which has said it if it made the check in that run.
INSERT INTO derived
WITH checks AS (
    SELECT body ->> 'calibration' AS calibration, body ->> 'calibration_digest' AS calibration_digest,
        body ->> 'dataset_digest' AS dataset_digest, list_append(
            from_json(facts -> 'parts', '[{"part": "VARCHAR", "ngrams": "BIGINT", "shared": "BIGINT"}]'),
            {'part': NULL, 'ngrams': (facts ->> 'dataset_ngrams')::BIGINT, 'shared': (facts ->> 'dataset_shared')::BIGINT}
        ) AS counts
    FROM internal.entries JOIN internal.records USING (record_id) WHERE entries.kind = 'overlap'
    QUALIFY row_number() OVER (PARTITION BY calibration_digest, dataset_digest ORDER BY run_at DESC) = 1
), high AS (
    SELECT *, [one FOR one IN counts IF one.shared > 0.02 * one.ngrams] AS shares FROM checks WHERE len(shares) > 0
), registered AS (
    SELECT digest AS model_digest, body ->> 'calibration_digest' AS calibration_digest
    FROM internal.entries WHERE kind = 'registration' AND is_current
)
SELECT entry_id, format(
    'The calibration set {} overlaps {}: the share of 13-grams in common is {}. '
    'A model calibrated on it will score too well there, so evaluate on other text.',
    calibration, dataset, array_to_string([
        format('{:.1f}% in {}', 100 * one.shared / one.ngrams, coalesce('the part ' || one.part, dataset))
        FOR one IN shares
    ], ', ')
)
FROM results LEFT JOIN registered USING (model_digest)
JOIN high ON high.dataset_digest = results.dataset_digest
    AND high.calibration_digest = coalesce(results.calibration_digest, registered.calibration_digest)
WHERE NOT contains(coalesce(array_to_string(warnings, ''), ''), 'the share of 13-grams in common');

-- Two contents count as one if they have given the same windows, as when only another column was edited.
INSERT INTO derived
WITH seen AS (
    SELECT DISTINCT dataset_digest, setting FROM results WHERE kind <> 'overlap'
), alike AS (
    SELECT a.dataset_digest, min(b.dataset_digest) AS contents FROM seen a JOIN seen b USING (setting) GROUP BY ALL
), spans AS (
    SELECT entry_id, dataset,
        min(contents) OVER named <> max(contents) OVER named AS has_contents,
        min(setting) OVER asked <> max(setting) OVER asked AS has_settings,
        contents <> arg_max(contents, run_at) OVER named OR setting <> arg_max(setting, run_at) OVER asked AS is_earlier
    FROM results JOIN alike USING (dataset_digest) WHERE is_current AND kind <> 'overlap'
    WINDOW named AS (PARTITION BY dataset),
        asked AS (PARTITION BY dataset, protocol, length, options, tokenizer_digest)
)
SELECT entry_id, format(if(
    is_earlier,
    '{} has changed since this result, in its text or in how it is read, so later results on it are not comparable. '
    'Score this model again, or hide the result with `lossbook forget`.',
    '{} has changed since some other current results, in its text or in how it is read, so those are not comparable '
    'with this one. Compare only rows whose `setting` is equal.'
), dataset)
FROM spans WHERE has_contents OR has_settings;

-- What `quantize` said of some bytes holds under any name, also for results from before it was said.
INSERT INTO derived
WITH sides AS (
    SELECT entry_id, warnings, unnest([model, reference]) AS name, unnest([model_digest, reference_digest]) AS digest
    FROM results WHERE kind <> 'overlap'
), said AS (SELECT digest, unnest(texts) AS text FROM internal.quantizer_warnings)
SELECT entry_id, name || ': ' || text FROM sides JOIN said USING (digest)
WHERE NOT list_contains(coalesce(warnings, []), name || ': ' || text);

-- Results that were given their steps share a name by design.
INSERT INTO derived
WITH unstepped AS (
    SELECT results.* FROM results JOIN trainings USING (entry_id) WHERE is_current AND given_step IS NULL
), spans AS (
    SELECT model, arg_max(model_digest, run_at) AS latest, arg_max(dataset, run_at) AS latest_on FROM unstepped
    WHERE kind = 'score' GROUP BY model HAVING min(model_digest) <> max(model_digest)
)
SELECT entry_id, if(
    model_digest = latest,
    format('{} stood for other weights in some other current results. Tell them apart by `model_digest`.', model),
    format(
        '{} has been scored with other weights since this result, on {}. '
        'Score it again here, or hide the result with `lossbook forget`.', model, latest_on
    )
)
FROM unstepped JOIN spans USING (model);

UPDATE internal.entries e SET derived_warnings = wanted.texts
FROM (
    SELECT entry_id, coalesce(to_json(texts)::VARCHAR, '[]') AS texts
    FROM internal.entries
    LEFT JOIN (SELECT entry_id, list_sort(list(DISTINCT text)) AS texts FROM derived GROUP BY entry_id) USING (entry_id)
) wanted
WHERE e.entry_id = wanted.entry_id AND e.derived_warnings <> wanted.texts;
