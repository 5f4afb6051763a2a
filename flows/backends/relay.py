"""Tasks that take turns on the device, with no pause between them.

Each runs in a thread of its own, and hands only its pass over the device to the caller's thread. So during one task's
pass, the one before finishes its writes, and the next takes its locks.
"""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue

from lossbook.store.cache import Drive
from lossbook.store.errors import LossbookError


class _StoppedError(LossbookError):
    """Nobody drives the device any more."""


class _Leg:
    def __init__(self, pool: ThreadPoolExecutor, task: Callable[[Drive], None]) -> None:
        self.passes: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None once the task has ended
        self.replies: SimpleQueue[Exception | None] = SimpleQueue()
        self._has_run = False
        self.ended: Future[None] = pool.submit(contextvars.copy_context().run, task, self._drive)
        self.ended.add_done_callback(lambda _: self.passes.put(None))

    def _drive(self, work: Callable[[], None]) -> None:
        if self._has_run:  # a retry after its turn; the runner asks again for what is still missing
            return
        self.passes.put(work)
        if error := self.replies.get():
            if isinstance(error, _StoppedError):
                self.replies.put(error)  # for a task that tries again
            raise error
        self._has_run = True

    def serve(self, work: Callable[[], None] | None) -> None:
        """Do its pass, and again if the task retries after a failure."""
        while work:
            try:
                work()
            except Exception as error:
                self.replies.put(error)
                work = self.passes.get()
            else:
                return self.replies.put(None)
        return self.ended.result()


def relay(tasks: Sequence[Callable[[Drive], None]]) -> None:
    pool = ThreadPoolExecutor(2, thread_name_prefix="lossbook-task")
    legs, served = [_Leg(pool, tasks[0])], 0
    try:
        while served < len(tasks):
            leg = legs[served]
            work = leg.passes.get()
            served += 1
            # Only now that it has its locks. Holding the next one's while waiting for these could deadlock two runs.
            legs += [_Leg(pool, task) for task in tasks[served : served + 1]]
            leg.serve(work)
            if served > 1:
                legs[served - 2].ended.result()
        legs[-1].ended.result()
    finally:
        for leg in legs:
            leg.replies.put(_StoppedError("The run was stopped."))
        pool.shutdown(wait=False, cancel_futures=True)
        wait([leg.ended for leg in legs[:served]])  # for their writes; the next may be waiting for another run's lock
