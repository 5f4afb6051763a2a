"""What every computing command does with its request: run it, show what came of it, and choose the exit status."""

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

from lossbook.cli.output import as_json, complain, print_table
from lossbook.store.errors import InputError

if TYPE_CHECKING:
    from lossbook.flows.request import Outcome, Request

LIMIT_EXCEEDED = 3


def carry_out(
    request: "Request",
    show: Callable[["Outcome"], None],
    *,
    json: bool,
    kinds: tuple[str, ...] | None = None,
    results: Callable[["Outcome"], list[dict[str, Any]]] | None = None,
) -> None:
    """With `json`, the results are what `results` gives, else the rows of `kinds`, else all rows."""
    from lossbook.flows.session import execute

    with contextlib.redirect_stdout(sys.stderr):  # whatever a library or a model's own code prints
        outcome = execute(request)
    if json:
        rows = [result.row for result in outcome.results if kinds is None or result.entry.kind in kinds]
        print(as_json(outcome.summary(results(outcome) if results and outcome.entries else rows)))
    elif outcome.plan is not None:
        _show_plan(outcome)
    elif outcome.entries:
        show(outcome)
    sys.stdout.flush()
    for note in outcome.notes:
        complain(note, label="note")
    if outcome.entries and outcome.computed + outcome.cached and not json:
        complain(f"{outcome.computed:,} steps computed, {outcome.cached:,} cached.", label=None)
    for breach in outcome.limits_exceeded:
        complain(breach, label="limit exceeded")
    for failure in outcome.failures:
        if os.environ.get("LOSSBOOK_DEBUG"):
            traceback.print_exception(failure)
        complain(str(failure))
    if outcome.failures:
        # A project's file was good, or it would not have run; what failed in it is work that failed.
        bad_input = request.command != "run" and all(isinstance(one, InputError) for one in outcome.failures)
        raise typer.Exit(2 if bad_input else 1)
    if outcome.breaches:
        raise typer.Exit(LIMIT_EXCEEDED)


def _show_plan(outcome: "Outcome") -> None:
    for job, steps in itertools.groupby(outcome.plan or [], lambda step: step.job):
        rows = [(step.step, step.state, _count(step.count), step.reason or "") for step in steps]
        print_table(["step", "state", "count", "why"], rows, title=job, right=["count"])
        print()
    pending = any(step.state != "cached" for step in outcome.plan or [])
    more = ", and then those whose inputs turn out to differ" if pending else ""
    print(f"Dry run: {outcome.computed:,} steps would run{more}; {outcome.cached:,} are cached.")


def _count(count: int | None) -> str:
    return "" if count is None else f"{count:,}" if count else "shared"
