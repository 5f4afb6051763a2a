"""The packers, which turn a part's tokens into rows. To add one, write a function and name it in `PACKERS`.

A packer yields at most `packing.rows` rows, and fewer when the tokens run out; the caller reads on or complains.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lossbook.tasks.calibration.corpus import Corpus, Documents, Run

PIECE_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Packing:
    packer: str
    length: int
    rows: int | None  # None for all that the documents give
    seed: int = 0
    per_document: bool = False
    vocabulary_size: int = 0


def blocks(corpus: Corpus, packing: Packing) -> Iterator[list[Run]]:
    """Consecutive slices of the stream."""
    length = packing.length
    for row in itertools.islice(range(corpus.size // length), packing.rows):
        yield [corpus.run(row * length, length)]


def aligned(corpus: Corpus, packing: Packing) -> Iterator[list[Run]]:
    """Each row starts with a document. The first half of the rows lose their first token, which is BOS."""
    starts, start = [], 0
    for end in corpus.ends:
        if end - start > packing.length:
            starts.append(start)
            start = end
    starts = starts[: packing.rows]
    for row, start in enumerate(starts):
        yield [corpus.run(start + (row < len(starts) // 2), packing.length)]


def shuffled(corpus: Corpus, packing: Packing) -> Iterator[list[Run]]:
    """Pieces of 128 tokens from anywhere in the stream, drawn with replacement."""
    draw, whole_rows = random.Random(packing.seed), corpus.size // packing.length
    in_row = packing.length // PIECE_TOKENS
    for _ in range((packing.rows or whole_rows) if whole_rows else 0):
        yield [corpus.run(draw.randint(0, whole_rows * in_row - 1) * PIECE_TOKENS, PIECE_TOKENS) for _ in range(in_row)]


def sampled(corpus: Corpus, packing: Packing) -> Iterator[list[Run]]:
    """Slices that start anywhere in the stream, or with `per_document` anywhere in one document."""
    length = packing.length
    rows = packing.rows or corpus.size // length
    if packing.per_document:
        yield from itertools.islice(from_single_documents(corpus, packing), rows)
    elif corpus.size > length:
        draw = random.Random(packing.seed)
        for _ in range(rows):
            yield [corpus.run(draw.randint(0, corpus.size - length - 1), length)]


def from_single_documents(documents: Documents, packing: Packing) -> Iterator[list[Run]]:
    """Rows without end, unless every document turns out too short."""
    draw, length = random.Random(packing.seed), packing.length
    too_short: set[int] = set()
    while len(too_short) < documents.count:
        index = draw.randint(0, documents.count - 1)
        if index in too_short:
            continue
        ids, number = documents.document(index)
        if len(ids) < length:
            too_short.add(index)
        else:
            start = draw.randint(0, len(ids) - length - 1) if len(ids) > length else 0
            yield [(ids[start : start + length], number)]


def random_ids(corpus: Corpus, packing: Packing) -> Iterator[list[Run]]:
    """Uniform ids. Python promises that `random()` gives the same sequence in every release; numpy does not."""
    draw = random.Random(packing.seed)
    for _ in range(packing.rows or 0):
        yield [([int(draw.random() * packing.vocabulary_size) for _ in range(packing.length)], [])]


@dataclass(frozen=True)
class Packer:
    rows: Callable[[Corpus, Packing], Iterator[list[Run]]]
    draws: bool = False  # it takes a seed and may pick any token, so it needs them all; the others need only the head


PACKERS = {
    "blocks": Packer(blocks),
    "aligned": Packer(aligned),
    "shuffled": Packer(shuffled, draws=True),
    "sampled": Packer(sampled, draws=True),
    "random": Packer(random_ids, draws=True),
}
