"""Exact quantiles of more float32 values than memory holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

BINS, SIGN, ALL = 1 << 16, 1 << 31, (1 << 32) - 1
Values = Callable[[], Iterable[NDArray[np.float32]]]


def percentiles(values: Values, wanted: Sequence[float]) -> list[float]:
    """As `np.percentile` of all that `values()` gives, in two passes: each finds half the bits of the values sought."""
    counts = np.zeros(BINS, np.int64)
    for high, _ in _halves(values):
        np.add.at(counts, high, 1)
    ends = np.cumsum(counts)
    places = [(int(ends[-1]) - 1) * (at / 100) for at in wanted]
    ranks = {rounded(place) for place in places for rounded in (math.floor, math.ceil)}
    bins = {rank: int(np.searchsorted(ends, rank, "right")) for rank in ranks}
    chosen, rows = sorted(set(bins.values())), np.full(BINS, -1)
    rows[chosen] = range(len(chosen))
    within = np.zeros((len(chosen), BINS), np.int64)
    for high, low in _halves(values):
        row = rows[high]
        np.add.at(within, (row[row >= 0], low[row >= 0]), 1)

    def value_at(rank: int) -> float:
        high = bins[rank]
        low = np.searchsorted(np.cumsum(within[rows[high]]), rank - (ends[high] - counts[high]), "right")
        key = high * BINS + int(low)
        return float(np.uint32(key ^ (SIGN if key & SIGN else ALL)).view(np.float32))

    around = ((value_at(math.floor(place)), value_at(math.ceil(place)), place % 1) for place in places)
    return [below if below == above else below + (above - below) * share for below, above, share in around]


def _halves(values: Values) -> Iterator[tuple[NDArray[np.integer], NDArray[np.integer]]]:
    """Of integers that sort as the floats do."""
    for some in values():
        bits = some.view(np.uint32)
        keys = np.where(bits & SIGN, ~bits, bits | SIGN)
        yield keys >> 16, keys & (BINS - 1)
