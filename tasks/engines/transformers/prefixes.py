"""Find windows that start alike, as chats with one system prompt do, and put them in one batch.

A window then takes its first tokens from the window before it, so a batch computes each prefix once. Nothing is kept
from one batch to the next.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from lossbook.tasks.engines.scorer import Window
from lossbook.tasks.engines.transformers.batches import Limits

# A prefix is shared if it has this many tokens, and this share of its window. Less would gain too little.
SHORTEST = 16
LEAST_SHARE = 0.1
KEYS_PER_TOKEN = 16  # Attention copies each window's keys and values. This many take the memory of one computed token.


def shortest(window: Window) -> int:
    return max(SHORTEST, math.ceil(LEAST_SHARE * window.fed))


def shared_lengths(windows: Sequence[Window]) -> list[int]:
    """How many tokens each window takes from the one before it. It always computes its last."""
    shared = [0]
    for before, window in itertools.pairwise(windows):
        most = min(before.fed, window.fed - 1)
        differences = np.flatnonzero(before.ids[:most] != window.ids[:most])
        common = int(differences[0]) if len(differences) else most
        shared.append(common if common >= shortest(window) else 0)
    return shared


def least_cost(window: Window) -> int:
    """The tokens of a budget that it takes however much it shares, for its keys and for the head's inputs."""
    return max(int(window.scored.sum()) + 1, len(window.ids) // KEYS_PER_TOKEN)


def costs(windows: Sequence[Window]) -> list[int]:
    """The tokens of a budget that each takes, in this order."""
    pairs = zip(windows, shared_lengths(windows), strict=True)
    return [max(window.fed - shared, least_cost(window)) for window, shared in pairs]


def plan(windows: Mapping[int, Window], budget: int, limits: Limits, workers: int) -> list[list[int]]:
    """Batches of those windows that share a prefix with another. Each holds one window, and the budget beside it."""
    regimes = defaultdict(list)
    for index, window in windows.items():
        if not limits.is_local(window.fed):
            regimes[limits.regime(window.fed)].append(index)

    batches = []
    for indices in regimes.values():
        # In this order, the longest prefix that a window has in common with any before it is that with its neighbour.
        indices.sort(key=lambda index: windows[index].ids[: windows[index].fed].astype(np.int32).tobytes())
        shared = [*shared_lengths([windows[index] for index in indices]), 0]
        if related := [index for at, index in enumerate(indices) if shared[at] or shared[at + 1]]:
            batches += _split(related, costs([windows[index] for index in related]), budget, workers)
    return batches


def _split(indices: list[int], sizes: list[int], budget: int, workers: int) -> list[list[int]]:
    """Into equal parts, as many for each worker: a small remainder would compute its prefix for little."""
    total = sum(sizes)
    count = workers * -(-total // (budget * workers))
    parts = defaultdict(list)
    for index, end in zip(indices, itertools.accumulate(sizes), strict=True):
        parts[(end - 1) * count // total].append(index)
    return list(parts.values())
