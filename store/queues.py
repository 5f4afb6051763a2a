"""Reading and writing in other threads, so that the thread that drives the device only does that."""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def read_ahead(read: Callable[[T], U], items: Iterable[T], depth: int, *, threads: int = 1) -> Iterator[U]:
    """`map(read, items)`, done in threads that are at most `depth` items ahead."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="lossbook-read")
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
