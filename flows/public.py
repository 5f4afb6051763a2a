"""The flows that users call and deploy. Import them from `lossbook.flows`.

`options` takes the keyword arguments of the function of the same purpose in `lossbook`. Each flow returns what
`--json` prints, and fails if a job failed or a limit was exceeded.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec

from prefect import Flow, get_run_logger
from prefect.exceptions import FailedRun
from prefect.states import Failed

from lossbook.flows.backends.flow import abridged, post_tables, summary_of
from lossbook.flows.backends.launcher import in_this_flow
from lossbook.flows.options.declare import listed
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.calib import calib_pipeline
from lossbook.flows.pipelines.compare import compare_pipeline
from lossbook.flows.pipelines.eval import eval_pipeline
from lossbook.flows.pipelines.filter import filter_pipeline, selections_of
from lossbook.flows.pipelines.quantize import quantize_pipeline
from lossbook.flows.pipelines.sweep import sweep_pipeline
from lossbook.flows.pipelines.tokenize import tokenize_pipeline
from lossbook.flows.project.file import FILE_NAME
from lossbook.flows.project.opening import project_path
from lossbook.flows.project.pipeline import run_project
from lossbook.flows.project.schedules import is_scheduled, turn
from lossbook.store.credentials import HIDDEN, holds_secret
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.formatting import counted
from lossbook.store.remote.url import parse_remote
from lossbook.tasks.user_code.transforms import Transformed

Data = str | Transformed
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
    hidden = {name for name, value in given.items() if name == "notify" or holds_secret({name: value})}
    return {name: HIDDEN if name in hidden else _shown(value) for name, value in given.items()}


def _shown(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shown, value))
    return repr(value) if isinstance(value, Transformed) else value


def _public(name: str) -> Callable[[Callable[P, dict[str, Any]]], Flow[P, dict[str, Any]]]:
    return lambda function: _Flow(function, name=name, persist_result=False)


@_public("lossbook-eval")
def eval_flow(models: list[str], data: Data | list[Data], options: Given = None) -> dict[str, Any]:
    """Score models on a source, or on each of several."""
    return _run(partial(eval_pipeline, models, listed(data), **options or {}))


@_public("lossbook-compare")
def compare_flow(reference: str, models: list[str], data: Data | list[Data], options: Given = None) -> dict[str, Any]:
    """Compare models with a reference."""
    return _run(partial(compare_pipeline, reference, models, listed(data), **options or {}), "comparison")


@_public("lossbook-calib")
def calib_flow(recipe: str, tokenizer: str, options: Given = None) -> dict[str, Any]:
    """Build a calibration set."""
    return _run(partial(calib_pipeline, recipe, tokenizer, **options or {}), "calibration")


@_public("lossbook-tokenize")
def tokenize_flow(data: Data, tokenizer: str, out: str, options: Given = None) -> dict[str, Any]:
    """Write a token file."""
    return _run(partial(tokenize_pipeline, data, tokenizer, out, **options or {}))


@_public("lossbook-filter")
def filter_flow(model: str, data: Data, out: str, options: Given = None) -> dict[str, Any]:
    """Keep the rows of a source that a model, or a condition, chooses."""
    return _run(partial(filter_pipeline, model, data, out, **options or {}), "selection")


@_public("lossbook-quantize")
def quantize_flow(
    base: str, tool: str, scheme: str | list[str] | None, out: str, options: Given = None
) -> dict[str, Any]:
    """Quantize a model, and register it. With `size` among the options, the scheme is None."""
    return _run(partial(quantize_pipeline, base, tool, scheme, out, **options or {}), "registration")


@_public("lossbook-sweep")
def sweep_flow(
    base: str,
    tool: str,
    schemes: str | list[str],
    recipes: str | list[str],
    data: Data | list[Data],
    options: Given = None,
) -> dict[str, Any]:
    """Quantize with each scheme, recipe and seed, and compare with the base."""
    grid = listed(schemes), listed(recipes), listed(data)
    return _run(partial(sweep_pipeline, base, tool, *grid, **options or {}), "sweep")


@_public("lossbook-run")
def project_flow(path: str = FILE_NAME, options: Given = None) -> dict[str, Any]:
    """Bring all that a project file asks for up to date."""
    scheduled = is_scheduled(file := project_path(path))
    try:
        lock = turn(file, (options or {}).get("store"))
        return _run(partial(run_project, path, may_wait=scheduled, lock=lock, **options or {}))
    except LossbookError as error:
        if not scheduled:
            raise
        # For an exception, Prefect would log a traceback and keep a file that nothing prunes, in every run.
        logging.getLogger("prefect.flow_runs").addFilter(_is_unexpected)
        return Failed(message=str(error))  # type: ignore[return-value]


def _is_unexpected(record: logging.LogRecord) -> bool:
    """The process of a scheduled run raises its own failed state again, and would log that with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))


def _run(execute: Callable[[], Outcome], kind: str | None = None) -> dict[str, Any]:
    with in_this_flow():
        outcome, log = execute(), get_run_logger()
    if outcome.is_news:
        post_tables(outcome)
    # Most scheduled runs compute nothing, and would repeat each model's notes in Prefect's database.
    for note in outcome.notes if outcome.computed else filter(None, [abridged(outcome.notes)]):
        log.warning(note)
    log.info(f"{counted(outcome.computed, '{step|steps}')} computed, {outcome.cached:,} cached.")
    if outcome.problems:
        raise LossbookError(summary_of(outcome.problems))
    if kind == "registration":
        return outcome.summary(outcome.delivered or [])
    if kind == "selection":
        return outcome.summary(selections_of(outcome))
    return outcome.summary([result.row for result in outcome.of_kind(kind)] if kind else None)
