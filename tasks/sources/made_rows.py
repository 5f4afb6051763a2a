"""The rows that a transform yields, written to parquet as they come, and digested by their values.

A column's type is the one that holds all its rows. When a later row needs a wider one, as a string does after nulls,
the rows so far are written again. A column of dicts that Arrow would change, by giving all the same keys, is JSON.
"""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from blake3 import blake3

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.tasks.sources.options import MAX_NESTING, TOO_DEEP

MAX_BATCH_ROWS = 2048
BATCH_BYTES = 4 << 20
GROUP_BYTES = 8 << 20
SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)
REMEDY = "Give each column one type, such as str, int, float, or lists or dicts of those."


class _UnfitError(Exception):
    """What is wrong with the rows."""


def store_rows(store: Store, rows: Iterable[Any], name: str, place: Callable[[], str]) -> tuple[Stored, pa.Schema]:
    """`name` is the transform's, and `place` says where it is in its source."""
    with contextlib.ExitStack() as stack:
        file, count, size, copies = None, 0, 16, _copies(rows, place)
        try:
            while held := list(itertools.islice(copies, size)):
                file, taken = _added(store, stack, file, held, count)
                count, size = (
                    count + len(held),
                    max(1, min(MAX_BATCH_ROWS, 2 * size, BATCH_BYTES * size // (taken + 1))),
                )
        except _UnfitError as error:
            raise InputError(f"The transform {name} {error}") from None
        if file is None:
            raise InputError(f"The transform {name} yielded no rows. Check its conditions and its source.")
        file.close()
        return store.put(file.path, "source", digest=file.digest(), count=count), file.schema


def _copies(rows: Iterable[Any], place: Callable[[], str]) -> Iterator[dict[str, Any]]:
    """The function may go on to change what it has yielded."""
    columns = None
    for row in rows:
        if type(row) is dict:
            copy = row.copy()
            for value in row.values():
                if type(value) not in SCALARS:
                    copy = _copy(row)
                    break
        elif isinstance(row, Mapping):
            copy = _copy(row)
        else:
            raise _UnfitError(f'yielded a {type(row).__name__} {place()}. Yield dicts, such as {{"text": ...}}.')
        if copy.keys() != columns:
            if columns is not None:
                raise _UnfitError(
                    f"yielded the columns {list(copy)} {place()}, and before that {list(columns)}. "
                    "Give every row the same columns, with None for what it lacks."
                )
            if not copy or not all(isinstance(key, str) for key in copy):
                raise _UnfitError(f"yielded the columns {list(copy)} {place()}. Name each column with a string.")
            columns = copy.keys()
        yield copy


def _copy(value: Any, depth: int = 0) -> Any:
    if type(value) in SCALARS:
        return value
    if depth >= MAX_NESTING:
        raise _UnfitError(f"yielded what cannot be stored: {TOO_DEEP}. Flatten it.")
    if isinstance(value, Mapping):
        return {key: _copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if SCALARS.issuperset(map(type, value)) else [_copy(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        raise _UnfitError("yielded a set, whose order differs from run to run. Yield sorted(...) of it.")
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")  # it would become a number
    return _copy(value.tolist(), depth + 1) if hasattr(value, "tolist") and not is_time else value


class _File:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path, self.schema = path, schema
        self._writer = pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False)
        self._hashers: defaultdict[tuple[str, ...], blake3] = defaultdict(blake3)
        self._held: list[pa.RecordBatch] = []
        self._bytes = 0

    def add(self, batch: pa.RecordBatch) -> None:
        columns = [_cast(batch[field.name], field) for field in self.schema]
        for name, column in zip(self.schema.names, columns, strict=True):
            self._hash((name,), column)
        self._held.append(pa.record_batch(columns, schema=self.schema))
        self._bytes += batch.nbytes + batch.num_rows
        if self._bytes >= GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):  # the error that matters is already on its way
            self._writer.close()

    def digest(self) -> str:
        """It does not depend on how the rows were split into batches."""
        hashes = sorted((place, hasher.hexdigest()) for place, hasher in self._hashers.items())
        return digest_of(["rows", [(field.name, str(field.type)) for field in self.schema], hashes])

    def _flush(self) -> None:
        if self._held:
            self._writer.write_table(pa.Table.from_batches(self._held))
        self._held, self._bytes = [], 0

    def _hash(self, place: tuple[str, ...], array: pa.Array) -> None:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        self._hashers[*place, "null"].update(_bytes_of(array.is_null().cast(pa.uint8())))
        kind, array = array.type, array.drop_null() if array.null_count else array
        if not len(array):
            return
        if pa.types.is_struct(kind):
            for field, child in zip(kind, array.flatten(), strict=True):
                self._hash((*place, "field", field.name), child)
        elif pa.types.is_list(kind):
            self._hashers[*place, "length"].update(_bytes_of(array.value_lengths()))
            self._hash((*place, "item"), array.flatten())
        elif kind in (pa.string(), pa.binary()):
            self._hashers[*place, "length"].update(_bytes_of(pc.binary_length(array)))
            _, offsets, content = array.buffers()
            ends = memoryview(offsets).cast("B")[4 * array.offset : 4 * (array.offset + len(array) + 1)].cast("i")
            self._hashers[place].update(memoryview(content or b"").cast("B")[ends[0] : ends[-1]])
        else:
            self._hashers[place].update(_bytes_of(array.cast(pa.uint8()) if kind == pa.bool_() else array))


def _bytes_of(array: pa.Array) -> memoryview:
    width = array.type.byte_width
    return memoryview(array.buffers()[1] or b"").cast("B")[array.offset * width : (array.offset + len(array)) * width]


def _added(
    store: Store, stack: contextlib.ExitStack, file: _File | None, rows: list[dict[str, Any]], before: int
) -> tuple[_File, int]:
    """The file that now has these rows too, and their bytes."""
    names = file.schema.names if file else list(rows[0])
    batch = pa.record_batch([_column(name, [row[name] for row in rows], before) for name in names], names=names)
    schema = batch.schema
    if file and schema != file.schema:
        schema = pa.schema([(one.name, _widened(one, batch[one.name], before)) for one in file.schema])
    try:
        if file is None or schema != file.schema:
            old, file = file, _File(stack.enter_context(store.temporary(".parquet")), schema)
            stack.callback(file.abandon)
            if old:
                _move(old, file)
        file.add(batch)
    except pa.ArrowException as error:
        raise _UnfitError(f"yielded rows that parquet cannot hold: {error}. {REMEDY}") from None
    return file, batch.nbytes


def _move(old: _File, new: _File) -> None:
    old.close()
    with pq.ParquetFile(old.path, arrow_extensions_enabled=True) as written:
        for group in range(written.num_row_groups):
            for batch in written.read_row_group(group, use_threads=False).to_batches():
                new.add(batch)
    old.path.unlink()


def _column(name: str, values: list[Any], before: int) -> pa.Array:
    with contextlib.suppress(*UNFIT):
        return _array(values)
    # The first row with which the column stops having a type.
    good, bad = 0, len(values)
    while bad - good > 1:
        try:
            _array(values[: (middle := (good + bad) // 2)])
        except UNFIT:
            bad = middle
        else:
            good = middle
    earlier = sorted({type(one).__name__ for one in values[:good] if one is not None})
    raise _UnfitError(
        f"yielded {ascii(values[good])[:80]} ({type(values[good]).__name__}) as {name!r} in its row {before + bad:,}, "
        f"which Arrow cannot hold{f' in a column of {earlier[0]}' if earlier else ''}. {REMEDY}"
    )


def _array(values: list[Any]) -> pa.Array:
    if float in (kinds := set(map(type, values))):  # pandas spells null as NaN, in a column of any type
        kinds = set(map(type, values := [None if one != one else one for one in values]))
    if datetime in kinds and len({one.tzinfo is None for one in values if type(one) is datetime}) > 1:
        raise TypeError  # Arrow would drop the zone, or make one up
    if _holds_dict(values, kinds):
        with contextlib.suppress(*UNFIT):
            array = pa.array(values)
            if "struct<>" not in str(array.type) and repr(array.to_pylist()) == repr(values):
                return array
        return _as_json(values)
    array, cells = pa.array(values), values
    while list in kinds:
        kinds = set(map(type, cells := [item for cell in cells if cell for item in cell]))
    if len(kinds - {type(None)}) > 1 and not kinds <= {int, float, type(None)}:
        raise TypeError  # Arrow would make 1.0 of True, bytes of text, and a date of a time
    if isinstance(array, pa.ChunkedArray):
        raise OverflowError
    return array


def _holds_dict(values: list[Any], kinds: set[type]) -> bool:
    while list in kinds and dict not in kinds:
        values = [item for value in values if type(value) is list for item in value]
        kinds = set(map(type, values))
    return dict in kinds


def _as_json(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else json.dumps(value, ensure_ascii=False) for value in values], pa.json_())


def _widened(field: pa.Field, column: pa.Array, before: int) -> pa.DataType:
    if (kind := _common(field.type, column.type)) is not None:
        return kind
    if any("struct<" in str(kind) or kind == pa.json_() for kind in (field.type, column.type)):
        return pa.json_()
    row = before + 1 + column.is_valid().index(True).as_py()
    raise _UnfitError(f"yielded {column.type} as {field.name!r} in its row {row:,}, and {field.type} before. {REMEDY}")


def _common(one: pa.DataType, other: pa.DataType, *, is_exact: bool = False) -> pa.DataType | None:
    if one == other or pa.null() in (one, other):
        return other if one == pa.null() else one
    if pa.types.is_list(one) and pa.types.is_list(other):
        item = _common(one.value_type, other.value_type, is_exact=is_exact)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(one) and pa.types.is_struct(other) and one.names == other.names:
        kinds = [_common(left.type, right.type, is_exact=True) for left, right in zip(one, other, strict=True)]
        return None if any(kind is None for kind in kinds) else pa.struct(zip(one.names, kinds, strict=True))
    if pa.types.is_decimal(one) and pa.types.is_decimal(other):
        return pa.decimal128(38, max(one.scale, other.scale))
    return pa.float64() if {one, other} == {pa.int64(), pa.float64()} and not is_exact else None


def _cast(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == field.type:
        return column
    if field.type != pa.json_():
        return column.cast(field.type)
    try:
        return _as_json(column.to_pylist())
    except UNFIT as error:
        raise _UnfitError(f"yielded dicts of several shapes as {field.name!r}, and {error}. {REMEDY}") from None
