"""What `push` and `pull` take from the project file."""

from typing import Any

from lossbook.flows.project.file import FILE_NAME, read_project
from lossbook.flows.project.jobs import project_path, run_table
from lossbook.flows.runtime.options import Spec


def with_project(url: Spec | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The remote and the store of the project in this folder stand in for those that are not given."""
    file = project_path(FILE_NAME)
    if not file.is_file() or (url and options.get("store")):
        return url, options
    table = run_table(read_project(file, needs_work=False), file, has_remote=url is not None)
    return table.get("remote", url), options | {"store": options.get("store") or table.get("store")}
