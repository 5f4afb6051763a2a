"""Computed steps as Prefect tasks.

Prefect's own cache is off: it keys a path rather than the file, and hits when the output is gone. The store decides
what is a hit, and tasks carry only digests, never data.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.runtime import deployment
from prefect.states import Completed

from lossbook.flows.backends import server
from lossbook.flows.backends.cluster import Cluster
from lossbook.flows.backends.direct import RETRY_SECONDS, TRANSIENT, Backend, Work
from lossbook.flows.options.groups import RunOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.plan import JobProgress
from lossbook.store.credentials import holds_secret
from lossbook.store.errors import InputError, LossbookError, TransientError


def _is_transient(task: Any, task_run: Any, state: "State[Any]") -> bool:
    return isinstance(state.result(raise_on_failure=False), TRANSIENT)


# Evaluated, `State[Any]` is a new class in whichever module names it first, and a Dask worker could not unpickle that.
@task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(RETRY_SECONDS),
    retry_delay_seconds=RETRY_SECONDS,
    retry_condition_fn=_is_transient,
)
def perform(work: Work | None) -> "State[Any] | None":
    try:
        return None if work and work.perform() else Completed(name="Cached")
    except Exception as error:
        # Prefect stores the error with its causes, and a library's may quote a URL from the environment.
        if not holds_secret([str(error), *traceback.format_exception(error, limit=0)]):
            raise
        kind = TransientError if isinstance(error, TRANSIENT) else LossbookError
        raise (InputError if isinstance(error, InputError) else kind)(str(error)) from None


class PrefectBackend(Backend):
    """Its tasks belong to the flow that is running. Without one, or its server, steps are still computed."""

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options)
        self._makers: dict[str, State[Any]] = {}  # by artifact, to draw the flow's graph
        if (context := FlowRunContext.get()) and (flow_run := context.flow_run):
            self.identity = str(flow_run.id), str(deployment.name).rsplit("@", 1)[0] if flow_run.deployment_id else None

    def perform(self, work: Work, label: str) -> None:
        if not _is_recorded():
            return super().perform(work, label)
        digests = (item.digest for item in work.calls[0].stored_inputs)
        upstream = {id(state): state for digest in digests if (state := self._makers.get(digest))}
        state = _task_for(work, label)(work, return_state=True, wait_for=list(upstream.values()))
        state.result()  # raises what the step raised
        records = filter(None, map(work.cache.find, work.calls))
        self._makers |= {artifact.digest: state for record in records for artifact in record.made}
        return None

    def submit(self, cluster: Cluster, works: list[Work], label: str, on_done: Callable[[Work], None]) -> None:
        if _is_recorded():
            try:
                return cluster.run([(_task_for(work, label), work) for work in works], on_done)
            except Exception:  # a worker asks the server for its version before its first task
                if _is_recorded():
                    raise
        return super().submit(cluster, works, label, on_done)

    def publish(self, publish: Callable[[], Outcome], jobs: Sequence[JobProgress]) -> Outcome:
        """Most scheduled runs compute nothing, and must leave little in Prefect's database: one task for all."""
        cached = [job.label for job in jobs if job.hits and not (job.misses or job.has_failed)]
        if cached and _is_recorded():
            _named("cached", cached[0] if len(cached) == 1 else f"{len(cached):,} jobs")(None, return_state=True)
        if not (_is_recorded() and any(job.misses for job in jobs)):
            return publish()
        outcomes: list[Outcome] = []  # kept out of Prefect's hands, which would walk through all of it
        as_task = task(name="publish", task_run_name="publish", cache_policy=NO_CACHE, persist_result=False)
        as_task(lambda: outcomes.append(publish()))()
        return outcomes[0]


def _is_recorded() -> bool:
    return FlowRunContext.get() is not None and not server.has_died()


def _task_for(work: Work, label: str) -> Task[..., Any]:
    return _named(work.calls[0].step.name, label, len(work.calls))


def _named(name: str, label: str, count: int = 1) -> Task[..., Any]:
    shown = f"{name}{f' ×{count}' if count > 1 else ''}: {label}"
    # Prefect reads a run name as a format string, and the label holds users' names.
    return perform.with_options(name=name, task_run_name=shown.replace("{", "{{").replace("}", "}}"))
