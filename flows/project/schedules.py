"""`serve`: a Prefect deployment for each of a project's schedules, and a runner for them."""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client, runtime, serve
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.context import FlowRunContext
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Interval
from prefect.types.entrypoint import EntrypointType

from lossbook.flows.backends import server
from lossbook.flows.backends.dead_runs import crashes_since, mark_crashed, unfinished_runs
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import Spec
from lossbook.flows.outputs import Paths
from lossbook.flows.project.alerts import KILLED, Alerts, chosen_urls
from lossbook.flows.project.alerts import VARIABLE as NOTIFY
from lossbook.flows.project.file import Schedule
from lossbook.flows.project.opening import open_project, project_path
from lossbook.flows.project.paths import add_paths
from lossbook.flows.quantities import parse_duration
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.remote.url import VARIABLE, RemoteUrl

POLL_SECONDS = 5
OUTAGE_SECONDS = 30
START_TIME = timedelta(minutes=5)  # at most, for a run's process


def serve_project(flow: Flow[..., Any], path: Path, options: dict[str, Any], announce: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM, which pause the schedules."""
    file = project_path(path)
    urls = chosen_urls(listed(options.pop("notify", None)))
    os.environ[NOTIFY] = " ".join(urls)  # not as a parameter of the deployments, which Prefect would store
    project, in_force = open_project(file, options)
    if not (schedules := project.schedules):
        raise InputError(f'{file.name} has no schedules. Add one, such as [schedules.nightly] with cron = "0 3 * * *".')
    store = Store.find(in_force.get("store"), start=file.parent)
    add_paths(paths := Paths(store, file.parent), project, file)
    paths.check()  # now, while somebody is watching
    options = {name: value for name, value in options.items() if value} | {"store": str(store.root)}
    if remote := options.pop("remote", None):  # it may hold credentials, and Prefect stores a deployment's parameters
        os.environ[VARIABLE] = "none" if remote == "none" else RemoteUrl.of(remote).given
    deployments = [_deployment(flow, file, name, schedule, options) for name, schedule in schedules.items()]
    with server.local_server() as local:
        for name, schedule in schedules.items():
            when = f"cron {schedule.cron}" if schedule.cron else f"every {schedule.interval}"
            announce(f"Serving {name}: {when} ({schedule.timezone}), into {store.root}")
        if local:
            announce(f"Prefect's UI is at {local.url}; `lossbook server ui` gives its password. Ctrl-C stops serving.")
        # Each run is a `python -m`, which would let the project's own files shadow our imports.
        os.environ["PYTHONSAFEPATH"] = "1"
        names = [f"{flow.name}/{deployment.name}" for deployment in deployments]
        watch = _Watch(store.create(), names, local, Alerts(file, urls, store.root))
        watch.look(first=True)
        threading.Thread(target=contextvars.copy_context().run, args=(watch.keep,), daemon=True).start()
        _serve_through_outages(deployments, announce)


def _serve_through_outages(deployments: list[RunnerDeployment], announce: Callable[[str], None]) -> None:
    """Prefect's runner gives up when its server has been away for some minutes."""
    while True:
        try:
            # A runner at its limit would leave due runs waiting, and so piling up.
            limit = 4 * len(deployments)
            return serve(*deployments, print_starting_message=False, limit=limit, query_seconds=POLL_SECONDS)
        except Exception as error:
            if not _is_outage(error):
                raise
            announce("The Prefect server does not answer. Serving goes on when it is back.")
            time.sleep(OUTAGE_SECONDS)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_outage, error.exceptions))
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error
    if isinstance(error, httpx.TransportError) or "exceeded error threshold" in str(error):
        return True
    return error is not None and _is_outage(error.__cause__ or error.__context__)


def is_scheduled(file: Path) -> bool:
    """Whether the flow run in hand is one of a series, so that what is not ready can be left to the next."""
    context = FlowRunContext.get()
    return bool(context and context.flow_run and (context.flow_run.auto_scheduled or _served_as(file)))


@contextlib.contextmanager
def turn(file: Path, store: Spec | None) -> Iterator[None]:
    """A served run holds its schedule's lock. It shows that the run is alive, and no fault of Prefect's can lift it."""
    with contextlib.ExitStack() as stack:
        if name := _served_as(file):
            found = Store.find(store, start=file.parent).create()
            stack.enter_context(found.lock(_lock_of(name), waiting_for="this schedule's last run", keep=True))
        yield


def _served_as(file: Path) -> str | None:
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return None
    name = str(runtime.deployment.name)
    return name if name.endswith(_suffix(file)) else None


def _suffix(file: Path) -> str:
    """One server serves all of a user's projects, which may well use the same names."""
    return f"@{digest_of(str(file))[:6]}"


def _lock_of(deployment: str) -> str:
    return f"schedule-{digest_of(deployment)[:16]}"


class _Watch:
    """Revives the local server, and ends the runs that were killed: each would hold its schedule's one slot.

    It also tells of a run that crashed, which could not do so itself.
    """

    def __init__(self, store: Store, deployments: list[str], local: server.Server | None, alerts: Alerts) -> None:
        self._store, self._deployments, self._local, self._alerts = store, deployments, local, alerts
        self._since = datetime.now(UTC)  # the last crash that was seen
        self._suspects: set[UUID] = set()

    def keep(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with contextlib.suppress(Exception):  # the server is away, and there is another look
                if self._local:
                    server.revive()
                self.look()

    def look(self, *, first: bool = False) -> None:
        """A run has no lock while its process starts, and for an instant after it begins and before it ends."""
        suspects = set()
        with get_client(sync_client=True) as client:
            for name in self._deployments:
                try:
                    deployment = client.read_deployment_by_name(name)
                except ObjectNotFound:
                    continue
                for run in unfinished_runs(client, deployment_id={"any_": [deployment.id]}):
                    if run.state is None or self._store.is_locked(_lock_of(deployment.name)):
                        continue
                    starting = run.state.is_pending() and datetime.now(UTC) - run.state.timestamp < START_TIME
                    if first or (run.state.id in self._suspects and not starting):
                        mark_crashed(client, run)
                    suspects.add(run.state.id)
                # Stopping `serve` ends its runs as crashed too, and then nobody is left to tell of that.
                until = datetime.now(UTC) - timedelta(seconds=2 * POLL_SECONDS)
                if crashes := [one for one in crashes_since(client, deployment.id, self._since) if one < until]:
                    self._since = max(crashes)
                    self._alerts.tell([KILLED], is_whole=False)
        self._suspects = suspects


def _deployment(
    flow: Flow[..., Any], file: Path, name: str, schedule: Schedule, options: dict[str, Any]
) -> RunnerDeployment:
    """Its only parameters are the file's path and the flags, so each run reads the file and its globs afresh."""
    try:
        when = (
            Cron(schedule.cron, timezone=schedule.timezone)
            if schedule.cron
            else Interval(timedelta(seconds=parse_duration(str(schedule.interval), name)), timezone=schedule.timezone)
        )
        made: Any = flow.to_deployment(
            name=name + _suffix(file),
            description=f"The schedule {name} of {file}",
            schedules=[when],
            parameters={"path": str(file), "options": options},
            # A run that comes due while the last is still going is cancelled rather than queued.
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except Exception as error:  # Prefect refuses a name or a cron line with errors of several kinds
        raise InputError(f"{file.name}: Prefect refuses schedules.{name}: {error} Fix it.") from None
    assert isinstance(made, RunnerDeployment)
    return made
