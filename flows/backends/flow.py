"""A run as a Prefect flow.

The work is done in the caller's thread, within the flow's context. Prefect's engine, which talks to the server and
retries for minutes if that is gone, runs in another thread. So the caller decides how long to wait for it.
"""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, Self

from prefect import Flow, State
from prefect.artifacts import create_table_artifact
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import PrefectHTTPStatusError
from prefect.logging.handlers import APILogWorker
from prefect.states import Crashed, Failed

from lossbook.catalog.lookups import gates_of
from lossbook.flows.backends import server
from lossbook.flows.outcome import Outcome
from lossbook.flows.verdicts import Problem
from lossbook.store.errors import LossbookError

PATIENCE_SECONDS = 15  # for the server to record a flow's start, and again its end
MAX_LINES = 3  # of a state's message, which Prefect stores several times over
MAX_NEW = 50
UNHARMED = "Its record of this run is incomplete, but the results are whole and in the store."
TABLE_COLUMNS = {
    "score": ("model", "dataset", "protocol", "length", "tokens", "perplexity", "ci_low", "ci_high", "bits_per_byte"),
    "comparison": ("model", "reference", "dataset", "kl_mean", "ratio", "ratio_low", "ratio_high", "verdict"),
    "sweep": ("base", "scheme", "recipe", "dataset", "seeds", "size", "kl_mean", "kl_sd", "verdict", "too_few_seeds"),
    "calibration": ("name", "recipe", "tokenizer", "rows", "length", "digest"),
}


@dataclass(frozen=True)
class _Handover:
    """What passes between the caller's thread and the engine's."""

    context: Future[contextvars.Context] = field(default_factory=Future)  # of the flow, once it is running
    outcome: Future[Outcome] = field(default_factory=Future)
    recorded: Future[None] = field(default_factory=Future)


class _PlainFlow(Flow[..., Any]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """They are JSON data already. Prefect would import FastAPI to convert them, which takes 0.15 s."""
        return parameters


# It comes by a context variable: a Dask worker is sent the flow, and with it all that it closes over.
_handover: contextvars.ContextVar[_Handover] = contextvars.ContextVar("handover")
_quieting = threading.Lock()
_consoles: list[bool] = []  # for each flow that is running, the setting that the first one found


class OwnFlow:
    """A new flow, which is a subflow if the caller is in one of their own. The outcome's problems fail it."""

    outcome: Outcome  # set by the end of the block, unless that raises

    def __init__(self, name: str, parameters: dict[str, Any]) -> None:
        self._name, self._parameters = name, parameters

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """If the server is lost at any point, the block goes on all the same, and the outcome gets a note."""
        if not server.is_ready():
            yield self
            self.outcome.notes.append(f"The local Prefect server did not answer. {UNHARMED} {server.remedy()}")
            return
        handover = _Handover()
        with _quiet_console():
            arguments = (_engine, handover, self._name, self._parameters)
            threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
            try:
                _wait_for(handover.context, handover.recorded)
                if handover.recorded.done():
                    _raise_refusal(handover.recorded.exception())
                with _within(handover.context.result() if handover.context.done() else contextvars.Context()):
                    yield self
                handover.outcome.set_result(self.outcome)
            except BaseException as error:
                handover.outcome.set_exception(error)
                raise
            finally:
                is_recorded = _wait_for(handover.recorded) and not handover.recorded.exception()
        if not is_recorded:
            self.outcome.notes.append(f"The Prefect server stopped answering. {UNHARMED}")


@contextlib.contextmanager
def _within(context: contextvars.Context) -> Iterator[None]:
    """`Context.run` for a block."""
    tokens = [(one, one.set(value)) for one, value in context.items() if one.get(None) is not value]
    try:
        yield
    finally:
        for variable, token in tokens:
            variable.reset(token)


def _engine(handover: _Handover, name: str, parameters: dict[str, Any]) -> None:
    _handover.set(handover)
    try:
        _PlainFlow(_body, name=name, persist_result=False, validate_parameters=False)(parameters, return_state=True)
        # Logs and task runs are sent in the background, and the command may end the process at once.
        for worker in (APILogWorker, EventsWorker):
            worker.drain_all()
    except BaseException as error:
        handover.recorded.set_exception(error)
    else:
        handover.recorded.set_result(None)


def _body(request: dict[str, Any]) -> "State[Any] | None":
    handover = _handover.get()
    handover.context.set_result(contextvars.copy_context())
    error = handover.outcome.exception()
    if server.has_died():
        raise GeneratorExit  # the one way out of a flow that the engine does not try to report
    if isinstance(error, Exception):
        raise error
    if error:
        return Crashed(message="It was stopped.")
    post_tables(outcome := handover.outcome.result())
    return Failed(message=summary_of(outcome.problems)) if outcome.problems else None


def _wait_for(*futures: Future[Any]) -> bool:
    """Whether one of them is done in time. A server that is known to be dead gets one second."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not wait(futures, timeout=1, return_when=FIRST_COMPLETED).done:
        if server.has_died() or time.monotonic() > deadline:
            return False
    return True


def _raise_refusal(error: BaseException | None) -> None:
    """A wrong login, say, which the user must hear of before any work is done."""
    if isinstance(error, PrefectHTTPStatusError) and error.response.is_client_error:
        if error.response.status_code in (401, 403):
            raise LossbookError(
                "Your Prefect server refused the login. Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING."
            )
        raise LossbookError(f"Your Prefect server refused the run: {error}")


def abridged(lines: Sequence[str]) -> str:
    more = len(lines) - MAX_LINES
    return "\n".join([*lines[:MAX_LINES], *[f"And {more:,} more."] * (more > 0)])


def summary_of(problems: Sequence[Problem]) -> str:
    """One line, with all that is new, and of the rest no more than the start."""
    shown = [one for place, one in enumerate(problems) if place < (MAX_NEW if one.is_new else MAX_LINES)]
    more = len(problems) - len(shown)
    return " ".join([*(" ".join(one.text.split()) for one in shown), *[f"And {more:,} more."] * (more > 0)])


def post_tables(outcome: Outcome) -> None:
    """Copies of what the catalog has, so one that cannot be posted fails no run."""
    try:
        ids = [one.row["score_id"] for one in outcome.of_kind("score")]
        if gates := (outcome.is_gated or outcome.problems) and gates_of(outcome.store, ids):
            create_table_artifact(gates, key="lossbook-gates", description=f"Limits in run {outcome.run_id}")
        for kind, columns in TABLE_COLUMNS.items():
            if table := [{name: one.row[name] for name in columns} for one in outcome.of_kind(kind)]:
                create_table_artifact(table, key=f"lossbook-{kind}s", description=f"Results of run {outcome.run_id}")
    except Exception as error:
        outcome.notes.append(f"The tables of results could not be posted to Prefect ({type(error).__name__}).")


@contextlib.contextmanager
def _quiet_console() -> Iterator[None]:
    """Keep Prefect's lines and tracebacks for its own log. Within a user's flow, their settings stand."""
    logger, nowhere = logging.getLogger("prefect"), logging.NullHandler()
    with _quieting:  # flows in several threads overlap, and the last to end restores
        _consoles.append(_consoles[0] if _consoles else logger.propagate)
        if FlowRunContext.get() is None:
            logger.propagate = False
    logger.addHandler(nowhere)
    try:
        yield
    finally:
        logger.removeHandler(nowhere)
        with _quieting:
            before = _consoles.pop()
            if not _consoles:
                logger.propagate = before
