"""What every computing command does with its pipeline: run it, show what came of it, and choose the exit status."""

import contextlib
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

from lossbook.cli.notes import once_for_all_models
from lossbook.cli.output import as_json, complain, print_table
from lossbook.store.errors import InputError
from lossbook.store.formatting import counted

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome

LIMIT_EXCEEDED = 3


def run_command(
    execute: Callable[[], "Outcome"],
    show: Callable[["Outcome"], None],
    *,
    json: bool,
    kinds: tuple[str, ...] | None = None,
    results: Callable[["Outcome"], list[dict[str, Any]]] | None = None,
) -> None:
    """With `json`, the results are what `results` gives, else the rows of `kinds`, else all rows."""
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library or a model's own code prints
        outcome = execute()
    if json:
        rows = [result.row for result in outcome.results if kinds is None or result.entry.kind in kinds]
        print(as_json(outcome.summary(results(outcome) if results and outcome.entries else rows)))
    elif outcome.plan is not None:
        _show_plan(outcome)
    elif outcome.entries:
        show(outcome)
    sys.stdout.flush()
    for note in once_for_all_models(outcome.notes, _models(outcome)):
        complain(note, label="note")
    if outcome.entries and outcome.computed + outcome.cached and not json:
        complain(f"{counted(outcome.computed, '{step|steps}')} computed, {outcome.cached:,} cached.", label=None)
    for problem in outcome.problems:
        if problem.error and os.environ.get("LOSSBOOK_DEBUG"):
            traceback.print_exception(problem.error)
        complain(problem.text, label="error" if problem.error else "limit exceeded")
    if outcome.command == "run" and (model := next((one.model for one in outcome.problems if one.model), None)):
        from lossbook.flows.verdicts import accept_command  # it imports DuckDB, which --help does without

        complain(f"If that is expected: {accept_command(model)}", label=None)
    if outcome.failures:
        # A project's file was good, or it would not have run; what failed in it is work that failed.
        bad_input = outcome.command != "run" and all(isinstance(one, InputError) for one in outcome.failures)
        raise typer.Exit(2 if bad_input else 1)
    if outcome.breaches:
        raise typer.Exit(LIMIT_EXCEEDED)


def _models(outcome: "Outcome") -> set[str]:
    return {result.row["model"] for result in outcome.results if "model" in result.row}


def _show_plan(outcome: "Outcome") -> None:
    jobs = outcome.plan or []
    print_table(["job", "state", "why"], [(job.job, job.state, job.reason or "") for job in jobs])
    print()
    count = Counter(job.state for job in jobs)
    due = count["due"] + count["waiting"]
    waiting = f", {count['waiting']:,} of them waiting for another" if count["waiting"] else ""
    total = counted(len(jobs), "{job|jobs}")
    print(f"Dry run: {due:,} of {total} due{waiting}; {count['cached']:,} cached.")
