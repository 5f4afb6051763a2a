"""Running a tool: without a shell, with its output in a log, and with nothing left running afterwards."""

import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from lossbook.store import progress
from lossbook.store.errors import LossbookError
from lossbook.tasks.models.placement import ToolRun

SUPERVISOR = Path(__file__).with_name("supervisor.py")
LOG = "tool.log"
TAIL_LINES, TAIL_BYTES = 15, 4000
SILENT_SECONDS = 5
FULL_BYTES = 16 << 20  # with less free, a tool that failed has probably filled the disk
SIGNALS = {128 + number: number.name for number in signal.Signals}

log = logging.getLogger("lossbook")


class ToolError(LossbookError):
    """A tool failed. It is not started again for the same work within a run."""


def run_tool(
    name: str,
    arguments: Sequence[str | Path],
    work: Path,
    how: ToolRun,
    *,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
    check: bool = True,
    advice: str | None = None,
) -> str:
    """Return its log, which is in the folder `work`. Unless `cwd` is given, it runs there too.

    `advice` is for a tool that fails by itself.
    """
    variables = dict(os.environ if environment is None else environment)
    variables.pop("PYTHONSAFEPATH", None)  # it is for our own processes: a user's script imports its neighbours
    if how.threads:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(how.threads))
    with (work / LOG).open("wb") as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", SUPERVISOR, work, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=cwd or work,
            env=variables,
            start_new_session=True,
        )
    try:
        _wait(supervisor, name, work, how)
    finally:
        supervisor.communicate()  # closes its input, and waits
        if supervisor.returncode < 0:  # then it may not have ended the others
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(supervisor.pid, signal.SIGKILL)
    if check and (status := supervisor.returncode):
        killer = SIGNALS.get(128 - status if status < 0 else status)
        what = f"was killed by {killer}" if killer else f"failed with status {status}"
        what += f"{', as when memory runs out' * (killer == 'SIGKILL')}. Nothing was kept"
        raise failure(f"{name} {what}. {advice}" if advice and not killer else f"{name} {what}", work)
    return (work / LOG).read_text(errors="replace")


def failure(what: str, work: Path) -> ToolError:
    with (work / LOG).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        text = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", file.read().decode(errors="replace"))
    if shutil.disk_usage(work).free < FULL_BYTES or "No space left on device" in text:
        what += ". The disk is full: free some space (see `lossbook gc --weights`)"
    lines = [f"\n    {line.rstrip()}" for line in text.splitlines() if line.strip()][-TAIL_LINES:]
    return ToolError(f"{what}. {'Its log ends:' if lines else 'It printed nothing.'}" + "".join(lines))


def _wait(supervisor: "subprocess.Popen[bytes]", name: str, work: Path, how: ToolRun) -> None:
    seconds = 0
    while supervisor.returncode is None:
        progress.advance(0)  # raises if the run was stopped, which only its first thread hears of
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.wait(timeout=1)
        if (seconds := seconds + 1) == SILENT_SECONDS and not how.quiet:
            log.info(f"{name} is running. To follow it: tail -f {work / LOG}")
