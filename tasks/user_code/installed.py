"""What an environment has for some top-level modules. It also runs as a script, in any Python from 3.8."""

import importlib.metadata
import importlib.util
import json
import re
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any


def look_up(modules: "list[str]") -> "dict[str, Any]":
    """`versions` of the packages that bring them, and the `sources` of those that are installed as editable."""
    sources = {module: path for module in modules if (path := _source(module))}
    return {"versions": versions_of(modules), "sources": sources}


def versions_of(modules: "list[str]") -> "dict[str, str]":
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "_", package.metadata["Name"] or "").lower()
        own = [module for module in modules if module.lower() == name]
        if own or _modules_of(package).intersection(modules):
            versions.setdefault(own[0] if own else name, package.version)  # the first on the path is the one in use
    return versions


def is_installed(path: Path) -> bool:
    """Code outside the environment's own folders can change while its version stays."""
    folders = {Path(folder) for folder in (*site.getsitepackages(), sysconfig.get_path("stdlib"))}
    return any(folder in folders or folder.name in ("site-packages", "dist-packages") for folder in path.parents)


def _modules_of(package: importlib.metadata.Distribution) -> "set[str]":
    """As `packages_distributions`, which before Python 3.11 misses those that have no top_level.txt."""
    listed = package.read_text("top_level.txt") or package.read_text("RECORD") or ""
    return set(re.findall(r"^(\w+)(?:$|/|\.py,|\.[\w.-]*so,)", listed, re.MULTILINE))


def _source(module: str) -> "str | None":
    spec = None if module == "__main__" else importlib.util.find_spec(module)
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        return None
    path = Path(spec.origin)
    if is_installed(path):
        return None
    return str(path.parent if spec.submodule_search_locations else path.with_suffix(""))


if __name__ == "__main__":
    print("lossbook found", json.dumps(look_up(sys.argv[1:])))
