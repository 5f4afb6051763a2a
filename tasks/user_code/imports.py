"""The user's modules that some code imports, and the versions of the packages that they use."""

import ast
import contextlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.tasks.user_code import installed

IMPORT_LINE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*(from +\w[\w.]* +import\b|import +[\w., ]+)", re.MULTILINE)
IMPORTERS = ("import_module", "importlib.import_module", "__import__")


@dataclass(frozen=True)
class Dependencies:
    files: list[Path]  # of the user's modules; a package counts whole
    versions: dict[str, str]


def dependencies(
    imports: Sequence[tuple[str, Path]],
    search_path: Sequence[Path] = (),
    look_up: Callable[[list[str]], dict[str, Any]] = installed.look_up,
) -> Dependencies:
    """Each of `imports` is a top-level module, and the folder in which it is looked for before `search_path`.

    For a file, they are `[(name, file.parent) for name in imported_by(file.read_bytes())]`.
    Give `look_up` for code that runs in another environment than this one.
    """
    found: dict[tuple[str, Path], list[Path]] = {}
    versions: dict[str, str] = {}
    asked = set(sys.stdlib_module_names)
    waiting = list(imports)
    while waiting:
        while waiting:
            name, folder = wanted = waiting.pop()
            if name.isidentifier() and wanted not in found:
                found[wanted] = next(filter(None, (_files(place / name) for place in (folder, *search_path))), [])
                waiting += [(other, folder) for file in found[wanted] for other in imported_by(file.read_bytes())]
        if others := sorted({name for (name, _), files in found.items() if not files} - asked):
            asked.update(others)
            answer = look_up(others)
            versions |= answer["versions"]
            waiting = [(Path(source).name, Path(source).parent) for source in answer["sources"].values()]
    return Dependencies([file for files in found.values() for file in files], versions)


def imported_by(source: bytes) -> list[str]:
    """The top-level modules, in the order in which the code names them."""
    try:
        return _imported(ast.parse(source))
    except (SyntaxError, ValueError):  # it may be for a newer Python than this one
        names = []
        for line in IMPORT_LINE.findall(source):
            with contextlib.suppress(SyntaxError):
                names += _imported(ast.parse(line + b" _" if line.startswith(b"from") else line))
        return names


def _imported(tree: ast.AST) -> list[str]:
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom | ast.Call)]
    nodes.sort(key=lambda node: (node.lineno, node.col_offset))
    return [name.partition(".")[0] for node in nodes for name in _names(node)]


def _names(node: ast.AST) -> list[str]:
    """A relative import stays within its package, which counts whole."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=str(module), level=0):
            return [module]
        case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]) if ast.unparse(function) in IMPORTERS:
            return [name]
    return []


def _files(module: Path) -> list[Path]:
    return [file for file in (module.with_suffix(".py"), *sorted(module.rglob("*.py"))) if file.is_file()]
