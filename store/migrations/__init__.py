"""The one migration, from formats 1 and 2 to format 3. No code outside this folder knows that they existed.

It runs before a store is used, and again when `merge` or `pull` has brought older files. Each of its steps can be
repeated, and the number in `store.json` is raised last, so after a kill the next command finishes it.

Every command imports this module, so the others are imported only when there is something to migrate.
"""

import atexit
import contextlib
import functools
import json
import logging
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from lossbook.store import journal
from lossbook.store.folder import DAMAGED, FORMAT, Store, leave_mark
from lossbook.store.records import Record, parse_record, retired_mark

UNFINISHED_FORMAT = 2

log = logging.getLogger("lossbook")


def migrate(store: Store, *, again: bool = False) -> Store:
    """In place, if it can be written to. `again` also finds older files that were copied in by hand."""
    if store.exists and (again or store.format < FORMAT) and store.is_writable:
        with _locked(store):
            if store.format < FORMAT:
                log.info(f"Bringing the store {store.root} to format {FORMAT}.")
            if again or store.format < FORMAT:
                _finish(store, store.root, [])
    return store


def readable(store: Store) -> Store:
    """The store in today's format: itself, or if it is read-only, a copy that lasts as long as this process."""
    if not store.exists or migrate(store).format == FORMAT:
        return store
    return _private_copy(store, frozenset(journal.names(store, "runs")))


def needs_migration(contents: Iterable[bytes], records: Iterable[Record], objects: Collection[str]) -> bool:
    """Of the records and runs that are about to be added, and of new `objects` for any of these `records`."""
    from lossbook.store.migrations.faults import lacks_kl_sums

    completes = any(lacks_kl_sums(record) and record.pieces[0].file in objects for record in records)
    return completes or any(json.loads(content).get("format") != FORMAT for content in contents)


@contextlib.contextmanager
def importing(store: Store, *sources: Store) -> Iterator[None]:
    """Within the block, records and runs of any format may be added."""
    with _locked(store):
        _set_format(store, UNFINISHED_FORMAT)
        yield
        _finish(store, store.root, list(sources))


def add_record(store: Store, name: str, content: bytes) -> None:
    """From another store. One that may be wrong serves no hit until the migration has looked at it."""
    from lossbook.store.migrations.faults import is_suspect

    if is_suspect(parse_record(name, content)):
        leave_mark(retired_mark(store, name))
    journal.add(store, name, content)


def _locked(store: Store) -> contextlib.AbstractContextManager[None]:
    """With the catalog's lock, so that nobody publishes half of the work."""
    return store.create().lock("catalog", waiting_for="the store's catalog or its format", keep=True)


def _finish(store: Store, place: Path, sources: list[Store]) -> None:
    from lossbook.store.migrations.rewrite import rewrite

    _set_format(store, UNFINISHED_FORMAT)
    for name in ("catalog.duckdb", "catalog.duckdb.wal"):  # it has the rows of the files that are about to go
        (store.root / name).unlink(missing_ok=True)
    rewrite(store, place, sources)
    _set_format(store, FORMAT)


def _set_format(store: Store, number: int) -> None:
    if store.format != number:
        store.write("store.json", json.dumps({"format": number}).encode())


@functools.cache
def _private_copy(store: Store, runs: frozenset[str]) -> Store:
    """Of its records and runs. The objects are linked, but for the one kind that the migration adds to."""
    copy = Store(Path(tempfile.mkdtemp(prefix="lossbook-")).resolve()).create()
    atexit.register(shutil.rmtree, copy.root, ignore_errors=True)
    for name in ("runs", "records", "objects/kl_sums"):
        for file in (store.root / name).rglob("*.*"):
            (target := copy.root / file.relative_to(store.root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    for folder in [*store.root.glob("objects/*"), *store.root.glob(DAMAGED)]:
        if not (link := copy.root / folder.relative_to(store.root)).exists():
            link.symlink_to(folder)
    _finish(copy, store.root, [])
    return copy
