"""Which llama.cpp is installed. Its kernels differ from build to build, so the build is keyed. It is probed once."""

import os
import platform
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError, LossbookError
from lossbook.store.hashing import file_digest, stamp
from lossbook.store.memo import remember, remembered
from lossbook.tasks.engines.llama_cpp.process import ask_once
from lossbook.tasks.engines.options import ENGINE_OPTIONS

# The variables that choose among llama.cpp's kernels.
SWITCHES = re.compile(r"GGML_(?!NO_BACKTRACE)\w+|LLAMA_\w+_DISABLE|LLAMA_MOE_RANDOM_ROUTING")


def installed_build(found: dict[str, Any] | None = None) -> dict[str, Any]:
    """What the worker's `build` says. `found` is a fresh answer, which replaces the remembered one."""
    package = find_spec("llama_cpp")
    if not (package and package.origin):
        raise InputError("--engine llama.cpp needs llama-cpp-python. Run: pip install 'lossbook[llama-cpp]'")
    libraries = _libraries(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))
    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    files = [stamp(path) for path in (Path(package.origin), *libraries)]
    machine = ["llama.cpp", platform.node(), files, visible, _switches(), Path("/dev/nvidiactl").exists()]
    if found:
        remember(machine, found)
    return dict(remembered(machine, lambda: ask_once("start", "build")))


def build_settings(build: dict[str, Any], *, on_gpu: bool) -> dict[str, str]:
    settings = {"build": build["features"] + (" BLAS" if build["blas"] else "")} | _switches()
    if on_gpu:
        settings["gpus"] = ", ".join(sorted(set(build["gpus"])))
    if folder := os.environ.get("LLAMA_CPP_LIB_PATH"):  # then the binding's version does not say which library it is
        settings["libraries"] = " ".join(sorted({file_digest(path)[:12] for path in _libraries(folder)}))
    return settings


def require_build(settings: dict[str, str], found: dict[str, Any]) -> None:
    """A Dask worker has a llama.cpp of its own, and a GPU can go."""
    here = build_settings(installed_build(found), on_gpu="gpus" in settings)
    planned = {name: value for name, value in settings.items() if name not in ENGINE_OPTIONS}
    if here != planned:
        raise LossbookError(
            f"The run was planned for a llama.cpp with {planned}, and this one has {here}. "
            "Run again, with the same build and GPUs on every machine."
        )


def _switches() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if SWITCHES.fullmatch(name)}


def _libraries(folder: str | Path) -> list[Path]:
    return sorted(path for name in ("llama", "ggml") for path in Path(folder).glob(f"lib{name}*") if path.is_file())
