"""A source's rows, streamed. To add a format, name its extension in `formats` and its reader in `_format_rows`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.sources.csv_rows import csv_rows
from lossbook.tasks.sources.formats import format_of
from lossbook.tasks.sources.hub import download
from lossbook.tasks.sources.hub_data import split_files, stream
from lossbook.tasks.sources.json_rows import json_rows
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import MAX_ROW_CHARACTERS, TOO_LONG, Reading, Row, Tally
from lossbook.tasks.sources.plain_text import text_pieces


@dataclass(frozen=True)
class DataFile:
    path: Path
    label: str  # its name in messages
    kind: str
    partition: dict[str, Any]


def read_rows(source: Source, reading: Reading, tally: Tally) -> Iterator[Row]:
    """Nothing is read ahead of the consumer but a buffer. A plain text file is one row, {"text": ...}."""
    yield from streamed_rows(source, reading, tally)
    for file in files_of(source):
        yield from file_rows(file, reading, tally)


def files_of(source: Source) -> Iterator[DataFile]:
    """A file on the Hub is downloaded when its turn comes. A split that is streamed has none."""
    if source.provide:
        source.provide()
    if source.hub:
        names = split_files(source.hub)
        labels = [f"{source.name} ({Path(name).name})" for name in names]
        paths: Iterable[Path] = (download(source.hub.repo, name) for name in names)
    else:
        labels, remote = list(source.labels or map(str, source.files)), source.hub_files
        paths = (download(remote.repo, name) for name in remote.names) if remote else source.files
    for path, label, partition in zip(paths, labels, source.partitions or [()] * len(labels), strict=True):
        try:
            kind = format_of(path)
        except OSError as error:
            raise InputError(f"{label} cannot be read: {error.strerror}. Check the file.") from None
        yield DataFile(path, label, kind, dict(partition))


def file_rows(file: DataFile, reading: Reading, tally: Tally) -> Iterator[Row]:
    rows = _format_rows(file.path, file.label, file.kind, reading, tally)
    return _in_partition(rows, file.partition) if file.partition else rows


def _in_partition(rows: Iterator[Row], partition: dict[str, Any]) -> Iterator[Row]:
    for row in rows:
        row.partition = partition
        yield row


def _format_rows(path: Path, label: str, kind: str, reading: Reading, tally: Tally) -> Iterator[Row]:
    if kind in ("jsonl", "json"):
        return json_rows(path, label, reading, tally, by_line=kind == "jsonl")
    if kind in ("csv", "tsv"):
        return csv_rows(path, label, reading, tally, usual="," if kind == "csv" else "\t")
    if kind in ("parquet", "arrow"):
        from lossbook.tasks.sources.arrow_rows import arrow_rows  # only these formats pay for importing pyarrow

        return arrow_rows(path, label, reading, tally, kind=kind)
    if kind == "tokens":
        raise InputError(f"{label} holds tokens, not text. Give it alone, or turn it into text with `lossbook decode`.")
    return _text_row(path, label, reading, tally)


def streamed_rows(source: Source, reading: Reading, tally: Tally) -> Iterator[Row]:
    if source.hub and not split_files(source.hub):
        yield from stream(source.hub, source.name, reading, tally)


def _text_row(path: Path, label: str, reading: Reading, tally: Tally) -> Iterator[Row]:
    pieces, size = [], 0
    for piece, more in text_pieces(path, label, reading, tally):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_ROW_CHARACTERS:
            raise InputError(f"{label}: here the whole file is one row, and {TOO_LONG}. Split the file.")
        if not more:
            yield Row(values={"text": "".join(pieces)}, where=label)
