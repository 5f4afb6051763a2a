"""The files that a command will write, held against all that it reads, now or in its next run."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lossbook.store.errors import InputError
from lossbook.store.exports import check_folder, check_target
from lossbook.store.folder import Store
from lossbook.tasks.sources.folders import NOT_DATA, NOT_DATA_FOLDER
from lossbook.tasks.sources.paths import absolute, shown

WILDCARD = re.compile(r"[*?\[]")
MODEL_FILE = re.compile(
    r".*model.*\.(safetensors|bin)|.*\.(gguf|model|jinja|index\.json)|.*config\.json|merges\.txt|vocab\.txt"
    r"|(tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template|trainer_state)\.json",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Paths:
    """Sources and models are kept as they were typed, since an output may add to what a folder or a glob stands for."""

    store: Store
    base: Path
    outputs: list[Path] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)  # those of the outputs that are folders
    files: set[Path] = field(default_factory=set)  # that are read
    sources: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)  # and tokenizers

    def check(self) -> None:
        for index, output in enumerate(self.outputs):
            if problem := self._problem(output, self.outputs[:index]):
                raise InputError(f"{shown(output, self.base)} {problem}. Write that output somewhere else.")
            (check_folder if output in self.folders else check_target)(output)
        for spec in sorted(self.sources):
            if self._would_read(spec, _real(self.store.root) / "store.json"):
                raise InputError(f"The store {self.store.root} would be read as data of {spec}. Keep the two apart.")

    def _problem(self, output: Path, earlier: Sequence[Path]) -> str | None:
        target, store = _real(output.parent) / output.name, _real(self.store.root)  # a link in its place is replaced
        if target.is_relative_to(store) or _real(target).is_relative_to(store) or _is_linked_into(target, store):
            return f"is in the store {self.store.root}, and would damage it"
        for other in map(_real, earlier):
            if _is_same(target, other) or other in target.parents or target in other.parents:
                return "would be written twice, and one output would be lost"
        places = {place: spec for spec in sorted(self.models) for place in self._places(spec, target)}
        files = [*self.files, *(file for place in places for file in _model_files(place, target))]
        if any(_is_same(target, file) for file in files) if target.exists() else target in map(_real, self.files):
            return "is also an input, and would be lost"
        for spec in sorted(self.sources):
            if self._would_read(spec, target):
                return "is also an input, and would be lost" if target.exists() else f"would be read as data of {spec}"
        for place, spec in places.items():
            if (place in target.parents and not place.exists()) or target in _model_files(place, target):
                return f"would be read as a model, or a part of one, under the name {spec}"
        return None

    def _places(self, spec: str, target: Path) -> Iterator[Path]:
        """What a path or a glob will stand for once `target` is written, with links resolved."""
        path = absolute(spec.replace("\0", ""), self.base)
        if os.path.exists(path) or not WILDCARD.search(spec):  # noqa: PTH110 (it never raises)
            return iter([_real(path)])
        found = _matches(_real(self.base), Path(os.path.expanduser(spec)).parts, target)  # noqa: PTH111
        return (path for path in found if not spec.endswith("/") or _is_folder(path, target))

    def _would_read(self, spec: str, target: Path) -> bool:
        for place in self._places(spec, target):
            if _is_same(target, place) and not (WILDCARD.search(spec) and NOT_DATA.fullmatch(place.name)):
                return True
            for folder in _folders(place, target):
                if any((folder / name).is_file() for name in ("dataset_dict.json", "dataset_info.json")):
                    continue  # a saved dataset lists its files
                if any(path == target for name, path in _entries(folder, target) if not NOT_DATA.fullmatch(name)):
                    return True
        return False


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_same(one: Path, other: Path) -> bool:
    """By the inode too, for hard links and for file systems that ignore case."""
    with contextlib.suppress(OSError):
        return one.samefile(other)
    return _real(one) == other


def _is_linked_into(target: Path, folder: Path) -> bool:
    return target.is_file() and target.stat().st_nlink > 1 and any(_is_same(target, one) for one in folder.rglob("*"))


def _model_files(place: Path, target: Path) -> list[Path]:
    if place.suffix.lower() == ".gguf":
        return [place]
    return [path for name, path in _entries(place, target) if MODEL_FILE.fullmatch(name)]


def _entries(folder: Path, target: Path) -> list[tuple[str, Path]]:
    """The names that a folder will hold once `target` is written, and where each leads."""
    found = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        found = {one.name: _real(folder / one.name) if one.is_symlink() else folder / one.name for one in entries}
    if folder in target.parents:
        name = target.relative_to(folder).parts[0]
        found[name] = folder / name
    return list(found.items())


def _is_folder(path: Path, target: Path) -> bool:
    return path in target.parents or os.path.isdir(path)  # noqa: PTH112 (it never raises)


def _folders(top: Path, target: Path) -> Iterator[Path]:
    waiting, seen = [top], set()
    while waiting:
        if (folder := waiting.pop()) not in seen and _is_folder(folder, target):
            seen.add(folder)
            yield folder
            waiting += [path for name, path in _entries(folder, target) if not NOT_DATA_FOLDER.fullmatch(name)]


def _matches(folder: Path, pattern: Sequence[str], target: Path) -> Iterator[Path]:
    """As `glob` would find them, which sees only the files that are there."""
    if not pattern:
        yield folder
        return
    first = pattern[0]
    if first == "**":
        found = list(_folders(folder, target))
    elif WILDCARD.search(first):
        entries = ((name, path) for name, path in _entries(folder, target) if first[0] == "." or name[0] != ".")
        found = [path for name, path in entries if fnmatch.fnmatch(name, first)]
    else:
        found = [_real(folder / first)]
    for path in found:
        yield from _matches(path, pattern[1:], target)
