"""A source's documents: the text of each row, with the other columns beside it."""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.sources.fields import (
    choose_field,
    find_field,
    folded,
    is_usual_name,
    listing,
    rival_of,
    trainer_columns,
    without,
)
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import MAX_NESTING, Reading, Row, Tally, bad_row
from lossbook.tasks.sources.plain_text import text_pieces
from lossbook.tasks.sources.rows import file_rows, files_of, read_rows, streamed_rows

SAMPLE_ROWS = 100  # looked at to choose the text column, where the first row does not settle it


@dataclass(kw_only=True, slots=True)
class Document:
    text: str
    meta: dict[str, Any]  # the other columns, as JSON data
    more: bool = False  # the next item continues this document: a large text file comes in pieces


def read_documents(source: Source, reading: Reading, tally: Tally) -> Iterator[Document]:
    """Null text is counted in the tally and gives no document; an empty string is a document."""
    for _, document in with_documents(streamed_rows(source, reading, tally), source.name, reading, tally):
        yield document
    for file in files_of(source):
        if file.kind == "text":
            for piece, more in text_pieces(file.path, file.label, reading, tally):
                yield Document(text=piece, meta=file.partition, more=more)
        else:
            for _, document in with_documents(file_rows(file, reading, tally), file.label, reading, tally):
                if file.kind in ("csv", "tsv") and not document.text:  # a table cannot tell null from an empty string
                    tally.count("{row has|rows have} an empty text cell, which is an empty document")
                yield document


def document_rows(source: Source, reading: Reading, is_document: Callable[[Row], bool] | None = None) -> Iterator[Row]:
    """The row of each document. The documents are the rows with text, unless `is_document` says which they are."""
    tally = Tally()
    if is_document:
        yield from filter(is_document, read_rows(source, reading, tally))
        return
    yield from (row for row, _ in with_documents(streamed_rows(source, reading, tally), source.name, reading, tally))
    for file in files_of(source):
        rows = file_rows(file, reading, tally)
        if file.kind != "text":
            rows = (row for row, _ in with_documents(rows, file.label, reading, tally))
        yield from rows


def with_documents(rows: Iterator[Row], label: str, reading: Reading, tally: Tally) -> Iterator[tuple[Row, Document]]:
    """Those rows of one file that are documents, each with its document."""
    sample = []
    for row in itertools.islice(rows, SAMPLE_ROWS):
        sample.append(row)
        if find_field(row.values, reading.field or "text"):
            break
    if not sample:
        return
    field = choose_field([row.values for row in sample], reading.field, label)
    inferred = field != (reading.field or "text")
    if not reading.field and (earlier := {folded(name) for name in tally.columns.get("text", ())} - {folded(field)}):
        raise InputError(
            f"{label} has its text in {field!r}, and the file before it in {min(earlier)!r}, so one of them may be "
            "a manifest and no data. Leave that out with a glob, or give the files separately."
        )
    columns = None
    for row in itertools.chain(sample, rows):
        if inferred and (rival := rival_of(row.values, field)):
            raise InputError(f"{row.where}: there is text in {rival[:60]!r} as well as {field!r}. Choose with --field.")
        found = find_field(row.values, field)
        if found is None:
            bad_row(row.where, f"the row has no column {field!r}", reading, tally)
            continue
        trail, text = found
        if row.values.keys() != columns:
            columns = row.values.keys()
            _record_columns(list(columns), field if "." in field else str(trail[0]), reading, tally)
        if isinstance(text, bytes):  # older parquet writers do not mark their strings
            try:
                text = text.decode(reading.encoding or "utf-8")
            except (ValueError, LookupError):
                bad_row(row.where, f"{field!r} is not {reading.encoding or 'UTF-8'} (see --encoding)", reading, tally)
                continue
        if isinstance(text, str):
            others = row.with_partition(without(row.values, trail))
            yield row, Document(text=text, meta=as_json(others) if others else {})
        elif text is None or (isinstance(text, float) and math.isnan(text)):  # pandas spells null as NaN
            tally.null += 1
        else:
            held = {"dict": "an object", "list": "a list"}.get(type(text).__name__) or str(text)[:40]
            bad_row(row.where, f"{field!r} holds {held}, not text (--field chooses the column)", reading, tally)


def _record_columns(columns: list[str], chosen: str, reading: Reading, tally: Tally) -> None:
    tally.use("text", chosen)
    if reading.field:
        return
    if unused := trainer_columns(columns):
        tally.note(f"Only the column {chosen!r} is read, and not {listing(unused)}; --protocol responses reads those.")
    elif folded(chosen) != "text" and (len(columns) > 1 or not is_usual_name(chosen)):
        tally.note(f"The text is the column {chosen[:60]!r}; --field chooses another.")


def as_json(value: Any, depth: int = 0) -> Any:
    """`value` as strict JSON data: times in ISO form, NaN as null, infinity as "inf", bytes as text or their number."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if depth > MAX_NESTING:
        return None
    if isinstance(value, dict):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"<{len(value)} bytes>"
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
