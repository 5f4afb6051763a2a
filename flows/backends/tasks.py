"""Computed steps as Prefect tasks.

Prefect's own cache is off: it keys a path rather than the file, and hits when the output is gone. The store decides
what is a hit, and tasks carry only digests, never data.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Completed

from lossbook.flows.backends import server
from lossbook.flows.backends.cluster import Cluster
from lossbook.flows.backends.relay import relay
from lossbook.store.cache import Cache, Drive
from lossbook.store.errors import TransientError
from lossbook.store.steps import Call
from lossbook.tasks.models import loaded
from lossbook.tasks.models.placement import runs_a_model, takes_the_device

if TYPE_CHECKING:
    from lossbook.flows.backends.worker_stores import Errand

T = TypeVar("T")
ITEMS_PER_TASK = 64  # each holds a lock, and so an open file, while its task runs
RETRY_SECONDS = [2.0, 10.0, 30.0]
TRANSIENT = (TransientError, ConnectionError, TimeoutError)

_in_use: dict[str, threading.Lock] = {}


class Batch:
    """A task's one argument. It is not a collection or a dataclass, so Prefect does not search through it."""

    def __init__(self, cache: Cache, calls: list[Call], errand: "Errand | None" = None) -> None:
        self.cache, self.calls, self._errand = cache, calls, errand
        self.drive: Drive | None = None  # in a relay

    def perform(self) -> int:
        if self._errand:
            with self._errand.arrived(self.cache, self.calls) as (cache, calls):
                return Batch(cache, calls).perform()
        if drive := self.drive:
            return replace(self.cache, drive=lambda work: drive(partial(self._alone, work))).perform(self.calls)
        return self._alone(partial(self.cache.perform, self.calls))

    def _alone(self, work: Callable[[], T]) -> T:
        # A process has one device, and a tokenizer serves one thread at a time. The locks are named here rather than
        # in the task, which Dask sends by value, with a copy of every global that it names.
        tokenizer = self.calls[0].arguments.get("tokenizer")
        name = "device" if takes_the_device(self.calls[0]) else tokenizer and tokenizer.digest
        with _in_use.setdefault(name, threading.Lock()) if name else contextlib.nullcontext():
            model = self.calls[0].arguments.get("model") if name == "device" else None
            if (
                name == "device" and "base" in self.calls[0].arguments
            ):  # a quantizer wants the memory that scored models still hold
                loaded.models.get().make_room(self.calls[0].arguments["base"])
            with loaded.precision_for(model) if model else contextlib.nullcontext():
                return work()

    def perform_without_prefect(self) -> int:
        for seconds in RETRY_SECONDS:
            with contextlib.suppress(*TRANSIENT):
                return self.perform()
            time.sleep(seconds)
        return self.perform()


def _is_recorded() -> bool:
    """Without a flow or its server, steps are still computed, but not as tasks."""
    return FlowRunContext.get() is not None and not server.has_died()


def result_of(state: Any, *, raise_on_failure: bool = True) -> Any:
    return state.result(raise_on_failure=raise_on_failure, _sync=True)


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(result_of(state, raise_on_failure=False), TRANSIENT)


@task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(RETRY_SECONDS),
    retry_delay_seconds=RETRY_SECONDS,
    retry_condition_fn=_is_transient,
)
def perform(batch: Batch | None) -> State[Any] | None:
    return None if batch and batch.perform() else Completed(name="Cached")


class Tasks(contextlib.ExitStack):
    """The tasks of one flow. Each computes in the thread that asks for it, or on the cluster if there is one."""

    def __init__(self, dask: str | None, workers: int | None) -> None:
        super().__init__()
        self.cluster = self.enter_context(Cluster(dask, workers)) if dask or workers else None
        self._makers: dict[str, State[Any]] = {}  # by artifact, to draw the flow's graph

    def compute(self, cache: Cache, calls: list[Call], label: str) -> None:
        """`calls` are items of one step."""
        cluster = self.cluster if calls[0].step.each or takes_the_device(calls[0]) else None
        if cluster and not cluster.is_apart(cache):
            cache.store.need(*{one for call in calls for one in call.stored_inputs})
            return _spread(cluster, cache, calls, label)
        if cluster and _through_remote(cluster, cache, calls, label):
            return None
        tasks = _tasks(cache, calls, label, ITEMS_PER_TASK)
        if len(tasks) > 1 and runs_a_model(calls[0]):
            for _, batch in tasks[1:]:
                batch.cache = replace(cache, is_queued=True)
            return relay([partial(self._run, named, batch) for named, batch in tasks])
        for named, batch in tasks:
            self._run(named, batch)
        return None

    def _run(self, named: Task[..., Any], batch: Batch, drive: Drive | None = None) -> None:
        batch.drive = drive
        if not _is_recorded():
            batch.perform_without_prefect()
            return
        digests = (item.digest for item in batch.calls[0].stored_inputs)
        upstream = {id(state): state for digest in digests if (state := self._makers.get(digest))}
        state = named(batch, return_state=True, wait_for=list(upstream.values()))
        result_of(state)  # raises what the step raised
        records = filter(None, map(batch.cache.find, batch.calls))
        self._makers |= {artifact.digest: state for record in records for artifact in record.made}

    def cached(self, label: str) -> None:
        if _is_recorded():
            _named("cached", label, 1)(None, return_state=True)

    def once(self, name: str, work: Callable[[], T]) -> T:
        """A task that is no step. Its value stays out of Prefect's hands, which would walk through all of it."""
        if not _is_recorded():
            return work()
        values: list[T] = []
        task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(
            lambda: values.append(work())
        )()
        return values[0]


def _tasks(
    cache: Cache, calls: list[Call], label: str, size: int, errand: "Errand | None" = None
) -> list[tuple[Task[..., Any], Batch]]:
    groups = (calls[start : start + size] for start in range(0, len(calls), size))
    return [(_named(calls[0].step.name, label, len(group)), Batch(cache, group, errand)) for group in groups]


def _through_remote(cluster: Cluster, cache: Cache, calls: list[Call], label: str) -> bool:
    """Whether workers with stores of their own did the calls. If the remote is lost, the work goes on here."""
    from lossbook.flows.backends.worker_stores import Errand, can_travel

    if cache.remote and cache.remote.uploads and can_travel(calls[0]):
        with cache.remote.tolerated():
            try:
                _spread(cluster, cache, calls, label, Errand.prepared(cache, calls, cluster.lacking))
            finally:
                cache.remote.expect_more()
            return True
    return False


def _spread(cluster: Cluster, cache: Cache, calls: list[Call], label: str, errand: "Errand | None" = None) -> None:
    def upload(batch: Batch) -> None:
        if cache.remote and not errand:
            cache.remote.add(*filter(None, map(cache.find, batch.calls)))
            cache.remote.flush()

    unconnected = replace(cache, store=replace(cache.store, fetch=None), remote=None)
    tasks = _tasks(unconnected, calls, label, cluster.items_per_task(len(calls)), errand)
    if _is_recorded():
        try:
            return cluster.run(tasks, upload)
        except Exception:  # a worker asks the server for its version before its first task
            if _is_recorded():
                raise
    return cluster.run([(None, batch) for _, batch in tasks], upload)


def _named(name: str, label: str, count: int) -> Task[..., Any]:
    shown = f"{name}{f' ×{count}' if count > 1 else ''}: {label}"
    # Prefect reads a run name as a format string, and the label holds users' names.
    return perform.with_options(name=name, task_run_name=shown.replace("{", "{{").replace("}", "}}"))
