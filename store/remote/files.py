"""The files of a remote, through fsspec. No other module talks to one.

A library may wait and retry for minutes, and a mount may hang for ever. So each request runs in a thread that can be
left behind, and the remote is given up once it has been silent for too long.
"""

import asyncio
import contextlib
import errno
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import FORMAT, sync
from lossbook.store.remote.url import RemoteUrl

T = TypeVar("T")
U = TypeVar("U")
MARKER = "remote.json"
THREADS = 64
DISK_THREADS = 16  # enough to overlap the syncs; more only contend
BLOCK_BYTES = 16 << 20
SMALL_BYTES = 1 << 20  # of the others, only a few are in memory at once
QUICK_BYTES = 16 << 10  # more may take long on a slow line, so its silence says nothing
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "oci", "oss", "memory")  # a file appears whole, in no folder
S3_CONFIG = {"max_pool_connections": 2 * THREADS, "retries": {"mode": "standard", "total_max_attempts": 3}}


class RemoteError(LossbookError):
    """The remote cannot be used. The message holds no credential, and no library's error is chained to it."""


class Remote:
    """Any number of threads may use it. After one failure every request fails at once, unless it was only refused."""

    def __init__(self, url: RemoteUrl, patience: float) -> None:
        self.url, self._patience = url, patience
        self.failure: RemoteError | None = None
        self._large = threading.Semaphore(4)
        self._fs: Any = None
        self._root, self._exists, self._heard = "", False, 0.0
        self._opening, self._pinging = threading.Lock(), threading.Lock()
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def open(self, *, create: bool = False, repair: bool = False) -> bool:
        """Call this first. It says whether anything has been pushed there. To `repair`, a damaged marker is none."""
        with self._opening:
            if self._fs is None:
                self._connect()
            if not self._exists:
                self._exists = self._check_format(repair)
            if create and not self._exists:
                if self.read("store.json", 1) is not None:
                    raise InputError(f"{self.url} is a store, not a remote. Use `lossbook merge`, or a new folder.")
                self.write(MARKER, json.dumps({"format": FORMAT}).encode())
                self._exists = True
            return self._exists

    def each(self, work: Callable[[T], U], items: Iterable[T], threads: int = 0) -> list[U]:
        """`map`, with many requests under way at once."""
        pool = ThreadPoolExecutor(threads or THREADS, thread_name_prefix="lossbook-remote")
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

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
        if not (kind.async_impl or protocol == "file"):  # FTP and SFTP have one connection
            self._turn = threading.Lock()
        options |= {"skip_instance_cache": True} | ({"config_kwargs": S3_CONFIG} if "s3" in kind.protocol else {})
        options |= {"loop": _quiet_loop(os.getpid())} if kind.async_impl and "::" not in url else {}
        opened = self._ask(lambda: fsspec.url_to_fs(url, **{protocol: options}))
        if opened is None or (protocol == "file" and not self._ask(Path(opened[1]).parent.is_dir)):
            self.failure = RemoteError(f"The remote {self.url} is not there, nor its parent. Mount or make that.")
            raise self.failure
        opened[0].dircache.use_listings_cache = False  # others are writing
        self._fs, self._root = opened[0], opened[1].rstrip("/")

    def _check_format(self, repair: bool) -> bool:
        if (content := self.read(MARKER, 4096)) is None:
            return False
        try:
            found = int(json.loads(content)["format"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            if repair:
                return False
            raise RemoteError(
                f"{self.url}/{MARKER} holds no format number. If this is a remote, `lossbook push --force` repairs it."
            ) from None
        if found > FORMAT:
            raise InputError(
                f"The remote {self.url} has format {found}, and this lossbook reads up to format {FORMAT}. "
                "Upgrade lossbook, or work without it: --remote none."
            )
        return True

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
            folder = path.rpartition("/")[0]
            self._fs.makedirs(folder, exist_ok=True)
            put(temporary := f"{folder}/.{secrets.token_hex(8)}.tmp")
            if "file" not in self._fs.protocol:
                return self._fs.mv(temporary, path)  # type: ignore[no-any-return]
            sync(Path(temporary))
            return os.replace(temporary, path)  # noqa: PTH105

        is_whole = self.url.protocol in OBJECT_STORES
        self._ask(partial(put, path) if is_whole else by_rename, is_long=is_long, is_write=True)

    def _ask(self, request: Callable[[], T], *, is_long: bool = False, is_write: bool = False) -> T | None:
        """None if the file to read is not there."""
        if self.failure:
            raise RemoteError(str(self.failure))
        started, answer = time.monotonic(), self._start(request)
        while not wait([answer], timeout=0.25).done:
            silence = time.monotonic() - max(started, self._heard)
            if silence > self._patience:
                self.failure = RemoteError(
                    f"The remote {self.url} did not answer for {self._patience:g} s. Check the network and the server."
                )
            elif is_long and silence > self._patience / 4 and self._pinging.acquire(blocking=False):
                self._start(partial(self._read, MARKER, 0, 1)).add_done_callback(lambda _: self._pinging.release())
            if self.failure:
                raise RemoteError(str(self.failure))
        if (error := answer.exception()) is None:
            return answer.result()
        if _is_absence(error) and not is_write:
            return None
        failure = RemoteError(f"The remote {self.url} {self._problem(error, is_write)}")
        if not (is_write and _is_refusal(error)):
            self.failure = self.failure or failure
        raise failure

    def _start(self, request: Callable[[], T]) -> Future[T]:
        answer = Future[T]()

        def run() -> None:
            try:
                with self._turn:
                    result = request()
            except Exception as error:
                self._heard = time.monotonic() if _is_absence(error) else self._heard
                answer.set_exception(error)
            else:
                self._heard = time.monotonic()
                answer.set_result(result)

        threading.Thread(target=run, daemon=True).start()
        return answer

    def _problem(self, error: BaseException, is_write: bool) -> str:
        said = self.url.scrubbed(f"{_s3_code(error) or type(error).__name__}: {error}").rstrip(".")
        if _s3_code(error) == "NoSuchBucket":
            return "has no such bucket. Check its name, or create it: lossbook does not."
        if is_write and _is_refusal(error):
            return f"cannot be written to ({said}). Check that you may write there, and that it has room."
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return f"refused access ({said}). Check your credentials, and that they may list and read it."
        return f"cannot be reached ({said}). Check the URL, the network and the server."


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


def _is_refusal(error: BaseException) -> bool:
    codes = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)
    return isinstance(error, PermissionError | NotImplementedError) or getattr(error, "errno", None) in codes
