"""A scratch folder with its own lossbook home, for benchmarks that run whole commands."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import Child, run_child

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for `tiny`, which builds small models

LOSSBOOK = str(Path(sys.executable).with_name("lossbook"))


@contextlib.contextmanager
def workbench() -> Iterator[Path]:
    before = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="lossbook-bench-") as folder:
        os.environ["LOSSBOOK_HOME"] = f"{folder}/home"
        os.chdir(folder)
        try:
            yield Path(folder)
        finally:
            stop_server()
            os.chdir(before)


def stop_server() -> None:
    subprocess.run([LOSSBOOK, "server", "stop", "--force"], capture_output=True, check=True)


def lossbook(*arguments: object) -> Child:
    return run_child([LOSSBOOK, *map(str, arguments)])


def result_of(child: Child) -> dict[str, Any]:
    """The first result of a command that was given --json."""
    return json.loads(child.output)["results"][0]


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def check_same(name: str, ours: float, theirs: float, tolerance: float = 1e-4) -> str:
    difference = abs(ours / theirs - 1)
    if not difference <= tolerance:
        raise SystemExit(f"{name}: we give {ours}, and the peer gives {theirs}")
    return f"results differ by {difference:.0e}"
