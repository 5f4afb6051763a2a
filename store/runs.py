"""Run files: who asked for what, and under which names. Records hold results; only runs give them names.

A scheduled run mostly repeats the one before. So a long list (of entries, notes or errors) is a file of its own, named
after its bytes, which all the runs that have it share.
"""

import functools
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from lossbook.store import journal
from lossbook.store.credentials import redacted
from lossbook.store.folder import FORMAT, Store

LISTS = "runs/lists/"
MERGED = "runs/merged/"  # and then a folder for each other store
MAX_INLINE_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One thing that a run asked for or declared, such as a score or a model."""

    kind: str
    slot: str  # entries with the same slot and places are versions of one row; the newest is current
    digest: str  # of the artifact that it is about
    record_id: str | None = None
    cached: bool = False
    body: dict[str, Any] = field(default_factory=dict)  # names and options; the same whenever the question is the same


@dataclass(frozen=True, kw_only=True)
class RunFile:
    id: str
    command: str
    status: str  # done, failed or stopped
    started_at: str
    finished_at: str
    computed: int = 0
    cached: int = 0
    host: str
    version: str
    flow_run_id: str | None = None
    schedule: str | None = None
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)


@dataclass(frozen=True)
class StoredRun:
    """A run file whose entries are parsed only if they are wanted."""

    store: Store
    name: str
    head: dict[str, Any]  # all but the entries
    listing: bytes | str  # the entries as JSON, or the name of the file that has them

    @property
    def merged_from(self) -> str:
        """What tells the store that it was made in from others. Empty for this one."""
        return self.name.removeprefix(MERGED).partition("/")[0] if self.name.startswith(MERGED) else ""

    @functools.cached_property
    def list_id(self) -> str:
        return journal.id_of(self.listing) if isinstance(self.listing, str) else journal.id_for(self.listing)

    @property
    def shared_files(self) -> list[str]:
        return [name for name in (self.listing, self.head["notes"], self.head["errors"]) if isinstance(name, str)]

    def texts(self, which: str) -> list[str]:
        """Its notes or its errors."""
        found = self.head[which]
        return list(json.loads(journal.read(self.store, found) or "[]") if isinstance(found, str) else found)

    def entries(self) -> list[dict[str, Any]]:
        """The fields of each. There are none if their file is lost, until a run that has the same writes it again."""
        listing = journal.read(self.store, self.listing) if isinstance(self.listing, str) else self.listing
        entries: list[dict[str, Any]] = json.loads(listing or "[]")
        for entry, hit in zip(entries, self.head.get("hits", ""), strict=False):
            entry["cached"] = hit == "1"
        return entries

    def parsed(self) -> RunFile:
        head = {one.name: self.head[one.name] for one in fields(RunFile) if one.name in self.head}
        head |= {which: self.texts(which) for which in ("notes", "errors")}
        return RunFile(**head, entries=[Entry(**entry) for entry in self.entries()])


def new_run_id() -> str:
    return secrets.token_hex(6)


def write_run(store: Store, run: RunFile) -> str:
    """Return the file's name."""
    lists = {"notes": [redacted(note) for note in run.notes], "entries": [vars(entry) for entry in run.entries]}
    body = vars(run) | {"format": FORMAT, "root": store.root.as_posix()} | lists
    return journal.append(store, f"runs/{run.started_at[:7]}", packed(store, body))


def packed(store: Store, body: dict[str, Any]) -> dict[str, Any]:
    """A run as its file has it, with its long lists written to files of their own."""
    if not isinstance(body["entries"], str):
        entries = [dict(entry) for entry in body["entries"]]
        # Out of the list, so that the run that computes and those that hit can share it.
        body = body | {"hits": "".join("1" if one.pop("cached") else "0" for one in entries), "entries": entries}
    lists = [which for which in ("notes", "errors", "entries") if not isinstance(body[which], str)]
    return body | {which: _shared(store, body[which]) for which in lists}


def _shared(store: Store, items: list[Any]) -> list[Any] | str:
    content = journal.encoded(items)
    if len(content) <= MAX_INLINE_BYTES:
        return items
    name = f"{LISTS}{journal.id_for(content)}.json"
    if not journal.read(store, name):
        journal.add(store, name, content)
        store.mark(name, "lost").unlink(missing_ok=True)
    return name


def read_run(store: Store, name: str) -> StoredRun | None:
    """None if the file is damaged, or is no run."""
    content = None if name.startswith(LISTS) else journal.read(store, name)
    return None if content is None else parse_run(store, name, content)


def parse_run(store: Store, name: str, content: bytes) -> StoredRun:
    head = json.loads(content)
    entries = head.pop("entries")
    return StoredRun(store, name, head, entries if isinstance(entries, str) else journal.encoded(entries))


def stored_runs(store: Store) -> Iterator[StoredRun]:
    return filter(None, (read_run(store, name) for name in journal.names(store, "runs")))


def all_runs(store: Store) -> Iterator[RunFile]:
    return (run.parsed() for run in stored_runs(store))


def distinct_runs(store: Store) -> Iterator[RunFile]:
    """Of the runs that have the same entries, only the last."""
    last: dict[str, tuple[str, str]] = {}
    for run in stored_runs(store):
        last[run.list_id] = max(last.get(run.list_id, ("", "")), (run.head["finished_at"], run.name))
    return (found.parsed() for _, name in last.values() if (found := read_run(store, name)))


def names_once_merged(store: Store, other: Store) -> dict[str, str]:
    """The name that each file of the other store's runs has in this one, with the lists before their runs.

    Its folder is named after its first run that is not ours too. So it is the same at each merge, wherever the other
    store is by then, and a copy of this store is another store from the run at which the two parted.
    """
    ours = {file_of(name): name for name in journal.names(store, "runs")}
    theirs = sorted(journal.names(other, "runs"), key=lambda name: (not name.startswith(LISTS), file_of(name)))
    names, folder = {}, None
    for name in theirs:
        known = ours.get(file_of(name))
        if name.startswith((LISTS, MERGED)) or (known and not known.startswith(MERGED)):
            names[name] = known or name
        else:
            folder = folder or MERGED + journal.id_of(file_of(name))
            names[name] = known or folder + name.removeprefix("runs")
    return names


def file_of(name: str) -> str:
    """What a run is known by in every store and remote. One that has been written again has a second id after that."""
    return "-".join(name.rpartition("/")[2].removesuffix(".json").split("-")[:2]) + ".json"
