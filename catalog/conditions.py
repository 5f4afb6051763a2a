"""A user's SQL condition on a source's rows and their figures."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import duckdb

from lossbook.catalog.publish import OFFLINE
from lossbook.catalog.queries import lock_down
from lossbook.store.errors import InputError

# Every row decides the types, an object is never taken for a map, and no order of day and month is guessed.
LOAD = """
    CREATE TABLE source_row AS FROM read_json(
        ?, format = 'newline_delimited', sample_size = -1, maximum_object_size = ?, map_inference_threshold = -1,
        field_appearance_threshold = 0, dateformat = 'iso', timestampformat = 'iso'
    )
"""
NUMBER, META = "_lossbook_row", "_lossbook_meta"
TEXT_HINT = "\nOne cell that is no number makes its column text. In TRY_CAST(column AS DOUBLE) such cells are NULL."
WHOLE = r"(0|[1-9]\d*)"  # 007 is text
NUMERIC = {"HUGEINT": rf"(-?{WHOLE})?", "DOUBLE": rf"(-?({WHOLE}(\.\d*)?|\.\d+)([eE][-+]?\d+)?)?"}


def check_condition(condition: str) -> None:
    try:
        duckdb.SQLExpression(condition)
    except duckdb.Error as error:
        raise InputError(f"--where is not one SQL condition: {error}\nWrite it as in \"domain = 'code'\".") from None


def rows_where(
    condition: str, rows: Iterable[Mapping[str, Any]], figures: Mapping[str, Any], *, is_typed: bool
) -> list[int]:
    """The numbers of the rows that meet it. `figures` are arrays, with NaN for NULL, and `document` among them.

    Unless the source `is_typed`, as a CSV file is not, a column with nothing but numbers is taken as numbers.
    """
    import pyarrow as pa

    names: dict[str, bool] = {}  # only the columns that it may name are loaded, which spares most of the text
    with_meta = _mentions(condition, "meta")
    with tempfile.TemporaryDirectory(prefix="lossbook-") as folder:
        file, longest = Path(folder, "rows.jsonl"), 1 << 24
        with file.open("w") as lines:
            for number, row in enumerate(rows):
                names |= {name: _mentions(condition, name) for name in row.keys() - names.keys()}
                used = {name: value for name, value in row.items() if names[name]}
                used |= {META: json.dumps(row)} if with_meta else {}
                longest = max(longest, lines.write(json.dumps(used | {NUMBER: number}) + "\n"))
        _refuse_alike(sorted(name for name in names if names[name]))
        with duckdb.connect(config=OFFLINE | {"temp_directory": folder}) as connection:
            try:
                connection.execute(LOAD, [str(file), longest])
                _retype(connection, is_typed=is_typed)
                if with_meta and "meta" not in map(str.lower, names):  # as in `document_nll`
                    connection.execute(f"ALTER TABLE source_row RENAME {META} TO meta")
                table = pa.table({name: pa.array(values, from_pandas=True) for name, values in figures.items()})
                connection.from_arrow(table).create("figures")
                lock_down(connection)
                query = (
                    f"SELECT {NUMBER} FROM source_row JOIN figures ON figures.document = {NUMBER} WHERE ({condition}\n)"
                )
                return [number for (number,) in connection.execute("FROM query(?)", [query]).fetchall()]
            except duckdb.Error as error:
                problem = str(error).split("\n\nLINE ")[0].split("\nCandidate bindings")[0].strip()
                problem += TEXT_HINT if "type VARCHAR" in problem else ""
                raise InputError(
                    f"--where: {problem}\nIt can use the source's columns ({', '.join(sorted(names)[:50])}) and the "
                    f"figures ({', '.join(figures)}), and read nothing else."
                ) from None


def _mentions(condition: str, name: str) -> bool:
    """As a word, which is not a whole string such as the 'lang' of `meta ->> 'lang'`."""
    word = re.escape(name.replace('"', '""'))
    return bool(name and re.search(rf"(?<!\w)(?!(?<='){word}'){word}(?!\w)", condition, re.IGNORECASE))


def _refuse_alike(names: list[str]) -> None:
    """SQL ignores case, and would take whichever came first."""
    for name, other in itertools.combinations(names, 2):
        if name.lower() == other.lower():
            raise InputError(f"--where cannot tell the columns {name} and {other} apart. Write (meta ->> '{other}').")


def _retype(connection: duckdb.DuckDBPyConnection, *, is_typed: bool) -> None:
    for name, kind, *_ in connection.execute("DESCRIBE source_row").fetchall():
        column = '"' + name.replace('"', '""') + '"'
        if kind == "JSON":  # its values are of several types; as text they can be compared with a string
            connection.execute(f"ALTER TABLE source_row ALTER {column} TYPE VARCHAR USING {column} ->> '$'")
        for numeric, pattern in NUMERIC.items() if kind == "VARCHAR" and not is_typed else ():
            query = f"SELECT bool_and(regexp_full_match({column}, ?)) FROM source_row"
            if connection.execute(query, [pattern]).fetchall()[0][0]:
                connection.execute(f"ALTER TABLE source_row ALTER {column} TYPE {numeric} USING nullif({column}, '')")
                break
