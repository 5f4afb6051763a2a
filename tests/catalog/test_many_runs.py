"""Runs that repeat one another share their lists, and lose nothing by it."""

import json
import shutil
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

import pytest
from report.report_stores import Book, losses

from lossbook.catalog.publish import publish
from lossbook.catalog.queries import connect, select
from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.merge import merge
from lossbook.store.runs import LISTS, all_runs, distinct_runs, write_run
from lossbook.store.verify import verify

MODELS = 20
HISTORY = "SELECT run_id, run_at, model, score_id, cached FROM perplexity_history ORDER BY ALL"
NOTES = [f"note {number} " * 50 for number in range(MODELS)]


@pytest.fixture
def project_runs(tmp_path):
    """An empty store with the records of six runs: a first, two idle, one with new weights, and two more idle."""
    book = Book(tmp_path)
    for number in range(MODELS + 1):
        book.score(f"model-{number % MODELS}", losses(2 + number))
    *old, new = sorted(all_runs(book.store), key=lambda run: run.finished_at)
    shutil.rmtree(book.store.root / "runs")
    runs = []
    for hour in range(6):
        entries = [entry for run in (old if hour < 3 else [new, *old[1:]]) for entry in run.entries]
        entries = [replace(one, cached=hour != 0 and (hour, one.digest) != (3, entries[1].digest)) for one in entries]
        time = (datetime(2027, 1, 1, tzinfo=UTC) + timedelta(hours=hour)).isoformat()
        runs.append(replace(new, id=f"run-{hour}", started_at=time, finished_at=time, entries=entries, notes=NOTES))
    return book.store, runs


def rows(store, query=HISTORY):
    with connect(store) as connection:
        return [tuple(row.values()) for row in select(connection, query)]


def history_of(runs):
    return sorted(
        (run.id, datetime.fromisoformat(run.finished_at), one.body["model"], one.body["score_id"], one.cached)
        for run in runs
        for one in run.entries
        if one.kind == "score"
    )


def run_bytes(store):
    return sum(path.stat().st_size for path in (store.root / "runs").rglob("*.json"))


def test_an_idle_run_adds_one_small_file_and_all_its_rows(project_runs):
    store, runs = project_runs
    for run in runs:
        before = run_bytes(store)
        write_run(store, run)
        assert (run_bytes(store) - before < 1000) == (run.id not in ("run-0", "run-3"))
        if run.id in ("run-1", "run-3"):
            publish(store)
    assert sorted(all_runs(store), key=lambda run: run.id) == runs
    assert sorted(run.id for run in distinct_runs(store)) == ["run-2", "run-5"]
    assert rows(store) == history_of(runs)
    assert rows(store, "SELECT DISTINCT notes, errors FROM runs") == [(NOTES, [])]
    assert rows(store, "SELECT round(ln(perplexity)) FROM perplexity WHERE model = 'model-0'") == [(2 + MODELS,)]
    assert rows(store, "SELECT count(*) FROM internal.entries") == [(2 * (MODELS + 1),)]


def test_full_run_files_give_the_same_rows_in_any_order_and_batch(project_runs, monkeypatch):
    store, runs = project_runs
    monkeypatch.setattr("lossbook.catalog.ingest.BYTES_AT_ONCE", 30_000)
    monkeypatch.setattr("lossbook.catalog.entries.MAX_REMEMBERED", 1)
    for hour in (4, 0, 5, 2, 3, 1):
        body = asdict(runs[hour])
        journal.append(store, "runs/2027-01", dict(sorted(body.items())) if hour % 2 else body)
    assert rows(store) == history_of(runs)
    assert rows(store, "SELECT round(ln(perplexity)) FROM perplexity WHERE model = 'model-0'") == [(2 + MODELS,)]
    assert rows(store, "SELECT hour(max(first_seen) AT TIME ZONE 'UTC') FROM models") == [(3,)]


def test_a_lost_list_is_reported_and_the_next_run_brings_its_rows_back(project_runs):
    store, runs = project_runs
    write_run(store, replace(runs[1], notes=[]))
    (listing,) = (store.root / LISTS).iterdir()
    listing.unlink()
    assert f"{LISTS}{listing.name}" in [one.file for one in verify(store).damage]
    assert not verify(store).damage
    assert rows(store) == []
    write_run(store, runs[2])
    assert rows(store) == history_of(runs[1:3])


def test_merging_brings_the_lists_and_upgrades_the_store(project_runs, tmp_path):
    store, runs = project_runs
    for run in runs:
        write_run(store, run)
    mine = Store(tmp_path / "mine").create()
    mine.write("store.json", b'{"format": 1}')
    assert [merge(mine, store).runs, merge(mine, store).runs, merge(store, mine).runs] == [6, 0, 0]
    assert json.loads((mine.root / "store.json").read_bytes()) == {"format": 3}
    assert rows(mine) == history_of(runs)
