"""Our end of the process that `worker.py` runs in. Importing this imports neither the binding nor torch."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError, LossbookError

REFUSED = 2  # as in worker.py
BLAS_TOKENS = 32  # From this many tokens on, a BLAS build dequantizes the weights, and its own kernels do not run.
LOG_LINES, LOG_BYTES = 8, 4096


class Process:
    """It ends with `close`, when it is collected, or at exit. `task` completes "llama.cpp could not"."""

    def __init__(self, task: str) -> None:
        self.task, self._turn = task, threading.Lock()
        self.warnings: dict[str, None] = {}
        with contextlib.ExitStack() as stack:
            self.shared, self._log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            self._child = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[self.shared.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "GGML_NO_BACKTRACE": "1"},
                start_new_session=True,  # a Ctrl-C is for the caller
            )
            stack.enter_context(contextlib.suppress(BrokenPipeError))
            stack.enter_context(self._child)
            stack.callback(self._child.kill)
            self.close = weakref.finalize(self, stack.pop_all().close)

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        assert self._child.stdin and self._child.stdout
        with self._turn:
            try:
                with contextlib.suppress(BrokenPipeError):
                    self._child.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
                    self._child.stdin.flush()
                if not (line := self._child.stdout.readline()).endswith(b"\n"):
                    raise self._failure()
            except BaseException:  # After a Ctrl-C too, or this answer would be taken for the next.
                self.close()
                raise
        answer, warnings = json.loads(line)
        self.warnings |= dict.fromkeys(warnings)
        return dict(answer)

    def _failure(self) -> LossbookError:
        status = self._child.wait()
        self._log.seek(max(0, self._log.tell() - LOG_BYTES))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        log = "".join(f"\n  {line}" for line in lines[-LOG_LINES:])
        if status == REFUSED:
            remedy = "Check the file and the engine options; a new architecture needs a newer llama-cpp-python."
            return InputError(f"llama.cpp could not {self.task}. {remedy} Its log ends:{log}")
        end = f"was stopped by a signal ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        remedy = " If memory ran out, give a smaller --length." if status == -signal.SIGKILL else ""
        return LossbookError(f"llama.cpp could not {self.task}: it {end}.{remedy} Its log ends:{log}")


def ask_once(task: str, method: str, **arguments: Any) -> dict[str, Any]:
    process = Process(task)
    answer = process.ask(method, **arguments)
    process.close()
    return answer
