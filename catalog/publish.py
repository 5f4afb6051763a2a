"""Bringing `catalog.duckdb` up to date with the store's files.

In DuckDB one open connection blocks every writer. So the catalog is updated in a copy, which is then renamed into
place: an open connection keeps its snapshot, and neither side can fail the other.
"""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import duckdb

from lossbook.catalog.current_rows import settle
from lossbook.catalog.ingest import ingest
from lossbook.catalog.schema import CATALOG, create_views, schema_digest, script
from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.migrations import migrate

STAMP = "derived/published.json"
OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}
# Older clients cannot open the newest storage format. With the default blocks, one new row can add a megabyte.
STORAGE = {"storage_compatibility_version": "v1.0.0", "default_block_size": "16384"}


def hide_progress(connection: duckdb.DuckDBPyConnection) -> None:
    """In a notebook without ipywidgets the bar is off already, and DuckDB refuses to set it."""
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
        connection.execute("SET enable_progress_bar = false")


def is_ours(store: Store) -> bool:
    """Whether the catalog is the file that this release last published here, untouched since."""
    try:
        return bool(json.loads((store.root / STAMP).read_bytes()) == _stamp(store))
    except (FileNotFoundError, ValueError):
        return False


def is_fresh(store: Store) -> bool:
    # A write-ahead log is left by someone's read-write connection, and does not belong to a file that we published.
    return is_ours(store) and not _log(store).exists() and not journal.unpublished(store)


def publish(store: Store, *, replace: bool = False, rebuild: bool = False) -> None:
    """Catch up with the store. `replace` makes a new file even if the old is fresh; `rebuild` ignores the old."""
    migrate(store)
    if not (replace or rebuild) and is_fresh(store):
        return
    with store.lock("catalog", keep=True):
        if not (replace or rebuild) and is_fresh(store):
            return
        pending = journal.unpublished(store)
        try:
            _publish(store, pending if not rebuild and is_ours(store) else None)
        except (duckdb.Error, FileNotFoundError):
            _publish(store, None)  # the old file was damaged, or deleted this instant
        journal.mark_published(store, pending)


def _publish(store: Store, pending: list[str] | None) -> None:
    with store.temporary(".duckdb") as copy:
        copy.touch()  # so that a store that cannot be written says so as an OSError
        _build(store, copy, pending, in_store=True)
        _log(store).unlink(missing_ok=True)
        store.install(copy, CATALOG)
    store.write(STAMP, json.dumps(_stamp(store)).encode())


def build_privately(store: Store, file: Path) -> None:
    """Write an up-to-date catalog to `file`, and nothing to the store."""
    pending = journal.unpublished(store)
    try:
        _build(store, file, pending if is_ours(store) else None, in_store=False)
    except duckdb.Error:
        _build(store, file, None, in_store=False)


def _build(store: Store, file: Path, pending: list[str] | None, *, in_store: bool) -> None:
    """From the published catalog and the `pending` files; with None, from all the files."""
    file.unlink(missing_ok=True)
    if pending is not None:
        shutil.copyfile(store.root / CATALOG, file)
    try:
        with duckdb.connect(file, config=OFFLINE | STORAGE) as connection:
            hide_progress(connection)
            connection.execute("BEGIN")
            if pending is None:
                connection.execute(script("tables.sql"))
                create_views(connection, store, in_store=in_store)
            everything = itertools.chain(journal.names(store, "records"), journal.names(store, "runs"))
            ingest(connection, store, everything if pending is None else pending)
            if connection.execute("FROM internal.entries LIMIT 1").fetchone():
                settle(connection)
            connection.execute("COMMIT; CHECKPOINT")
    finally:
        Path(f"{file}.wal").unlink(missing_ok=True)


def _log(store: Store) -> Path:
    return store.root / f"{CATALOG}.wal"


def _stamp(store: Store) -> list[object]:
    stat = (store.root / CATALOG).stat()
    sizes = []
    with contextlib.suppress(FileNotFoundError):
        sizes = [path.stat().st_size for path in sorted((store.root / "derived").glob("*/00/empty.parquet"))]
    # The place is digested so that the file names no path of this machine.
    return [schema_digest(), digest_of(str(store.root)), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, sizes]
