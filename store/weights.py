"""Models that steps make: their files are objects, and a folder of links gives them their names back."""

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from lossbook.store.artifacts import NamedFiles, Stored
from lossbook.store.errors import LossbookError
from lossbook.store.exports import clone, require_room
from lossbook.store.folder import DamagedError, Store
from lossbook.store.hashing import hash_file, stamp
from lossbook.store.keys import digest_of

WEIGHTS = "weights"  # every file of a converted or quantized model
WEIGHT_KINDS = (WEIGHTS,)
LAYOUTS = "derived/models"
WORK = ".work"


@contextlib.contextmanager
def work_folder(store: Store) -> Iterator[Path]:
    """An empty folder on the store's file system. It is locked while in use, so `gc` can tell one that a kill left."""
    folder = store.root / "tmp" / f"{secrets.token_hex(12)}{WORK}"
    with store.lock(folder.name):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def put_weights(store: Store, path: Path, work: Path) -> Stored:
    """Move a file from a work folder into the store. One that a tool only linked there is copied."""
    with store.temporary(path.suffix if path.suffix in (".gguf", ".safetensors") else ".file") as temporary:
        if path.resolve() != work.resolve() / path.relative_to(work) or path.stat().st_nlink > 1:
            require_room(store.root, path.stat().st_size, path.name)
            clone(path, temporary)
        else:
            path.rename(temporary)
        return store.put(temporary, WEIGHTS)


def folder_of(store: Store, files: NamedFiles) -> Path:
    """Where `lay_out` puts these files. Their names come from a record, which may be from another machine."""
    if wrong := [name for name, _ in files if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise LossbookError(f"A record names {wrong[0]}, which is outside its model's folder. Run with --force.")
    return store.root / LAYOUTS / digest_of([(name, one.file) for name, one in files])[:32]


def lay_out(store: Store, files: NamedFiles) -> None:
    """Check the files' bytes, and link each under its name."""
    store.need(*(artifact for _, artifact in files))
    folder = folder_of(store, files)
    for name, artifact in files:
        path, link = store.root / artifact.file, folder / name
        if not _is_valid(path, before := stamp(path)):
            raise DamagedError(frozenset([artifact.file]))
        if store.reads is not None:
            store.reads[artifact.file] = before
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.exists() and not link.is_symlink():  # a copy of the store has made it a file, which nothing checks
            link.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(os.path.relpath(path, link.parent))


def remove_broken_layouts(store: Store) -> None:
    for folder in (store.root / LAYOUTS).glob("*"):
        if not all(path.is_dir() or (path.is_symlink() and path.exists()) for path in folder.rglob("*")):
            shutil.rmtree(folder, ignore_errors=True)


@functools.lru_cache(maxsize=1024)
def _is_valid(path: Path, stamp: str) -> bool:
    """Once for a process, since a long score has hundreds of tasks that take the same weights."""
    return hash_file(path) == path.stem
