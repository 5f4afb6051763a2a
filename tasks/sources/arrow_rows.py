"""Parquet and Arrow files, a batch at a time."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lossbook.store.errors import InputError
from lossbook.tasks.sources.options import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, Reading, Row, Tally, bad_row
from lossbook.tasks.sources.text_files import too_long

BATCH_ROWS = 1024
BATCH_BYTES = 8 << 20
# What turning a damaged cell into a Python value raises; bad UTF-8 and bad JSON are both ValueError.
CELL_ERRORS = (ValueError, OverflowError, LookupError, RecursionError, pa.ArrowException)


def arrow_rows(path: Path, label: str, reading: Reading, tally: Tally, *, kind: str) -> Iterator[Row]:
    return batch_rows(batches(path, label, kind), label, reading, tally, kind=kind)


def batch_rows(found: Iterable[Any], label: str, reading: Reading, tally: Tally, *, kind: str) -> Iterator[Row]:
    done = 0
    for batch in found:
        may_be_long = batch.nbytes > MAX_ROW_CHARACTERS
        try:
            rows = None if may_be_long else _values(batch)
        except CELL_ERRORS:
            rows = None
        # Data in memory is an Arrow file, with JSON for the columns that have no Arrow type of their own.
        typed = batch if kind == "parquet" else batch.drop_columns(_json_columns(batch))
        for offset in range(batch.num_rows):
            where = f"{label}, row {done + offset + 1}"
            if may_be_long and batch.slice(offset, 1).nbytes > MAX_ROW_CHARACTERS:
                raise too_long(where)
            try:
                values = rows[offset] if rows else _values(batch.slice(offset, 1))[0]
            except CELL_ERRORS as error:
                bad_row(where, f"a cell cannot be read ({error})", reading, tally)
            else:
                yield Row(values, where, None, False, typed, offset)
        done += batch.num_rows


def batches(path: Path, label: str, kind: str) -> Iterator[Any]:
    """The file's record batches, each checked, since pyarrow trusts the offsets in an Arrow file."""
    with _opened(path, label, kind) as file:
        for batch in _parquet_batches(file, label) if kind == "parquet" else _ipc_batches(file):
            if any(_depth(field.type) >= MAX_NESTING for field in batch.schema):
                raise InputError(f"{label}: {TOO_DEEP}. Flatten its columns.")
            if len(set(batch.schema.names)) < batch.num_columns:
                raise InputError(f"{label} has two columns with one name. Rename one.")
            if kind != "parquet":
                batch.validate(full=True)
            for start in range(0, max(batch.num_rows, 1), BATCH_ROWS):
                yield batch.slice(start, BATCH_ROWS)


def parquet_schema(path: Path, label: str) -> Any:
    with _opened(path, label, "parquet") as file:
        return pq.ParquetFile(file, arrow_extensions_enabled=True).schema_arrow


@contextlib.contextmanager
def _opened(path: Path, label: str, kind: str) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, ValueError, OverflowError, MemoryError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(f"{label} cannot be read as {kind}: {cause}. If it is cut short, copy it again.") from None


def _parquet_batches(file: Any, label: str) -> Iterator[Any]:
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        row_bytes = max(group.total_byte_size // max(group.num_rows, 1), 1)
        if row_bytes > 2 * MAX_ROW_CHARACTERS:  # known from the footer, before anything is unpacked
            raise too_long(f"{label}, row group {number + 1}")
        # A dictionary stores a repeated value once, so in a file that packs this well rows may be far longer.
        # (The columns' own sizes would tell more, but asking for damaged ones aborts the process.)
        if group.total_byte_size > 50 * os.fstat(file.fileno()).st_size:
            row_bytes = max(row_bytes, min(group.total_byte_size, BATCH_BYTES // 8))
        size = max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes))
        yield from parquet.iter_batches(size, row_groups=[number], use_threads=False)


def _ipc_batches(file: Any) -> Iterator[Any]:
    is_stream = file.read(6) != b"ARROW1"  # `datasets` writes the stream format, Feather the file format
    file.seek(0)
    if is_stream:
        yield from pa.ipc.open_stream(file)
    else:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _depth(kind: Any) -> int:
    return max((1 + _depth(kind.field(place).type) for place in range(kind.num_fields)), default=0)


def _values(batch: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    for name in _json_columns(batch):
        for row in rows:
            row[name] = row[name] and json.loads(row[name])
    return rows


def _json_columns(batch: Any) -> list[str]:
    """As fastparquet writes lists and dicts."""
    return [field.name for field in batch.schema if getattr(field.type, "extension_name", None) == "arrow.json"]
