"""Threads that can be left behind. Python waits at exit for those of `ThreadPoolExecutor`, and a mount may hang."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
IDLE_SECONDS = 10


class Pool:
    """It starts a thread only when none is free, and one that has nothing to do ends."""

    def __init__(self, size: int) -> None:
        self._jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        self._size, self._threads, self._unfinished = size, set[threading.Thread](), 0
        self._lock = threading.Lock()

    @property
    def is_inside(self) -> bool:
        return threading.current_thread() in self._threads

    def submit(self, work: Callable[[], T]) -> Future[T]:
        with self._lock:
            self._jobs.put((work, future := Future[T]()))
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, self._size):
                self._threads.add(thread := threading.Thread(target=self._serve, name="lossbook-remote", daemon=True))
                thread.start()
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._do(*self._jobs.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads.remove(threading.current_thread())
                        return

    def _do(self, work: Callable[[], T], future: Future[T]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._unfinished -= 1
