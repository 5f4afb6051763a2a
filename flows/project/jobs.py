"""`run`: all that a project file asks for, as the jobs of one flow."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import (
    Spec,
    checked,
)
from lossbook.flows.options.quantizers import RunProjectOptions
from lossbook.flows.pipelines.references import keyword_of
from lossbook.flows.pipelines.scores import placement_of
from lossbook.flows.project.calibrations import registration_jobs, set_jobs
from lossbook.flows.project.file import FILE_NAME, Project, read_project
from lossbook.flows.project.paths import add_paths, report_of
from lossbook.flows.project.quantizations import quantization_jobs, sweep_table_jobs
from lossbook.flows.project.scope import Scope
from lossbook.flows.project.scorings import comparison_jobs, evaluation_jobs, filter_jobs, keyword_jobs, require_models
from lossbook.flows.request import Outcome, Request
from lossbook.flows.runner import Job
from lossbook.flows.trust import prefect_requests, require_trust, store_requests, table_requests
from lossbook.store.folder import local_folder
from lossbook.store.remote.url import VARIABLE


def project_path(path: Spec) -> Path:
    found = Path(path).expanduser().absolute()
    return found / FILE_NAME if found.is_dir() else found


def run_table(project: Project, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in [run] that the user's own, those of the environment too, do not go before."""
    overruled = set(given) | ({"dask", "workers"} if given.keys() & {"dask", "workers"} else set())
    overruled |= {"remote"} if os.environ.get(VARIABLE) else set()
    return {key: value for key, value in (project.run.options if project.run else {}).items() if key not in overruled}


def run_requests(table: Mapping[str, Any], given: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """What the keys of [run] that are in force ask for that takes trust."""
    others = {key: value for key, value in table.items() if key != "store" and (key, value) != ("remote", "none")}
    yield from table_requests("run", "run", others, folder)
    if "store" not in given:
        yield from store_requests(from_folder(table, folder).get("store"), folder)


def from_folder(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The paths in [run] start from the file's folder."""
    options = dict(table)
    if "store" in table:
        options["store"] = folder / local_folder(table["store"]).expanduser()
    if "remote" in table and table["remote"] != "none" and "://" not in table["remote"]:
        options["remote"] = folder / Path(table["remote"]).expanduser()
    return options


def project_request(path: Spec = FILE_NAME, *, may_wait: bool = False, **given: Any) -> Request:
    """Options that are given go before those in the file's [run] table. Its paths are relative to the file.

    With `may_wait`, there will be another run, and a model that is not there yet is left to it.
    """
    file = project_path(path)
    project = read_project(file)
    given = {name: value for name, value in given.items() if value not in (None, False)}
    in_file, folder = run_table(project, given), file.parent
    if not given.get("allow_commands"):
        tables = (one for one in project.tables() if one[0] != "run")
        requests = [request for one in tables for request in table_requests(*one, folder)]
        require_trust(file, [*requests, *run_requests(in_file, given, folder), *prefect_requests(folder)])
    options = checked(from_folder(in_file, folder) | given, RunProjectOptions)
    placement_of(options)  # a wrong device fails the run, not each of its models

    def jobs(inputs: Inputs) -> list[Job]:
        inputs.is_trusted = options.get("allow_commands", False)
        add_paths(inputs.paths, project, file)
        return _jobs(Scope(project, inputs, options, may_wait))

    def deliver(outcome: Outcome) -> None:
        if report := report_of(project, file):
            from lossbook.catalog.report.page import write_report

            write_report(outcome.store, report)

    return Request(
        command="run",
        options=options,
        arguments={"project": file},
        jobs=jobs,
        base=file.parent,
        deliver=deliver,
    )


def _jobs(scope: Scope) -> list[Job]:
    project = scope.project
    sets = [job for name in project.calibrations for job in scope.attempt(set_jobs, name)]
    for name in project.models:
        scope.add_model(name)
    made = [job for name in project.quantizations for job in scope.attempt(quantization_jobs, name)]
    registered = [job for name in project.models for job in scope.attempt(registration_jobs, name)]
    references: list[Job] = []
    rest: list[Job] = []
    last: list[Job] = []  # these need several models, in an order of their own
    for table in project.comparisons:
        for data in table.data:
            if keyword := keyword_of(scope.inputs, table.reference, project.models):
                last += scope.attempt(keyword_jobs, table, keyword, data)
            else:
                jobs = scope.attempt(comparison_jobs, table, data)
                references, rest = references + jobs[:1], rest + jobs[1:]
    for evaluation in project.evaluations:
        for model in scope.chosen(evaluation.models):
            rest += [job for data in evaluation.data for job in scope.attempt(evaluation_jobs, evaluation, model, data)]
    last += [job for table in project.filters for job in scope.attempt(filter_jobs, table)]
    last += [job for table in project.sweeps for job in scope.attempt(sweep_table_jobs, table)]
    for scoring in project.scorings:
        scope.attempt(require_models, scoring)
    # Each model's jobs together, so that it loads once. Its comparisons come first: they score it too.
    by_model: dict[str, list[Job]] = {}
    for job in [*references, *rest]:
        by_model.setdefault(job.inputs.get("model_digest") or job.label, []).append(job)
    return [*sets, *registered, *made, *(job for jobs in by_model.values() for job in jobs), *last, *scope.failed]
