"""Questions that flows ask of the catalog."""

from typing import Any

from lossbook.catalog.queries import connect, select
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store

MIN_PREFIX = 4  # of an id or digest


def facts_of(store: Store, digests: list[str]) -> list[dict[str, Any]]:
    """The facts of the newest step that made each artifact. Empty for one that was not made here."""
    if not store.exists:
        return [{} for _ in digests]
    with connect(store, catch_up=False) as connection:
        query = "SELECT digest, facts FROM internal.records WHERE list_contains(?, digest) ORDER BY created_at"
        newest = {row["digest"]: dict(row["facts"]) for row in select(connection, query, [digests])}
    return [newest.get(digest, {}) for digest in digests]


def perplexity_by_part(store: Store, score_id: str) -> list[dict[str, Any]]:
    """For the score of a calibration set."""
    query = """
        SELECT meta ->> 'part' AS part, count(*) AS rows, sum(tokens) AS tokens,
            exp(sum(nll_sum) / sum(tokens)) AS perplexity
        FROM document_nll WHERE score_id = ? AND part IS NOT NULL GROUP BY part ORDER BY min(document)
    """
    with connect(store, catch_up=False) as connection:
        return select(connection, query, [score_id])


def score_named(store: Store, score_id: str) -> dict[str, Any]:
    """The full id of the score that starts so, and the names that it has had."""
    query = """
        SELECT score_id, list_sort(list(DISTINCT model || ' on ' || dataset)) AS names
        FROM internal.score_rows WHERE starts_with(score_id, ?) GROUP BY score_id
    """
    with connect(store) as connection:
        found = select(connection, query, [score_id.strip().lower()])
    if len(found) != 1 or len(score_id.strip()) < MIN_PREFIX:
        problem = "does not single out a score" if found else "is no score's id"
        raise InputError(f"{score_id!r} {problem}. List them: lossbook sql 'SELECT score_id, model FROM perplexity'")
    return found[0]


def forgotten_scores(store: Store) -> set[str]:
    """The ids of those that no run has asked for since they were forgotten."""
    query = """
        SELECT score_id FROM internal.entries GROUP BY score_id
        HAVING max(run_at) FILTER (kind = 'forget') >= max(run_at) FILTER (kind = 'score')
    """
    with connect(store) as connection:
        return {row["score_id"] for row in select(connection, query)}


def results_without_records(store: Store) -> list[str]:
    """The names of those from other stores that would be current, and that no view can show."""
    query = """
        SELECT DISTINCT coalesce(body ->> 'name', (body ->> 'model') || ' on ' || (body ->> 'dataset'), kind) AS name
        FROM internal.entries ANTI JOIN internal.records USING (record_id)
        WHERE is_current AND record_id IS NOT NULL AND merged_from <> '' ORDER BY ALL
    """
    with connect(store) as connection:
        return [row["name"] for row in select(connection, query)]


def calibration_named(store: Store, reference: str, *, own: bool = False) -> tuple[Stored, str] | None:
    """A calibration set and its name, found by that name, by its digest, or by the digest of an export of it.

    This store's own goes before one that was pulled or merged. With `own`, those do not count at all.
    """
    if not store.exists:
        return None
    query = """
        SELECT o.kind, o.digest, o.file, o.size, o.count, e.body ->> 'name' AS name
        FROM internal.entries e JOIN internal.objects o ON o.digest = e.digest AND o.kind = 'calibration'
        WHERE (e.kind = 'calibration' OR (e.kind = 'input' AND o.digest = $1)) AND (e.merged_from = '' OR NOT $2) AND (
            name = $1 OR (length($1) >= 8 AND starts_with(o.digest, $1)) OR o.digest IN (
                SELECT i.digest FROM internal.inputs i JOIN internal.records r USING (record_id) WHERE r.digest = $1
            )
        )
        ORDER BY e.kind = 'calibration' DESC, e.merged_from <> '', e.run_at DESC LIMIT 1
    """
    with connect(store, catch_up=False) as connection:
        rows = select(connection, query, [reference, own])
    return next(((Stored(**{key: row[key] for key in row if key != "name"}), row["name"]) for row in rows), None)


def vocabulary_table(store: Store, digest: str) -> Stored | None:
    """The table of tokens of the vocabulary that a token file or a set names."""
    if not store.exists:
        return None
    query = """
        SELECT o.kind, o.digest, o.file, o.size, o.count
        FROM internal.records r JOIN internal.objects o USING (record_id)
        WHERE r.step = 'vocabulary' AND (r.facts ->> 'digest') = ? ORDER BY r.created_at DESC LIMIT 1
    """
    with connect(store, catch_up=False) as connection:
        return next((Stored(**row) for row in select(connection, query, [digest])), None)


def current_of_kind(store: Store, kind: str) -> dict[str, dict[str, Any]]:
    """The body of each current entry of a kind as it was written, by slot."""
    if not store.exists:
        return {}
    with connect(store, catch_up=False) as connection:  # a run that changes a current entry publishes it
        rows = select(connection, "SELECT slot, given FROM internal.entries WHERE is_current AND kind = ?", [kind])
    return {row["slot"]: row["given"] for row in rows}


def input_names(store: Store) -> list[tuple[str, str]]:
    """The kind and the name, most often a path, of all that has come into the store from outside."""
    query = """
        SELECT kind, name FROM artifacts WHERE file IS NULL AND name IS NOT NULL
        UNION SELECT 'model', location FROM models WHERE location IS NOT NULL
        UNION SELECT 'recipe', recipe FROM calibrations
    """
    with connect(store) as connection:
        return [(row["kind"], row["name"]) for row in select(connection, query)]


def checkpoint_results(store: Store) -> list[dict[str, Any]]:
    """This store's own current scores and comparisons of models that have a step, and were not in memory."""
    if not store.exists:
        return []
    query = """
        SELECT e.kind, slot, e.digest, record_id, given, origin, experiment, training_step AS step
        FROM internal.entries e JOIN internal.records USING (record_id)
        WHERE is_current AND training_step IS NOT NULL AND origin <> 'memory' AND merged_from = '' ORDER BY run_at
    """
    with connect(store, catch_up=False) as connection:
        return select(connection, query)


def losses_ever(store: Store, model_digests: list[str]) -> list[dict[str, Any]]:
    """Every score of these weights, oldest first, also those that a score on newer data has replaced."""
    query = """
        SELECT given ->> 'model_digest' AS model_digest, given ->> 'dataset' AS dataset, given ->> 'setting' AS setting,
            (facts ->> 'nll_sum')::DOUBLE AS nll_sum
        FROM internal.entries e JOIN internal.records USING (record_id)
        WHERE e.kind = 'score' AND list_contains(?, given ->> 'model_digest') ORDER BY run_at
    """
    with connect(store, catch_up=False) as connection:
        return select(connection, query, [model_digests])


def failed_gates(store: Store, *, catch_up: bool = False) -> list[dict[str, Any]]:
    """The limits that current results exceed and the models that cannot be scored, accepted or not."""
    if not store.exists:
        return []
    with connect(store, catch_up=catch_up) as connection:
        return select(connection, "FROM internal.gate_rows WHERE status <> 'passed' ORDER BY model, dataset, metric")


def gates_of(store: Store, score_ids: list[str]) -> list[dict[str, Any]]:
    """Those of these scores, and of the models that have none. Failures come first, and of those the newest."""
    query = """
        SELECT status, model, metric, value, side, bound, by_value, dataset, reference, reason FROM gates
        WHERE score_id IS NULL OR list_contains(?, score_id)
        ORDER BY status <> 'failed', status = 'passed', first_seen DESC, model, dataset, metric, by_value NULLS FIRST
    """
    with connect(store, catch_up=False) as connection:
        return select(connection, query, [score_ids])


def earlier_errors(store: Store) -> set[str]:
    if not store.exists:
        return set()
    query = "SELECT unnest(texts) AS text FROM internal.texts SEMI JOIN internal.runs ON texts_id = errors_id"
    with connect(store, catch_up=False) as connection:
        return {row["text"] for row in select(connection, query)}


def metrics_of(store: Store, score_id: str, reference_score_id: str, by: str | None) -> dict[str, dict[str, Any]]:
    """The facts of a comparison's metrics, by expression."""
    query = """
        SELECT parameters ->> 'expression' AS expression, facts
        FROM internal.entries e JOIN internal.records USING (record_id)
        WHERE e.kind = 'metric' AND score_id = ? AND reference_score_id = ?
            AND (parameters ->> 'by') IS NOT DISTINCT FROM ?
    """
    with connect(store, catch_up=False) as connection:
        return {
            row["expression"]: row["facts"] for row in select(connection, query, [score_id, reference_score_id, by])
        }
