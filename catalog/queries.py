"""Reading the catalog."""

import contextlib
import glob
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from lossbook.catalog import objects
from lossbook.catalog.gaps import gaps
from lossbook.catalog.publish import OFFLINE, build_privately, hide_progress, is_ours, publish
from lossbook.catalog.schema import CATALOG, quoted
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import READ_ONLY, Store
from lossbook.store.migrations import readable
from lossbook.store.pins import gc_paused
from lossbook.store.runs import new_run_id

Connection = duckdb.DuckDBPyConnection
ATTEMPTS = 5
ROWS_AT_ONCE = 4096
WRITING_WORDS = re.compile(r"(?<![a-z_])(copy|attach|export)(?![a-z_])", re.IGNORECASE | re.ASCII)


def connect(store: Store, *, catch_up: bool = True) -> Connection:
    """A snapshot of the catalog, attached read-only to a database in memory.

    Opening the file directly would give a process that already holds an older catalog that same old one again.
    """
    store = readable(store)
    try:
        return _published(store, catch_up=catch_up)
    except OSError as error:
        if error.errno not in READ_ONLY:
            raise
    # The store is read-only, and its catalog will not do. The open file outlives its name.
    with tempfile.TemporaryDirectory(prefix="lossbook-") as folder:
        build_privately(store, file := Path(folder, "private.duckdb"))
        return _attached(file)


def _published(store: Store, *, catch_up: bool) -> Connection:
    if catch_up or not is_ours(store):
        publish(store.require())
    for attempt in range(ATTEMPTS):
        try:
            return _attached(store.root / CATALOG)
        except duckdb.Error as error:
            problem = error
            # Someone holds the file open for writing, or has damaged it. A new file is free of both.
            publish(store.create(), replace=True, rebuild=attempt > 0)
    raise LossbookError(f"Cannot open {store.root / CATALOG}: {problem}. Close the program that writes to it.")


def _attached(file: Path) -> Connection:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(scratch())
        connection.execute(f"ATTACH {quoted(file)} AS lossbook (READ_ONLY); USE lossbook")
        on_failure.pop_all()
    return connection


def connect_checked(store: Store, query: str | None = None) -> Connection:
    """`connect` for a reader of the views over objects: those that `query` names, or all. None of them is damaged."""
    store, kinds = readable(store), objects.kinds_read_by(query)
    objects.set_damaged_aside(store, kinds)
    connection = connect(store)
    objects.warn_of_losses(store, connection, kinds)
    return connection


def select(
    connection: Connection, query: str, parameters: Sequence[object] | dict[str, str] = ()
) -> list[dict[str, Any]]:
    cursor = connection.execute(query, parameters) if parameters else connection.execute(query)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in decoded_rows(cursor)]


def decoded_rows(cursor: Connection) -> Iterator[list[Any]]:
    """A query's rows, with JSON columns as Python values."""
    is_json = [str(column[1]) == "JSON" for column in cursor.description]
    while rows := cursor.fetchmany(ROWS_AT_ONCE):
        for row in rows:
            yield [
                json.loads(value) if encoded and value is not None else value
                for encoded, value in zip(is_json, row, strict=True)
            ]


@contextlib.contextmanager
def users_rows(store: Store, query: str) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
    """The column names and rows of a user's query, which can read the store and nothing else, and change nothing."""
    roots = {one.root.as_posix() + "/" for one in (store, readable(store))}
    with gc_paused(store.root), connect_checked(store, query) as connection:
        notes = list(gaps(store, connection, query))
        # DuckDB checks a view's file pattern as it is written, with the path's own brackets and stars escaped.
        lock_down(connection, *roots, *map(glob.escape, roots))
        try:
            cursor = _only_reading(connection, query)
            for note in notes:
                objects.log.warning(note)
            yield [column[0] for column in cursor.description], decoded_rows(cursor)
        except duckdb.Error as error:
            raise _explained(error, query) from None


def _only_reading(connection: Connection, query: str) -> Connection:
    """A read-only database still allows COPY and ATTACH, even inside a WITH."""
    kinds = [statement.type.name for statement in connection.extract_statements(query)]
    if kinds == ["SELECT"]:
        return connection.execute("FROM query(?)", [query])
    if kinds != ["MULTI"]:
        raise InputError(
            "`lossbook sql` runs one SELECT, and cannot change anything. For other statements, such as EXPLAIN or "
            "COPY, use lossbook.connect() or DuckDB itself."
        )
    # A PIVOT that finds its own columns, which query() refuses. As a subquery it can only be a SELECT, but DuckDB runs
    # its WITH once more by itself to find them.
    if word := WRITING_WORDS.search(query):
        raise InputError(
            f"`lossbook sql` cannot change anything, so a plain PIVOT cannot say {word[0]!r}, even in a name. "
            "List its columns, as in ON dataset IN ('a', 'b'), or use lossbook.connect()."
        )
    text = query.encode()  # the tokenizer counts bytes
    ends = [start for start, kind in duckdb.tokenize(query) if kind.name == "operator" and text[start] == ord(";")]
    return connection.execute(f"FROM (\n{text[: min(ends, default=None)].decode()}\n)")


def scratch() -> Connection:
    """An empty database in memory, which loads no extension, and spills to the temporary folder."""
    spill = Path(tempfile.gettempdir()) / f"lossbook-{new_run_id()}"
    connection = duckdb.connect(config=OFFLINE | {"temp_directory": str(spill)})
    hide_progress(connection)
    return connection


def lock_down(connection: Connection, *folders: str, files: Sequence[str] = ()) -> None:
    """From here on it reads no file but these, and those in the folders. Users' SQL must also go through `query(?)`."""
    paths = [spelling for file in files for spelling in (file, glob.escape(file))]
    hide_progress(connection)
    connection.execute(
        f"SET allowed_directories = [{', '.join(map(quoted, folders))}];"
        f"SET allowed_paths = [{', '.join(map(quoted, paths))}];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )


def _explained(error: duckdb.Error, query: str) -> LossbookError:
    message = str(error).split("\n\nLINE 1: FROM query(")[0].strip()
    if isinstance(error, duckdb.PermissionException):
        return InputError(
            f"{message}\n`lossbook sql` reads only the store. To join other files, use lossbook.connect()."
        )
    if "/objects/" in message:
        return LossbookError(f"{message}\nA file of the store seems damaged. Run `lossbook verify`.")
    if isinstance(error, duckdb.InvalidInputException):  # as our macros raise, with remedies of their own
        return InputError(message.removeprefix("Invalid Input Error: "))
    if isinstance(error, duckdb.BinderException) and re.search(r'(?i)\b(\w+_by|paired)\(\s*("|\w+\s*[,)])', query):
        message += "\nA macro takes its column, names or ids in single quotes, as in perplexity_by('domain')."
    return InputError(f"{message}\n`lossbook sql` with no query lists the views and their columns.")
