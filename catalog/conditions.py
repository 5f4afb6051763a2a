"""A user's SQL condition on a source's rows and their figures."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb

from lossbook.catalog.publish import OFFLINE
from lossbook.catalog.queries import lock_down
from lossbook.store.errors import InputError

NUMBER = "_lossbook_row"
WHOLE = r"(0|[1-9]\d*)"  # 007 is text
DAY, TIME = r"\d{4}-\d\d-\d\d", r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
# What a column of text is taken for, if all of its cells are so spelled. DuckDB would also make a time of 3:16.
DATES = {
    "DATE": DAY,
    "TIMESTAMP": rf"{DAY}({TIME})?",
    "TIMESTAMPTZ": rf"{DAY}({TIME}(Z|[-+]\d\d(:?\d\d)?)?)?",
}
CELLS = DATES | {
    "BOOLEAN": "(?i)true|false",
    "BIGINT": rf"-?{WHOLE}",
    "HUGEINT": rf"-?{WHOLE}",
    "DOUBLE": rf"(?i)[-+]?(({WHOLE}(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)",
}


def check_condition(condition: str) -> None:
    try:
        duckdb.SQLExpression(condition)
    except duckdb.Error as error:
        raise InputError(f"--where is not one SQL condition: {error}\nWrite it as in \"domain = 'code'\".") from None


def mentions(condition: str, name: str) -> bool:
    """Whether it may use the column, by its name or with all the others. 'lang' in `meta ->> 'lang'` is no name."""
    word = re.escape(name.replace('"', '""'))
    pattern = rf"(?<!\w)((?!(?<='){word}'){word}(?!\w)|columns\s*\(|source_row(?![\w.]))"
    return bool(name and re.search(pattern, condition, re.IGNORECASE))


def rows_where(condition: str, rows: Path, figures: Mapping[str, Any], untyped: Mapping[str, str]) -> list[int]:
    """The numbers of the rows that meet it. `figures` are arrays, with NaN for NULL, and `document` among them.

    `rows` is a parquet file in a scratch folder. `untyped` names its columns that came from "csv" or "json".
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = pq.read_schema(rows).names
    used = sorted(name for name in names if mentions(condition, name))
    _refuse_alike(used)
    columns = ", ".join([*map(identifier, used), f"row_number() OVER () - 1 AS {NUMBER}"])
    with duckdb.connect(config=OFFLINE | {"temp_directory": str(rows.parent / "spill")}) as connection:
        try:
            connection.execute(f"CREATE TABLE source_row AS SELECT {columns} FROM read_parquet(?)", [str(rows)])
            for name, kind, *_ in connection.execute("DESCRIBE source_row").fetchall():
                if kind in ("VARCHAR", "JSON") and name in untyped:
                    retype(connection, name, kind, is_csv=untyped[name] == "csv")
            table = pa.table({name: pa.array(values, from_pandas=True) for name, values in figures.items()})
            connection.from_arrow(table).create("figures")
            lock_down(connection)
            query = f"SELECT {NUMBER} FROM source_row JOIN figures ON figures.document = {NUMBER} WHERE ({condition}\n)"
            return [number for (number,) in connection.execute("FROM query(?)", [query]).fetchall()]
        except duckdb.Error as error:
            raise InputError(
                f"--where can use the source's columns ({', '.join(sorted(names)[:50])}) and the figures "
                f"({', '.join(figures)}), and read nothing else. TRY_CAST(column AS DOUBLE) makes numbers of text. "
                f"DuckDB says:\n{error}"
            ) from None


def _refuse_alike(names: list[str]) -> None:
    """SQL ignores case, and would take whichever came first."""
    for name, other in itertools.combinations(names, 2):
        if name.lower() == other.lower():
            raise InputError(f"--where cannot tell the columns {name} and {other} apart. Write (meta ->> '{other}').")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def retype(connection: duckdb.DuckDBPyConnection, name: str, kind: str, *, is_csv: bool) -> None:
    column = identifier(name)

    def holds(test: str, *arguments: str) -> bool:
        query = f"SELECT bool_and({test}) FROM source_row WHERE {column} IS NOT NULL"
        return bool(connection.execute(query, arguments).fetchall()[0][0])

    def alter(to: str, value: str) -> None:
        connection.execute(f"ALTER TABLE source_row ALTER {column} TYPE {to} USING {value}")

    if kind == "JSON":  # its values are of several types; as text they can be compared with a string
        if not holds(f"json_type({column}) NOT IN ('OBJECT', 'ARRAY')"):
            return
        alter("VARCHAR", f"{column} ->> '$'")
    elif is_csv:
        alter("VARCHAR", f"nullif({column}, '')")
    for to, pattern in (CELLS if is_csv or kind == "JSON" else DATES).items():
        if holds(f"regexp_full_match({column}, ?) AND TRY_CAST({column} AS {to}) IS NOT NULL", pattern):
            alter(to, column)
            return
