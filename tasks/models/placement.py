"""Where a model runs and in which dtype, decided without importing torch once the machine has been probed."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.memo import recall, remember
from lossbook.store.steps import Call, Unkeyed, library_version

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class Placement(Unkeyed):
    device: str | None = None  # None lets the machine that runs the model choose
    batch_tokens: int | None = None
    max_memory: tuple[tuple[str, str], ...] = ()
    threads: int | None = None  # llama.cpp's

    @classmethod
    def of(cls, device: str | None, batch_tokens: int | None, max_memory: str | None) -> "Placement":
        if device is not None and not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise InputError(f"--device {device} is not known. Choose cpu, mps, cuda or cuda:N.")
        chosen = None if device == "auto" else device
        return cls(device=chosen, batch_tokens=batch_tokens, max_memory=parse_max_memory(max_memory))


@dataclass(frozen=True, kw_only=True)
class ToolRun(Unkeyed):
    """How a quantizer is run."""

    threads: int | None = None
    quiet: bool = False


def takes_the_device(call: Call) -> bool:
    return any(isinstance(value, Placement | ToolRun) for value in call.arguments.values())


def runs_a_model(call: Call) -> bool:
    return any(isinstance(value, Placement) for value in call.arguments.values())


def parse_max_memory(text: str | None) -> tuple[tuple[str, str], ...]:
    """`0=20GiB,cpu=64GiB`. A size alone is for the device, whichever that turns out to be, and has the place ""."""
    limits: dict[str, str] = {}
    for item in text.replace(" ", "").split(",") if text else ():
        found = re.fullmatch(r"(?:(?:cuda:(?=\d))?(\d+|cpu|mps)[=:])?(\d+(?:\.\d+)?[KMG]i?B)", item, re.IGNORECASE)
        if not found:
            raise InputError(
                f"--max-memory cannot read {item!r}. Write it as in 20GiB, or 0=20GiB,1=20GiB,cpu=64GiB, or mps=8GiB."
            )
        if (place := (found[1] or "").lower()) in limits:
            raise InputError(f"--max-memory gives two sizes for {place or 'the device'}. Give one for each place.")
        limits[place] = found[2]
    return tuple(limits.items())


def best_device(*, probe_again: bool = False) -> str:
    """cuda, mps or cpu."""
    return str(_devices(probe_again)["device"])


def resolve_dtype(asked: str | None, device: str | None, checkpoint_dtype: str | None) -> str:
    """The dtype asked for; else the checkpoint's on a GPU, and float32 on a CPU, where that is usually the fastest.

    A GPU without bfloat16, such as a T4, gets float16 in its place. A model that overflows in that is refused.
    """
    if asked:
        return asked
    if checkpoint_dtype not in ("bfloat16", "float16") or (device := device or best_device()) == "cpu":
        return "float32"
    if checkpoint_dtype == "bfloat16" and not any(
        device in (gpu, gpu.partition(":")[0]) for gpu in _devices()["without_bfloat16"]
    ):
        return "bfloat16"
    return "float16"


def _devices(probe_again: bool = False) -> dict[str, Any]:
    """What `probe` finds. It is remembered for each host, torch build and set of visible GPUs."""
    machine = [
        "devices",
        platform.node(),
        sys.prefix,
        library_version("torch"),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        Path("/dev/nvidiactl").exists(),
    ]
    if probe_again or (found := recall(machine)) is None:
        from lossbook.tasks.engines.transformers.devices import probe

        remember(machine, found := probe())
    return dict(found)
