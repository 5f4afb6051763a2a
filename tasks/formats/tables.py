"""Parquet objects, written in bounded memory and digested by their values rather than their bytes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from blake3 import blake3
from numpy.typing import NDArray

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of

ROW_GROUP_BYTES = 8 << 20
ROWS_AT_ONCE = 4096
# No query reads these kinds. Like this they are smaller, and written in two thirds of the time.
_WHOLE = {"use_dictionary": False, "write_statistics": False, "write_batch_size": 1 << 14}
_BY_BYTE = dict.fromkeys(("ids.list.element", "sizes.list.element"), "BYTE_STREAM_SPLIT")
BULKY: dict[str, dict[str, Any]] = {"text": _WHOLE, "tokens": _WHOLE | {"column_encoding": _BY_BYTE}}


class TableWriter:
    """Collects rows for one object. The digest does not depend on how they were split into calls."""

    def __init__(self, store: Store, kind: str, schema: pa.Schema, path: Path) -> None:
        self._store, self._kind, self._schema, self._path = store, kind, schema, path
        options = {"use_dictionary": _repetitive(schema)} | BULKY.get(kind, {})
        self._file = pq.ParquetWriter(path, schema, compression="zstd", use_compliant_nested_type=True, **options)
        self._hashers: defaultdict[str, blake3] = defaultdict(blake3)
        self._rows: list[Mapping[str, Any]] = []
        self._tables: list[pa.Table] = []
        self._held = 0
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="lossbook-write")  # starts at the first full row group
        self._writing: Future[None] | None = None
        self.rows = 0

    def append(self, **row: Any) -> None:
        """Add one row. Columns left out are null."""
        self._rows.append(row)
        self.rows += 1
        if len(self._rows) >= ROWS_AT_ONCE:
            self._take_rows()

    def extend(self, columns: Mapping[str, Any]) -> None:
        """Add rows given as whole columns."""
        self._take_rows()
        table = pa.Table.from_pydict(columns, self._schema)
        self.rows += len(table)
        self._take(table)

    def finish(self, *, count: int | None = None, covering: object = None) -> Stored:
        """Put the object in the store. `covering` is whatever else its digest must stand for."""
        self._take_rows()
        self._wait()
        if self._tables:
            self._file.write_table(pa.concat_tables(self._tables))
        self.close()
        columns = {name: hasher.hexdigest() for name, hasher in self._hashers.items()}
        digest = digest_of([self._kind, columns, covering])
        return self._store.put(self._path, self._kind, digest=digest, count=self.rows if count is None else count)

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()

    def _take_rows(self) -> None:
        if self._rows:
            self._take(pa.Table.from_pylist(self._rows, self._schema))
            self._rows = []

    def _take(self, table: pa.Table) -> None:
        for name in table.column_names:
            for chunk in table[name].chunks:
                self._hash(name, chunk)
        self._tables.append(table)
        self._held += table.nbytes
        if self._held >= ROW_GROUP_BYTES:
            self._wait()
            self._writing = self._writer.submit(self._file.write_table, pa.concat_tables(self._tables))
            self._tables, self._held = [], 0

    def _wait(self) -> None:
        """One row group is written while the next is collected."""
        if self._writing:
            self._writing.result()

    def _hash(self, name: str, array: pa.Array) -> None:
        nulls = numbers(array.is_null()) if array.null_count else np.zeros(len(array), np.bool_)
        self._hashers[f"{name}.null"].update(nulls.view(np.uint8).data)
        array = array.drop_null()
        if pa.types.is_list(array.type):
            self._hashers[f"{name}.length"].update(numbers(array.value_lengths()).astype("<i8").tobytes())
            self._hash(f"{name}.item", array.flatten())
        elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
            lengths = numbers(pc.binary_length(array)).astype("<i8")
            self._hashers[f"{name}.length"].update(lengths.tobytes())
            self._hashers[name].update(_text_bytes(array))
        else:
            self._hashers[name].update(numbers(array).view(np.uint8).data)


def _repetitive(schema: pa.Schema) -> list[str]:
    """The columns that a dictionary may shorten. On floats and positions it takes half the time, and adds bytes."""
    found = []
    for field in schema:
        listed = pa.types.is_list(field.type)
        if not pa.types.is_floating(field.type.value_type if listed else field.type) and field.name != "position":
            found.append(f"{field.name}.list.element" if listed else field.name)
    return found


def _text_bytes(array: pa.Array) -> bytes:
    """All the strings, joined. They lie that way in the array's last buffer."""
    if not len(array):
        return b""
    _, offsets, text = array.buffers()
    ends = np.frombuffer(
        offsets, np.int64 if pa.types.is_large_string(array.type) else np.int32, array.offset + len(array) + 1
    )
    return bytes(memoryview(text or b"")[ends[array.offset] : ends[-1]])


@contextlib.contextmanager
def table_writer(store: Store, kind: str, schema: pa.Schema) -> Iterator[TableWriter]:
    with store.temporary(".parquet") as path:
        writer = TableWriter(store, kind, schema, path)
        try:
            yield writer
        finally:
            with contextlib.suppress(OSError):  # the error that matters, such as a full disk, is already on its way
                writer.close()


def put_table(
    store: Store, kind: str, schema: pa.Schema, columns: Mapping[str, Any], *, count: int | None = None
) -> Stored:
    with table_writer(store, kind, schema) as writer:
        writer.extend(columns)
        return writer.finish(count=count)


def read_table(store: Store, artifact: Stored, columns: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(store.path(artifact)) as file:
        return file.read(columns, use_threads=False)


def read_batches(store: Store, artifact: Stored, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(store.path(artifact)) as file:
        for group in range(file.num_row_groups):
            yield from file.read_row_group(group, columns, use_threads=False).to_batches(ROWS_AT_ONCE)


def table_rows(store: Store, artifact: Stored, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    for batch in read_batches(store, artifact, columns):
        yield from batch.to_pylist()


def numbers(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return values


def list_column(rows: Sequence[NDArray[Any]], item: pa.DataType) -> pa.ListArray:
    offsets = np.concatenate([[0], np.cumsum([len(row) for row in rows])]).astype(np.int32)
    values = pa.array(np.concatenate(rows), item) if rows else pa.array([], item)
    return pa.ListArray.from_arrays(offsets, values)


def list_rows(column: pa.Array | pa.ChunkedArray) -> list[NDArray[Any]]:
    """The inverse of `list_column`. A null list comes back empty."""
    if not len(column):
        return []
    ends = np.cumsum(numbers(pc.list_value_length(column).fill_null(0)))
    return np.split(numbers(pc.list_flatten(column)), ends[:-1])
