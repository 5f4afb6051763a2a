"""Which column holds the text, and finding a column by a name in any letter case or with dots."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from lossbook.store.errors import InputError

# Numbers, dates and times, which a CSV file has only as text.
NOT_PROSE = re.compile(r"[\d\s.,:/+%-]*|[\d-]{10}T[\d:.+Z-]+")
CONVERSATIONS = ("messages", "conversations")

Trail = tuple[str | int, ...]


def find_field(values: Any, name: str) -> tuple[Trail, Any] | None:
    """The keys that lead to `name`, and its value; None if there is no such column. A number indexes a list."""
    if isinstance(values, dict) and name in values:
        return (name,), values[name]
    # A column may have dots in its own name, so the longest first part is tried first.
    for cut in [len(name), *reversed([dot.start() for dot in re.finditer(r"\.", name)])]:
        key = _key(values, name[:cut])
        if key is None:
            continue
        if cut == len(name) or values[key] is None:
            return (key,), values[key]
        if inner := find_field(values[key], name[cut + 1 :]):
            return (key, *inner[0]), inner[1]
    return None


def choose_field(sample: Sequence[dict[str, Any]], field: str | None, label: str) -> str:
    """`field` if it was given; else `text` in any letter case; else the only column of the sample that holds text."""
    wanted = field or "text"
    if any(find_field(values, wanted) for values in sample):
        return wanted
    columns = list(dict.fromkeys(name for values in sample for name in values))
    listed = ", ".join(name[:60] for name in columns[:30]) or "none"
    if len(alike := [name for name in columns if _folded(name) == _folded(wanted)]) > 1:
        raise InputError(f"{label} has the columns {' and '.join(map(repr, alike))}. Choose one with --field.")
    if field:
        near = difflib.get_close_matches(field, columns, n=1)
        remedy = f"Did you mean --field {near[0]}?" if near else "Choose one with --field."
        raise InputError(f"{label} has no column {field!r}; its columns are {listed}. {remedy}")
    if any(_folded(name) in CONVERSATIONS for name in columns):
        raise InputError(
            f"{label} holds conversations (its columns are {listed}). "
            "Use --protocol responses, or name a text column with --field."
        )
    texts = {name: [values[name] for values in sample if isinstance(values.get(name), str | bytes)] for name in columns}
    strings = [name for name in columns if texts[name]]
    prose = [name for name in strings if not all(isinstance(t, str) and NOT_PROSE.fullmatch(t) for t in texts[name])]
    candidates = prose or (strings if len(columns) == 1 else [])
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        names = ", ".join(name[:60] for name in candidates[:30])
        raise InputError(f"{label} has more than one text column: {names}. Choose one with --field.")
    raise InputError(
        f"{label} has no text column; its columns are {listed}. Name one with --field; a dotted name, "
        "such as --field doc.body, reaches into nested columns."
    )


def without(values: Any, trail: Trail) -> Any:
    """A copy of `values` that lacks what the trail leads to."""
    key, rest = trail[0], trail[1:]
    copy = values.copy()
    if rest:
        copy[key] = without(values[key], rest)
    else:
        del copy[key]
    return copy


def _folded(name: str) -> str:
    return name.strip().casefold()


def _key(values: Any, name: str) -> str | int | None:
    if isinstance(values, list):
        return int(name) if re.fullmatch(r"[0-9]{1,9}", name) and int(name) < len(values) else None
    if not isinstance(values, dict):
        return None
    alike = [name] if name in values else [key for key in values if _folded(key) == _folded(name)]
    return alike[0] if len(alike) == 1 else None
