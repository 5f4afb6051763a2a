"""Feed a stream of windows to the device in batches, and hand the results back in input order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from lossbook.store.errors import InputError
from lossbook.tasks.engines.scorer import Losses, Window
from lossbook.tasks.engines.transformers import prefixes
from lossbook.tasks.engines.transformers.batches import Limits, plan
from lossbook.tasks.engines.transformers.cpu.threads import open_workers
from lossbook.tasks.engines.transformers.devices import Download, empty_cache, is_out_of_memory

# Windows are sorted by length within this many tokens. More would pad less, but delay the first finished shard.
LOOK_AHEAD = 16_384
BATCHES_QUEUED = 2  # On the device while the host hands on a result, as one of them may be a small remainder.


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
    counts: list[int]  # of their scored tokens
    rows: Download
    hidden: Download | None


@dataclass
class Schedule:
    name: str
    budget: int
    """Tokens in a batch. It halves when the device runs out of memory, and stays there."""
    limits: Limits
    packing: bool = False
    queued: bool = False
    """Whether the device works on while the host goes ahead."""
    workers: int = 1
    pairs: int | None = None
    """See `plan`."""
    shared_budget: int = 0
    """The budget for windows that share prefixes, which halves likewise. With 0, none does."""

    def results(self, jobs: Iterable[Job], run: Run) -> Iterator[Losses]:
        return _collect(_behind(self._batches(jobs, run), BATCHES_QUEUED if self.queued else 0))

    def _batches(self, jobs: Iterable[Job], run: Run) -> Iterator[_Started]:
        waiting: list[Future[list[_Started]]] = []
        pool: Executor | None = None
        with ExitStack() as stack:
            for group in self._groups(jobs):
                batches = self._plan(group, list(group))
                if self.workers > 1 and (pool or len(batches) > 1):
                    pool = pool or stack.enter_context(open_workers(self.workers))
                    # This group runs while the caller writes the last one and prepares the next.
                    earlier, waiting = waiting, [pool.submit(list, self._start(group, [one], run)) for one in batches]
                    yield from (each for future in earlier for each in future.result())
                else:
                    yield from self._start(group, batches, run)
            yield from (each for future in waiting for each in future.result())

    def _groups(self, jobs: Iterable[Job]) -> Iterator[dict[int, Job]]:
        group, tokens, starts = {}, 0, set[bytes]()
        ahead = LOOK_AHEAD // 2 if self.queued or self.workers > 1 else LOOK_AHEAD
        for index, job in enumerate(jobs):
            group[index] = job
            # A window that starts as an earlier one counts for less, so that more of them are seen together.
            start = job.window.ids[: prefixes.shortest(job.window)].tobytes()
            tokens += prefixes.least_cost(job.window) if self.shared_budget and start in starts else len(job.window.ids)
            starts.add(start)
            if tokens >= max(ahead, self.budget * (4 if self.queued else self.workers)) and len(group) >= self.workers:
                yield group
                group, tokens, starts = {}, 0, set()
        if group:
            yield group

    def _plan(self, group: dict[int, Job], indices: list[int]) -> list[list[int]]:
        windows = {index: group[index].window for index in indices}
        sharing = prefixes.plan(windows, self.shared_budget, self.limits, self.workers) if self.shared_budget else []
        rest = sorted(set(indices).difference(*sharing))
        lengths = [windows[index].fed for index in rest]
        batches = plan(lengths, self.budget, self.limits, packing=self.packing, pairs=self.pairs)
        # Earliest window first, so that results can be handed on while later batches run.
        return sorted([*sharing, *([rest[member] for member in batch] for batch in batches)], key=min)

    def _start(self, group: dict[int, Job], batches: list[list[int]], run: Run) -> Iterator[_Started]:
        for number, batch in enumerate(batches):
            try:
                rows, hidden = run([group[index] for index in batch])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                counts = [int(group[index].window.scored.sum()) for index in batch]
                yield _Started(batch, counts, Download(rows), None if hidden is None else Download(hidden))
                continue
            # Outside the handler, because the exception's frames hold the failed batch's tensors.
            self._shrink([group[index].window for index in batch])
            unfinished = [index for rest in batches[number:] for index in rest]
            yield from self._start(group, self._plan(group, unfinished), run)
            return

    def _shrink(self, failed: list[Window]) -> None:
        if len(failed) == 1:
            raise InputError(
                f"{self.name} ran out of memory on a single window of {failed[0].fed:,} tokens. "
                "Pass a smaller --length, or a --max-memory that leaves more room beside the weights."
            )
        self.budget = max(1, min(self.budget, sum(window.fed for window in failed) // 2))
        beside_first = sum(prefixes.costs(failed)[1:]) // 2 if any(prefixes.shared_lengths(failed)) else self.budget
        self.shared_budget = min(self.shared_budget, max(1, beside_first))
        empty_cache()


def _behind(batches: Iterable[_Started], lag: int) -> Iterator[_Started]:
    """Each batch once that many more have been started."""
    started: deque[_Started] = deque()
    for batch in batches:
        started.append(batch)
        if len(started) > lag:
            yield started.popleft()
    yield from started


def _collect(batches: Iterable[_Started]) -> Iterator[Losses]:
    """The only place where the host waits for the device."""
    results: dict[int, Losses] = {}
    following = 0
    for batch in batches:
        counts = batch.counts
        states = [None] * len(counts) if batch.hidden is None else batch.hidden.wait().split(counts)
        for index, rows, hidden in zip(batch.indices, batch.rows.wait().split(counts, dim=1), states, strict=True):
            kept = None if hidden is None else hidden.clone()  # Not a view that keeps its whole batch alive.
            results[index] = Losses.of(rows.numpy().copy(), kept)
        while following in results:
            yield results.pop(following)
            following += 1
