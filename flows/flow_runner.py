"""Running jobs within a flow: what is missing becomes Prefect tasks, and independent ones run side by side.

The models run in the caller's thread, one after another. Meanwhile another thread takes the next job as far as its
first step on a device, so that the next model's tokens are ready. Within a long job, other threads tokenize, cut and
sum while the model scores: see `alongside` and `feeding`.
"""

import contextlib
import contextvars
import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

# Two threads that import the same package at once can see it half made.
import numpy  # noqa: F401
import pyarrow.parquet  # noqa: F401

from lossbook.flows.backends.tasks import ITEMS_PER_TASK, Tasks
from lossbook.flows.head_start import head_start
from lossbook.flows.planner import Planner
from lossbook.flows.progress import Meter
from lossbook.flows.runner import MAX_REBUILDS, Follower, Job, Runner
from lossbook.store import progress
from lossbook.store.artifacts import NamedFiles, Stored
from lossbook.store.cache import Cache
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.gc import drop
from lossbook.store.queues import Feed
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call
from lossbook.tasks.engines.scorer import UnusableModelError
from lossbook.tasks.models.placement import runs_a_model, takes_the_device
from lossbook.tasks.quantizers.process import ToolError

T = TypeVar("T")
MAX_BRANCHES = 4  # at once
MIN_FED = 8  # items; with fewer, a head start gains nothing


class _StoppedError(LossbookError):
    """Ends a thread that has gone as far as it may."""


class FlowRunner(Runner):
    def __init__(self, cache: Cache, planner: Planner, tasks: Tasks, meter: Meter) -> None:
        super().__init__(cache, planner.records)
        self._tasks, self._meter, self._upcoming = tasks, meter, list(planner.unfinished)
        self._locks: dict[str, threading.Lock] = {}  # by key, so that a step that two threads want is one task
        self._refused: dict[str, LossbookError] = {}  # by key: it would only fail again
        self._busy: set[Job] = set()  # those that have had a task
        self._used = False  # whether the job in hand has had a step
        self._stop = threading.Event()
        self._lookahead: Future[list[Entry]] | None = None
        self._is_lookahead = False
        self._follower: Follower | None = None
        self._answered: Call | None = None
        self._cutting: Future[Any] | None = None  # while its first shards are being scored
        self._model_fault: UnusableModelError | None = None  # what those shards met, in the job in hand
        self._context = contextvars.copy_context()  # the flow's, so that tasks from other threads are its own

    def each(self, call: Call) -> list[Record]:
        calls, self._used = call.split(), True
        for _ in range(MAX_REBUILDS):  # more than once only if a result is deleted as soon as it is made
            self._look_up(calls)
            if not (missing := {one.key: one for one in calls if not self._find(one)}):
                return [self.records[one.key] for one in calls]
            if self._stop.is_set() or (self._is_lookahead and takes_the_device(call)):
                raise _StoppedError
            with contextlib.ExitStack() as locks:
                for key in sorted(missing):
                    locks.enter_context(self._locks.setdefault(key, threading.Lock()))
                if left := [one for one in missing.values() if not self._find(one)]:
                    with self.unusable.remembering(call), self._fed(calls) as cache:
                        self._compute(cache, left)
        raise LossbookError(f"The result of {call.step.name} keeps vanishing from the store. Run `lossbook verify`.")

    def gather(self, branches: Iterable[Callable[[], T]]) -> list[T]:
        branches = list(branches)
        if len(branches) < 2 or self._tasks.cluster or not (self.job in self._upcoming or self.job in self._busy):
            return [branch() for branch in branches]
        with self._threads(MAX_BRANCHES) as pool:
            futures = [pool.submit(contextvars.copy_context().run, branch) for branch in branches]
            return [future.result() for future in futures]

    @contextlib.contextmanager
    def feeding(self, follower: Follower | None, answered: Call | None = None) -> Iterator[None]:
        self._follower, self._answered = follower, answered
        try:
            yield
        finally:
            self._follower = None

    def alongside(self, cut: Callable[[Runner], T], use: Callable[[list[Stored]], object]) -> T:
        if self._is_lookahead or self._tasks.cluster:
            return cut(self)
        shards, cutter, self._used = Feed[Stored](), copy.copy(self), True
        failed = threading.Event()

        def on_put(stored: Stored) -> None:
            if self._stop.is_set() or failed.is_set():
                raise _StoppedError
            if stored.kind == "shard":
                shards.add(stored)

        cutter.cache = replace(self.cache, store=replace(self.cache.store, on_put=on_put))
        with self._threads(1) as pool:
            self._cutting = cutting = pool.submit(contextvars.copy_context().run, cut, cutter)
            cutting.add_done_callback(lambda _: shards.close(cancel=True))
            try:
                coming = iter(shards)
                while True:  # in the groups that tasks have anyway, so that no timing decides what shares a batch
                    use(list(itertools.islice(coming, ITEMS_PER_TASK)))
            except (CancelledError, _StoppedError):  # the cutting has ended, well or badly
                pass
            except UnusableModelError as error:  # The job's own call names its window, and is remembered as failed.
                self._model_fault = error
            except Exception:
                failed.set()
                raise
            finally:
                self._cutting = None
            return cutting.result()

    def export(self, artifact: Stored, target: Path) -> None:
        if not self._is_lookahead:
            super().export(artifact, target)

    def export_model(self, files: NamedFiles, target: Path, *, as_folder: bool) -> None:
        if not self._is_lookahead:
            super().export_model(files, target, as_folder=as_folder)

    def drop(self, *artifacts: Stored) -> None:
        if not self._is_lookahead:
            drop(self.cache.store, artifacts)

    def note(self, *texts: str) -> None:
        super().note(*() if self._is_lookahead else texts)

    def run(self, jobs: Sequence[Job]) -> None:
        with self._threads(1) as self._ahead:
            super().run(jobs)

    def _attempt(self) -> list[Entry]:
        if self._lookahead:
            self._lookahead.exception()  # a failure comes again here, where it counts against its job
        self._lookahead, self._model_fault, self._used = None, None, False
        entries = self.job.work(self)
        if self._used and self.job not in self._busy:
            self._tasks.cached(self.job.label)
        return entries

    @contextlib.contextmanager
    def _fed(self, calls: list[Call]) -> Iterator[Cache]:
        """The cache to compute a step's missing items with, which passes them on to the follower if there is one."""
        wanted = self._follower and len(calls) >= MIN_FED and not (self._is_lookahead or self._tasks.cluster)
        sources = self._answered.split() if wanted and self._answered else calls
        if self._follower and wanted and not all(map(self._find, sources)):
            if fetch := self.cache.store.fetch:  # the follower would ask for them one by one
                fetch(record.output for record in map(self._find, sources) if record)
            with head_start(self.cache, self._follower, sources, self._find) as catch_up:
                yield replace(self.cache, on_commit=catch_up)
        else:
            yield self.cache

    def _compute(self, cache: Cache, calls: list[Call]) -> None:
        if self._model_fault and runs_a_model(calls[0]):
            raise self._model_fault
        if calls[0].key in self._refused:
            raise self._refused[calls[0].key]
        if not self.cache.force and (reason := self.cache.why_missing(calls[0])):
            self.notes.append(f"Computing again, because {reason}.")
        self._busy.add(self.job)
        cutting = self._cutting
        with self._meter.step(calls, self.job.label, is_part=bool(cutting)) as show:

            def advance(amount: int) -> None:
                if self._stop.is_set() or (cutting and cutting.done() and cutting.exception()):
                    raise _StoppedError
                if runs_a_model(calls[0]) and not (cutting or self._lookahead or self._tasks.cluster):
                    self._look_ahead()  # only now, when the model has loaded
                show(amount)

            try:
                with progress.watched_by(advance):
                    self._tasks.compute(cache, calls, self.job.label)
            except (InputError, ToolError) as error:
                if len(calls) == 1:
                    self._refused[calls[0].key] = error
                raise

    def _look_ahead(self) -> None:
        later = self._upcoming[self._upcoming.index(self.job) + 1 :] if self.job in self._upcoming else []
        if later and not later[0].is_dependent:
            ahead = copy.copy(self)
            ahead.job, ahead._is_lookahead = later[0], True
            self._lookahead = self._ahead.submit(self._context.copy().run, ahead.job.work, ahead)

    @contextlib.contextmanager
    def _threads(self, count: int) -> Iterator[ThreadPoolExecutor]:
        """Ctrl-C reaches only the caller's thread. It does not wait for the others, which stop at their next step."""
        pool = ThreadPoolExecutor(count, thread_name_prefix="lossbook")
        try:
            yield pool
        except (KeyboardInterrupt, SystemExit):
            self._stop.set()
            raise
        finally:
            pool.shutdown(wait=not self._stop.is_set(), cancel_futures=True)
