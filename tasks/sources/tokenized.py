"""Whether a source holds token ids rather than text. Planning asks, so a known source costs no heavy import."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.hashing import file_digest
from lossbook.store.keys import digest_of
from lossbook.store.memo import recall, remember
from lossbook.tasks.formats.token_layout import IDS, Shard, plain_name, row_length, shards_of
from lossbook.tasks.sources.formats import BY_EXTENSION, format_of
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Tally

TEXT_COLUMNS = ("text", "messages", "conversations", "conversation", "completion", "response", "output", "chosen")
ARRAY_NAME = re.compile(r"\.(bin|idx|npy|safetensors)\b", re.IGNORECASE)
TABLE_NAME = re.compile("|".join(map(re.escape, BY_EXTENSION)), re.IGNORECASE)
NAMES_IDS = re.compile(r"token|ids$", re.IGNORECASE)  # what other columns of ids are called


@dataclass(frozen=True, kw_only=True)
class TokenFile(Outside):
    """One file's digest is that of its bytes, as is that of a token file that we make, so lineage runs through it."""

    kind: str = "token_file"
    source: Source
    shards: tuple[Shard, ...] = ()  # of arrays; a tokenized dataset has none
    widths: tuple[int | None, ...] = ()  # of each shard's rows; None for one stream
    column: str = IDS  # of a table, which holds the ids

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_flat(self) -> bool:
        return None in self.widths

    @property
    def has_documents(self) -> bool:
        return not self.is_flat or all(shard.index for shard in self.shards)

    @property
    def row_length(self) -> int | None:
        return max(filter(None, self.widths), default=None)


def token_file(source: Source, field: str | None = None) -> TokenFile | None:
    """The source as token ids, or None if it is to be read as text. `field` is the column that the user named."""
    shards = shards_of(source.files)
    column = IDS if holds_arrays(source, shards) else _ids_column(source, field)
    if column is None:
        return None
    if source.columns is not None:  # a transform's rows go by their content
        digest = source.digest if column == IDS else digest_of([source.digest, column])
        return TokenFile(digest=digest, source=source, column=column, stored=source.stored)
    known = {file.path: file.digest for file in source.hashed}
    digests = [{role: known.get(path) or file_digest(path) for role, path in one.files.items()} for one in shards]
    digest = digests[0][IDS] if len(source.files) == 1 else digest_of(["token_file", digests or source.digest])
    return replace(described(source, digest if column == IDS else digest_of([digest, column])), column=column)


def described(source: Source, digest: str = "") -> TokenFile:
    """A source that is taken to hold ids."""
    shards = shards_of(source.files)
    arrays = tuple(shards) if holds_arrays(source, shards) else ()
    widths = tuple(row_length(shard.path) for shard in arrays)
    if None in widths and any(widths):
        flat, rows = (arrays[at].path.name for at in (widths.index(None), widths.index(max(filter(None, widths)))))
        raise InputError(f"In {source.name}, {flat} is one stream of ids and {rows} has rows. Give them separately.")
    return TokenFile(digest=digest, source=source, shards=arrays, widths=widths, hashed=source.hashed)


def holds_arrays(source: Source, shards: Sequence[Shard]) -> bool:
    # Only names that may be an array's are asked for their format, which can mean opening the file.
    named = (shard.path for shard in shards if ARRAY_NAME.search(shard.path.name))
    arrays = [path for path in named if format_of(path) == "tokens"]
    if arrays and len(arrays) < len(shards):
        other = next(shard.path for shard in shards if format_of(shard.path) != "tokens")
        pattern = Path(source.name) / f"*{arrays[0].suffix}" if "*" not in source.name else f"*{arrays[0].suffix}"
        raise InputError(
            f"{source.name} holds token files, such as {arrays[0].name}, and others, such as {other.name}. "
            f"Give one kind, with a glob such as '{pattern}'."
        )
    return bool(arrays)


def _ids_column(source: Source, field: str | None) -> str | None:
    kind = format_of(source.files[0]) if source.files else None
    if kind == "text" or field == IDS:
        return None if kind == "text" else IDS
    named = field if field and NAMES_IDS.search(field) else None
    is_table = not source.hub_files or TABLE_NAME.search(source.hub_files.names[0])
    if (field and not named and not source.files) or not is_table:
        return None
    columns = _columns(source, kind) if source.columns is None else source.columns
    plain = {plain_name(column) for column in columns}
    if IDS not in plain:
        return named if columns.get(named or "") else None
    if field:
        return IDS if plain.isdisjoint(map(plain_name, (field, field.partition(".")[0], *TEXT_COLUMNS))) else None
    if text := next((name for name in TEXT_COLUMNS if name in plain), None):
        raise InputError(
            f"{source.name} has both {IDS} and {text}, and another tokenizer may have made the ids. "
            f"Give --field {IDS} to read the ids and their masks, or --field {text} to tokenize the text."
        )
    return IDS


def _columns(source: Source, kind: str | None) -> dict[str, bool]:
    """Those of the first file, and for each whether it holds lists of integers."""
    subject = ["columns", 2, source.digest]
    columns: dict[str, bool] | None = recall(subject)
    if columns is None:
        # A file's faults are for the real reading to report, with the user's options. Without a network, a Hub
        # dataset that was never looked at here can only be a result in the store.
        with contextlib.nullcontext() if source.hub and source.hub.repo.online else contextlib.suppress(InputError):
            columns = _typed_columns(source, kind) if kind in ("parquet", "arrow") else _first_row_columns(source)
            remember(subject, columns)
    return columns or {}


def _typed_columns(source: Source, kind: str) -> dict[str, bool]:
    from lossbook.tasks.sources.arrow_rows import batches, parquet_schema

    path = source.files[0]
    schemas = (batch.schema for batch in batches(path, path.name, kind))
    return lists_of_integers(parquet_schema(path, path.name) if kind == "parquet" else next(schemas, []))


def lists_of_integers(schema: Any) -> dict[str, bool]:
    import pyarrow as pa

    return {one.name: one.type.num_fields == 1 and pa.types.is_integer(one.type.field(0).type) for one in schema}


def _first_row_columns(source: Source) -> dict[str, bool]:
    from lossbook.tasks.sources.rows import read_rows

    row = next(read_rows(source, Reading(encoding="latin-1", skip_bad=True), Tally()), None)
    cells = row.values.items() if row else ()
    return {name: isinstance(cell, list) and {type(one) for one in cell} == {int} for name, cell in cells}
