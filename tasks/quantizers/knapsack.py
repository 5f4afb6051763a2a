"""The multiple-choice knapsack, solved exactly: one option of each item, with the least cost that fits.

Item by item, it keeps the partial choices that no other beats in both size and cost. It drops those that could not win
even if the remaining items might mix their options, which leaves few.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Option = tuple[int, float]  # its size and its cost
ROUNDING = 1e-9


def solve(items: Sequence[Sequence[Option]], room: int) -> list[int]:
    """The index of each item's option. Their smallest options must fit."""
    order = sorted(range(len(items)), key=lambda item: -max(items[item])[0])  # the bounds are tight for small ones
    hulls = [_hull(items[item]) for item in order]
    sizes, costs, best, trail = np.zeros(1, np.int64), np.zeros(1), np.inf, []
    for position, item in enumerate(order):
        sizes = np.add.outer(sizes, [size for size, _ in items[item]]).ravel()
        costs = np.add.outer(costs, [cost for _, cost in items[item]]).ravel()
        rest_sizes, rest_costs = _frontier(hulls[position + 1 :])

        kept = np.flatnonzero(sizes + rest_sizes[0] <= room)
        left = room - sizes[kept]
        best = min(best, (costs[kept] + rest_costs[np.searchsorted(rest_sizes, left, "right") - 1]).min())
        kept = kept[costs[kept] + np.interp(left, rest_sizes, rest_costs) <= best * (1 + ROUNDING)]

        kept = kept[np.lexsort((costs[kept], sizes[kept]))]
        kept = kept[costs[kept] < np.minimum.accumulate(np.r_[np.inf, costs[kept][:-1]])]
        sizes, costs = sizes[kept], costs[kept]
        trail.append(kept)

    chosen, state = [0] * len(items), int(costs.argmin())
    for item, kept in zip(reversed(order), reversed(trail), strict=True):
        state, chosen[item] = divmod(int(kept[state]), len(items[item]))
    return chosen


def _hull(options: Sequence[Option]) -> list[Option]:
    """From the smallest: the options that no mixture of two others beats."""
    hull: list[Option] = []
    for option in sorted(options):
        if hull and option[1] >= hull[-1][1]:
            continue
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def _slope(smaller: Option, larger: Option) -> float:
    return (larger[1] - smaller[1]) / (larger[0] - smaller[0])


def _frontier(hulls: Sequence[Sequence[Option]]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The sizes and costs of these items together, as the upgrades are taken in the order of their worth."""
    upgrades = sorted((pair for hull in hulls for pair in itertools.pairwise(hull)), key=lambda pair: _slope(*pair))
    sizes = np.cumsum([sum(hull[0][0] for hull in hulls), *(new[0] - old[0] for old, new in upgrades)])
    # Summed from the least cost upwards, so that no large cost swallows the small ones.
    costs = np.cumsum([sum(hull[-1][1] for hull in hulls), *(old[1] - new[1] for old, new in reversed(upgrades))])
    return sizes, costs[::-1].astype(np.float64)
