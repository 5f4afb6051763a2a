"""A user's metric: the mean of a SQL expression over the scored tokens. It is a step, and reads only stored values."""

import contextlib
import glob
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from lossbook.catalog.breakdowns import VALUE_OF_COLUMN, pointers
from lossbook.catalog.conditions import identifier, mentions, retype
from lossbook.catalog.queries import Connection, lock_down, scratch, select
from lossbook.catalog.schema import quoted
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step

TOKEN_COLUMNS = {
    **dict.fromkeys(("document", "position", "window_index", "context"), "BIGINT"),
    **{"token_id": "INTEGER", "token": "VARCHAR", "nll": "FLOAT", "entropy": "FLOAT", "top_correct": "BOOLEAN"},
}
KL_COLUMNS = {"kl": "FLOAT", "same_top": "BOOLEAN", "delta_p": "FLOAT"}
NOT_NUMBERS = ("VARCHAR", "JSON", "BLOB", "STRUCT", "MAP", "DATE", "TIME", "INTERVAL", "UUID", "ENUM")
MAX_LISTED = 50  # columns
SUMS = """
    sum(n)::BIGINT AS tokens, sum(v) / nullif(sum(n), 0) AS mean, count(nullif(n, 0)) AS units,
    sum(n::DOUBLE * n) AS unit_nn, sum(n * v) AS unit_nv, sum(v * v) AS unit_vv
"""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where windows start, which gives each token its `context`, and whether the documents' columns are all text."""

    is_rolling: bool
    length: int
    stride: int
    is_csv: bool


def check_syntax(name: str, expression: str) -> None:
    try:
        duckdb.SQLExpression(expression)
    except duckdb.Error as error:
        raise InputError(
            f"The metric {name} is not one SQL expression: {error}\nWrite it as in: CASE WHEN position > 9 THEN nll END"
        ) from None


def uses_kl(expression: str) -> bool:
    without_strings = re.sub(r"'[^']*'", "''", expression)
    return any(mentions(without_strings, name) for name in KL_COLUMNS)


def check_columns(expression: str, documents: Path | None, *, has_kl: bool, is_csv: bool) -> None:
    """On no tokens, so before there are any. `documents` is a table with their other columns as `meta`."""
    columns = TOKEN_COLUMNS | (KL_COLUMNS if has_kl else {})
    with scratch() as connection:
        connection.execute(f"CREATE TABLE tokens ({', '.join(map(' '.join, columns.items()))})")
        known = _add_documents(connection, expression, documents, is_csv)
        lock_down(connection)
        with _explained(known, has_kl):
            described = select(connection, "DESCRIBE FROM query(?)", [_values(expression)])
    if (kind := described[-1]["column_type"]).startswith(NOT_NUMBERS) or kind.endswith("]") or len(described) != 2:
        raise InputError(f"It gives {kind}, which has no mean. Make it a number, or a condition.")


@step(version=1, libraries=("duckdb",))
def measure(
    store: Store,
    *,
    tokens: Stored,
    kl: Stored | None,
    sums: Stored,
    windows: Stored,
    layout: Layout,
    expression: str,
    by: str | None,
) -> Output:
    """The facts have the mean and the sums behind its interval, for the whole and for each value of the column `by`."""
    files = [str(store.path(one)) for one in (tokens, windows, *filter(None, [kl]))]
    with scratch() as connection:
        _add_tokens(connection, layout, *files)
        known = _add_documents(connection, expression, store.path(sums), layout.is_csv)
        if by is not None:
            query = f"CREATE TABLE groups AS SELECT document AS unit, {VALUE_OF_COLUMN} AS by_value FROM metas"
            connection.execute(query, pointers(by))
        lock_down(connection, files=files)
        with _explained(known, kl is not None):
            connection.execute(
                "CREATE TABLE units AS SELECT unit, count(value::DOUBLE) AS n, sum(value::DOUBLE) AS v "
                "FROM query(?) GROUP BY unit ORDER BY unit",
                [_values(expression)],
            )
        if select(connection, "FROM units WHERE NOT abs(v) < 1e150 LIMIT 1"):
            raise InputError("It is infinite or NaN for some tokens. Make it NULL there, as with nullif(x, 0).")
        (facts,) = select(connection, f"SELECT {SUMS} FROM units")
        if by is not None:
            grouped = f"SELECT by_value, {SUMS} FROM groups LEFT JOIN units USING (unit) GROUP BY ALL ORDER BY by_value"
            facts["by"] = [row | {"tokens": row["tokens"] or 0} for row in select(connection, grouped)]
    with store.temporary(".json") as file:
        file.write_text(json.dumps(facts))
        return Output(store.put(file, "metric"), facts=facts)


def _values(expression: str) -> str:
    unit = "coalesce(tokens.document, tokens.window_index)"
    return f"SELECT {unit} AS unit, ({expression}\n) AS value FROM tokens LEFT JOIN source_row USING (document)"


def _add_tokens(connection: Connection, layout: Layout, tokens: str, windows: str, kl: str | None = None) -> None:
    """As the views `token_nll` and `token_kl` have them."""

    def read(file: str, more: str = "") -> str:
        return f"read_parquet({quoted(glob.escape(file))}, hive_partitioning = false{more})"

    table, length, stride = f"(FROM {read(tokens)})", layout.length, layout.stride
    if kl:
        table = f"(FROM {table} POSITIONAL JOIN (SELECT {', '.join(KL_COLUMNS)} FROM {read(kl)}))"
    if layout.is_rolling:  # a document's last window starts early
        starts = f"""
            SELECT row_number() OVER (ORDER BY file_row_number) - 1 AS window_index, start
            FROM {read(windows, ", file_row_number = true")} WHERE tokens > 0
        """
        view = (
            f"SELECT * EXCLUDE (start), position - start AS context FROM {table} JOIN ({starts}) USING (window_index)"
        )
    else:
        context = f"if(position < {length}, position, (position - {length}) % {stride} + {length - stride})"
        view = f"SELECT *, {context} AS context FROM {table}"
    connection.execute(f"CREATE VIEW tokens AS {view}")


def _add_documents(connection: Connection, expression: str, file: Path | None, is_csv: bool) -> list[str]:
    """The table `source_row`, with `meta` and those columns that the expression may use. Return the names of all."""
    connection.execute("CREATE TABLE metas (document BIGINT, meta JSON)")
    if file:
        import pyarrow.parquet as pq

        metas = connection.from_arrow(pq.read_table(file, columns=["meta"], partitioning=None))
        metas.project("row_number() OVER () - 1, meta").insert_into("metas")
    found = connection.execute("SELECT json_group_structure(meta) FROM metas WHERE meta IS NOT NULL").fetchall()[0][0]
    structure: dict[str, Any] = json.loads(found or "{}")
    used = {name: kind for name, kind in structure.items() if mentions(expression, name) and name.lower() != "document"}
    spellings = Counter(name.lower() for name in used)
    if alike := [name for name in used if spellings[name.lower()] > 1]:
        raise InputError(f"SQL cannot tell the columns {' and '.join(alike)} apart. Write (meta ->> '{alike[0]}').")
    # Unsigned, a difference would overflow.
    types = json.dumps(used).replace('"UBIGINT"', '"HUGEINT"').replace('"NULL"', '"VARCHAR"')
    columns = ["document"] if "meta" in spellings else ["document", "meta"]
    columns += [f"from_json(meta, {quoted(types)}).{identifier(name)} AS {identifier(name)}" for name in used]
    connection.execute(f"CREATE TABLE source_row AS SELECT {', '.join(columns)} FROM metas")
    for name, kind in used.items():
        if kind in ("VARCHAR", "JSON"):
            retype(connection, name, kind, is_csv=is_csv)
    return sorted(structure)


@contextlib.contextmanager
def _explained(document_columns: list[str], has_kl: bool) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        own = ", ".join([*TOKEN_COLUMNS, *KL_COLUMNS] if has_kl else TOKEN_COLUMNS)
        theirs = ", ".join(document_columns[:MAX_LISTED]) or "none here; the windows of a stream have no document"
        own += "" if has_kl else "; in a comparison also kl, same_top and delta_p"
        raise InputError(
            f"It can use a token's columns ({own}) and its document's ({theirs}), and read nothing else. "
            f"DuckDB says:\n{error}"
        ) from None
