"""The progress display, on standard error: bars on a terminal, and a line now and then in a log."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from lossbook.store import progress
from lossbook.store.formatting import visible
from lossbook.store.steps import Call

SECONDS_BETWEEN_LINES = 30
TITLES = {"reference_states": "score", "diverge": "compare", "diverge_live": "compare", "tokenize_stream": "tokenize"}


class Meter:
    def __init__(self, *, quiet: bool) -> None:
        self._quiet, self._lock, console = quiet, threading.Lock(), Console(file=sys.stderr)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=3, no_wrap=True)),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TaskProgressColumn(),
            TextColumn("{task.fields[pace]}"),
            console=console,
            expand=True,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )

    @contextlib.contextmanager
    def step(self, calls: Sequence[Call], label: str) -> Iterator[None]:
        """Show what the step reports within the block."""
        step = calls[0].step
        unit = "tokens" if step.each[:1] == ("shards",) else "documents"
        title, total = f"{TITLES.get(step.name, step.name)} {visible(label)}", sum(call.amount for call in calls)
        with self.bar(title, total, unit, tell_end=unit == "tokens") as advance, progress.watched_by(advance):
            yield

    @contextlib.contextmanager
    def bar(self, title: str, total: int, unit: str, *, tell_end: bool = True) -> Iterator[Callable[[int], None]]:
        if self._quiet or not total:
            yield lambda _: None
            return
        on_terminal = self._bars.console.is_terminal
        started = last_line = time.monotonic()
        done = 0

        def advance(more: int) -> None:
            nonlocal done, started, last_line
            if not more and not done:  # the model has loaded, and the work starts now
                started = time.monotonic()
                return
            done, now = done + more, time.monotonic()
            rate = max(done, 1) / max(now - started, 1e-9)
            left = round(max(0, total - done) / rate)
            pace = f"{rate:,.0f} {unit}/s, {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
            self._bars.update(row, completed=done, pace=pace)
            finished = done >= total and tell_end
            if not on_terminal and (finished or now - last_line > SECONDS_BETWEEN_LINES):
                state = f"{rate:,.0f} {unit}/s" if finished else pace
                print(f"{title}: {done:,} of {total:,} {unit}, {state}", file=sys.stderr, flush=True)
                last_line = now

        with self._lock:
            row = self._bars.add_task(title, total=total, pace="")
            if on_terminal:
                self._bars.start()
        try:
            yield advance
        finally:
            with self._lock:
                self._bars.remove_task(row)
                if on_terminal and not self._bars.tasks:
                    self._bars.stop()
