"""Files that leave the store. They are copies, so that editing one cannot harm the store."""

import contextlib
import errno
import fcntl
import json
import os
import platform
import secrets
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lossbook.store.artifacts import NamedFiles, Stored
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import DamagedError, GoneError, Store
from lossbook.store.hashing import file_digest, hash_file
from lossbook.store.keys import digest_of

LISTING = ".lossbook-files"  # in a folder that we wrote: the files that are ours to replace
FICLONE = 0x40049409


def check_target(target: Path, suffixes: tuple[str, ...] = (), *, inputs: tuple[Path, ...] = ()) -> None:
    """Refuse an output path before the work that would fill it."""
    if suffixes and target.suffix.lower() not in suffixes:
        raise InputError(f"Cannot tell what to write to {target.name}. End its name with {' or '.join(suffixes)}.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give --out the name of a file.")
    if target.exists() and any(path.exists() and target.samefile(path) for path in inputs):
        raise InputError(f"{target} is also an input, and would be lost. Give --out another name.")
    _check_writable(target)


def check_folder(target: Path) -> None:
    """Refuse to write a model's folder over anything but an earlier one of ours."""
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file, and this model is a folder. Give --out another name.")
    if target.is_dir() and not (target / LISTING).is_file() and (other := next(target.iterdir(), None)):
        raise InputError(f"{target} holds other files, such as {other.name}. Give --out a new or empty folder.")
    _check_writable(target)


def _check_writable(target: Path) -> None:
    parent = next(folder for folder in target.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {target}: {parent} is not a folder that you may write to. Choose another.")


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A temporary name beside `target` that replaces it if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    host = digest_of(platform.node())[:6]  # the folder may be shared, and a pid means nothing elsewhere
    for left in target.parent.glob(f".lossbook-{host}-*"):
        if not is_running(left.name.split("-")[2]):  # it was killed while it wrote
            left.unlink(missing_ok=True)
    # Nobody can guess the name, and leave a link there for us to write through. Writers go by its suffix.
    temporary = target.with_name(f".lossbook-{host}-{os.getpid()}-{secrets.token_hex(4)}{target.suffix}")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def is_running(pid: str) -> bool:
    import psutil

    return pid.isdecimal() and psutil.pid_exists(int(pid))


def is_copy(artifact: Stored, target: Path) -> bool:
    return (
        target.is_file() and target.stat().st_size == artifact.size and file_digest(target) == Path(artifact.file).stem
    )


def export(store: Store, artifact: Stored, target: Path) -> None:
    """Copy an object to `target`, unless that already holds the same bytes."""
    if is_copy(artifact, target):
        return
    store.need(artifact)
    with replacing(target) as temporary:
        if not copy_object(store, artifact.file, temporary):
            raise (DamagedError if store.has(artifact) else GoneError)(frozenset([artifact.file]))


def export_model(store: Store, files: NamedFiles, target: Path, *, as_folder: bool) -> None:
    """Copy a model's one file to `target`, or its files into that folder. All are copied before any is put in place."""
    # A fixed name, so that the next run clears the gigabytes that a kill left.
    staged = target.with_name(f".{target.name}.partial")
    with store.lock(digest_of(["export", str(target)])):
        if staged.is_symlink():  # `rmtree` would leave it, and the files would go where it leads
            staged.unlink()
        shutil.rmtree(staged, ignore_errors=True)
        if is_model_copy(files, target, as_folder=as_folder):
            return
        (check_folder if as_folder else check_target)(target)
        store.need(*(artifact for _, artifact in files))
        try:
            for name, artifact in files:
                (copy := staged / name).parent.mkdir(parents=True, exist_ok=True)
                if not copy_object(store, artifact.file, copy):
                    raise (DamagedError if store.has(artifact) else GoneError)(frozenset([artifact.file]))
                with copy.open("rb") as file:
                    os.fsync(file.fileno())
            if as_folder:
                _fill(target, staged, [name for name, _ in files])
            else:
                copy.replace(target)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise LossbookError(
                f"The disk of {target} is too full for it. The model is in the store: free some space, and run again."
            ) from None
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def is_model_copy(files: NamedFiles, target: Path, *, as_folder: bool) -> bool:
    if as_folder and set(_listed(target)) != {name for name, _ in files}:
        return False
    return all(is_copy(artifact, target / name if as_folder else target) for name, artifact in files)


def _fill(target: Path, staged: Path, names: list[str]) -> None:
    """What the user has added to the folder stays. Its config goes first and comes last, so no mixture ever loads."""
    (staged / LISTING).write_text(json.dumps(names))
    if not target.exists():
        staged.rename(target)
        return
    ours = _listed(target)
    if theirs := [name for name in names if name not in ours and (target / name).exists()]:
        raise InputError(f"{target / theirs[0]} is not lossbook's, and would be lost. Move it, or give another --out.")
    for name in sorted(ours, key=lambda name: name != "config.json"):
        (target / name).unlink(missing_ok=True)
    for name in [LISTING, *sorted(names, key=lambda name: name == "config.json")]:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged / name, target / name)


def _listed(folder: Path) -> list[str]:
    try:
        names = json.loads((folder / LISTING).read_bytes())
        return [name for name in names if (folder / name).parent.resolve().is_relative_to(folder.resolve())]
    except (OSError, ValueError, TypeError):
        return []


def require_room(place: Path, needed: int, what: str) -> None:
    folder = next(folder for folder in (place, *place.absolute().parents) if folder.is_dir())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise LossbookError(
            f"There is too little disk for {what}: it takes at least {needed / 1e6:,.0f} MB, and {folder} has "
            f"{free / 1e6:,.0f} MB free. Free some space (see `lossbook gc --weights`), or use another disk."
        )


def clone(source: Path, copy: Path) -> None:
    """Where the file system can (Btrfs, XFS, ZFS, APFS), the two share their blocks until one is written to."""
    if sys.platform == "darwin":
        import ctypes

        if not ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(copy), 0):
            copy.chmod(0o644)
            return
    else:
        with contextlib.suppress(OSError), source.open("rb") as old, copy.open("wb") as new:
            fcntl.ioctl(new, FICLONE, old.fileno())
            return
    shutil.copyfile(source, copy)


@dataclass(frozen=True)
class HeldObject:
    """An object's bytes in memory, for a caller who uses them after the run, when `gc` may take the file."""

    store: Store
    artifact: Stored
    content: bytes = field(repr=False)

    @classmethod
    def of(cls, store: Store, artifact: Stored, *, copy: Path | None = None) -> Self:
        """From `copy` if that has the bytes, since the store then need not."""
        source = copy if copy and is_copy(artifact, copy) else store.path(artifact)
        return cls(Store(store.root), artifact, source.read_bytes())

    @property
    def path(self) -> Path:
        return self.store.root / self.artifact.file

    def restore(self, path: Path) -> None:
        """Make sure of the bytes at `path`, if that is the store's own file."""
        if path == self.path and (not self.store.has(self.artifact) or self.store.is_damaged(self.artifact.file)):
            with self.store.create().temporary() as temporary:
                temporary.write_bytes(self.content)
                self.store.admit(temporary, self.artifact.file)


def copy_object(store: Store, file: str, copy: Path) -> bool:
    """Whether the object was there, and the copy has the bytes that its name says."""
    try:
        clone(store.root / file, copy)
    except FileNotFoundError:
        return False
    return hash_file(copy) == Path(file).stem
