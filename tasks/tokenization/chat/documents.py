"""A source's SFT examples as documents, whose text is the example as JSON."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.sources.documents import as_json
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.metadata import MetaWriter
from lossbook.tasks.sources.options import Reading, Row, Tally, bad_row
from lossbook.tasks.sources.rows import read_rows
from lossbook.tasks.tokenization.chat.messages import without_nulls
from lossbook.tasks.tokenization.chat.rows import Example, split_row
from lossbook.tasks.tokenization.chat.shapes import plain_shape
from lossbook.tasks.tokenization.chunks import document_chunks, put_documents

_NULL = re.compile(r": null[,}]")
_STRICT = json.JSONEncoder(allow_nan=False)


@dataclass(frozen=True)
class ExampleRow:
    text: str
    meta: dict[str, Any]
    example: Example
    row: Row


def read_examples(source: Source, reading: Reading, tally: Tally) -> Iterator[ExampleRow]:
    tally.columns.update({role: tally.columns.get(role, []) for role in ("prompt", "response", "mask")})
    columns = None
    for row in read_rows(source, reading, tally):
        try:
            split = split_row(row.values, reading.field)
        except ValueError as problem:
            bad_row(row.where, str(problem), reading, tally)
            continue
        example = split.example
        # Arrow gives every struct in a column the fields of all the others, as nulls.
        if (row.index is not None or (source.hub and row.line is None)) and not _is_plain(example):
            example = _without_padding(row, reading)
            if _calls(example) != _calls(split.example):
                tally.count("{row has|rows have} null arguments, left out since this format pads with nulls")
        for note in split.notes:
            tally.count("{row has|rows have} " + note)
        if split.columns != columns:
            for role, names in (columns := split.columns).items():
                for name in names:
                    tally.use(role, name)
        meta = split.others | {"reward": example["reward"]} if "reward" in example else split.others
        yield ExampleRow(_json(example), as_json(row.with_partition(meta)), example, row)


def is_example(row: Row, reading: Reading) -> bool:
    """Whether `read_examples` takes the row, or skips it as bad."""
    try:
        split_row(row.values, reading.field)
    except ValueError:
        return False
    return True


def example_chunks(
    store: Store, source: Source, reading: Reading, tally: Tally, metas: MetaWriter, limit: int | None
) -> tuple[list[Stored], list[Stored]]:
    """The chunks, and the same with each example in its plain shape.

    A score's id covers the second kind, so that data keeps its scores in whichever spelling gives the same tokens.
    """
    texts: list[str] = []
    plain_texts: list[str] = []

    def plain() -> Iterator[str]:
        for one in itertools.islice(read_examples(source, reading, tally), limit):
            metas.add(one.meta)
            texts.append(one.text)
            if _is_plain(one.example):
                plain_texts.append(one.text)
            else:
                example = _without_padding(one.row, reading) if _NULL.search(one.text) else one.example
                plain_texts.append(_json(plain_shape(example)))
            yield plain_texts[-1]

    chunks, plain_chunks = [], []
    for chunk in document_chunks(store, plain()):
        plain_chunks.append(chunk)
        chunks.append(chunk if texts == plain_texts else put_documents(store, [(text, 0, 0) for text in texts]))
        texts.clear()
        plain_texts.clear()
    return chunks, plain_chunks


def _is_plain(example: Example) -> bool:
    """Whether it is text throughout, and so has one shape."""
    return not ("tools" in example or "variables" in example) and all(
        "content" in message and all(isinstance(value, str | int | float) for value in message.values())
        for message in example.get("messages", ())
    )


def _without_padding(row: Row, reading: Reading) -> Example:
    """Nulls in JSON text are real, and stay."""
    return split_row(without_nulls(row.values), reading.field).example


def _calls(example: Example) -> list[Any]:
    return [message.get("tool_calls") for message in example["messages"]]


def _json(example: Example) -> str:
    try:
        return _STRICT.encode(example)
    except (TypeError, ValueError):  # it holds NaN, bytes or a date
        return json.dumps(as_json(example))
