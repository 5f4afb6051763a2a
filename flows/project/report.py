"""`report`, which reads no input itself, but is written among those of the store and its project."""

import contextlib
from pathlib import Path

from lossbook.catalog.lookups import input_names
from lossbook.flows.outputs import Paths
from lossbook.flows.project.file import FILE_NAME, read_project
from lossbook.flows.project.paths import add_inputs
from lossbook.store.errors import InputError
from lossbook.store.folder import Store

HEAD_BYTES = 2048


def check_report_path(store: Store, target: Path) -> None:
    # A folder that was scored once must not bar reports from it for ever, so past inputs only guard what is there.
    past = input_names(store) if target.is_file() and not _is_report(target) else []
    for folder in dict.fromkeys([Path.cwd(), store.root.parent]):
        paths = Paths(store, folder, outputs=[target.absolute()], files={folder / FILE_NAME})
        with contextlib.suppress(InputError):  # there is no project, or `run` will say what is wrong with it
            add_inputs(paths, read_project(folder / FILE_NAME), folder / FILE_NAME)
        paths.sources.update(name for kind, name in past if kind not in ("model", "tokenizer"))
        paths.models.update(name for kind, name in past if kind in ("model", "tokenizer"))
        paths.check()


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>lossbook report</title>" in file.read(HEAD_BYTES)
