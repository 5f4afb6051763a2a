"""The command `run`."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossbook.cli.calib import show_calibrations
from lossbook.cli.filter import show_selections
from lossbook.cli.options import Json, ProjectFile, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.quantize import show_allocation
from lossbook.cli.register import show_models
from lossbook.cli.result_tables import show_comparisons, show_scores
from lossbook.cli.sweep import show_sweeps
from lossbook.flows.options.quantizers import RunProjectOptions
from lossbook.store.formatting import visible

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome


@with_options(RunProjectOptions, main="dry_run")
def command(file: ProjectFile = Path("lossbook.toml"), json: Json = False, **options: Any) -> None:
    """Compute whatever a project file asks for that is not cached.

    \b
    Example:
      lossbook run --dry-run
    """
    from lossbook.flows.project.pipeline import run_project

    run_command(partial(run_project, file, **options), _show, json=json)


def _show(outcome: "Outcome") -> None:
    made = [result.row for result in outcome.of_kind("registration") if "warnings" in result.entry.body]
    show_models(made, "Made", brief=True)
    print(end="\n" * bool(made))
    for _, results in itertools.groupby(outcome.of_kind("allocation"), lambda result: result.entry.slot):
        show_allocation([result.row for result in results])
        print()
    shows: dict[str, Callable[[Outcome], None]] = {
        "calibration": partial(show_calibrations, brief=True),
        "score": partial(show_scores, brief=True),
        "comparison": partial(show_comparisons, brief=True),
        "sweep": show_sweeps,
    }
    for kind, show in shows.items():
        if outcome.of_kind(kind):
            show(outcome)
            print()
    show_selections(outcome)
    if report := outcome.delivered:
        print(f"The report is {visible(report.relative_to(Path.cwd()) if Path.cwd() in report.parents else report)}.")
