"""Read a GGUF file as the model that llama.cpp would run, with its weights dequantized."""

import contextlib
import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.gguf_reader import Reader
from lossbook.tasks.engines.scorer import UnusableModelError
from lossbook.tasks.engines.transformers.gguf.architectures import ARCHITECTURES
from lossbook.tasks.engines.transformers.gguf.settings import Settings, UnsupportedError, settings_of
from lossbook.tasks.engines.transformers.gguf.weights import state_dict, values_of

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class GgufModel:
    kind: Any  # its class in transformers
    config: Any
    state: dict[str, torch.Tensor]
    rope_divisors: torch.Tensor | None  # how the converter stores Llama 3's scaling, which no config can say

    def scale_rope(self, model: torch.nn.Module) -> None:
        if self.rope_divisors is not None:
            rotary: Any = model.get_submodule("model.rotary_emb")
            frequencies = rotary.inv_freq if hasattr(rotary, "inv_freq") else rotary.full_attention_inv_freq
            frequencies /= self.rope_divisors.to(frequencies.device)


def read_model(checkpoint: Checkpoint, dtype: torch.dtype, limit: int | None) -> GgufModel:
    """`limit` is the total of --max-memory."""
    reader = Reader(Path(checkpoint.folder, str(checkpoint.gguf_file)))
    values, tensors = reader.settings(), {tensor.name: tensor for tensor in reader.tensors}
    if (parts := values.get("split.count") or 1) > 1:
        raise InputError(
            f"{checkpoint.name} is in {parts} parts. Add --engine llama.cpp, or join them: llama-gguf-split --merge."
        )
    try:
        found = settings_of(values, list(tensors))
        _require_memory(checkpoint, [tensor.n_elements for tensor in reader.tensors], dtype, limit)
        architecture = values["general.architecture"]
        config = _config(reader, architecture, found, tensors)
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        state = state_dict(reader.tensors, architecture, empty, dtype)
    except UnsupportedError as error:
        raise UnusableModelError(
            f"{checkpoint.name} {error}, so it would be scored as another model. "
            "Add --engine llama.cpp, or score the checkpoint that it was converted from."
        ) from None
    divisors = tensors.get("rope_freqs.weight")
    return GgufModel(type(empty), config, state, values_of(divisors) if divisors else None)


def _config(reader: Reader, architecture: str, found: Settings, tensors: dict[str, Any]) -> Any:
    config: dict[str, Any] = {}
    if ARCHITECTURES[architecture].has_reader:
        with tempfile.TemporaryDirectory(prefix="lossbook-") as folder:  # it would spend seconds on the vocabulary
            reader.write_outline(outline := Path(folder, "outline.gguf"))
            config, _ = transformers.PreTrainedConfig.get_config_dict(folder, gguf_file=str(outline))
    config |= found.config
    tables = {"token_embd.weight": "vocab_size", "per_layer_token_embd.weight": "vocab_size_per_layer_input"}
    config |= {field: int(tensors[name].shape[1]) for name, field in tables.items() if name in tensors}
    if found.rope:
        config.pop("rope_theta", None)
        config["rope_parameters"] = config.get("rope_parameters", {}) | found.rope
    for reach in ("long", "short"):
        if factors := tensors.get(f"rope_factors_{reach}.weight"):
            config["rope_parameters"][f"{reach}_factor"] = values_of(factors).tolist()
    return transformers.AutoConfig.for_model(**config)


def free_memory() -> int:
    sizes = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for limit in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_text()))
    return min(sizes)


def _require_memory(checkpoint: Checkpoint, elements: list[int], dtype: torch.dtype, limit: int | None) -> None:
    """The whole file is dequantized into main memory, whatever the device, and is not offloaded to disk."""
    weights = sum(elements) * dtype.itemsize
    needs = [(weights + 4 * max(elements, default=0), free_memory(), "of main memory is free")]
    needs += [(weights, limit, "is what --max-memory allows")] if limit else []
    for needed, room, what in needs:
        if needed > room:
            halve = "Pass --dtype bfloat16 to halve that" if dtype.itemsize > 2 else "Use a machine with more memory"
            raise InputError(
                f"{checkpoint.name} needs {_size(needed)} once dequantized to {str(dtype).removeprefix('torch.')}, "
                f"and {_size(room)} {what}. {halve}, or add --engine llama.cpp, which keeps it quantized."
            )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
