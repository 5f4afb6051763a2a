"""The flows that users call and deploy. Import them from `lossbook.flows`.

`options` takes the keyword arguments of the function of the same purpose in `lossbook`. Each flow returns what
`--json` prints, and fails if a job failed or a limit was exceeded.
"""

from collections.abc import Callable
from typing import Any, ParamSpec

from prefect import Flow, get_run_logger
from prefect.states import Failed

from lossbook.flows.backends.flow import abridged, post_tables
from lossbook.flows.options.groups import listed
from lossbook.flows.pipelines.calib import calib_request
from lossbook.flows.pipelines.compare import compare_request
from lossbook.flows.pipelines.eval import eval_request
from lossbook.flows.pipelines.tokenize import tokenize_request
from lossbook.flows.project.file import FILE_NAME
from lossbook.flows.project.jobs import project_path, project_request
from lossbook.flows.project.schedules import is_scheduled, turn
from lossbook.flows.request import Request
from lossbook.flows.session import execute
from lossbook.store.credentials import HIDDEN, holds_secret
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.remote.url import parse_remote

Given = dict[str, Any] | None
P = ParamSpec("P")


class _Flow(Flow[P, dict[str, Any]]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """As Prefect stores them, which it does before the flow can refuse a secret."""
        shown = _without_secrets(parameters)
        if isinstance(options := parameters.get("options"), dict):
            shown["options"] = _without_secrets(options)
            if options.get("remote"):
                try:
                    shown["options"]["remote"] = str(parse_remote(options["remote"]))
                except InputError:
                    shown["options"]["remote"] = "not a URL"
        return super().serialize_parameters(shown)


def _without_secrets(given: dict[str, Any]) -> dict[str, Any]:
    return {name: HIDDEN if holds_secret({name: value}) else value for name, value in given.items()}


def _public(name: str) -> Callable[[Callable[P, dict[str, Any]]], Flow[P, dict[str, Any]]]:
    return lambda function: _Flow(function, name=name, persist_result=False)


@_public("lossbook-eval")
def eval_flow(models: list[str], data: str | list[str], options: Given = None) -> dict[str, Any]:
    """Score models on a source, or on each of several."""
    return _carry_out(eval_request(models, listed(data), **options or {}))


@_public("lossbook-compare")
def compare_flow(reference: str, models: list[str], data: str | list[str], options: Given = None) -> dict[str, Any]:
    """Compare models with a reference."""
    return _carry_out(compare_request(reference, models, listed(data), **options or {}), "comparison")


@_public("lossbook-calib")
def calib_flow(recipe: str, tokenizer: str, options: Given = None) -> dict[str, Any]:
    """Build a calibration set."""
    return _carry_out(calib_request(recipe, tokenizer, **options or {}), "calibration")


@_public("lossbook-tokenize")
def tokenize_flow(data: str, tokenizer: str, out: str, options: Given = None) -> dict[str, Any]:
    """Write a token file."""
    return _carry_out(tokenize_request(data, tokenizer, out, **options or {}))


@_public("lossbook-run")
def project_flow(path: str = FILE_NAME, options: Given = None) -> dict[str, Any]:
    """Bring all that a project file asks for up to date."""
    scheduled = is_scheduled(project_path(path))
    try:
        with turn(request := project_request(path, may_wait=scheduled, **options or {})):
            return _carry_out(request)
    except LossbookError as error:
        if not scheduled:
            raise
        # For an exception, Prefect would log a traceback and keep a file that nothing prunes, in every run.
        return Failed(message=str(error))  # type: ignore[return-value]


def _carry_out(request: Request, kind: str | None = None) -> dict[str, Any]:
    outcome, log = execute(request, in_this_flow=True), get_run_logger()
    if outcome.computed:
        post_tables(outcome)
    # Most scheduled runs compute nothing, and would repeat each model's notes in Prefect's database.
    for note in outcome.notes if outcome.computed else filter(None, [abridged(outcome.notes)]):
        log.warning(note)
    log.info(f"{outcome.computed} steps computed, {outcome.cached} cached.")
    if outcome.problems:
        raise LossbookError("\n".join(outcome.problems) if outcome.computed else abridged(outcome.problems))
    return outcome.summary([result.row for result in outcome.of_kind(kind)] if kind else None)
