"""Digests of live Python values: a function's code, all that it reads, and the versions of the packages behind it.

The objects are walked, not their source files. So a digest covers the code that really runs, and not its comments,
line numbers or location. A library's functions and classes count by their names and their package's version.
"""

import copyreg
import enum
import functools
import importlib
import logging
import os
import sys
import types
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from lossbook.store.errors import InputError
from lossbook.store.hashing import file_digest
from lossbook.store.keys import digest_of
from lossbook.tasks.user_code import installed
from lossbook.tasks.user_code.bytecode import content_of, imports_of, reads_of
from lossbook.tasks.user_code.modules import is_library

CODE = "code"
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented)})
MAX_FILES = 10_000  # in a folder that a `Path` names
# They say where code is, or are made from the rest.
INCIDENTAL = frozenset(
    """__builtins__ __cached__ __file__ __firstlineno__ __loader__ __module__ __name__ __package__ __path__
    __slotnames__ __spec__ __warningregistry__ __dict__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)
DYNAMIC = ("globals", "eval", "exec")  # they read what no bytecode names
HOLDERS: dict[type, tuple[str, ...]] = {  # pickle refuses these, or takes only their names
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    logging.Logger: (),
}
CODE_TYPES = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, type(functools.cache(len)))


class Fingerprint:
    """It has a digest for each part, such as `code`, `global LIMIT` or `package numpy`, to tell what has changed."""

    def __init__(self, owner: str, *, has_version: bool) -> None:
        """With a version, the user answers for the values that cannot be keyed."""
        self._owner, self._has_version = owner, has_version
        self._hashers: defaultdict[str, blake3] = defaultdict(blake3)
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._seen: ChainMap[int, tuple[str, object]] = ChainMap()  # holding a value keeps its id its own
        self._variable = CODE  # the one whose value is being walked
        self._packages: set[str] = set()
        self._in_use: dict[str, str] = {}  # older than the version on disk, if that was upgraded after its import

    def digests(self) -> dict[str, str]:
        modules = sorted(self._packages - sys.stdlib_module_names)
        versions = installed.versions_of(modules) if modules else {}
        found = {part: hasher.hexdigest() for part, hasher in self._hashers.items()}
        found["Python version"] = digest_of(sys.implementation.cache_tag)
        for name in {*versions, *modules}:
            found[f"package {name}"] = digest_of([versions.get(name), self._in_use.get(name)])
        return found

    def add(self, part: str, value: Any) -> None:
        try:
            self._add(part, value)
        except RecursionError:
            self._refuse(part, "nests too deeply")

    def _write(self, part: str, *words: object) -> None:
        self._hashers[part].update(repr(words).encode())

    def _add(self, part: str, value: Any) -> None:
        kind = type(value)
        if kind is bytes:
            self._write(part, blake3(value).digest(), "bytes")
        elif kind in ATOMS:
            self._write(part, value)
        elif kind is tuple:  # whether two equal ones are one object is the compiler's choice
            self._add_all(part, "tuple", value)
        elif kind is frozenset:
            self._add_all(part, "frozenset", self._in_order(part, value))
        elif id(value) in self._seen:
            self._write(part, "seen", self._seen[id(value)][0])
        else:
            self._counts[part] += 1
            self._seen[id(value)] = f"{part} {self._counts[part]}", value
            self._add_object(part, value)

    def _add_all(self, part: str, kind: str, values: Iterable[Any]) -> None:
        items = list(values)
        if ATOMS.issuperset(map(type, items)) and bytes not in map(type, items):
            self._write(part, kind, items)
        else:
            self._write(part, kind, len(items))
            for item in items:
                self._add(part, item)

    def _add_object(self, part: str, value: Any) -> None:
        kind = type(value)
        if kind in (list, set):
            self._add_all(part, kind.__name__, value if kind is list else self._in_order(part, value))
        elif kind in (dict, types.MappingProxyType):
            self._add_all(part, "keys", value)
            self._add_all(part, "values", value.values())
        elif isinstance(value, types.ModuleType):
            self._add_module(part, value)
        elif name := _library_name(value):
            self._add_library(part, *name)
        elif kind is types.FunctionType:
            self._add_function(part, value)
        elif kind is types.CodeType:
            self._add(part, content_of(value))
        elif isinstance(value, type):
            self._add(part, (value.__name__, kind, value.__bases__))
            self._add_attributes(part, vars(value))
        elif isinstance(value, Path):
            self._add_all(part, "path", _content_at(value, f"The {part} of {self._owner}"))
        elif not getattr(kind, "is_keyable", True):
            self._refuse(part, f"holds a {kind.__name__}")
        elif isinstance(value, enum.Enum):
            self._add(part, (kind, value.name, value.value))
        elif holder := next((one for one in HOLDERS if isinstance(value, one)), None):
            self._add_all(part, holder.__name__, (getattr(value, name) for name in HOLDERS[holder]))
        else:
            self._add_instance(part, value)

    def _add_instance(self, part: str, value: Any) -> None:
        """By what pickle would make it from."""
        kind, torch = type(value), sys.modules.get("torch")
        try:
            if torch and isinstance(value, torch.Tensor):  # its pickle holds an address
                flat = value.detach().cpu().contiguous().reshape(-1)
                made: Any = str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
            else:
                made = copyreg.dispatch_table.get(kind, lambda one: one.__reduce_ex__(4))(value)
        except Exception:
            self._refuse(part, f"holds a {kind.__module__}.{kind.__qualname__}".replace(" builtins.", " "))
        else:
            items = (made,) if isinstance(made, str) else made
            self._add(part, (kind, *(tuple(one) if isinstance(one, Iterator) else one for one in items)))
            if not is_library(kind.__module__):  # its pickle may leave something out
                self._add_attributes(part, getattr(value, "__dict__", {}))

    def _add_attributes(self, part: str, attributes: Mapping[str, Any]) -> None:
        self._add(part, tuple(item for item in attributes.items() if item[0] not in INCIDENTAL))

    def _add_library(self, part: str, module: str, name: str) -> None:
        self._packages.add(top := module.partition(".")[0])
        self._in_use[top] = str(getattr(sys.modules.get(top), "__dict__", {}).get("__version__"))
        self._write(part, "library", module, name)

    def _add_module(self, part: str, module: types.ModuleType) -> None:
        if is_library(module.__name__):
            self._add_library(part, module.__name__, "")
            return
        file = vars(module).get("__file__") or ".py"
        if not file.endswith(".py"):  # compiled, so its functions cannot be looked into
            self._write(CODE, file_digest(Path(file)))
        for name in sorted(vars(module).keys() - INCIDENTAL):
            self._add_read("global", vars(module), (name,))

    def _add_function(self, part: str, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        self._add(part, (function.__name__, function.__defaults__, function.__kwdefaults__))
        self._add_attributes(part, vars(function))
        if is_library(module := scope.get("__name__") or ""):  # a wrapper that it has made, as a decorator does
            self._add_library(part, module, code.co_qualname)
            self._add_attributes(part, closure)
            return
        self._add(part, code)
        for is_global, names in reads_of(code):
            if is_global and names[0] in DYNAMIC and names[0] not in scope:
                self._refuse(f"function {function.__name__}", f"calls {names[0]}()")
            if names[1:2] == ("modules",) and scope.get(names[0]) is sys:
                self._refuse(f"function {function.__name__}", "reads sys.modules")
            self._add_read("global" if is_global else "variable", scope if is_global else closure, names)
        for name, wanted in imports_of(code):
            self._add_import(name, wanted, scope.get("__package__"))

    def _add_read(self, role: str, scope: Mapping[str, Any], names: tuple[str, ...]) -> None:
        """`names` are a variable and its attributes. Of the user's module, only what is read counts."""
        name, *rest = names
        if name in INCIDENTAL or name not in scope:
            return
        value = scope[name]
        is_module = isinstance(value, types.ModuleType) and not is_library(value.__name__)
        if is_module and rest and rest[0] in vars(value) and str(vars(value).get("__file__") or ".py").endswith(".py"):
            self._add_read("global", vars(value), tuple(rest))
        else:
            self._write(part := CODE if isinstance(value, CODE_TYPES) else f"{role} {name}", name)
            outer, self._variable = self._variable, f"{role} {name}"
            self._add(part, value)
            self._variable = outer

    def _add_import(self, name: str, wanted: tuple[str, ...], package: str | None) -> None:
        """One within a function. The user's module is imported now, and a library only when the function runs."""
        if not name.startswith(".") and is_library(name):
            self._packages.add(name.partition(".")[0])
            return
        try:
            module = importlib.import_module(name, package)
            __import__(module.__name__, fromlist=wanted)  # those that are modules
        except Exception as error:  # the function will meet it too, and may expect it
            self._write(CODE, name, type(error).__name__)
            return
        for attribute in wanted:
            self._add_read("global", {"module": module}, ("module", attribute))
        if not wanted:
            self._add(CODE, sys.modules[module.__name__.partition(".")[0]])

    def _in_order(self, part: str, values: Iterable[Any]) -> list[Any]:
        """A set's own order differs from one process to the next."""

        def rank(value: Any) -> str:
            if type(value) in ATOMS:
                return repr(value)
            alone = Fingerprint(self._owner, has_version=self._has_version)
            alone._seen, alone._variable = self._seen.new_child(), self._variable
            alone._add(part, value)
            return digest_of({name: hasher.hexdigest() for name, hasher in alone._hashers.items()})

        return sorted(values, key=rank)

    def _refuse(self, part: str, problem: str) -> None:
        if not self._has_version:
            what = self._variable if part == CODE else part
            raise InputError(
                f"{self._owner} cannot be cached: its {what} {problem}, which cannot be keyed. Make that inside the "
                'function; or write @lossbook.transform(version="1"), and change the version whenever it changes.'
            ) from None
        self._write(part, "unkeyed")


def _library_name(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a library has this function or class."""
    if not isinstance(value, (*CODE_TYPES, types.MethodType)):
        return None
    # `random.shuffle` is a method of a generator, whose state is no part of the function.
    module = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
    for place in (module, module.lstrip("_")) if is_library(module) else ():
        for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
            found: Any = sys.modules.get(place)
            for word in name.split("."):
                found = getattr(found, "__dict__", {}).get(word)
            if found is value:
                return place, name
    is_built_in = isinstance(value, type) and value.__flags__ & (1 << 8)  # an immutable type, written in C
    return (module, value.__qualname__) if is_built_in else None


def _content_at(path: Path, label: str) -> Iterator[str]:
    """A file's name and bytes, but not its place. A folder's are those of its files that are not hidden."""
    try:
        if not path.is_dir():
            yield from (path.name, file_digest(path) if path.is_file() else "absent")
            return
        files: list[Path] = []
        for folder, folders, names in os.walk(path, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
            if len(files) > MAX_FILES:
                raise InputError(f"{label} is a folder of over {MAX_FILES:,} files. Give the paths that it reads.")
        for file in sorted(filter(Path.is_file, files)):
            yield from (file.relative_to(path).as_posix(), file_digest(file))
    except OSError as error:
        raise InputError(f"{label} names {error.filename}, which cannot be read: {error.strerror}.") from None
