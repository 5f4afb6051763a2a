"""Keys: BLAKE3 of strict canonical JSON.

Only values that mean the same on every machine and in every year may enter a key. Anything else is refused rather
than stringified, since a path or a live object in a key gives false misses at best and stale hits at worst.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from typing import Any, TypeVar

from blake3 import blake3

from lossbook.store.artifacts import Artifact

T = TypeVar("T")


def added(default: T) -> T:
    """A dataclass field that is newer than the records of its class. At its default it stays out of the key."""
    return field(default=default, metadata={"added": True})


def is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def plain(value: object) -> Any:
    """`value` as JSON data. Tuples become lists, and frozen dataclasses become objects with their fields."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: plain(item) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type | Artifact):
        items = ((one, getattr(value, one.name)) for one in fields(value))
        return {
            one.name: plain(item)
            for one, item in items
            if not ("added" in one.metadata and is_default(item, one.default))
        }
    raise TypeError(
        f"{value!r} ({type(value).__name__}) cannot be part of a key, because it has no one form in JSON. "
        "Pass an artifact, or finite numbers, strings, and lists, dicts or dataclasses of them."
    )


def digest_of(value: object) -> str:
    """The digest of a JSON-like value, whatever the order of its mappings."""
    text = json.dumps(plain(value), sort_keys=True, separators=(",", ":"))
    return blake3(text.encode()).hexdigest()
