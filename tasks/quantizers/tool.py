"""What the quantizers share: a tool's identity, and what a scheme asks of it."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError, suggestion
from lossbook.store.hashing import file_digest, noting_files, stamp
from lossbook.store.keys import digest_of
from lossbook.store.memo import recall, remember
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.process import failure, run_tool
from lossbook.tasks.sources.paths import absolute

CalibrationUse = Literal["needed", "optional", "ignored"]
Pairs = tuple[tuple[str, str], ...]
FOLDER = "folder"
PRINT_FOLDERS = f"""
import sys
for path in sys.path[1:]:
    print("lossbook {FOLDER}", path)
"""
VERSIONS = f"""{PRINT_FOLDERS}
import importlib.metadata as m
for name in sys.argv[1:]:
    for found in list(m.distributions(name=name))[:1]:
        print("lossbook", name, found.version)
"""


@dataclass(frozen=True, kw_only=True)
class Tool(Outside):
    """The digest covers its version and its files' bytes, and never where they are."""

    kind: str = "tool"
    name: str  # with its version
    paths: Mapping[str, str]  # of what is run, by its part in the work
    arguments: tuple[str, ...] = ()  # of a command, as they were given
    folders: Mapping[str, str] = field(default_factory=dict)  # that those name, with their digests

    @classmethod
    def of(cls, name: str, paths: Mapping[str, Path], files: Iterable[Path], version: object = None) -> "Tool":
        with noting_files() as hashed:
            digest = digest_of([name, version, [file_digest(file) for file in files]])
        return cls(digest=digest, hashed=tuple(hashed), name=name, paths={k: str(v) for k, v in paths.items()})


def find_program(spec: str, base: Path) -> Path | None:
    """A bare name is looked for on the PATH. Links are kept, since an environment's python is one."""
    found = shutil.which(absolute(spec, base) if os.sep in spec else spec)
    return Path(found).absolute() if found else None


def find_python(spec: Any, base: Path) -> Path:
    """An interpreter or the folder of its environment. Without one, our own."""
    if spec is None:
        return Path(sys.executable)
    found = find_program(os.path.join(spec, "bin", "python"), base) or find_program(os.fspath(spec), base)  # noqa: PTH118
    if found is None:
        raise InputError(f"--python {spec} is neither a Python program nor an environment. Give one, as in .venv.")
    return found


def package_versions(python: Path, names: Sequence[str]) -> dict[str, str]:
    """Of those that its environment has."""
    found = answer(python, ["-c", VERSIONS, *names], r"^lossbook (\S+) (.+)", about=os.environ.get("PYTHONPATH"))
    return {name: version for name, version in found if name != FOLDER}


def answer(program: Path, arguments: Sequence[str], pattern: str, *, about: object) -> list[tuple[str, str]]:
    """The two groups of each match in what a program prints, whatever its status.

    They are remembered while the program and `about` stay the same, and nothing is installed in a FOLDER among them.
    """
    subject = ["tool's answer", str(program), stamp(program), arguments, pattern, about]
    if not (known := recall(subject)) or known["stamps"] != _stamps(known["stamps"]):
        with tempfile.TemporaryDirectory(prefix="lossbook-") as work:
            said = run_tool(program.name, [program, *arguments], Path(work), ToolRun(quiet=True), check=False)
            if not (found := re.findall(pattern, said, re.MULTILINE)):
                raise InputError(str(failure(f"{program} does not work as it should. Install it again", Path(work))))
        known = {"found": found, "stamps": _stamps(path for name, path in found if name == FOLDER)}
        with program.open("rb") as file:
            if file.read(2) != b"#!":  # what a wrapper starts can change without it
                remember(subject, known)
    return [(first, second) for first, second in known["found"]]


def _stamps(folders: Iterable[str]) -> dict[str, str | None]:
    return {folder: stamp(Path(folder)) if Path(folder).exists() else None for folder in folders}


def checked_options(tool: str, given: Mapping[str, str], known: Mapping[str, type]) -> dict[str, Any]:
    """Values of their types, so that two spellings of one have one key."""
    options: dict[str, Any] = {}
    for key, text in given.items():
        if (name := key.lstrip("-").replace("_", "-")) not in known:
            raise InputError(f"{tool} has no --tool-option {key!r} here. {suggestion(name, known)}")
        try:
            options[name] = {"true": True, "false": False}[text.lower()] if known[name] is bool else known[name](text)
        except (KeyError, ValueError):
            wanted = "true or false" if known[name] is bool else "a number"
            raise InputError(f"--tool-option {key} is {text!r}. Give {wanted}.") from None
    return options
