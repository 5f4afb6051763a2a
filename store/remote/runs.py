"""Run files on their way to and from a remote.

There, every run is in a folder for the store that made it, as after a merge. So one machine's rows never replace
another's, whoever pulls them.
"""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.remote.checks import LIST, MALFORMED, MAX_JSON_BYTES, RUN, check_run, checked_json
from lossbook.store.remote.files import Remote
from lossbook.store.runs import LISTS, MERGED, StoredRun, file_of, parse_run

Json = dict[str, Any]


@dataclass(frozen=True)
class WholeRun:
    name: str
    content: bytes
    lists: dict[str, bytes]  # the files that it shares with other runs
    run: StoredRun  # with those lists in it

    def named(self, name: str) -> "WholeRun":
        return replace(self, name=name)

    def excerpt(self, keeps: Callable[[Json], bool]) -> "WholeRun | None":
        """A run of the same time with only some of the entries, and without the notes, which may be about others."""
        entries = self.run.entries()
        if len(kept := list(filter(keeps, entries))) == len(entries):
            return self
        head = self.run.head | {
            "id": digest_of([self.run.head["id"], kept])[:12],
            "notes": [],
            "errors": [],
            "hits": "",
        }
        content = journal.encoded(head | {"entries": kept})
        folder, time = self.name.rpartition("/")[0], file_of(self.name).partition("-")[0]
        name = f"{folder}/{time}-{journal.id_for(content)}.json"
        return WholeRun(name, content, {}, parse_run(self.run.store, name, content)) if kept else None


def own_runs(store: Store) -> list[str]:
    return sorted(name for name in journal.names(store, "runs") if not name.startswith((LISTS, MERGED)))


def local_runs(store: Store, names: Iterable[str]) -> dict[str, WholeRun | None]:
    """None for one that is damaged."""
    read = functools.cache(functools.partial(journal.read, store))
    return {name: _whole(store, name, read) for name in names if not name.startswith(LISTS)}


def listed_runs(remote: Remote) -> dict[str, int | None]:
    return {name: size for name, size in remote.sizes("runs").items() if RUN.fullmatch(name) or LIST.fullmatch(name)}


def fetch_runs(
    remote: Remote, store: Store, names: list[str], sizes: dict[str, int | None]
) -> dict[str, WholeRun | None]:
    """None for one that is damaged, malformed or too large. Nothing is kept yet."""

    @functools.cache
    def read(name: str) -> bytes | None:
        size = sizes.get(name) or MAX_JSON_BYTES
        if size > MAX_JSON_BYTES:
            return None
        with remote.room_for(size):
            return checked_json(name, journal.read(store, name) or remote.read(name, size + 1))

    return dict(zip(names, remote.each(lambda name: _whole(store, name, read), names), strict=True))


def keep_run(store: Store, whole: WholeRun) -> None:
    for name, content in {**whole.lists, whole.name: whole.content}.items():
        if not journal.read(store, name):
            journal.add(store, name, content)


def as_sent(store: Store, runs: Iterable[WholeRun]) -> list[WholeRun]:
    """Under their names on a remote. A copy of a store has the same first run, but another host or place."""
    first = file_of(next(iter(own_runs(store)), ""))

    def named(whole: WholeRun) -> WholeRun:
        maker = digest_of([first, whole.run.head["host"], whole.run.head.get("root")])[: journal.ID_LENGTH]
        return whole.named(MERGED + maker + whole.name.removeprefix("runs"))

    return [whole if whole.name.startswith(MERGED) else named(whole) for whole in runs]


def send_runs(remote: Remote, runs: list[WholeRun]) -> None:
    lists = {name: content for whole in runs for name, content in whole.lists.items()}
    for files in (lists, {whole.name: whole.content for whole in runs}):
        remote.each(lambda file: remote.write(*file), files.items())


def _whole(store: Store, name: str, read: Callable[[str], bytes | None]) -> WholeRun | None:
    try:
        run = parse_run(store, name, content := read(name) or b"")
        lists = {shared: (LIST.fullmatch(shared) and read(shared)) or b"" for shared in run.shared_files}
        texts = {key: json.loads(lists[run.head[key]]) for key in ("notes", "errors") if isinstance(run.head[key], str)}
        listing = lists[run.listing] if isinstance(run.listing, str) else run.listing
        check_run(run := replace(run, head=run.head | texts, listing=listing))
    except MALFORMED:
        return None
    return WholeRun(name, content, lists, run)
