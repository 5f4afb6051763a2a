"""The token 13-grams that a set has in common with other text, which may be of any size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIZE = 13
# Odd, with well-mixed bits. Two different 13-grams then share a 64-bit hash too rarely to move a count.
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Shared:
    rows: list[tuple[int, int]]  # each row's 13-grams, and how many of them are in the other text
    other: tuple[int, int]  # the same for the other text


def hashes(ids: NDArray[Any]) -> NDArray[np.uint64]:
    """One for each place at which a 13-gram starts."""
    count = max(0, len(ids) - SIZE + 1)
    wide, found = ids.astype(np.uint64), np.zeros(count, np.uint64)
    for offset in range(SIZE):
        found = (found ^ (found >> np.uint64(29)) ^ wide[offset : offset + count]) * MULTIPLIER
    return found


def shared_ngrams(rows: Sequence[NDArray[Any]], other: Iterable[NDArray[Any]]) -> Shared:
    """`other` is one stream, in pieces. No 13-gram spans two rows."""
    by_row = [hashes(row) for row in rows]
    known = np.unique(np.concatenate(by_row))
    seen = np.zeros(len(known), np.bool_)
    total = common = 0
    held = np.empty(0, np.int32)
    for piece in other:
        held = np.concatenate([held[1 - SIZE :], piece])
        found = hashes(held)
        total += len(found)
        if len(known):
            places = np.searchsorted(known, found) % len(known)
            hits = places[known[places] == found]
            seen[hits] = True
            common += len(hits)
    return Shared([(len(row), int(seen[np.searchsorted(known, row)].sum())) for row in by_row], (total, common))
