"""What the quantizers share: a tool's identity, and what a scheme asks of it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError, suggestion
from lossbook.store.hashing import file_digest, noting_files, stamp
from lossbook.store.keys import digest_of
from lossbook.store.memo import recall, remember
from lossbook.tasks.sources.paths import absolute

CalibrationUse = Literal["needed", "optional", "ignored"]
Pairs = tuple[tuple[str, str], ...]
ASK_SECONDS = 600  # importing torch from a cold network disk
# Its first line says where packages are: one that is installed there changes the folder's stat fields.
VERSIONS = """
import importlib.metadata as m, sys
print(*sys.path[1:], sep="\\t")
for name in sys.argv[1:]:
    for found in list(m.distributions(name=name))[:1]:
        print(name, found.version)
"""


@dataclass(frozen=True, kw_only=True)
class Tool(Outside):
    """The digest covers its version and its files' bytes, and never where they are."""

    kind: str = "tool"
    name: str  # with its version
    paths: Mapping[str, str]  # of what is run, by its part in the work
    arguments: tuple[str, ...] = ()  # of a command, as they were given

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
    lines = answer(python, ["-c", VERSIONS, *names], about=os.environ.get("PYTHONPATH"), lists_folders=True)
    return dict(line.split(" ", 1) for line in lines.splitlines()[1:] if line.partition(" ")[0] in names)


def answer(program: Path, arguments: Sequence[str], *, about: object, lists_folders: bool = False) -> str:
    """What a program prints, whatever its status. It is remembered while the program and `about` stay the same."""
    subject = ["tool's answer", str(program), stamp(program), arguments, about]
    if (known := recall(subject)) and known["stamps"] == _stamps(known["stamps"]):
        return str(known["text"])
    try:
        done = subprocess.run(
            [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=ASK_SECONDS, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{program} cannot be run ({error}). Install it again.") from None
    text = (done.stdout + b"\n" + done.stderr).decode(errors="replace")
    with program.open("rb") as file:
        is_wrapper = file.read(2) == b"#!"  # what it starts can change without it
    if (done.stdout or not done.returncode) and not is_wrapper:
        remember(subject, {"text": text, "stamps": _stamps(text.partition("\n")[0].split("\t") * lists_folders)})
    return text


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
