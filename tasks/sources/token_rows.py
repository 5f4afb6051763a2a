"""The documents of a token file or a tokenized dataset, whatever its format."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lossbook.store.errors import InputError
from lossbook.store.formatting import counted
from lossbook.tasks.formats.tables import list_rows
from lossbook.tasks.formats.token_arrays import Array, arrays_of
from lossbook.tasks.formats.token_columns import LISTS, MASKS, Findings, TokenRow, documents_in, is_needed
from lossbook.tasks.formats.token_layout import IDS, Shard, plain_name
from lossbook.tasks.formats.token_reader import array_rows
from lossbook.tasks.sources.arrow_rows import CELL_ERRORS, batches
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Row, Tally, bad_row
from lossbook.tasks.sources.rows import file_rows, files_of, streamed_rows
from lossbook.tasks.sources.tokenized import TokenFile, described

Values = Iterator[tuple[str, dict[str, Any]]]  # each row's place, for messages, and its columns


@dataclass(frozen=True)
class TokenReader:
    """Reads a token file, and keeps what it met on the way."""

    file: TokenFile
    size: int | None = None  # of the vocabulary
    token_dtype: str | None = None
    reading: Reading = field(default_factory=Reading)
    found: Findings = field(default_factory=Findings)
    tally: Tally = field(default_factory=Tally)

    def arrays(self, shard: Shard) -> dict[str, Array]:
        return arrays_of(shard, self.size, self.token_dtype)

    def rows(self, *, by_document: bool = False, ids_only: bool = False) -> Iterator[TokenRow]:
        """Documents without their padding. One stream comes in fragments, unless `by_document` asks for its index.

        With `ids_only`, rows stay packed and have no labels.
        """
        in_fragments, continues = self.file.is_flat and not by_document, False
        for where, values in self._values(by_document):
            if ids_only:
                self.found.unused.update(
                    (name, None) for name in MASKS if isinstance(values.get(name), np.ndarray | list)
                )
                values = {name: values[name] for name in (IDS, "attention_mask") if name in values}
            try:
                rows = documents_in(values, where, self.found)
            except ValueError as problem:
                bad_row(where, str(problem), self.reading, self.tally)
                continue
            if ids_only and len(rows) > 1:
                rows = [TokenRow(np.concatenate([row.ids for row in rows]))]
            for row in rows:
                require_known(row.ids, self.size, where)
                yield replace(row, continues=True) if continues else row
                continues = in_fragments

    @property
    def columns(self) -> dict[str, list[str]]:
        """Which columns gave what, so far. A bare array has none."""
        used = list(self.found.used)
        indexes = {".csv.gz" if one.index.suffix == ".gz" else ".idx" for one in self.file.shards if one.index}
        bounds = [name for name in used if name != IDS and name not in MASKS] + sorted(indexes)
        roles = {"ids": [self.file.column], "mask": [name for name in used if name in MASKS], "documents": bounds}
        is_bare = self.file.shards and not (roles["mask"] or bounds)
        return {} if is_bare else {role: names for role, names in roles.items() if names}

    @property
    def notes(self) -> list[str]:
        counts, masks, shards = self.found.counts, ", ".join(self.columns.get("mask", ())), self.file.shards
        unused = [name for name in self.found.unused if name not in self.found.used]
        notes = {
            f"read {len(shards):,} token files, in the order of their names.": len(shards) > 1,
            f"only the tokens marked by {masks} count towards a loss.": masks,
            counted(counts["packed"], "packed {row was|rows were} split into ")
            + counted(counts["unpacked"], "{document|documents}."): counts["packed"],
            counted(counts["empty"], "{row has|rows have} no ids."): counts["empty"],
            counted(counts["padded"], "{row ends|rows end} in a run of one id, which is kept. ")
            + "If it is padding, add an attention_mask.": counts["padded"] and not self.file.is_flat,
            f"read as token ids, without the columns {', '.join(unused)}.": unused,
            "the ids have a type of their own, so --token-dtype was not used.": self._overrules_dtype,
        }
        return [note for note, applies in notes.items() if applies]

    @property
    def _overrules_dtype(self) -> bool:
        first = self.file.shards[:1] if self.token_dtype else ()
        widths = [np.dtype(self.arrays(shard)[IDS].entry.dtype).itemsize for shard in first]
        return bool(self.token_dtype) and widths != [np.dtype(self.token_dtype).itemsize]

    def _values(self, by_document: bool) -> Values:
        if not self.file.shards:
            yield from _table_values(self.file.source, self.file.column, self.reading, self.tally)
        for shard in self.file.shards:
            name, unit = shard.path.name, "document" if self.file.is_flat else "row"
            for number, values in enumerate(array_rows(shard, self.arrays(shard), by_document=by_document), 1):
                yield name if self.file.is_flat and not by_document else f"{name}, {unit} {number}", values


def read_token_rows(path: Path) -> Iterator[TokenRow]:
    """The rows of one file that states its ids' type, such as a calibration set."""
    return TokenReader(described(Source(digest="", name=path.name, files=(path,), labels=(path.name,)))).rows()


def require_known(ids: np.ndarray[Any, Any], size: int | None, where: str) -> None:
    if len(ids) and not 0 <= (low := ids.min()) <= (high := ids.max()) < (size or 1 << 31):
        if low < 0:
            raise InputError(f"{where} holds the id {low}. If that is padding, mark it with an attention_mask.")
        limit = f"the tokenizer has {size:,} ids" if size else "no tokenizer has so many"
        raise InputError(
            f"{where} holds the id {high}, and {limit}. "
            "Use the tokenizer that wrote it; for bare ids, check their width (--token-dtype)."
        )


def _table_values(source: Source, ids: str, reading: Reading, tally: Tally) -> Values:
    yield from (_row_values(row, ids) for row in streamed_rows(source, reading, tally))
    for file in files_of(source):
        if file.kind in ("parquet", "arrow"):
            yield from _arrow_values(file.path, file.label, file.kind, ids)
        elif file.kind in ("text", "tokens"):
            raise InputError(f"{file.label} is not a table with {ids}, as the others are. Leave it out with a glob.")
        else:
            yield from (_row_values(row, ids) for row in file_rows(file, reading, tally))


def _row_values(row: Row, ids: str) -> tuple[str, dict[str, Any]]:
    named = zip(_known_as(tuple(row.values), ids), row.values.values(), strict=True)
    return row.where, {name: _parsed(name, value) for name, value in named}


@functools.lru_cache(64)
def _known_as(columns: tuple[str, ...], ids: str) -> list[str]:
    """The columns, with those that have a meaning under their usual spelling."""
    plain = [IDS if column == ids else plain_name(column) for column in columns]
    return [new if is_needed(new) and plain.count(new) == 1 else old for old, new in zip(columns, plain, strict=True)]


def _arrow_values(path: Path, label: str, kind: str, ids: str) -> Values:
    """Lists of numbers go to numpy a batch at a time, and never become Python's."""
    number = 0
    for batch in batches(path, label, kind):
        try:
            named = zip(_known_as(tuple(batch.schema.names), ids), batch.columns, strict=True)
            columns = {name: _cells(name, column) for name, column in named}
        except CELL_ERRORS as error:
            raise InputError(f"{label} has a cell that cannot be read ({error}). Write it again.") from None
        for row in zip(*columns.values(), strict=True):
            number += 1
            yield f"{label}, row {number}", dict(zip(columns, row, strict=True))


def _cells(name: str, column: pa.Array) -> list[Any]:
    if not is_needed(name):
        return [None] * len(column)
    item = getattr(column.type, "value_type", None) if pa.types.is_nested(column.type) else None
    if item is not None and pa.types.is_primitive(item) and not column.null_count and not column.flatten().null_count:
        return list_rows(column)
    return [_parsed(name, value) for value in column.to_pylist()]


def _parsed(name: str, value: Any) -> Any:
    """CSV and fastparquet hold a list as its JSON."""
    if isinstance(value, str) and is_needed(name):
        try:
            return json.loads(value or "null")
        except (ValueError, RecursionError):
            # Numpy's way to print a list must not pass for a class label.
            return [value] if name in LISTS and value.startswith("[") else value
    return value
