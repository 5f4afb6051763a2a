"""Keeping each Dask worker busy with a model of its own.

Jobs still run one at a time, in the caller's thread. One that needs a worker's device sends that step off and is put
aside. When the step is done the job starts again, as any job may, and finds it cached.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from lossbook.flows.run import Run
from lossbook.store.runs import Entry
from lossbook.store.steps import Call

if TYPE_CHECKING:
    from lossbook.flows.backends.direct import Backend

Job = tuple[str, Callable[[], object]]  # the arguments of `Run.job`


class _Sent(BaseException):
    """Ends a job without failing it."""


@dataclass
class _Chain:
    jobs: Iterator[Job]
    in_hand: Job | None = None
    sent: list[Call] = field(default_factory=list)  # by the job in hand
    error: BaseException | None = None  # of the last of those
    entries: list[Entry] = field(default_factory=list)


def side_by_side(run: Run, chains: Iterable[Iterator[Job]]) -> None:
    """Do each chain's jobs in order. No chain may need another's. Without Dask, each ends before the next begins."""
    _Scheduler(run, [_Chain(jobs) for jobs in chains]).finish()


class _Scheduler:
    def __init__(self, run: Run, chains: list[_Chain]) -> None:
        self._run, self._chains, self._waiting, self._workers = run, chains, deque(chains), 1
        self._running: dict[Future[None], _Chain] = {}
        self._pool = ThreadPoolExecutor(len(chains) or 1, thread_name_prefix="lossbook-wait")

    def finish(self) -> None:
        run, compute, start = self._run, self._run.compute, len(self._run.done.entries)
        try:
            while self._waiting or self._running:
                run.compute = partial(self._compute, chain := self._next())
                named = len(run.done.entries)
                self._advance(chain)
                chain.entries += run.done.entries[named:]
        finally:
            run.compute = compute
            self._pool.shutdown(wait=False)  # after a Ctrl-C, its threads end with the cluster
        run.done.entries[start:] = [entry for chain in self._chains for entry in chain.entries]  # in the order asked

    def _next(self) -> _Chain:
        """No more chains are begun than there are workers, so few models are on the disk at once."""
        if self._waiting and len(self._running) < self._workers:
            return self._waiting.popleft()
        future = wait(self._running, return_when=FIRST_COMPLETED).done.pop()
        chain = self._running.pop(future)
        chain.error = future.exception()
        return chain

    def _advance(self, chain: _Chain) -> None:
        done = self._run.done
        while job := chain.in_hand or next(chain.jobs, None):
            chain.in_hand, place = job, len(done.jobs)
            try:
                self._run.job(*job)
            except _Sent:
                del done.jobs[place]
                return
            for progress in done.jobs[place : place + 1]:  # none, once the disk is full
                progress.misses += chain.sent
            chain.in_hand, chain.sent, chain.error = None, [], None

    def _compute(self, chain: _Chain, backend: "Backend", calls: list[Call], label: str) -> None:
        cache, error = self._run.cache, chain.error
        chain.error = None
        is_again = any(one.key == calls[0].key for one in chain.sent)
        if error and is_again:
            raise error
        if is_again or (workers := backend.workers_for(cache, calls[0])) == 1:
            return backend.compute(cache, calls, label)
        self._workers, share = workers, workers // (1 + len(self._running) + len(self._waiting))
        send = partial(backend.compute, cache, calls, label, workers=max(1, share))
        self._running[self._pool.submit(contextvars.copy_context().run, send)] = chain
        chain.sent += calls
        raise _Sent
