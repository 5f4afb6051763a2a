"""The files that a path or a glob stands for, in an order that is the same on every machine."""

import difflib
import glob
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from lossbook.store.errors import InputError
from lossbook.tasks.sources.formats import format_by_name
from lossbook.tasks.sources.paths import absolute, below, shown
from lossbook.tasks.sources.splits import Purpose, usual_split

# What people, editors and operating systems leave beside their data, and markers such as _SUCCESS.
NOT_DATA = re.compile(
    r"\..*|~\$.*|.*~|(readme|licen[cs]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff))?|readme[._-].*\.md"
    r"|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini|_[^.]*",
    re.IGNORECASE | re.DOTALL,
)
NOT_DATA_FOLDER = re.compile(r"\..*|__macosx|__pycache__", re.IGNORECASE | re.DOTALL)
KINDS = {None: "plain text", "json": "JSON", "tokens": "tokens"}  # all other formats are tables
SAVED_BESIDE = ("state.json", "dataset_info.json")  # by `save_to_disk`


def list_files(spec: str, base: Path, purpose: Purpose) -> tuple[list[Path], tuple[str, ...]]:
    """The files, and notes for the user. A name that exists is never read as a glob."""
    path = absolute(spec, base)
    notes: tuple[str, ...] = ()
    skipped: set[Path] = set()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a long name)
        return [path], notes
    if os.path.isdir(path):  # noqa: PTH112
        if (path / "dataset_dict.json").is_file():
            splits = [folder.name for folder in sorted(path.iterdir()) if (folder / "state.json").is_file()]
            split = usual_split(splits, purpose, spec, example=f"{spec.rstrip('/')}/")
            path, notes = path / split, (f"Using the {split} split of {spec}.",)
        files = list(_inside(path, frozenset(), skipped))
    elif os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{spec} is a pipe or a device, which cannot be read twice. Save the data in a file.")
    elif re.search(r"[*?\[]", spec):
        found = glob.glob(os.path.expanduser(spec), root_dir=base, recursive=True)  # noqa: PTH111, PTH207
        matches = _ordered(absolute(match, base) for match in found)
        files = list(dict.fromkeys(file for match in matches for file in _data_in(match, frozenset(), skipped)))
    else:
        raise InputError(f"There is no file or folder {path}. {_hint(spec, path)}")
    data = without_bookkeeping(files, path, spec)
    skipped.update(set(files) - set(data))
    inside = path if os.path.isdir(path) else base  # noqa: PTH112
    left_out = skipped_note(spec, [shown(one, inside) + "/" * one.is_dir() for one in _ordered(skipped)])
    if not data:
        raise InputError(" ".join([f"{spec} holds no data files. Check the path.", *left_out]))
    return data, (*notes, *left_out)


def without_bookkeeping(files: list[Path], named: Path, spec: str) -> list[Path]:
    """Whatever starts with `_` is the writer's own, as Spark and Arrow have it.

    Any other manifest or log could not be told from a document, so tables stand only beside tables.
    """
    parts = {file: below(file, named) for file in files}
    if any("_delta_log" in names for names in parts.values()):
        raise InputError(f"{spec} is a Delta table, whose files may hold deleted rows. Save its rows as plain parquet.")
    data = [file for file in files if not any(name[0] == "_" and "=" not in name for name in parts[file])]
    kinds = {KINDS.get(format_by_name(file), "tables"): file for file in reversed(data)}
    if kinds.keys() <= {"plain text"}:  # `__init__.py` beside `main.py` is a document
        suffixes, kept = {file.suffix for file in data} - {""}, set(data)
        return [file for file in files if file in kept or file.suffix in suffixes or not data]
    if len(kinds) > 1 and "tokens" not in kinds:  # token files have a check of their own
        (kind, one), (other_kind, other), *_ = sorted(kinds.items(), reverse=True)
        raise InputError(
            f"{spec} holds {kind}, such as {one.name}, and {other_kind}, such as {other.name}, and one may only "
            f"describe the other. Give one kind, with a glob such as '**/*{one.suffix}'."
        )
    return data


def skipped_note(spec: str, names: list[str]) -> tuple[str, ...]:
    """A folder's name ends with a slash. Its files are not counted, since .git alone can hold a million."""
    if not names:
        return ()
    folders = sum(name.endswith("/") for name in names)
    counts = {"file": len(names) - folders, "folder": folders}
    counted = " and ".join(f"{count:,} {what}{'s' * (count > 1)}" for what, count in counts.items() if count)
    listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return (f"{spec}: skipped {counted} as not data ({listed}). To read one, give its own path.",)


def _ordered(paths: Iterable[Path]) -> list[Path]:
    # macOS decomposes accents in names, which would change the order.
    return sorted(paths, key=lambda path: ([unicodedata.normalize("NFC", part) for part in path.parts], path))


def _data_in(path: Path, above: frozenset[Path], skipped: set[Path]) -> Iterator[Path]:
    if path.is_dir() and not NOT_DATA_FOLDER.fullmatch(path.name):
        yield from _inside(path, above, skipped)
    elif not NOT_DATA.fullmatch(path.name) and (path.is_file() or not path.exists()):
        yield path  # a broken link is missing data, and is reported when it is opened
    else:
        skipped.add(path)


def _inside(folder: Path, above: frozenset[Path], skipped: set[Path]) -> Iterator[Path]:
    if all((folder / name).is_file() for name in SAVED_BESIDE):
        yield from (files := _saved_to_disk(folder))
        skipped.update({path for path in folder.iterdir() if path.name not in SAVED_BESIDE} - set(files))
    elif (real := folder.resolve()) not in above:  # a link may lead back up
        for path in _ordered(folder.iterdir()):
            yield from _data_in(path, above | {real}, skipped)


def _saved_to_disk(folder: Path) -> list[Path]:
    """Only the files that the dataset lists: `map` leaves its caches in the same folder."""
    try:
        return [folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{folder / 'state.json'} does not list the dataset's files. Save it again.") from None


def _hint(spec: str, path: Path) -> str:
    if re.match(r"\w+://", spec):
        return "Download the file first; for a Hub dataset, write hf:NAME."
    names = [entry.name for entry in path.parent.iterdir()] if os.path.isdir(path.parent) else []  # noqa: PTH112
    if near := difflib.get_close_matches(path.name, [*names, "wikitext2", "pileval"], n=1, cutoff=0.75):
        return f"Did you mean {near[0]}?"
    return "Check the path; for a Hub dataset, write hf:NAME."
