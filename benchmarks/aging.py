"""Giving a store the run files of a year, from those of one real run."""

import random
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest import mock

from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.records import all_records, write_record
from lossbook.store.runs import Entry, RunFile, all_runs, write_run

HOURS = 8760


def age(store: Store, *, hours_between_changes: int = 24) -> None:
    """Put hourly runs before the store's last one. Now and then a model has new weights, and a score for them."""
    with mock.patch("os.fsync"):
        for run in _runs(store, hours_between_changes):
            write_run(store, run)


def _runs(store: Store, hours_between_changes: int) -> Iterator[RunFile]:
    last, rng = max(all_runs(store), key=lambda run: run.finished_at), random.Random(0)
    records, entries = {record.id: record for record in all_records(store)}, list(last.entries)
    scores = [entry for entry in entries if entry.kind == "score"]
    for hour in range(HOURS):
        key, time = digest_of(hour), (datetime.now(UTC) - timedelta(hours=HOURS - hour)).isoformat()
        if hour % hours_between_changes == 0:
            score = rng.choice(scores)
            record = write_record(store, key, replace(records[score.record_id], key=key))
            entries = [_retrained(entry, score.body["model"], key, record.id) for entry in entries]
        yield replace(last, id=key[:12], started_at=time, finished_at=time, entries=entries)


def _retrained(entry: Entry, model: str, digest: str, record_id: str) -> Entry:
    if entry.kind == "model" and entry.body["name"] == model:
        return replace(entry, slot=digest, digest=digest)
    if entry.kind == "score" and entry.body["model"] == model:
        return replace(entry, record_id=record_id, body=entry.body | {"model_digest": digest, "score_id": digest[:12]})
    return entry
