"""The command `trust`."""

from pathlib import Path
from typing import Annotated

import typer

from lossbook.flows.trust import distrust, trust
from lossbook.store.errors import InputError
from lossbook.store.formatting import visible


def command(
    project: Annotated[Path, typer.Argument(metavar="PROJECT", help="The project's folder, or its file.")] = Path(),
    undo: Annotated[bool, typer.Option("--undo", help="Stop trusting it.")] = False,
) -> None:
    """Let a project run code and write outside its folder.

    It may then also use a remote or a Dask cluster. This covers the project files and recipes directly in the folder,
    even after they change.

    \b
    Example:
      lossbook trust
    """
    path = project.expanduser().absolute()
    if not path.exists():
        raise InputError(f"There is no project at {path}. Give its folder, or its file.")
    folder = (path if path.is_dir() else path.parent).resolve()
    (distrust if undo else trust)(folder)
    print(visible(f"{folder} is {'no longer trusted' if undo else 'trusted'}."))
