"""Rows as Arrow tables. A column that has a type in its file keeps it, and its values never pass through Python."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lossbook.store.errors import InputError
from lossbook.tasks.sources.arrow_rows import BATCH_ROWS
from lossbook.tasks.sources.documents import as_json
from lossbook.tasks.sources.options import Row

NO_ONE_TYPE = (pa.ArrowException, OverflowError, TypeError)


def schema_of(rows: Iterable[Row], wanted: Callable[[str], bool] = lambda _: True) -> tuple[pa.Schema, dict[str, str]]:
    """The schema that holds every row, and for each column with no type in its file whether it is "csv" or "json".

    A column of mixed types is JSON, and one that is not `wanted` is null.
    """
    fields: dict[str, pa.Field] = {}
    untyped: dict[str, str] = {}
    in_all: set[str] | None = None
    metadata = None
    for group in _groups(rows):
        own = pa.schema([]) if group[0].batch is None else group[0].batch.schema
        metadata = metadata or own.metadata
        names = dict.fromkeys(name for row in group for name in row.columns)
        for name in names:
            if not wanted(name):
                field = pa.field(name, pa.null())
            elif name in own.names:
                field = own.field(name)
            else:
                field = pa.field(name, _type_of([row.columns.get(name) for row in group]))
                untyped.setdefault(name, "csv" if group[0].is_csv else "json")
            fields[name] = _unified(fields[name], field) if name in fields else field
        in_all = set(names) if in_all is None else in_all & names.keys()
    for name, field in fields.items():
        if "struct<>" in str(field.type):  # parquet has no struct without fields
            fields[name] = pa.field(name, pa.json_())
        elif name not in (in_all or ()):
            fields[name] = field.with_nullable(True)
    return pa.schema(fields.values(), metadata), untyped


def write_parquet(rows: Iterable[Row], schema: pa.Schema, path: Path) -> int:
    count = 0
    try:
        with pq.ParquetWriter(path, schema) as writer:
            for group in _groups(rows):
                writer.write_table(pa.table([_column(group, field) for field in schema], schema=schema))
                count += len(group)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"The rows fit no one schema ({error}). Give each column one type.") from None
    return count


def stage(rows: Callable[[], Iterator[Row]], path: Path, wanted: Callable[[str], bool]) -> tuple[int, dict[str, str]]:
    """Write the `wanted` columns to a parquet file for a query. Returns the number of rows, and the untyped columns.

    As in `document_nll`, all the columns are also in `meta`, unless one has that name.
    """
    schema, untyped = schema_of(rows(), wanted)
    staged = rows()
    if wanted("meta") and "meta" not in map(str.lower, schema.names):
        schema = schema.append(pa.field("meta", pa.json_()))
        staged = (replace(row, values=row.values | {"meta": row.columns}) for row in staged)
    return write_parquet(staged, schema, path), untyped


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """The rows of a group come from one batch, or from none."""
    for _, run in itertools.groupby(rows, lambda row: (id(row.batch), row.is_csv)):
        while group := list(itertools.islice(run, BATCH_ROWS)):
            yield group


def _type_of(values: list[Any]) -> pa.DataType:
    with contextlib.suppress(*NO_ONE_TYPE):
        if not {bool, float} <= set(map(type, values)):  # Arrow would make 1.0 of True
            return pa.array(values).type
    return pa.json_()


def _unified(one: pa.Field, other: pa.Field) -> pa.Field:
    try:
        return pa.unify_schemas([pa.schema([one]), pa.schema([other])], promote_options="permissive").field(0)
    except NO_ONE_TYPE:
        return pa.field(one.name, pa.json_())


def _column(group: list[Row], field: pa.Field) -> pa.Array:
    if field.type == pa.null():
        return pa.nulls(len(group))
    batch = group[0].batch
    if batch is not None and field.name in batch.schema.names and batch[field.name].type == field.type:
        return pa.concat_arrays([batch[field.name].slice(row.index, 1) for row in group])
    values = [row.columns.get(field.name) for row in group]
    if field.type == pa.json_():
        values = [None if value is None else json.dumps(as_json(value), ensure_ascii=False) for value in values]
    return pa.array(values, field.type)
