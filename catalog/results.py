"""The rows that a run asked for. They come from the catalog's views, so a command and a query cannot disagree."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lossbook.catalog.entries import entry_id
from lossbook.catalog.publish import publish
from lossbook.catalog.queries import Connection, connect, select
from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.runs import Entry, RunFile

# Each of these kinds of entry has a view `internal.KIND_rows`: the columns of its public view, and those below.
RESULT_KINDS = (
    *("score", "comparison", "calibration", "overlap", "token_file", "registration", "sweep", "metric"),
    "allocation",
)
BOOKKEEPING = ("run_id", "run_at", "entry_id", "row_id", "is_current")
MAX_UNPUBLISHED = 200  # runs that changed nothing, which the next query would have to take in


@dataclass(frozen=True)
class Result:
    entry: Entry
    row: dict[str, Any]


def results_of(store: Store, run: RunFile) -> list[Result]:
    """The run's results, in the order asked. The catalog catches up first, unless the run changed no current row."""
    entries = {entry_id(vars(entry)): entry for entry in run.entries}
    if not run.computed and len(journal.notes(store)) < MAX_UNPUBLISHED:
        with connect(store, catch_up=False) as connection:
            if _are_current(connection, entries):
                return _rows(connection, entries)
    with connect(store) as connection, contextlib.suppress(KeyError):
        return _rows(connection, entries)
    publish(store, rebuild=True)  # records have come without their notes, as when copied in by hand
    with connect(store) as connection:
        return _rows(connection, entries)


def published(store: Store, entry: Entry) -> Result:
    """The row of an entry that an earlier run had."""
    with connect(store, catch_up=False) as connection:
        return _rows(connection, {entry_id(vars(entry)): entry})[0]


def current_bodies(store: Store, slots: Sequence[str]) -> dict[str, dict[str, Any]]:
    """What was last asked for in each slot that has been used, as it was written."""
    if not store.exists or not slots:
        return {}
    query = """
        SELECT slot, given FROM internal.entries WHERE is_current AND list_contains(?, slot)
        ORDER BY merged_from = '', run_at
    """
    with connect(store, catch_up=False) as connection:  # a run that changes a current row publishes it
        return {row["slot"]: row["given"] for row in select(connection, query, [list(slots)])}


def _are_current(connection: Connection, entries: dict[int, Entry]) -> bool:
    """Asking again for a renamed row can give it its name back."""
    query = f"SELECT entry_id FROM internal.entries WHERE is_current AND renames IS NULL AND {_among(entries)}"
    return len(select(connection, query)) == len(entries)


def _rows(connection: Connection, entries: dict[int, Entry]) -> list[Result]:
    wanted = {key: entry for key, entry in entries.items() if entry.kind in RESULT_KINDS}
    rows: dict[int, list[dict[str, Any]]] = {}
    for kind in {entry.kind for entry in wanted.values()}:
        query = f"SELECT * EXCLUDE ({', '.join(BOOKKEEPING)}), entry_id FROM internal.{kind}_rows"
        for row in select(connection, f"{query} WHERE {_among(wanted)}"):
            rows.setdefault(row.pop("entry_id"), []).append(row)
    results = [Result(entry, row) for key, entry in wanted.items() for row in rows[key]]
    by_slot = {result.entry.slot: result for result in results}
    for metric in (result for result in results if result.entry.kind == "metric"):  # it is a part of its result
        figures = {name: value for name, value in metric.row.items() if name not in ("score_id", "metric")}
        if figures["breakdown"] is None:
            del figures["breakdown"]
        known = by_slot[metric.entry.body["result"]].row.setdefault("metrics", {})
        known[metric.row["metric"]] = known.get(metric.row["metric"], {}) | figures
    return [result for result in results if result.entry.kind != "metric"]


def _among(entries: dict[int, Entry]) -> str:
    return f"entry_id IN (SELECT unnest('{list(entries)}'::BIGINT[]))"
