"""Artifacts: the things that steps take and make, known by their content alone."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """Anything with a content digest. A step's key takes the digest and ignores every other field."""

    kind: str
    digest: str


@dataclass(frozen=True)
class HashedFile:
    path: Path
    stamp: str
    digest: str
    may_be_linked: bool = False  # by a tool that is given it


@dataclass(frozen=True, kw_only=True)
class Outside(Artifact):
    """An input that lives outside the store, such as a model. Its subclasses say where.

    Hours may pass between hashing it and reading it, so no result is committed if one of its files has changed.
    """

    hashed: tuple[HashedFile, ...] = ()
    origin: str = "memory"  # else its absolute path, or `hf:` and its Hub id
    stored: "NamedFiles" = ()  # where a step made it: its files, which are there only for a step that takes it


@dataclass(frozen=True, kw_only=True)
class Stored(Artifact):
    """An artifact that a step wrote into the store.

    `digest` covers the content (text, ids, masks) and `file` is named after the bytes. They differ because parquet
    bytes change with the writer's version, which must not ripple through the keys downstream.
    """

    file: str  # relative to the store, with forward slashes
    size: int  # bytes
    count: int = 0  # how much it holds, in the unit of its kind: documents, tokens or rows


NamedFiles = tuple[tuple[str, Stored], ...]
