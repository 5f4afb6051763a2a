"""From a project file and the user's flags to the options in force, if the file may ask for them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lossbook.flows.options.declare import checked
from lossbook.flows.options.groups import Spec
from lossbook.flows.options.quantizers import RunProjectOptions
from lossbook.flows.pipelines.scores import placement_of
from lossbook.flows.project.file import FILE_NAME, Project, read_project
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


def open_project(file: Path, given: Mapping[str, Any]) -> tuple[Project, RunProjectOptions]:
    """The project, unless it needs trust that it lacks, and the options in force. Those given go before the file's."""
    project = read_project(file)
    given = {name: value for name, value in given.items() if value not in (None, False)}
    in_file, folder = run_table(project, given), file.parent
    if not given.get("allow_commands"):
        others = (one for one in project.tables() if one[0] != "run")
        requests = [request for one in others for request in table_requests(*one, folder)]
        require_trust(file, [*requests, *run_requests(in_file, given, folder), *prefect_requests(folder)])
    options = checked(from_folder(in_file, folder) | given, RunProjectOptions)
    placement_of(options)  # a wrong device fails the run, not each of its models
    return project, options
