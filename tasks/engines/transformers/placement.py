"""Decide where a model's weights go and which attention kernel runs them."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch

from lossbook.store.errors import InputError

WEIGHTS_SHARE = 0.85  # Of a GPU's free memory. The rest is for activations.

Place = int | str  # As accelerate names them: a CUDA device's number, "mps" or "cpu".


def placement(device: torch.device, max_memory: Mapping[str, str] | None) -> dict[str, Any]:
    """Arguments for `from_pretrained`. Places are filled in order, so a model that fits the first stays on it.

    In `max_memory`, the place "" is the device itself. Main memory comes before the disk even where it is not named.
    """
    if not max_memory and device.type != "cuda":
        return {} if device.type == "cpu" else {"device_map": {"": device}}
    import psutil

    limits = _limits(max_memory or {}, device)
    main = int(psutil.virtual_memory().available * WEIGHTS_SHARE)
    if limits.keys() <= {"cpu"}:
        limits |= _rooms(_gpus(device), main)
    main -= sum(size for place, size in limits.items() if _shares_main_memory(place))
    if main > 0:
        limits.setdefault("cpu", main)
    return {"device_map": "sequential", "max_memory": limits}


def _gpus(device: torch.device) -> list[Place]:
    if device.type != "cuda":
        return ["mps"] if device.type == "mps" else []
    return list(range(torch.cuda.device_count())) if device.index is None else [device.index]


def _shares_main_memory(place: Place) -> bool:
    """Apple's GPUs do, and NVIDIA's integrated ones (Jetson, DGX Spark)."""
    return place == "mps" or (isinstance(place, int) and bool(torch.cuda.get_device_properties(place).is_integrated))


def _rooms(gpus: list[Place], main: int) -> dict[Place, int]:
    """A GPU that is full, or that another process holds for itself, is passed over if another answers."""
    if "mps" in gpus:
        return {"mps": min(main, int(torch.mps.recommended_max_memory() * WEIGHTS_SHARE))}
    rooms: dict[Place, int] = {}
    for gpu in gpus:
        try:
            rooms[gpu] = int(free_on(int(gpu)) * WEIGHTS_SHARE)
        except RuntimeError:
            if not rooms and gpu == gpus[-1]:
                raise
    return rooms


def free_on(gpu: int | torch.device) -> int:
    """CUDA would count the file cache as taken, on a GPU that shares main memory."""
    if not torch.cuda.get_device_properties(gpu).is_integrated:
        return torch.cuda.mem_get_info(gpu)[0]
    import psutil

    return psutil.virtual_memory().available


def _limits(max_memory: Mapping[str, str], device: torch.device) -> dict[Place, int]:
    from accelerate.utils import convert_file_size_to_int

    first = next(iter(_gpus(device)), "cpu")
    # GPUs are filled by their numbers, so a model on cuda:1 can spread to later ones only.
    gpus = range(device.index or 0, torch.cuda.device_count()) if device.type == "cuda" else _gpus(device)
    places: dict[str, Place] = {str(place): place for place in (*gpus, "cpu")}
    aliases = {"": first} | ({"0": first} if device.type == "mps" else {})
    limits: dict[Place, int] = {}
    for name, size in max_memory.items():
        place = (places | aliases).get(name)
        if place is None:
            raise InputError(f"--max-memory names '{name}', but on {device} the places are: {', '.join(places)}.")
        if place in limits:
            raise InputError(f"--max-memory gives two sizes for {place}. Give one.")
        try:
            limits[place] = convert_file_size_to_int(size.upper())  # It would read 20gb as bits.
        except ValueError:
            raise InputError(f"--max-memory gives '{size}' for {place}. Write a size like 20GiB or 500MB.") from None
    if device.index is not None and first not in limits and limits.keys() - {"cpu"}:
        raise InputError(f"--max-memory has sizes for other GPUs, but none for --device {device}. Add {first}=SIZE.")
    return limits


def attention_kernels(config: Any, device: torch.device, dtype: torch.dtype) -> list[str | None]:
    """The kernels to try, best first. None leaves the choice to transformers: SDPA where the model allows it."""
    kernels: list[str | None] = []
    if device.type == "cuda" and dtype != torch.float32:
        major, _ = torch.cuda.get_device_capability(device)
        if major == 9 and importlib.util.find_spec("flash_attn_interface"):
            kernels.append("flash_attention_3")
        if major >= 8 and importlib.util.find_spec("flash_attn"):
            kernels.append("flash_attention_2")
    return [*kernels, own_attention(config)]


def own_attention(config: Any) -> str | None:
    """SDPA cannot cap attention scores, and some versions of transformers drop the cap without a word."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
