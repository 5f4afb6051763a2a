"""Writing a choice of a source's rows to a new file, whole and in order."""

import csv
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lossbook.store.exports import check_target, replacing
from lossbook.tasks.sources.documents import as_json, document_rows
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Row
from lossbook.tasks.sources.row_tables import schema_of, write_parquet

EXTENSIONS = (".jsonl", ".json", ".parquet", ".csv", ".tsv")
# What a spreadsheet would run, in quotes or not. A signed number is only a number.
FORMULA = re.compile(r"(?!\s*[-+][\d.,]+(?:[eE][-+]?\d+)?\s*\Z)\s*[-+=@＝＋－＠]")


def write_rows(
    source: Source,
    reading: Reading,
    keep: Callable[[int], bool],
    out: Path,
    is_document: Callable[[Row], bool] | None = None,
    note: Callable[[str], None] = warnings.warn,
    limit: int | None = None,
) -> int:
    """Write the rows whose document number passes `keep`, in the format of `out`'s extension, and count them.

    A table has the columns of all the documents, kept or not, so for a table the source is read twice.
    """
    check_target(out, EXTENSIONS, inputs=source.files)
    count, extension = 0, out.suffix.lower()
    binary: set[str] = set()

    def documents() -> Iterator[Row]:
        return itertools.islice(document_rows(source, reading, is_document), limit)

    def kept() -> Iterator[Row]:
        nonlocal count
        for number, row in enumerate(documents()):
            if keep(number):
                count += 1
                if extension != ".parquet" and not row.line:
                    binary.update(name for name, value in row.values.items() if _is_binary(value))
                yield row

    with replacing(out) as temporary:
        if extension == ".parquet":
            schema, _ = schema_of(documents())
            write_parquet(kept(), schema, temporary)
        elif extension in (".jsonl", ".json"):
            _write_json(kept(), temporary, as_array=extension == ".json")
        else:
            names = list(dict.fromkeys(name for row in documents() for name in row.columns))
            if escaped := _write_csv(kept(), names, temporary, "," if extension == ".csv" else "\t"):
                note(
                    f"{out.name}: {escaped:,} cells now start with an apostrophe, or a spreadsheet would run them as "
                    "formulas. For the exact text, write .jsonl or .parquet."
                )
    if binary:
        note(
            f"{out.name} has only the size of the binary cells in {', '.join(sorted(binary))}. Write .parquet for them."
        )
    return count


def _is_binary(value: Any) -> bool:
    """Whether it holds bytes that are no text, such as an image."""
    if isinstance(value, dict | list | tuple):
        return any(map(_is_binary, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes) and as_json(value).encode() != value


def _write_json(rows: Iterable[Row], path: Path, *, as_array: bool) -> None:
    lines = (
        row.line if row.line and not row.partition else json.dumps(as_json(row.columns), ensure_ascii=False)
        for row in rows
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        if as_array:
            file.write("[")
            file.writelines(f"{',' if number else ''}\n{line}" for number, line in enumerate(lines))
            file.write("\n]\n")
        else:
            file.writelines(line + "\n" for line in lines)


def _write_csv(rows: Iterable[Row], names: list[str], path: Path, separator: str) -> int:
    """Returns how many cells had to be escaped."""
    escaped = 0

    def cell(value: Any) -> str | None:
        nonlocal escaped
        text = value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if text and FORMULA.match(text):
            escaped += 1
            return f"'{text}"
        return text

    with path.open("w", encoding="utf-8", newline="") as file:
        # Quoted throughout, or a row of empty cells would read back as a blank line.
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(map(cell, names))
        for row in rows:
            values = as_json(row.columns)
            writer.writerow([cell(values.get(name)) for name in names])
    return escaped
