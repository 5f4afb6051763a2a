"""Records: what one step took and made. A record is at once the cache entry and the lineage."""

import functools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lossbook.store import journal
from lossbook.store.artifacts import Artifact, Stored
from lossbook.store.folder import FORMAT, Store
from lossbook.store.keys import digest_of

RETIRED = ".retired"


@dataclass(frozen=True, kw_only=True)
class Record:
    id: str = ""  # from the file's name, once written
    key: str
    step: str
    version: int
    inputs: dict[str, list[Artifact]]
    parameters: dict[str, Any]
    libraries: dict[str, str]
    output: Stored
    pieces: list[Stored]  # what the output lists or sums up, such as its shards
    facts: dict[str, Any]  # small results, such as sums and counts
    details: dict[str, Any]  # recorded but not keyed, such as the device
    run_id: str
    created_at: str
    seconds: float
    format: int | None = None  # of the store, when it was written

    @functools.cached_property
    def action(self) -> str:
        """As `Call.action`."""
        inputs = {name: [item.digest for item in items] for name, items in self.inputs.items()}
        return digest_of([self.step, self.version, inputs, self.parameters])

    @property
    def taken(self) -> set[str]:
        """The digests of its inputs."""
        return {item.digest for items in self.inputs.values() for item in items}

    @property
    def made(self) -> list[Stored]:
        return [self.output, *self.pieces]


def record_folder(action: str) -> str:
    # Records that differ only in library versions share a folder, so a miss can say that this was the reason.
    return f"records/{action[:2]}/{action}"


def write_record(store: Store, action: str, record: Record) -> Record:
    body = asdict(record := replace(record, format=FORMAT))
    del body["id"]
    return replace(record, id=journal.id_of(journal.append(store, record_folder(action), body)))


def read_record(store: Store, name: str) -> Record | None:
    """The record in the file `name`, or None if the file is damaged."""
    content = journal.read(store, name)
    return None if content is None else parse_record(name, content)


def parse_record(name: str, content: bytes) -> Record:
    body = json.loads(content)
    body["inputs"] = {role: [Artifact(**item) for item in items] for role, items in body["inputs"].items()}
    body["output"] = Stored(**body["output"])
    body["pieces"] = [Stored(**piece) for piece in body["pieces"]]
    return Record(id=journal.id_of(name), **body)


def name_of(store: Store, record: Record) -> str | None:
    """The record's file, unless it has gone."""
    names = journal.names(store, record_folder(record.action))
    return next((name for name in names if journal.id_of(name) == record.id), None)


def retired_mark(store: Store, name: str) -> Path:
    """An empty file beside a record that is only lineage, and serves no hit."""
    return store.root / f"{name}{RETIRED}"


def records_of(store: Store, action: str) -> Iterator[Record]:
    """The records of one action that are neither damaged nor retired, newest first."""
    folder = record_folder(action)
    try:
        files = os.listdir(store.root / folder)  # noqa: PTH208 - a hit on a long score comes here for every shard
    except FileNotFoundError:
        return
    for file in sorted(files, reverse=True):
        if (
            file.endswith(".json")
            and file + RETIRED not in files
            and (record := read_record(store, f"{folder}/{file}"))
        ):
            yield record


def all_records(store: Store) -> Iterator[Record]:
    for name in journal.names(store, "records"):
        if record := read_record(store, name):
            yield record
