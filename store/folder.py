"""The store's folder: where things are, and the only ways in which a file gets there.

Every file is written under a temporary name, synced and renamed, so a reader sees all of it or none of it, and a
killed writer leaves only a stray temporary file. Nothing is found by an absolute path, so the store can be moved.
"""

import contextlib
import errno
import json
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout

from lossbook.store import pins
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.hashing import hash_file, stamp

FORMAT = 3
DEFAULT_NAME = ".lossbook"
FOLDERS = ("objects", "records", "runs", "unpublished", "locks", "tmp")
DAMAGED = "damaged"
UNFINISHED = ".lossbook-tmp"  # starts the name of what is being written where there is no `tmp/` of ours
READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
Tombstone = Literal["collected", "remote", "lost", "resend"]
EVICTED: tuple[Tombstone, ...] = ("remote", "collected")  # an object with such a mark is absent on purpose
# A long step writes its objects well before their record, so a file that nothing names may still be in use.
LEFTOVER_SECONDS = 24 * 3600

OBJECT_NAME = re.compile(r"objects/\w+/[0-9a-f]{2}/[0-9a-f]{64}\.\w+")
URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")  # `Path` has made one slash of two

log = logging.getLogger("lossbook")


class GoneError(LossbookError):
    """Objects that a step must read are not there, usually because `gc` took them. Their steps can run again."""

    def __init__(self, files: frozenset[str]) -> None:
        super().__init__(files)
        self.files = files

    def __str__(self) -> str:
        return f"{min(self.files)} is missing from the store. Run the command again to rebuild it."


class DamagedError(GoneError):
    """Objects whose bytes do not match their names. Once they are set aside, their steps can run again."""

    def __str__(self) -> str:
        return f"{min(self.files)} is damaged. Run `lossbook verify`, then this command again."


@dataclass(frozen=True)
class Store:
    """A store at `root`. It holds no open state, so it can be sent to a worker."""

    root: Path
    run_id: str | None = field(default=None, compare=False)  # the run that pins what it makes and reads
    reads: dict[str, str] | None = field(default=None, compare=False)  # see `watched`
    fetch: Callable[[Iterable[Stored]], None] | None = field(default=None, compare=False)  # those that a remote has

    @classmethod
    def find(cls, chosen: str | os.PathLike[str] | None = None, *, start: Path | None = None) -> Self:
        """`chosen`, else `LOSSBOOK_STORE`, else the nearest `.lossbook` at or above `start`, else a new one there.

        Nothing is written until `create` is called.
        """
        chosen = chosen or os.environ.get("LOSSBOOK_STORE")
        if not chosen:
            start = (start or Path.cwd()).resolve()
            nearby = (folder / DEFAULT_NAME for folder in (start, *start.parents))
            chosen = next((folder for folder in nearby if folder.is_dir()), start / DEFAULT_NAME)
        store = cls(local_folder(chosen).expanduser().resolve())
        store._check_format()
        return store

    @property
    def exists(self) -> bool:
        return (self.root / "store.json").is_file()

    @property
    def is_writable(self) -> bool:
        return os.access(self.root, os.W_OK, effective_ids=True)

    @property
    def format(self) -> int:
        marker = self.root / "store.json"
        try:
            return int(json.loads(marker.read_bytes())["format"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f'{marker} is not readable as a format number. If this is a store, put {{"format": 1}} in it.'
            ) from None

    def _check_format(self) -> None:
        if self.root.is_file():
            raise InputError(f"{self.root} is a file. Give --store the folder that holds catalog.duckdb.")
        if self.exists and self.format > FORMAT:
            raise InputError(
                f"The store {self.root} has format {self.format}, and this lossbook reads up to format {FORMAT}. "
                "Upgrade lossbook; the store was not touched."
            )

    def require(self) -> Self:
        """For a command that has nothing to do in a new store. One that only reads can do without its folders."""
        if not self.exists:
            raise InputError(
                f"There is no store at {self.root}. Run `lossbook eval` or `lossbook demo` first, or give --store."
            )
        with contextlib.suppress(OSError):
            self.create()
        return self

    def create(self) -> Self:
        """Make the store if it is new, and the empty folders that a copy may have dropped."""
        if is_new := not self.exists:
            self._declare()
        for name in FOLDERS:
            (self.root / name).mkdir(exist_ok=True)
        if is_new:
            self.write(".gitignore", b"*\n")
        return self

    def _declare(self) -> None:
        """`gc` and `verify` clear the store's folders, so they must never be someone's own. The marker comes first."""
        self.root.mkdir(parents=True, exist_ok=True)
        others = foreign_names(path.name for path in self.root.iterdir())
        if self.exists:  # another first run was quicker
            return
        if others:
            raise InputError(
                f"{self.root} is not a store: it has no store.json, and holds other things, such as {others[0]}. "
                "Give --store a new or empty folder."
            )
        with contextlib.suppress(FileNotFoundError):  # likewise, and it has cleared our file
            (temporary := self.root / f"{UNFINISHED}-{secrets.token_hex(8)}").write_text(json.dumps({"format": FORMAT}))
            self.install(temporary, "store.json")
        for left in self.root.glob(f"{UNFINISHED}-*"):
            left.unlink(missing_ok=True)

    @contextlib.contextmanager
    def temporary(self, suffix: str = "") -> Iterator[Path]:
        """A free name on the store's file system. What is left under it at the end is removed."""
        path = self.root / "tmp" / f"{secrets.token_hex(12)}{suffix}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def install(self, temporary: Path, name: str) -> None:
        """Sync a finished temporary file and rename it to `name`."""
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        sync(temporary)
        temporary.replace(target)
        # Syncing the folder keeps the order after a power cut: no record outlives its object.
        with contextlib.suppress(OSError):  # not every file system can
            sync(target.parent)

    def write(self, name: str, content: bytes) -> None:
        with self.temporary() as temporary:
            temporary.write_bytes(content)
            self.install(temporary, name)

    def put(self, temporary: Path, kind: str, *, digest: str | None = None, count: int = 0) -> Stored:
        """Turn a finished temporary file into a read-only object. Without `digest`, its bytes are its content."""
        bytes_digest = hash_file(temporary)
        file = f"objects/{kind}/{bytes_digest[:2]}/{bytes_digest}{temporary.suffix}"
        size = temporary.stat().st_size
        self.admit(temporary, file)
        return Stored(kind=kind, digest=digest or bytes_digest, file=file, size=size, count=count)

    def admit(self, temporary: Path, file: str) -> None:
        """Make a temporary file the object `file`, whose name its bytes are known to match."""
        self.pin([file])
        if self.is_damaged(file):
            self.move_aside(file)
        # Replacing a valid copy would make those who are reading it start again. But `gc` may take an old one for a
        # leftover, having listed the records before ours was written.
        if age(self.root / file) > LEFTOVER_SECONDS / 2:
            temporary.chmod(temporary.stat().st_mode & 0o444)
            self.install(temporary, file)
        for tombstone in (*EVICTED, "lost"):
            self.mark(file, tombstone).unlink(missing_ok=True)

    def has(self, artifact: Stored) -> bool:
        try:
            return (self.root / artifact.file).stat().st_size == artifact.size
        except FileNotFoundError:
            return False

    def is_damaged(self, file: str) -> bool:
        """Whether the object is there with other bytes than its name says."""
        try:
            return hash_file(self.root / file) != Path(file).stem
        except FileNotFoundError:
            return False

    def need(self, *artifacts: Stored) -> None:
        """These must be there, and stay for the rest of the run."""
        self.pin([artifact.file for artifact in artifacts])
        if self.fetch:
            self.fetch(artifacts)
        if gone := frozenset(artifact.file for artifact in artifacts if not self.has(artifact)):
            raise GoneError(gone)

    def check(self, *artifacts: Stored) -> None:
        """`need`, and their bytes must be right."""
        self.need(*artifacts)
        if damaged := frozenset(filter(self.is_damaged, {artifact.file for artifact in artifacts})):
            raise DamagedError(damaged)

    def path(self, artifact: Stored) -> Path:
        """Where to read the artifact, whose bytes have been checked."""
        if self.reads is None or artifact.file not in self.reads:
            before = self._stamp(artifact.file)
            self.check(artifact)
            if self.reads is not None:
                self.reads[artifact.file] = before
        return self.root / artifact.file

    def watched(self) -> Self:
        """The store for one piece of work. It checks each object once, and `check_reads` covers the time since."""
        return replace(self, reads={})

    def check_reads(self) -> None:
        reads = dict(self.reads or {})  # another thread may be reading ahead
        if changed := frozenset(file for file, before in reads.items() if self._stamp(file) != before):
            raise GoneError(changed)

    def move_aside(self, name: str) -> None:
        aside = self.root / DAMAGED / name.replace("/", "+")
        aside.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another process was first
            (self.root / name).replace(aside)
        if OBJECT_NAME.fullmatch(name):
            self.mark_lost(name)

    def mark(self, file: str, tombstone: Tombstone) -> Path:
        """An empty file that says what became of an object.

        `gc` took it; or it was left in a remote; or its loss has been told of; or a remote's copy was damaged.
        """
        return self.root / f"{file}.{tombstone}"

    def mark_lost(self, file: str) -> None:
        leave_mark(self.mark(file, "lost"))
        for tombstone in EVICTED:
            self.mark(file, tombstone).unlink(missing_ok=True)

    def eviction(self, file: str) -> Tombstone | None:
        """The mark that says that the object is absent on purpose, if it has one."""
        return next((tombstone for tombstone in EVICTED if self.mark(file, tombstone).exists()), None)

    def objects(self, kind: str = "*") -> Iterator[str]:
        """The name of every object that is there."""
        for path in (self.root / "objects").glob(f"{kind}/*/*"):
            if OBJECT_NAME.fullmatch(name := path.relative_to(self.root).as_posix()):
                yield name

    def was_collected(self, artifact: Stored) -> bool:
        """Whether it is absent on purpose: `gc` took it, or it was left in a remote."""
        return bool(self.eviction(artifact.file)) and not (self.root / artifact.file).exists()

    @contextlib.contextmanager
    def lock(self, name: str, *, waiting_for: str | None = None, keep: bool = False) -> Iterator[None]:
        """Hold a lock that the system frees when its holder dies, so there is never a stale one to clear.

        Unless `keep`, its file is removed at the end. That suits a step's lock: whoever waited then finds the record.
        """
        lock = FileLock(self.root / "locks" / name)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            if waiting_for:
                log.info(f"Waiting for another process, which is working on {waiting_for}.")
            lock.acquire()
        try:
            yield
        finally:
            if not keep:
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    @contextlib.contextmanager
    def pinning(self) -> Iterator[None]:
        """Within the block, `gc` leaves what the run `run_id` makes or needs."""
        assert self.run_id
        with self.lock(pins.alive_lock(self.run_id)):
            (listing := pins.pin_file(self.root, self.run_id)).touch()
            try:
                yield
            finally:
                listing.unlink(missing_ok=True)

    def pin(self, files: list[str]) -> None:
        if self.run_id and files:
            pins.pin(self.root, self.run_id, files)

    def _stamp(self, file: str) -> str:
        try:
            return stamp(self.root / file)
        except FileNotFoundError:
            return ""

    def is_locked(self, name: str) -> bool:
        try:
            with FileLock(self.root / "locks" / name, timeout=0):
                return False
        except Timeout:
            return True


def local_folder(chosen: str | os.PathLike[str]) -> Path:
    """A store's place as the user gave it. `Path` would take a URL for a folder called `s3:`."""
    if url := URL.match(os.fspath(chosen)):
        raise InputError(  # without the rest of the URL, which may hold a password
            f"The store was given as a URL ({url[1]}://...), but it must be a folder on a disk, since it needs locks "
            "and renames. Give a local or mounted folder to --store, LOSSBOOK_STORE or `store` in the project file."
        )
    return Path(chosen)


def foreign_names(names: Iterable[str]) -> list[str]:
    """Those that keep a folder from counting as empty."""
    usual = ("lost+found", ".DS_Store", ".gitkeep")
    return sorted(name for name in names if name not in usual and not name.startswith(UNFINISHED))


def leave_mark(mark: Path) -> None:
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.touch()


def age(path: Path) -> float:
    """Seconds since the file was written. One that is not there is infinitely old."""
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return float("inf")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
