"""The command `init`."""

from importlib import resources
from pathlib import Path

from lossbook.cli.options import ProjectFile
from lossbook.flows.trust import trust
from lossbook.store.errors import InputError


def command(file: ProjectFile = Path("lossbook.toml")) -> None:
    """Write a project file to start from.

    The new file is trusted, as by `lossbook trust`.

    \b
    Example:
      lossbook init
    """
    file = file / "lossbook.toml" if file.is_dir() else file
    try:
        with file.open("x") as out:
            out.write((resources.files("lossbook.flows.project") / "starter.toml").read_text())
    except FileExistsError:
        raise InputError(
            f"{file} exists already, and was left as it is. Give another name to see the starter."
        ) from None
    trust(file.absolute())  # not its folder, which may hold the files of others
    print(f"Wrote {file}. Edit it, then see what it would do with `lossbook run --dry-run`.")
