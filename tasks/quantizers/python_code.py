"""The Python code that a command runs, as far as its import lines tell. None of it is run to find that out."""

import os
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from lossbook.tasks.quantizers.tool import find_program, package_versions

PYTHON = re.compile(r"python[\d.]*")
SHEBANG = re.compile(rb"#! *(?:/usr/bin/env +)?(\S*python[\d.]*)\s")
IMPORT = re.compile(r"^[ \t]*(?:from|import) +(\w[\w., ]*?)(?: +import\b|[ \t]*(?:[#;]|$))", re.MULTILINE)


def python_code(files: Sequence[Path], arguments: Sequence[str], base: Path) -> tuple[list[Path], dict[str, str]]:
    """The files of the user's own modules, and the versions of installed ones. The first of `files` is the program."""
    with files[0].open("rb") as program:
        shebang = SHEBANG.match(program.read(1024))
    scripts = [file for file in files if file.suffix == ".py" or (shebang and file == files[0])]
    on_path = [base / one for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one]
    waiting = [(name.partition(".")[0], base) for flag, name in pairwise(arguments) if flag == "-m"]
    waiting += [(name, script.resolve().parent) for script in scripts for name in _imported(script)]
    found: dict[tuple[str, Path], list[Path]] = {}
    while waiting:
        name, folder = wanted = waiting.pop()
        if name.isidentifier() and wanted not in found:
            found[wanted] = next(filter(None, (_module(place / name) for place in (folder, *on_path))), [])
            waiting += [(other, folder) for file in found[wanted] for other in _imported(file)]
    installed = sorted({name for (name, _), own in found.items() if not own} - sys.stdlib_module_names)
    python = find_program(os.fsdecode(shebang[1]), base) if shebang else files[0]
    versions = package_versions(python, installed) if installed and python and PYTHON.fullmatch(python.name) else {}
    return [file for own in found.values() for file in own], versions


def _module(path: Path) -> list[Path]:
    return [file for file in (path.with_suffix(".py"), *sorted(path.rglob("*.py"))) if file.is_file()]


def _imported(script: Path) -> list[str]:
    lines = IMPORT.findall(script.read_text(errors="replace"))
    return [name for line in lines for name in re.findall(r"(?:^|,) *(\w+)", line)]
