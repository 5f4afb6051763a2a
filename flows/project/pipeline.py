"""`run`: all that a project file asks for, through the same pipelines as the commands."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lossbook.flows.execute import execute
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import Spec
from lossbook.flows.outcome import Outcome, log
from lossbook.flows.process_globals import restore_globals
from lossbook.flows.project import tables
from lossbook.flows.project.alerts import Alerts, chosen_urls
from lossbook.flows.project.file import FILE_NAME
from lossbook.flows.project.opening import open_project, project_path
from lossbook.flows.project.paths import add_paths, report_of
from lossbook.flows.project.scope import Scope
from lossbook.flows.project.scorings import score_models
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.flows.verdicts import Problem
from lossbook.store.credentials import redacted
from lossbook.store.errors import LossbookError
from lossbook.store.keys import digest_of


@restore_globals()
def run_project(
    path: Spec = FILE_NAME, *, may_wait: bool = False, lock: AbstractContextManager[None] | None = None, **given: Any
) -> Outcome:
    """With `may_wait`, there will be another run, and a model that is not there yet is left to it."""
    file, urls = project_path(path), chosen_urls(listed(given.pop("notify", None)))
    alerts = Alerts(file, [] if given.get("dry_run") else urls, given.get("store"))
    with alerts.running():
        try:
            with lock or nullcontext():
                outcome = _run(file, may_wait, given)
        except Exception as error:
            text = f"The run could not go on. {error if isinstance(error, LossbookError) else redacted(repr(error))}"
            for note in alerts.tell([Problem(keys=(digest_of(text),), text=text)], is_whole=False):
                log.warning(note)
            raise
        is_whole = all(problem.model for problem in outcome.problems)  # else some limit may not have been judged
        outcome.notes.extend(alerts.tell(outcome.problems, is_whole=is_whole))
    return outcome


def _run(file: Path, may_wait: bool, given: dict[str, Any]) -> Outcome:
    project, options = open_project(file, given)

    def pipeline(run: Run) -> Deliver:
        run.project = file.name
        add_paths(run.inputs.paths, project, file)
        _bring_up_to_date(scope := Scope(run, project, options, may_wait))
        excluded = {origin for found in scope.models.values() for origin in found.excluded}
        return partial(_write_report, report_of(project, file), excluded)

    return execute("run", pipeline, options, {"project": file}, base=file.parent)


def _bring_up_to_date(scope: Scope) -> None:
    """First all is found that reads or writes a file, so that no output can replace an input."""
    run, project = scope.run, scope.project
    sets = scope.each(tables.calibration, project.calibrations)
    for name in project.models:
        scope.add_model(name)
    quantizations = scope.each(tables.quantization, project.quantizations)
    filters = scope.each(tables.filtering, project.filters)
    grids = scope.each(tables.grid, project.sweeps)
    scope.each(tables.find_inputs, project.scorings)
    run.begin()

    for build in sets:
        run.job(build.name, partial(build.report, run))
    scope.each(tables.register, project.models)
    for quantization in quantizations:
        quantization.start(run)
    score_models(scope)
    for filtering in filters:
        run.job(filtering.label, partial(filtering.report, run), is_needed=True)
    for grid in grids:
        grid.sweep(run)


def _write_report(target: Path | None, excluded: set[str], outcome: Outcome) -> Path | None:
    if target:
        from lossbook.catalog.report.page import write_report
        from lossbook.catalog.report.selection import Selection

        write_report(outcome.store, target, Selection(run_id=outcome.run_id, excluded=excluded))
    return target
