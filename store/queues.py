"""Reading, writing and summing in other threads, so that the thread that drives the device only does that."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def read_ahead(read: Callable[[T], U], items: Iterable[T], depth: int) -> Iterator[U]:
    """`map(read, items)`, done in a thread that is at most `depth` items ahead."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="lossbook-read")
    waiting: deque[Future[U]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def write_behind(depth: int) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that queues a write, and waits while more than `depth` are unfinished.

    Two run at once, so that one can wait for the disk while the other fills the file cache.
    However the block ends, even by Ctrl-C, what was queued is written first. A write's error comes from a later call,
    or from the end of the block.
    """
    waiting: deque[Future[None]] = deque()

    def queue(write: Callable[[], None]) -> None:
        waiting.append(pool.submit(contextvars.copy_context().run, write))
        while waiting and (len(waiting) > depth or waiting[0].done()):
            waiting.popleft().result()

    with ThreadPoolExecutor(2, thread_name_prefix="lossbook-write") as pool:
        yield queue
    for future in waiting:
        future.result()


class Feed(Generic[T]):
    """A list that one thread is still adding to. Iterating over it waits for each item, until it is closed."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._changed, self._closed, self._cancelled = threading.Condition(), False, False

    def add(self, item: T) -> None:
        with self._changed:
            self.items.append(item)
            self._changed.notify_all()

    def close(self, *, cancel: bool = False) -> None:
        """With `cancel`, readers get a `CancelledError` in place of their next item."""
        with self._changed:
            self._closed, self._cancelled = True, cancel
            self._changed.notify_all()

    def __iter__(self) -> Iterator[T]:
        index = 0
        while True:
            with self._changed:
                while index == len(self.items) and not self._closed:
                    self._changed.wait()
                if self._cancelled:
                    raise CancelledError
                if index == len(self.items):
                    return
            yield self.items[index]
            index += 1
