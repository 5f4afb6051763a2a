"""Carrying out a request: plan it, answer from the cache if that is enough, and else run a flow."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from lossbook.flows.guest import as_guest
from lossbook.flows.planner import Planner
from lossbook.flows.request import Outcome, Request
from lossbook.flows.run import Run
from lossbook.flows.runner import MAX_REBUILDS
from lossbook.store.folder import GoneError
from lossbook.tasks.models import loaded

_current: "ContextVar[Session | None]" = ContextVar("session", default=None)


class Session(contextlib.ExitStack):
    """What runs can share: loaded models, and a hold on the local server. Without one, each run has its own."""

    def __init__(self, max_model_bytes: int = 0) -> None:
        super().__init__()
        self._models, self._holds_server = loaded.Models(max_model_bytes), False

    def __exit__(self, *details: object) -> None:
        self._models.free()
        self._holds_server = False
        super().__exit__(None, None, None)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The requests that are executed within the block belong to this session."""
        tokens = _current.set(self), loaded.models.set(self._models)
        try:
            yield
        finally:
            _current.reset(tokens[0])
            loaded.models.reset(tokens[1])

    def hold_server(self) -> None:
        from lossbook.flows.backends import server

        if not self._holds_server:
            self.enter_context(server.lease())
            self._holds_server = True


@as_guest()
def execute(request: Request, *, in_this_flow: bool = False) -> Outcome:
    """With `in_this_flow`, the tasks belong to the flow that is running."""
    run = Run(request)
    for _ in range(MAX_REBUILDS):
        try:
            return _execute(run, in_this_flow)
        except GoneError as error:
            run = run.again(error)
    return _execute(run, in_this_flow)


def _execute(run: Run, in_this_flow: bool) -> Outcome:
    request = run.request
    with Session() as own, (session := _current.get() or own).active(), run.recorded():
        planner = run.plan()
        if request.options.get("dry_run"):
            return run.dry_run(planner)
        if in_this_flow:
            return _work(run, planner)
        if not planner.unfinished:
            return run.publish()
        from lossbook.flows.backends import server
        from lossbook.flows.backends.preload import preload
        from lossbook.flows.tokenizing_process import tokenizing_process

        session.hold_server()
        with server.lease() as local, contextlib.ExitStack() as stack:  # a session's server may have been stopped
            if alone := not (request.options.get("dask") or request.options.get("workers")):
                plan = next(iter(planner.unfinished.values()))
                stack.enter_context(tokenizing_process([*plan.misses, *plan.guesses], run.cache))
                preload(plan, run.cache)
            with as_guest():  # gives the root logger back before the work, which may take hours
                from lossbook.flows.backends.flow import run_as_flow

            with server.connected(local, alone=alone):
                return run_as_flow(f"lossbook-{request.command}", request.parameters, lambda: _work(run, planner))


def _work(run: Run, planner: Planner) -> Outcome:
    from lossbook.flows.backends import flow
    from lossbook.flows.backends.tasks import Tasks
    from lossbook.flows.flow_runner import FlowRunner
    from lossbook.flows.progress import Meter

    options = run.request.options
    run.flow_run_id, run.schedule = flow.identity()
    with Tasks(options.get("dask"), options.get("workers")) as tasks:
        if not planner.unfinished:  # as most scheduled runs are, so they must leave little in Prefect's database
            tasks.cached(run.jobs[0].label if len(run.jobs) == 1 else f"all {len(run.jobs):,} jobs")
            return run.publish()
        run.runner = FlowRunner(run.cache, planner, tasks, Meter(quiet=bool(options.get("quiet"))))
        run.runner.run(run.jobs)
        return tasks.once("publish", run.publish)
