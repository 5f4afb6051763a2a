"""Computing a step's missing items, in this process or on a Dask cluster. `tasks.py` makes Prefect tasks of them."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lossbook.flows.backends.environment import import_prefect
from lossbook.flows.options.groups import RunOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.plan import JobProgress
from lossbook.flows.progress import Meter
from lossbook.store.cache import Cache
from lossbook.store.errors import TransientError
from lossbook.store.steps import Call
from lossbook.tasks.models import loaded
from lossbook.tasks.models.placement import takes_the_device

if TYPE_CHECKING:
    from lossbook.flows.backends.cluster import Cluster
    from lossbook.flows.backends.worker_stores import RemoteTask

ITEMS_PER_TASK = 64  # each holds a lock, and so an open file, while its task runs
RETRY_SECONDS = [2.0, 10.0, 30.0]
TRANSIENT = (TransientError, ConnectionError, TimeoutError)

_in_use: dict[str, threading.Lock] = {}


class Work:
    """Some items of one step. It is not a collection or a dataclass, so Prefect does not search through it."""

    def __init__(self, cache: Cache, calls: list[Call], remote: "RemoteTask | None" = None) -> None:
        self.cache, self.calls, self._remote = cache, calls, remote

    def perform(self) -> int:
        """Return how many were still missing."""
        if self._remote:
            with self._remote.arrived(self.cache, self.calls) as (cache, calls):
                return Work(cache, calls).perform()
        arguments, on_device = self.calls[0].arguments, takes_the_device(self.calls[0])
        with contextlib.ExitStack() as stack:
            # A process has one device, and a tokenizer serves one thread at a time.
            if name := "device" if on_device else getattr(arguments.get("tokenizer"), "digest", None):
                stack.enter_context(_in_use.setdefault(name, threading.Lock()))
            if on_device and "base" in arguments:  # a quantizer wants the memory that scored models still hold
                loaded.models.get().make_room(arguments["base"])
            if on_device and arguments.get("model"):
                stack.enter_context(loaded.precision_for(arguments["model"]))
            return self.cache.perform(self.calls)

    def perform_with_retries(self) -> int:
        for seconds in RETRY_SECONDS:
            with contextlib.suppress(*TRANSIENT):
                return self.perform()
            time.sleep(seconds)
        return self.perform()


class Backend(contextlib.ExitStack):
    identity: tuple[str | None, str | None] = (None, None)  # the flow run's id, and the schedule that started it

    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self._meter = Meter(quiet=options.get("quiet", False))
        self._cluster: Cluster | None = None
        if options.get("dask") or options.get("workers"):
            import_prefect()
            from lossbook.flows.backends import cluster

            self._cluster = self.enter_context(cluster.Cluster(options.get("dask"), options.get("workers")))

    def workers_for(self, cache: Cache, call: Call) -> int:
        """How many steps like this one can run at once."""
        cluster = self._cluster
        return cluster.workers if cluster and takes_the_device(call) and not cluster.is_apart(cache) else 1

    def compute(self, cache: Cache, calls: list[Call], label: str, workers: int | None = None) -> None:
        """`calls` are items of one step, and `label` names their job. They may use so many `workers`, or all."""
        cluster = self._cluster if calls[0].step.each or takes_the_device(calls[0]) else None
        with self._meter.step(calls, label):
            if cluster and not cluster.is_apart(cache):
                cache.store.need(*{one for call in calls for one in call.stored_inputs})
                self._spread(cluster, cache, calls, label, workers=workers)
            elif not (cluster and self._spread_through_remote(cluster, cache, calls, label)):
                for group in _groups(calls, ITEMS_PER_TASK):
                    self.perform(Work(cache, group), label)

    def perform(self, work: Work, label: str) -> None:
        work.perform_with_retries()

    def submit(self, cluster: "Cluster", works: list[Work], label: str, on_done: Callable[[Work], None]) -> None:
        cluster.run([(None, work) for work in works], on_done)

    def publish(self, publish: Callable[[], Outcome], jobs: Sequence[JobProgress]) -> Outcome:
        return publish()

    def _spread(
        self,
        cluster: "Cluster",
        cache: Cache,
        calls: list[Call],
        label: str,
        remote: "RemoteTask | None" = None,
        workers: int | None = None,
    ) -> None:
        def upload(work: Work) -> None:
            if cache.remote and not remote:
                cache.remote.add(*filter(None, map(cache.find, work.calls)))
                cache.remote.flush()

        unconnected = replace(cache, store=replace(cache.store, fetch=None), remote=None)
        # Each task may have to load the model, so a step that shares the cluster is cut into as few as it can use.
        size = min(ITEMS_PER_TASK, math.ceil(len(calls) / workers)) if workers else cluster.items_per_task(len(calls))
        groups = _groups(calls, size)
        self.submit(cluster, [Work(unconnected, group, remote) for group in groups], label, upload)

    def _spread_through_remote(self, cluster: "Cluster", cache: Cache, calls: list[Call], label: str) -> bool:
        """Whether workers with stores of their own did the calls. If the remote is lost, the work goes on here."""
        from lossbook.flows.backends.worker_stores import RemoteTask, can_travel

        if cache.remote and cache.remote.uploads and can_travel(calls[0]):
            with cache.remote.tolerated():
                try:
                    self._spread(cluster, cache, calls, label, RemoteTask.prepared(cache, calls, cluster.lacking))
                finally:
                    cache.remote.expect_more()
                return True
        return False


def _groups(calls: list[Call], size: int) -> list[list[Call]]:
    return [calls[start : start + size] for start in range(0, len(calls), size)]
