"""The scorer of simulated.py, which waits without using the CPU and returns arrays of the real sizes."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lossbook.tasks.engines.scorer import Losses, Window
from lossbook.tasks.engines.transformers import engine, load  # noqa: F401 (a real device waits for these imports too)
from lossbook.tasks.engines.transformers.cpu.heap import keep_freed_memory
from lossbook.tasks.engines.transformers.head import Head

WIDTH, BATCH_WINDOWS = 4096, 8


class Device:
    """Its values depend on the window, so that no two shards share a file, and compress as real ones do."""

    device = torch.device("cpu")

    def __init__(self, speed: float, length: int) -> None:
        keep_freed_memory()  # as the engine does
        self.speed, self.length, self.details = speed, length, {"device": "simulated"}
        self.head = Head(torch.zeros(8, WIDTH, dtype=torch.bfloat16), None, 1.0, None)
        self.batches: list[tuple[float, float]] = []  # when each started, and the seconds that it needed
        self._values = np.random.default_rng(0).exponential(3, 1 << 20).astype(np.float32)
        self._states = torch.randn(length, WIDTH).bfloat16()
        self._pinned = torch.empty_like(self._states)

    def score(self, windows: Iterable[Window], *, keep_hidden: bool = False, **_: Any) -> Iterator[Losses]:
        return self._run(((window, self._states[:0]) for window in windows), keep_hidden)

    def compare(self, pairs: Iterable[tuple[Window, torch.Tensor]], *_: Any, **__: Any) -> Iterator[Losses]:
        return self._run(iter(pairs), False)

    def _run(self, pairs: Iterator[tuple[Window, torch.Tensor]], keep_hidden: bool) -> Iterator[Losses]:
        while batch := list(itertools.islice(pairs, BATCH_WINDOWS)):
            started, seconds = time.time(), sum(len(window.ids) for window, _ in batch) / self.speed
            self.batches.append((started, seconds))
            # The engine copies states in and results out while a GPU works, so these copies are within its time.
            for _, states in batch:
                self._pinned[: len(states)].copy_(states)
            results = [self._losses(window, keep_hidden) for window, _ in batch]
            time.sleep(max(0, started + seconds - time.time()))
            yield from results

    def _losses(self, window: Window, keep_hidden: bool) -> Losses:
        count, start = int(window.scored.sum()), int(window.ids.sum()) % (len(self._values) - 4 * self.length)
        nll, entropy, kl, delta_p = self._values[start : start + 4 * count].reshape(4, count)
        hidden = self._states[:count].clone() if keep_hidden else None
        if hidden is not None:
            hidden[:, 0] = torch.from_numpy(nll)
        return Losses(nll, entropy, nll < 1, hidden, kl, kl < 3, delta_p)
