"""Keep a head in one small file, so that a cached reference is compared without loading its model."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.transformers.devices import require_device
from lossbook.tasks.engines.transformers.head import Head
from lossbook.tasks.engines.transformers.weight_files import stored_tensors

ROWS_AT_ONCE = 4096


def save_head(head: Head, checkpoint: Checkpoint | None, path: Path) -> None:
    """Write the same bytes for the same head. A weight that the checkpoint already holds is stored by name only."""
    name = _name_in(checkpoint, head.weight)
    tensors = {"weight": None if name else head.weight, "bias": head.bias}
    dtype = str(head.dtype or head.weight.dtype).removeprefix("torch.")
    settings = {"cap": head.cap, "dtype": dtype, "scale": head.scale, "weight": name}
    stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items() if tensor is not None}
    path.touch()
    mode = path.stat().st_mode  # safetensors may make a file that only its owner can read
    # One metadata key, because safetensors writes several in a varying order.
    save_file(stored, path, metadata={"head": json.dumps(settings)})
    path.chmod(mode)


def load_head(path: Path, checkpoint: Checkpoint | None, *, device: str) -> Head:
    """A weight of 16 bits stays so, which saves memory and gives the same logits."""
    target = require_device(device)
    try:
        with safe_open(path, "pt") as file:
            settings = json.loads(file.metadata()["head"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
        if settings["weight"]:
            tensors["weight"] = _read(checkpoint, settings["weight"])
    except (SafetensorError, OSError) as error:
        raise InputError(f"The reference's output head cannot be read: {error}. Run again with --force.") from error
    dtype, weight = getattr(torch, settings["dtype"]), tensors["weight"]
    weight = weight.to(target, weight.dtype if weight.itemsize < dtype.itemsize else dtype)
    bias = tensors["bias"].to(target, dtype) if "bias" in tensors else None
    return Head(weight, bias, settings["scale"], settings["cap"], dtype)


def _name_in(checkpoint: Checkpoint | None, weight: torch.Tensor) -> str | None:
    pieces = [slice(start, min(start + ROWS_AT_ONCE, len(weight))) for start in range(0, len(weight), ROWS_AT_ONCE)]
    for name, file in stored_tensors(checkpoint):
        stored = file.get_slice(name)
        if stored.get_shape() == list(weight.shape) and all(
            torch.equal(stored[rows].to(weight.dtype), weight[rows].cpu()) for rows in pieces
        ):
            return name
    return None


def _read(checkpoint: Checkpoint | None, wanted: str) -> torch.Tensor:
    for name, file in stored_tensors(checkpoint):
        if name == wanted:
            tensor: torch.Tensor = file.get_tensor(name)
            return tensor
    raise InputError(f"The reference's checkpoint no longer has the tensor {wanted}. Run again with --force.")
