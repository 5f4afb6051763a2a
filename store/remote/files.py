"""The files of a remote, through fsspec. No other module talks to one.

A library may wait and retry for minutes, and a mount may hang for ever. So requests are made by a pool of threads that
can be left behind, and whoever waits for them gives the remote up once it has been silent for too long.
"""

import asyncio
import contextlib
import json
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from lossbook.store.errors import InputError, LossbookError
from lossbook.store.exports import is_running
from lossbook.store.folder import FORMAT, LEFTOVER_SECONDS, UNFINISHED, foreign_names, sync
from lossbook.store.keys import digest_of
from lossbook.store.remote.pool import Pool
from lossbook.store.remote.url import RemoteUrl

T = TypeVar("T")
U = TypeVar("U")
MARKER = "remote.json"
THREADS = 64
BLOCK_BYTES = 16 << 20
SMALL_BYTES = 1 << 20  # of the others, only a few are in memory at once
QUICK_BYTES = 16 << 10  # more may take long on a slow line, so its silence says nothing
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "oci", "oss", "memory")  # a file appears whole, in no folder
S3_CONFIG = {
    "max_pool_connections": 2 * THREADS,
    "retries": {"mode": "standard", "total_max_attempts": 3},
    # Other providers refuse botocore's default checksums, and every file is checked against its name anyway.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


class RemoteError(LossbookError):
    """The remote cannot be used. The message holds no credential, and no library's error is chained to it."""


class Remote:
    """Any number of threads may use it. After one failure every request fails at once, unless it can still be read."""

    def __init__(self, url: RemoteUrl, patience: float) -> None:
        self.url, self._patience = url, patience
        self.failure: RemoteError | None = None
        self._large = threading.Semaphore(4)
        self._fs: Any = None
        self._root, self._exists, self._may_write, self._heard = "", False, False, 0.0
        self._opening, self._pool, self._pinger = threading.Lock(), Pool(THREADS), Pool(1)
        self._pinged: Future[None] | None = None
        self._under_way: dict[object, tuple[float, bool]] = {}  # each request's start, and whether it may take long
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._second: Callable[[], Any] | None = None  # a connection for pings, where the first is one at a time

    def open(self, *, create: bool = False, repair: bool = False) -> bool:
        """Call this first. It says whether anything has been pushed there. To `repair`, a damaged marker is none."""
        with self._opening:
            if self._fs is None:
                self._connect()
            if not self._exists or (create and not self._may_write):
                found = self._format(repair)
                if create:
                    self._prepare(found)
                self._exists, self._may_write = create or bool(found), create
            return self._exists

    def each(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """`map`, with many requests under way at once. After a failure, those that have started may finish."""
        if self._pool.is_inside:
            return list(map(work, items))
        errors: list[BaseException] = []

        def attempt(item: T) -> Any:
            try:
                return None if errors else work(item)
            except BaseException as error:
                errors.append(error)

        answers = [self._pool.submit(partial(attempt, item)) for item in items]
        try:
            for answer in answers:
                while not wait([answer], timeout=0.25).done:
                    self._watch()
        except BaseException as error:
            errors.append(error)
        if errors:
            raise errors[0]
        return [answer.result() for answer in answers]

    def room_for(self, size: int) -> contextlib.AbstractContextManager[object]:
        """Hold this while moving a file of that size."""
        return self._large if size > SMALL_BYTES else contextlib.nullcontext()

    def sizes(self, folder: str, *, is_long: bool = True) -> dict[str, int | None]:
        """Of all the files below a folder, by name."""
        path = f"{self._root}/{folder}"
        parent, _, last = path.rpartition("/")
        # Given the folder itself, s3fs takes two more requests to find that it is empty.
        is_s3 = "s3" in self._fs.protocol
        find = partial(self._fs.find, parent, prefix=f"{last}/") if is_s3 else partial(self._fs.find, path)
        found = self._ask(partial(find, detail=True), is_long=is_long) or {}
        return {folder + name.rpartition(f"/{folder}")[2]: info.get("size") for name, info in found.items()}

    def read(self, name: str, limit: int, start: int = 0) -> bytes | None:
        """At most `limit` bytes, or None if there is no such file."""
        return self._ask(partial(self._read, name, start, start + limit), is_long=limit > QUICK_BYTES)

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda path: self._fs.pipe_file(path, content), is_long=len(content) > QUICK_BYTES)

    def upload(self, name: str, file: Path, advance: Callable[[int], None]) -> None:
        """`write` for a file of any size."""
        from fsspec import Callback

        def sent(size: int) -> None:
            self._heard = time.monotonic()
            advance(size)

        callback = Callback()
        callback.relative_update = sent
        part = max(BLOCK_BYTES // 2, file.stat().st_size // 9000)  # S3 takes 10,000 parts
        parts = {"chunksize": part, "max_concurrency": 4} if "s3" in self._fs.protocol else {}
        self._put(name, lambda path: self._fs.put_file(str(file), path, callback=callback, **parts), is_long=True)

    def _connect(self) -> None:
        import fsspec

        protocol, (url, options) = self.url.protocol, self.url.for_fsspec()
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            remedy = 'Install the extra: pip install "lossbook[s3]"' if protocol.startswith("s3") else error
            raise InputError(f"A package for {protocol}:// is missing. {remedy}") from None
        except ValueError:
            raise InputError(f"fsspec knows no protocol {protocol!r}. Give a URL such as s3://bucket/prefix.") from None
        options |= {"skip_instance_cache": True} | ({"config_kwargs": S3_CONFIG} if "s3" in kind.protocol else {})
        options |= {"loop": _quiet_loop(os.getpid())} if kind.async_impl and "::" not in url else {}
        connect = partial(fsspec.url_to_fs, url, **{protocol: options})
        opened = self._ask(connect)
        if opened is None or (protocol == "file" and not self._ask(Path(opened[1]).parent.is_dir)):
            self.failure = RemoteError(f"The remote {self.url} is not there, nor its parent. Mount or make that.")
            raise self.failure
        opened[0].dircache.use_listings_cache = False  # others are writing
        self._fs, self._root = opened[0], opened[1].rstrip("/")
        if not (kind.async_impl or protocol == "file"):  # FTP and SFTP have one connection
            self._turn, self._second = threading.Lock(), cache(lambda: connect()[0])

    def _prepare(self, found: int | None) -> None:
        """For writing: it must say that it is a remote, of our format, and have the room that killed pushes took."""
        is_folder = self.url.protocol not in OBJECT_STORES
        if found is None:
            if self.read("store.json", 1) is not None:
                raise InputError(f"{self.url} is a store, not a remote. Use `lossbook merge`, or a new folder.")
            others = foreign_names(self._names(self._root)) if is_folder else []
            if others and self.read(MARKER, 1) is None:  # another first push may have been quicker
                raise InputError(
                    f"{self.url} is not a remote: it has no {MARKER}, and holds other things, such as {others[0]}. "
                    "Give a new or empty folder."
                )
        for name in filter(_is_abandoned, self._names(f"{self._root}/{UNFINISHED}") if is_folder else ()):
            self._ask(partial(self._remove, f"{self._root}/{UNFINISHED}/{name}"))
        if found != FORMAT:
            self.write(MARKER, json.dumps({"format": FORMAT}).encode())

    def _names(self, folder: str) -> list[str]:
        paths = self._ask(partial(self._fs.ls, folder, detail=False), is_long=True) or []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def _remove(self, path: str) -> None:
        with contextlib.suppress(OSError):  # it is gone, or another user's
            self._fs.rm_file(path)

    def _format(self, repair: bool) -> int | None:
        """None without a marker, and 0 for a damaged one."""
        if (content := self.read(MARKER, 4096)) is None:
            return None
        try:
            found = int(json.loads(content)["format"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            if repair:
                return 0
            raise RemoteError(
                f"{self.url}/{MARKER} holds no format number. If this is a remote, `lossbook push --force` repairs it."
            ) from None
        if found > FORMAT:
            raise InputError(
                f"The remote {self.url} has format {found}, and this lossbook reads up to format {FORMAT}. "
                "Upgrade lossbook, or work without it: --remote none."
            )
        return found

    def _read(self, name: str, start: int, end: int) -> bytes:
        try:
            return bytes(self._fs.cat_file(f"{self._root}/{name}", start=start, end=end))
        except OSError as error:
            if _s3_code(error) == "InvalidRange" or isinstance(error, IsADirectoryError):  # it ends before `start`
                return b""
            raise

    def _put(self, name: str, put: Callable[[str], object], *, is_long: bool) -> None:
        path = f"{self._root}/{name}"

        def by_rename() -> None:
            temporary = f"{self._root}/{UNFINISHED}/{_host()}-{os.getpid()}-{int(time.time())}-{secrets.token_hex(8)}"
            for file in (temporary, path):
                self._fs.makedirs(file.rpartition("/")[0], exist_ok=True)
            try:
                put(temporary)
                if "file" in self._fs.protocol:
                    sync(Path(temporary))
                    Path(temporary).replace(path)
                else:
                    self._fs.mv(temporary, path)
            except Exception:
                self._remove(temporary)
                raise

        is_whole = self.url.protocol in OBJECT_STORES
        self._ask(partial(put, path) if is_whole else by_rename, is_long=is_long, is_write=True)

    def _ask(self, request: Callable[[], T], *, is_long: bool = False, is_write: bool = False) -> T | None:
        """None if the file to read is not there."""
        if self.failure:
            raise RemoteError(str(self.failure))
        if not self._pool.is_inside:
            return self.each(partial(self._ask, is_long=is_long, is_write=is_write), [request])[0]
        with self._turn, self._timed(is_long or self._second is not None):
            try:
                answer = request()
            except Exception as caught:
                error = caught
            else:
                self._heard = time.monotonic()
                return answer
        if is_write:
            # Each library has errors of its own for a refusal. If the remote is down, this read says so.
            self.read(MARKER, 1)
            raise RemoteError(
                f"The remote {self.url} cannot be written to ({self._said(error)}). "
                "Check that you may write there, and that it has room."
            )
        if _is_absence(error):
            self._heard = time.monotonic()
            return None
        self.failure = self.failure or RemoteError(f"The remote {self.url} {self._problem(error)}")
        raise RemoteError(str(self.failure))

    @contextlib.contextmanager
    def _timed(self, is_long: bool) -> Iterator[None]:
        self._under_way[request := object()] = time.monotonic(), is_long
        try:
            yield
        finally:
            del self._under_way[request]

    def _watch(self) -> None:
        """Raise if it has been silent for too long. During a long request, it is asked for a sign of life."""
        if not (under_way := list(self._under_way.copy().values())):
            return
        silence = time.monotonic() - max(min(started for started, _ in under_way), self._heard)
        if silence > self._patience:
            self.failure = self.failure or RemoteError(
                f"The remote {self.url} did not answer for {self._patience:g} s. Check the network and the server."
            )
            raise RemoteError(str(self.failure))
        may_be_busy = any(is_long for _, is_long in under_way)
        if may_be_busy and silence > self._patience / 4 and (self._pinged is None or self._pinged.done()):
            self._pinged = self._pinger.submit(self._ping)

    def _ping(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._second() if self._second else self._fs).cat_file(f"{self._root}/{MARKER}", start=0, end=1)
        self._heard = time.monotonic()

    def _said(self, error: BaseException) -> str:
        return self.url.scrubbed(f"{_s3_code(error) or type(error).__name__}: {error}").rstrip(".")

    def _problem(self, error: BaseException) -> str:
        if _s3_code(error) == "NoSuchBucket":
            return "has no such bucket. Check its name, or create it: lossbook does not."
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return f"refused access ({self._said(error)}). Check your credentials, and that they may list and read it."
        return f"cannot be reached ({self._said(error)}). Check the URL, the network and the server."


def _host() -> str:
    return digest_of(platform.node())[:6]


def _is_abandoned(name: str) -> bool:
    """A temporary file's writer is known to be dead only on this machine. Another's gets a day."""
    match name.split("-"):
        case [host, pid, at, _] if at.isdecimal():
            return (host == _host() and not is_running(pid)) or time.time() - int(at) > LEFTOVER_SECONDS
    return False


@cache
def _quiet_loop(pid: int) -> asyncio.AbstractEventLoop:
    """fsspec's own is the caller's too, and logs a traceback, unscrubbed, for each connection that a server drops."""
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    threading.Thread(target=loop.run_forever, name="lossbook-remote-io", daemon=True).start()
    return loop


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_absence(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError) and _s3_code(error) != "NoSuchBucket"
