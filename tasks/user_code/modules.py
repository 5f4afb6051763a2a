"""Telling the user's modules from libraries, and importing a project's file without leaving a trace."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from lossbook.tasks.user_code.installed import is_installed

_importing = threading.RLock()  # `sys.modules` has room for one project at a time


def is_library(module: str) -> bool:
    """Whether its package's version stands for its code. It is not imported to find that out."""
    top = module.partition(".")[0]
    if top in ("", "__main__", "lossbook"):
        return top == "lossbook"
    if top in sys.modules:
        loaded = getattr(sys.modules[top], "__dict__", {})
        place = loaded.get("__file__") or next(iter(loaded.get("__path__") or ()), None)
        return is_installed(Path(place)) if place else top in sys.stdlib_module_names
    return _is_library(importlib.util.find_spec(top))


def _is_library(spec: ModuleSpec | None) -> bool:
    if spec is None:
        return False
    place = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    return place is None or is_installed(Path(place))


class _FreshLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Python's cached bytecode misses an edit that keeps the file's size, within a second."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class PrivateImport:
    """A file and the user's modules that it imports, read afresh. They can be imported only within `active`."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.files = {file}
        self._modules: dict[str, ModuleType] = {}
        self._names: set[str] = set()
        self._added: list[str] = []  # to `sys.path`, by the code itself
        self._thread: int | None = None

    def load(self) -> ModuleType:
        with self.active():
            name = self.file.stem
            name = name if name.isidentifier() and name != "__main__" and not is_library(name) else "lossbook_transform"
            loader = _FreshLoader(name, str(self.file))
            spec = importlib.util.spec_from_file_location(name, self.file, loader=loader)
            assert spec
            self._names.add(name)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
        return module

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _importing:
            beside = {path.name.removesuffix(".py") for path in self.file.parent.iterdir()} & sys.modules.keys()
            own = {name for name in beside - {"__main__"} if not is_library(name) and self._beside(name)}
            hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in own}
            path, self._thread = sys.path[:], threading.get_ident()
            sys.modules.update(self._modules)
            sys.path[:0] = self._added
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._added = [folder for folder in sys.path if folder not in path]
                sys.path[:] = path
                self._modules = {name: sys.modules.pop(name) for name in self._names & sys.modules.keys()}
                sys.modules.update(hidden)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """A library goes before the file's folder, where `datasets` or `tokenize.py` may well be something else."""
        if threading.get_ident() != self._thread or (path is not None and is_library(name)):
            return None
        others = (one.find_spec(name, path) for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, others), None)
        if name == "lossbook" or _is_library(spec):
            return spec
        if path is None and (beside := self._beside(name)) and (beside.has_location or not spec):
            spec = beside
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FreshLoader(name, spec.loader.path)
            self.files.add(Path(spec.loader.path))
        if spec:
            self._names.add(name)
        return spec

    def _beside(self, name: str) -> ModuleSpec | None:
        sys.path_importer_cache.pop(folder := str(self.file.parent), None)  # its listing may be from before an edit
        return PathFinder.find_spec(name, [folder])
