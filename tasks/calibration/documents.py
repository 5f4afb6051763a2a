"""A part's documents: a source's rows, with their columns joined, split and trimmed as the recipe says."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.calibration.choices import Splitting
from lossbook.tasks.sources.documents import Document, as_json, read_documents
from lossbook.tasks.sources.fields import ConversationsError, find_field
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Tally, bad_row
from lossbook.tasks.sources.rows import read_rows
from lossbook.tasks.tokenization.chat.documents import read_examples
from lossbook.tasks.tokenization.chunks import whole

PANDAS_INDEX = "__index_level_"  # stored as a column, but none to whoever wrote the file


def part_documents(source: Source, reading: Reading, splitting: Splitting, tally: Tally) -> Iterator[Document]:
    """A large text file stays in pieces unless it must be trimmed. A conversation is a document of JSON."""
    documents: Iterator[Document]
    if splitting.chat:
        documents = (Document(text=one.text, meta={}) for one in read_examples(source, reading, tally))
    elif splitting.columns is not None:
        documents = _joined_columns(source, reading, splitting.columns, tally)
    else:
        documents = _texts(source, reading, tally)
    if splitting.split:
        documents = split_at(documents, splitting.split, keep=splitting.keep_separator)
    if splitting.drop_lines or splitting.strip:
        documents = (Document(text=_trimmed(one.text, splitting), meta={}) for one in whole(documents))
    left = splitting.limit or math.inf
    for document in documents:
        yield document
        if not (left := left - (not document.more)):
            return


def split_at(documents: Iterable[Document], separator: str, *, keep: bool) -> Iterator[Document]:
    """As `str.split` on each whole document, except that a final separator starts no further one."""
    held: list[str] = []
    tail = ""  # may be the start of a separator that ends in the next piece
    for piece in documents:
        *ended, rest = (tail + piece.text).split(separator)
        for text in ended:
            yield Document(text="".join([*held, text, separator if keep else ""]), meta={})
            held = []
        safe = max(0, len(rest) - len(separator) + 1) if piece.more else len(rest)
        held.append(rest[:safe])
        tail = rest[safe:]
        if not piece.more:
            if any(held):
                yield Document(text="".join(held), meta={})
            held = []


def _trimmed(text: str, splitting: Splitting) -> str:
    if count := splitting.drop_lines:
        text = "".join(text.split("\n", count)[count:])
    return text.strip() if splitting.strip else text


def _texts(source: Source, reading: Reading, tally: Tally) -> Iterator[Document]:
    try:
        yield from read_documents(source, reading, tally)
    except ConversationsError as error:
        raise InputError(f"{error.args[0]} Put chat = true in the part, or name one text column with field.") from None


def _joined_columns(source: Source, reading: Reading, columns: tuple[str, ...], tally: Tally) -> Iterator[Document]:
    if columns:  # a table's header is found by a column that it names
        reading = replace(reading, field=columns[0])
    for row in read_rows(source, reading, tally):
        found = {name: find_field(row.values, name) for name in columns}
        if missing := next((name for name, cell in found.items() if cell is None), None):
            bad_row(row.where, f"the row has no column {missing!r}, only {', '.join(row.values)[:200]}", reading, tally)
            continue
        chosen = [cell[1] for cell in found.values() if cell]
        cells = chosen or [value for name, value in row.values.items() if not name.startswith(PANDAS_INDEX)]
        yield Document(text=" ".join(_spelled(cell) for cell in cells if cell is not None and cell == cell), meta={})


def _spelled(cell: Any) -> str:
    return str(as_json(cell) if isinstance(cell, bytes) else cell)
