"""Feed a stream of windows to the device in batches, and hand the results back in input order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from lossbook.store.errors import InputError
from lossbook.tasks.engine.batches import Limits, plan
from lossbook.tasks.engine.devices import Download, is_out_of_memory
from lossbook.tasks.engine.windows import Losses, Window

# Windows are sorted by length within this many tokens. More would pad less, but delay the first finished shard.
LOOK_AHEAD = 16_384


@dataclass(frozen=True)
class Job:
    window: Window
    reference: torch.Tensor | None = None
    """The reference model's hidden states, in a comparison."""


Run = Callable[[Sequence[Job]], tuple[torch.Tensor, torch.Tensor | None]]
"""Starts one batch. Returns the rows of `softmax.losses` or `softmax.divergence`, and hidden states to keep."""


@dataclass(frozen=True)
class _Started:
    indices: list[int]
    rows: Download
    hidden: Download | None


@dataclass
class Schedule:
    name: str
    budget: int
    """Tokens in a batch. It halves when the device runs out of memory, and stays there."""
    limits: Limits
    packing: bool
    asynchronous: bool

    def results(self, jobs: Iterable[Job], run: Run) -> Iterator[Losses]:
        waiting: Iterator[Losses] = iter(())
        for group in self._groups(jobs):
            started = _collect(group, self._start(group, list(range(len(group))), run))
            if self.asynchronous:
                # The device works on this group while the caller writes the last one and prepares the next.
                waiting, started = started, waiting
            yield from started
        yield from waiting

    def _groups(self, jobs: Iterable[Job]) -> Iterator[list[Job]]:
        group, tokens = [], 0
        for job in jobs:
            group.append(job)
            tokens += len(job.window.ids)
            if tokens >= max(LOOK_AHEAD, self.budget * (4 if self.asynchronous else 1)):
                yield group
                group, tokens = [], 0
        if group:
            yield group

    def _start(self, group: list[Job], indices: list[int], run: Run) -> list[_Started]:
        lengths = [group[index].window.fed for index in indices]
        batches = plan(lengths, self.budget, self.limits, packing=self.packing)
        started = []
        for number, members in enumerate(batches):
            batch = [indices[member] for member in members]
            try:
                rows, hidden = run([group[index] for index in batch])
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            else:
                started.append(_Started(batch, Download(rows), None if hidden is None else Download(hidden)))
                continue
            # Outside the handler, because the exception's frames hold the failed batch's tensors.
            self._shrink([lengths[member] for member in members])
            return started + self._start(group, [indices[at] for rest in batches[number:] for at in rest], run)
        return started

    def _shrink(self, failed: list[int]) -> None:
        if len(failed) == 1:
            raise InputError(
                f"{self.name} ran out of memory on a single window of {failed[0]:,} tokens. "
                "Pass a smaller --length, or a --max-memory that leaves more room beside the weights."
            )
        self.budget = max(1, min(self.budget, sum(failed)) // 2)
        torch.cuda.empty_cache()


def _collect(group: list[Job], batches: list[_Started]) -> Iterator[Losses]:
    """The only place where the host waits for the device."""
    results: dict[int, Losses] = {}
    for batch in batches:
        counts = [int(group[index].window.scored.sum()) for index in batch.indices]
        states = [None] * len(counts) if batch.hidden is None else batch.hidden.wait().split(counts)
        for index, rows, hidden in zip(batch.indices, batch.rows.wait().split(counts, dim=1), states, strict=True):
            nll, entropy, top, *compared = rows.numpy().copy()
            kl, same_top, delta_p = (compared[0], compared[1] > 0, compared[2]) if compared else (None, None, None)
            kept = None if hidden is None else hidden.clone(memory_format=torch.contiguous_format)
            results[index] = Losses(nll, entropy, top > 0, kept, kl, same_top, delta_p)
    yield from (results.pop(index) for index in range(len(group)))
