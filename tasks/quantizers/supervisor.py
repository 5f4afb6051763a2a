"""Runs one tool, and ends it with all its descendants when it exits or lossbook goes, even by SIGKILL.

It is run as a script, in a session of its own: `supervisor.py WORK_FOLDER PROGRAM ARGUMENT...`. Its standard input is a
pipe that only lossbook holds, so the end of that input is the sign.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil

PR_SET_CHILD_SUBREAPER = 36


def main(work: str, arguments: list[str]) -> None:
    if sys.platform == "linux":  # orphans then come to us, also those that left the process group
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        tool = subprocess.Popen(arguments, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"{arguments[0]} cannot be started: {error.strerror}.")
    abandoned = threading.Event()

    def watch() -> None:
        os.read(0, 1)
        abandoned.set()
        tool.kill()

    signal.signal(signal.SIGTERM, lambda *_: tool.kill())
    threading.Thread(target=watch, daemon=True).start()
    status = tool.wait()
    while descendants := psutil.Process().children(recursive=True):
        for one in descendants:
            with contextlib.suppress(psutil.Error):
                one.kill()
        psutil.wait_procs(descendants, timeout=1)
    if abandoned.is_set():
        shutil.rmtree(work, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
    os._exit(128 - status if status < 0 else status)  # as a shell tells of a signal


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
