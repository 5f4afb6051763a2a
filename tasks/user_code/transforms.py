"""A user's generator over rows: finding it, keying it, and running it."""

import contextlib
import inspect
import os
import re
import reprlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError, LossbookError, refuse_secrets, suggestion
from lossbook.store.hashing import noting_files
from lossbook.store.keys import digest_of
from lossbook.tasks.sources.options import Reading, Row
from lossbook.tasks.sources.paths import absolute

if TYPE_CHECKING:  # every command imports this module, and few have a transform
    from lossbook.tasks.user_code.modules import PrivateImport

MAX_SHOWN = 60  # characters of an argument
MAX_SEARCHED = 1000  # items of an argument; a longer list is data, of which only a digest is stored
PATH_TYPE = re.compile(r"\bPath\b")


@dataclass(frozen=True)
class Transform:
    function: Callable[..., Iterable[Mapping[str, Any]]]
    version: str | None = None
    imported: "PrivateImport | None" = None  # if it is from a project or a recipe

    @property
    def name(self) -> str:
        return str(getattr(getattr(self.function, "func", self.function), "__name__", type(self.function).__name__))

    def active(self) -> contextlib.AbstractContextManager[None]:
        return self.imported.active() if self.imported else contextlib.nullcontext()

    def bound(self, values: Iterable[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments after the rows, by name."""
        signature = inspect.signature(self.function)
        try:
            _, *given = signature.bind(None, *values, **named).arguments.items()
        except TypeError as error:
            raise InputError(f"The arguments do not fit {self.name}{signature}: {error}.") from None
        arguments: dict[str, Any] = {}
        for name, value in given:
            kind = signature.parameters[name].kind
            if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
                raise InputError(f"{self.name} takes {name} only by position. Give each argument a name of its own.")
            arguments |= dict(sorted(value.items())) if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        for name, value in arguments.items():
            if not (isinstance(value, list | tuple | dict) and len(value) > MAX_SEARCHED):
                refuse_secrets({f"The argument {name} of {self.name}": {name: value}})
        return arguments

    def with_paths(self, arguments: Mapping[str, Any], base: Path) -> dict[str, Any]:
        """Text becomes a `Path` from `base` where the function is annotated with one, since TOML has none."""
        declared = inspect.signature(self.function).parameters
        paths = {name for name, one in declared.items() if PATH_TYPE.search(str(one.annotation))}

        def converted(value: Any) -> Any:
            if type(value) is list:
                return list(map(converted, value))
            return absolute(value, base) if isinstance(value, str) else value

        return {name: converted(value) if name in paths else value for name, value in arguments.items()}


class Transformed:
    """A transform with its data and its arguments. It is no dataclass, so Prefect does not search through it."""

    is_keyable = False  # as another transform's argument, since its data is only named

    def __init__(
        self,
        transform: Transform,
        data: Any,
        arguments: Mapping[str, Any],
        *,
        name: str | None = None,
        place: str | None = None,
        folder: Path | None = None,
        reading: Reading | None = None,
    ) -> None:
        """A file gives the `place` where it is declared, the `folder` that its paths start from, and the `reading`."""
        self.transform, self.data, self.arguments = transform, data, arguments
        self.given_name, self.place, self.folder, self.reading = name, place, folder, reading
        if isinstance(data, str | os.PathLike):
            refuse_secrets({f"The source of {transform.name}": data})

    def __repr__(self) -> str:
        data = os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else None
        data = data or (repr(self.data) if isinstance(self.data, Transformed) else "data in memory")
        given = (f"{name}={value!r}" if _is_short(value) else f"{name}=..." for name, value in self.arguments.items())
        return f"{self.transform.name}({', '.join([data, *given])})"


@dataclass(frozen=True, kw_only=True)
class Code(Outside):
    """The digest covers the function and all that it reads, but not its arguments."""

    kind: str = "code"
    transform: Transform
    values: Mapping[str, Any]  # of the arguments
    parts: Mapping[str, str]  # the digests of all that is keyed, by what a user would call it

    @classmethod
    def of(cls, transform: Transform, values: Mapping[str, Any]) -> "Code":
        from lossbook.tasks.user_code.fingerprint import CODE, Fingerprint

        found = Fingerprint(transform.name, has_version=transform.version is not None)
        with transform.active(), noting_files() as hashed:
            found.add(CODE, transform.function)
            found.add("version", transform.version)
            digest = digest_of(found.digests())
            for name, value in values.items():
                found.add(f"argument {name}", value)
        return cls(digest=digest, transform=transform, values=values, parts=found.digests(), hashed=tuple(hashed))

    def arguments(self, name_of: Callable[[Path], str] = lambda path: path.name) -> dict[str, str]:
        """As they are shown: a short one as it is, and any other by its type and digest."""
        shown = {}
        for name, value in self.values.items():
            if isinstance(value, Path):
                shown[name] = name_of(value)
            elif _is_short(value):
                shown[name] = repr(value)
            else:
                shown[name] = f"<{type(value).__name__} {self.parts[f'argument {name}'][:8]}>"
        return shown


def _is_short(value: Any) -> bool:
    return _is_plain(value) and len(repr(value)) <= MAX_SHOWN


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return depth < 5 and len(value) < MAX_SHOWN and all(_is_plain(item, depth + 1) for item in items)
    return value is None or type(value) in (bool, int, float, str)


def load_transform(reference: str, folder: Path) -> Transform:
    """Import `FILE.py:FUNCTION`, which need not be decorated."""
    from lossbook.tasks.user_code.modules import PrivateImport

    spec, _, name = reference.rpartition(":")
    if not (spec.endswith(".py") and name.isidentifier()):
        raise InputError(f'The transform is {reference!r}. Give a file and a function, as in "prep.py:clean".')
    if not (file := absolute(spec.replace("\0", ""), folder)).is_file():
        raise InputError(f"There is no file {file}. A transform's path starts from the file that names it.")
    imported = PrivateImport(file)
    try:
        names = vars(imported.load())
    except (Exception, SystemExit) as error:
        raise LossbookError(f"{spec} could not be imported.\n{_traceback_of(error)}") from error
    if not callable(found := names.get(name)):
        known = [key for key, value in names.items() if callable(value)]
        raise InputError(f"{spec} has no function {name}. {suggestion(name, known) if known else 'Add it.'}")
    own = getattr(found, "transform", None)
    return (
        Transform(own.function, own.version, imported)
        if isinstance(own, Transform)
        else Transform(found, None, imported)
    )


class Feed:
    """The rows that go into a transform. It knows the last one, and a failure to read, which the function may catch."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self._rows = rows
        self._last: Row | None = None
        self._failure: Exception | None = None

    @property
    def place(self) -> str:
        return f"at {self._last.where}" if self._last else "before its first row"

    def through(self, code: Code) -> Iterator[Any]:
        name = code.transform.name
        try:
            made = code.transform.function(self._values(), **code.values)
            if is_rows := isinstance(made, Iterable) and not isinstance(made, str | Mapping):
                yield from made
        except (Exception, SystemExit) as error:
            if not self._failure:
                row = f"\nThe row: {_ROW.repr(self._last.columns)}" if self._last else ""
                raise LossbookError(
                    f"The transform {name} failed {self.place}.{row}\n{_traceback_of(error)}"
                ) from error
        if self._failure:
            raise self._failure
        if not is_rows:
            raise InputError(
                f"The transform {name} returned a {type(made).__name__}. Make it yield a dict for each row."
            )

    def _values(self) -> Iterator[dict[str, Any]]:
        try:
            for row in self._rows:
                self._last = row
                yield row.columns if row.partition else row.values
        except Exception as error:
            self._failure = error
            raise


_ROW = reprlib.Repr()
_ROW.maxdict, _ROW.maxstring, _ROW.maxlevel = 12, 120, 3


def _traceback_of(error: BaseException) -> str:
    """From the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("lossbook.", "importlib.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
