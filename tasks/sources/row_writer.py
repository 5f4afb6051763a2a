"""Writing a choice of a source's rows to a new file, whole and in order."""

import contextlib
import csv
import itertools
import json
import pickle
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lossbook.store.errors import InputError
from lossbook.store.exports import check_target, replacing
from lossbook.tasks.sources.arrow_rows import BATCH_ROWS, batches, parquet_schema
from lossbook.tasks.sources.documents import as_json, with_documents
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Row, Tally
from lossbook.tasks.sources.rows import file_rows, files_of, hub_rows

EXTENSIONS = (".jsonl", ".json", ".parquet", ".csv", ".tsv")
# What a spreadsheet would run, in quotes or not. A signed number is only a number.
FORMULA = re.compile(r"(?!\s*[-+][\d.,]+(?:[eE][-+]?\d+)?\s*\Z)\s*[-+=@＝＋－＠]")


def document_values(
    source: Source, reading: Reading, is_document: Callable[[Row], bool] | None, limit: int
) -> Iterator[dict[str, Any]]:
    """The columns of each row that `write_rows` numbers, as JSON data."""
    return (as_json(row.values) for rows in _documents(source, reading, is_document, limit) for row in rows)


def _documents(
    source: Source, reading: Reading, is_document: Callable[[Row], bool] | None, limit: int | None
) -> list[Iterator[Row]]:
    """For each file, to be read in order. No row is read after the first `limit` documents."""
    count = 0

    def documents(rows: Iterator[Row], label: str, is_text: bool = False) -> Iterator[Row]:
        nonlocal count
        if is_document:
            rows = filter(is_document, rows)
        elif not is_text:
            rows = (row for row, _ in with_documents(rows, label, reading, Tally()))
        for row in itertools.islice(rows, None if limit is None else limit - count):
            count += 1
            yield row

    if source.hub:
        return [documents(hub_rows(source, reading, Tally()), source.name)]
    files = files_of(source)
    return [
        documents(file_rows(path, label, kind, reading, Tally()), label, kind == "text") for path, label, kind in files
    ]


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

    The documents are the rows with text, unless `is_document` says which they are.
    """
    check_target(out, EXTENSIONS, inputs=source.files)
    numbers, count, extension = itertools.count(), 0, out.suffix.lower()
    binary: set[str] = set()

    def kept(rows: Iterator[Row]) -> Iterator[Row]:
        nonlocal count
        for row in rows:
            if keep(next(numbers)):
                count += 1
                if extension != ".parquet" and not row.line:
                    binary.update(name for name, value in row.values.items() if _is_binary(value))
                yield row

    files, parts = list(files_of(source)), list(map(kept, _documents(source, reading, is_document, limit)))
    rows = itertools.chain(*parts)
    with replacing(out) as temporary:
        if extension in (".jsonl", ".json"):
            _write_json(rows, temporary, as_array=extension == ".json")
        elif extension != ".parquet":
            if escaped := _write_csv(rows, temporary, "," if extension == ".csv" else "\t"):
                note(
                    f"{out.name}: {escaped:,} cells now start with an apostrophe, or a spreadsheet would run them as "
                    "formulas. For the exact text, write .jsonl or .parquet."
                )
        elif (schema := _shared_schema(files)) is not None:
            _copy_parquet(files, parts, schema, temporary)
        else:
            _write_parquet(rows, temporary, source.name)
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
    lines = (row.line or json.dumps(as_json(row.values), ensure_ascii=False) for row in rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        if as_array:
            file.write("[")
            file.writelines(f"{',' if number else ''}\n{line}" for number, line in enumerate(lines))
            file.write("\n]\n")
        else:
            file.writelines(line + "\n" for line in lines)


@contextlib.contextmanager
def _twice(rows: Iterable[Row], folder: Path) -> Iterator[Callable[[], Iterator[list[dict[str, Any]]]]]:
    """Batches that can be gone through again, from a private file: a table's columns are known only at the end."""
    with tempfile.TemporaryFile(dir=folder) as file:
        values, count = (row.values for row in rows), 0
        while batch := list(itertools.islice(values, BATCH_ROWS)):
            pickle.dump(batch, file)
            count += 1

        def again() -> Iterator[list[dict[str, Any]]]:
            file.seek(0)
            return (pickle.load(file) for _ in range(count))

        yield again


def _write_csv(rows: Iterable[Row], path: Path, separator: str) -> int:
    """Returns how many cells had to be escaped."""
    escaped = 0

    def cell(value: Any) -> str | None:
        nonlocal escaped
        text = value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if text and FORMULA.match(text):
            escaped += 1
            return f"'{text}"
        return text

    with _twice(rows, path.parent) as again, path.open("w", encoding="utf-8", newline="") as file:
        names = list(dict.fromkeys(name for batch in again() for values in batch for name in values)) or ["text"]
        # Quoted throughout, or a row of empty cells would read back as a blank line.
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(map(cell, names))
        for batch in again():
            writer.writerows([cell(values.get(name)) for name in names] for values in map(as_json, batch))
    return escaped


def _write_parquet(rows: Iterable[Row], path: Path, name: str) -> None:
    with _twice(rows, path.parent) as again:
        try:
            schema = pa.schema([])
            for batch in again():
                schema = pa.unify_schemas([schema, pa.schema(pa.array(batch).type)], promote_options="permissive")
            with pq.ParquetWriter(path, schema if schema.names else pa.schema([("text", pa.string())])) as writer:
                for batch in again():
                    writer.write_table(pa.Table.from_pylist(batch, schema))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
            raise InputError(f"The rows of {name} fit no parquet schema ({error}). Write a .jsonl file.") from None


def _shared_schema(files: list[tuple[Path, str, str]]) -> Any:
    """The one schema of a source that is all parquet; else None."""
    if not files or any(kind != "parquet" for _, _, kind in files):
        return None
    first, *others = (parquet_schema(path, label) for path, label, _ in files)
    return first if all(first.equals(other) for other in others) else None


def _copy_parquet(files: list[tuple[Path, str, str]], parts: list[Iterator[Row]], schema: Any, path: Path) -> None:
    """Rows are taken from the source's own batches, so that no value passes through Python and changes."""
    with pq.ParquetWriter(path, schema) as writer:
        for (file, label, kind), rows in zip(files, parts, strict=True):
            row, done = next(rows, None), 0
            for batch in batches(file, label, kind):
                offsets = []
                while row and row.index is not None and row.index < done + batch.num_rows:
                    offsets.append(row.index - done)
                    row = next(rows, None)
                if offsets:
                    writer.write_batch(batch.take(offsets))
                done += batch.num_rows
