"""Starting a run's backend, which waits for the first step that is missing: the local server, a flow, and its tasks."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from lossbook.flows.backends.environment import import_prefect
from lossbook.flows.options.groups import RunOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.plan import JobProgress
from lossbook.flows.session import Session
from lossbook.store.errors import LossbookError
from lossbook.store.steps import Call

if TYPE_CHECKING:
    from lossbook.flows.backends.direct import Backend
    from lossbook.flows.backends.flow import OwnFlow

VARIABLE = "LOSSBOOK_BACKEND"  # `direct` computes without Prefect, which saves a test a second or more

_in_public_flow = ContextVar("in_public_flow", default=False)


@contextlib.contextmanager
def in_this_flow() -> Iterator[None]:
    """The tasks of a run within the block belong to the flow that is running, and not to a flow of their own."""
    token = _in_public_flow.set(True)
    try:
        yield
    finally:
        _in_public_flow.reset(token)


class Launcher(contextlib.ExitStack):
    def __init__(self, command: str, arguments: Mapping[str, Any], options: RunOptions, session: Session) -> None:
        super().__init__()
        self._command, self._arguments, self._options, self._session = command, arguments, options, session
        self._backend: Backend | None = self._in_prefect() if _in_public_flow.get() else None
        self._flow: OwnFlow | None = None
        self._failure: LossbookError | None = None

    def backend(self, first: Call) -> "Backend":
        """If it cannot start, it is not tried again for the next job."""
        if self._failure:
            raise self._failure
        if self._backend is None:
            try:
                self._backend = self._direct() if os.environ.get(VARIABLE) == "direct" else self._in_own_flow(first)
            except LossbookError as error:
                self._failure = error
                raise
        return self._backend

    def identity(self) -> tuple[str | None, str | None]:
        return self._backend.identity if self._backend else (None, None)

    def publish(self, publish: Callable[[], Outcome], jobs: Sequence[JobProgress]) -> Outcome:
        outcome = self._backend.publish(publish, jobs) if self._backend else publish()
        if self._flow:
            self._flow.outcome = outcome
        return outcome

    def _direct(self) -> "Backend":
        from lossbook.flows.backends.direct import Backend

        return self.enter_context(Backend(self._options))

    def _in_prefect(self) -> "Backend":
        from lossbook.flows.backends.tasks import PrefectBackend

        return self.enter_context(PrefectBackend(self._options))

    def _in_own_flow(self, first: Call) -> "Backend":
        from lossbook.flows.backends import server
        from lossbook.flows.backends.preload import preload

        self._session.hold_server(server.lease())
        local = self.enter_context(server.lease())  # a session's server may have been stopped
        if alone := not (self._options.get("dask") or self._options.get("workers")):
            preload(first)
        import_prefect()
        from lossbook.flows.backends.flow import OwnFlow

        self.enter_context(server.connected(local, alone=alone))
        given = {**self._arguments, **self._options}
        parameters = {name: _shown(value) for name, value in given.items() if value is not None and value is not False}
        self._flow = self.enter_context(OwnFlow(f"lossbook-{self._command}", parameters).running())
        return self._in_prefect()


def _shown(value: Any) -> Any:
    """As Prefect shows it with the flow run."""
    if isinstance(value, list | tuple | dict):
        return [_shown(item) for item in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, int | float):
        return value
    text = os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "name", value)
    return str(text).encode(errors="replace").decode()  # a file's name need not be UTF-8
