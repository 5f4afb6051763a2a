"""The Python code that a command runs, and the environment that it runs in."""

import json
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.quantizers.tool import FOLDER, PRINT_FOLDERS, answer, find_program
from lossbook.tasks.user_code import installed
from lossbook.tasks.user_code.imports import Dependencies, dependencies, imported_by

PYTHON = re.compile(r"python[\d.]*")
SHEBANG = re.compile(rb"#! *(?:/usr/bin/env +)?(\S*python[\d.]*)\s")


def python_code(files: Sequence[Path], arguments: Sequence[str], base: Path) -> Dependencies:
    """The first of `files` is the program."""
    with files[0].open("rb") as program:
        shebang = SHEBANG.match(program.read(1024))
    scripts = [file for file in files if file.suffix == ".py" or (shebang and file == files[0])]
    on_path = [base / one for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one]
    python = find_program(os.fsdecode(shebang[1]), base) if shebang else files[0]
    imports = [(name.partition(".")[0], base) for flag, name in pairwise(arguments) if flag == "-m"]
    inline = [code for flag, code in pairwise(arguments) if flag == "-c"]
    imports += [(name, base) for code in inline for name in imported_by(os.fsencode(code))]
    imports += [(name, script.resolve().parent) for script in scripts for name in imported_by(script.read_bytes())]

    def look_up(modules: list[str]) -> dict[str, Any]:
        if not (python and PYTHON.fullmatch(python.name)):
            return {"versions": {}, "sources": {}}
        words = ["-c", PRINT_FOLDERS + Path(installed.__file__).read_text(), *modules]
        said = answer(python, words, rf"^lossbook ({FOLDER}|found) (.+)", about=os.environ.get("PYTHONPATH"))
        if "found" not in dict(said):
            raise InputError(f"{python} could not list its packages. Give the command Python 3.8 or newer.")
        return dict(json.loads(dict(said)["found"]))

    return dependencies(imports, on_path, look_up)
