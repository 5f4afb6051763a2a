"""What `push` and `pull` take from the project file."""

from typing import Any

from lossbook.flows.options.groups import Spec
from lossbook.flows.project.file import FILE_NAME, read_project
from lossbook.flows.project.opening import from_folder, project_path, run_requests, run_table
from lossbook.flows.trust import require_trust


def with_project(url: Spec | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The remote and the store of the project in this folder stand in for those that are not given."""
    file = project_path(FILE_NAME)
    if not file.is_file() or (url and options.get("store")):
        return url, options
    given = {name: value for name, value in {"remote": url, "store": options.get("store")}.items() if value}
    table = run_table(read_project(file, needs_work=False), given)
    table = {name: table[name] for name in ("remote", "store") if name in table}
    require_trust(file, list(run_requests(table, given, file.parent)))
    chosen = from_folder(table, file.parent) | given
    return chosen.get("remote", url), options | {"store": chosen.get("store")}


def with_projects_store(options: dict[str, Any]) -> dict[str, Any]:
    """For a command that needs a remote only to upload to it."""
    url, options = with_project(options.get("remote") if options.get("upload") else "none", options)
    return options | {"remote": url}
