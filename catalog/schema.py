"""The catalog's SQL files, with the store's place filled in."""

import functools
import re
from pathlib import Path

import duckdb

from lossbook.store.folder import Store
from lossbook.store.keys import digest_of

CATALOG = "catalog.duckdb"
_FOLDER = Path(__file__).parent


def script(name: str) -> str:
    return (_FOLDER / name).read_text()


def _view_scripts() -> list[str]:
    return [path.read_text() for path in sorted((_FOLDER / "views").glob("*.sql"))]


def view_statements() -> list[str]:
    return [statement for text in _view_scripts() for statement in re.split(r";\s*\n", text)]


@functools.cache
def schema_digest() -> str:
    """Changes with any file that decides its rows, so that a catalog written by another release is rebuilt."""
    names = ("entries.py", "places.py", "experiments.py", "meanings.toml")
    files = [*sorted(_FOLDER.glob("*.sql")), *(_FOLDER / name for name in names)]
    return digest_of([[path.read_text() for path in files], _view_scripts()])


def quoted(text: object) -> str:
    """A string literal, for the few places where DuckDB takes no parameter."""
    return "'" + str(text).replace("'", "''") + "'"


def create_views(connection: duckdb.DuckDBPyConnection, store: Store, *, in_store: bool) -> None:
    """Unless the catalog is `in_store`, nothing is written there."""
    # A table function takes no subquery, and a relative path follows the client's working folder. But a client that
    # opens the file itself has `<file>.tmp` as its temporary folder, which finds the store even after a move. For one
    # that attaches the file, the place at the time of publishing has to do.
    temporary, own = "current_setting('temp_directory')", f"{CATALOG}.tmp"
    root = (
        f"(CASE WHEN ends_with({temporary}, '/{own}') THEN left({temporary}, -{len(own)}) "
        f"ELSE {quoted(store.root.as_posix() + '/')} END)"
    )

    def expand(found: re.Match[str]) -> str:
        if found[0] == "$store":
            return root
        # The first `*` takes in the empty file under derived/ too: a pattern that matches nothing is an error.
        pattern = rf"regexp_replace({root}, '([\[*?])', '[\1]', 'g') || '*/{found[1]}/*/*.parquet'"
        if found[0].startswith("$files"):
            return pattern
        if not in_store and not any(store.root.glob(f"*/{found[1]}/*/*.parquet")):
            return f"(SELECT *, '' AS filename, 0 AS file_row_number FROM shapes.{found[1]})"
        # The large cardinality makes DuckDB find the wanted file names first, and then open those files only.
        columns = "filename = true, file_row_number = true, hive_partitioning = false"
        return f"read_parquet({pattern}, {columns}, explicit_cardinality = 1000000000)"

    for text in _view_scripts():
        for statement in re.split(r";\s*\n", text):
            connection.execute(re.sub(r"\$(?:objects|files)\((\w+)\)|\$store", expand, statement))
            if in_store and (shape := re.search(r"CREATE TABLE shapes\.(\w+)", statement)):
                with store.temporary() as empty:
                    connection.execute(f"COPY shapes.{shape[1]} TO {quoted(empty)} (FORMAT parquet)")
                    store.install(empty, f"derived/{shape[1]}/00/empty.parquet")
    _add_comments(connection)


def _add_comments(connection: duckdb.DuckDBPyConnection) -> None:
    from lossbook.catalog.meanings import meanings

    statements = []
    for name, column, comment in meanings():
        if column is None:
            subject = f"MACRO TABLE {name.partition('(')[0]}" if "(" in name else f"VIEW {name}"
            statements.append(f"COMMENT ON {subject} IS {quoted(comment)}")
        elif "(" not in name:  # DuckDB has no place for those of a macro's columns
            statements.append(f'COMMENT ON COLUMN {name}."{column}" IS {quoted(comment)}')
    connection.execute(";".join(statements))
