"""Token ids, with the bytes of source text that each stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lossbook.store.errors import InputError


@dataclass(frozen=True)
class Encoded:
    """`sizes[i]` is the UTF-8 bytes of source text that token i stands for. They sum to the text's bytes.

    Text that no token covers, such as the spaces that WordPiece drops, counts for the next token, or else the last.
    """

    ids: NDArray[np.int32]
    sizes: NDArray[np.int32]

    def __getitem__(self, where: slice | NDArray[np.int64]) -> "Encoded":
        return Encoded(self.ids[where], self.sizes[where])


@dataclass(frozen=True)
class EncodedTexts:
    """The tokens of several texts, end to end. Text i has those from `bounds[i]` to `bounds[i + 1]`."""

    tokens: Encoded
    bounds: NDArray[np.int64]

    @classmethod
    def of(cls, tokens: Encoded, counts: NDArray[np.int64] | Sequence[int]) -> "EncodedTexts":
        return cls(tokens, _running_sums(counts))

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.bounds)

    def byte_counts(self) -> NDArray[np.int64]:
        return np.diff(_running_sums(self.tokens.sizes)[self.bounds])

    def take(self, texts: NDArray[np.int64]) -> "EncodedTexts":
        """Those texts, in that order."""
        starts = self.bounds[texts]
        counts = self.bounds[texts + 1] - starts
        return EncodedTexts.of(self.tokens[positions(starts, counts)], counts)

    def split(self) -> list[Encoded]:
        return [self.tokens[start:end] for start, end in pairwise(self.bounds.tolist())]


def concatenate(batches: Sequence[EncodedTexts]) -> EncodedTexts:
    counts = np.concatenate([np.empty(0, np.int64), *(batch.counts for batch in batches)])
    return EncodedTexts.of(join([batch.tokens for batch in batches]), counts)


def join(parts: Sequence[Encoded]) -> Encoded:
    """The parts end to end, in new arrays."""
    if not parts:
        return Encoded(np.empty(0, np.int32), np.empty(0, np.int32))
    return Encoded(np.concatenate([part.ids for part in parts]), np.concatenate([part.sizes for part in parts]))


def positions(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """`range(start, start + count)` for each start and count, end to end."""
    ends = np.cumsum(counts)
    found: NDArray[np.int64] = np.repeat(starts - (ends - counts), counts) + np.arange(counts.sum())
    return found


def count_bytes(text: str) -> int:
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 20) : error.end + 20]
        raise InputError(
            f"The text {around!a} holds half of a surrogate pair, which is not Unicode. Remove or replace it."
        ) from error


def _running_sums(values: NDArray[np.integer] | Sequence[int]) -> NDArray[np.int64]:
    sums = np.zeros(len(values) + 1, np.int64)
    sums[1:] = values
    return np.cumsum(sums, out=sums)
