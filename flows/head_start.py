"""Running a step while the list that it reads is still being made.

Its key is taken once the list is complete, and its output is used only if the job then asks for a call with that key.
If it fails, nothing is kept: the job's own call meets the same fault, in its usual place.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from lossbook.flows.runner import Follower
from lossbook.store.artifacts import Stored
from lossbook.store.cache import Cache
from lossbook.store.queues import Feed
from lossbook.store.records import Record
from lossbook.store.steps import Call, Output


@contextlib.contextmanager
def head_start(
    cache: Cache, follower: Follower, calls: Sequence[Call], find: Callable[[Call], Record | None]
) -> Iterator[Callable[[], None]]:
    """Feed `follower` the outputs of `calls`, which the block computes. It gives a function to call at each commit."""
    feed, store, adding = Feed[Stored](), cache.store.watched(), threading.Lock()

    def follow() -> Output | None:
        call = follower(cast("list[Stored]", feed))
        output = cast("Output", call.step.function(store, **call.arguments))
        store.check_reads()
        return output

    def catch_up() -> None:
        with adding:  # two tasks may be writing
            while len(feed.items) < len(calls) and (record := find(calls[len(feed.items)])):
                feed.add(record.output)

    with ThreadPoolExecutor(1, thread_name_prefix="lossbook-follow") as pool:
        try:
            result = pool.submit(follow)
            catch_up()
            yield catch_up
            catch_up()
            feed.close(cancel=len(feed.items) < len(calls))
            if not result.exception():
                cache.early[follower(feed.items).key] = result
        finally:
            feed.close(cancel=True)
