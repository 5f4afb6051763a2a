"""A GGUF file's tensors, dequantized, under the names that a model has in transformers.

transformers' own reader lacks Mixtral and the converter's joined tensors, and silently drops what it cannot place.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gguf
import numpy as np
import torch

from lossbook.tasks.engines.transformers.extras import TOWER, extra_kind
from lossbook.tasks.engines.transformers.gguf.architectures import LIKE_LLAMA
from lossbook.tasks.engines.transformers.gguf.layouts import restored
from lossbook.tasks.engines.transformers.gguf.settings import layer_and_part, refuse_tensors

# The names within a layer that the package gguf does not map.
UNMAPPED = {
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}
# Tensors that the converter may write as one, with their parts.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
EXPERT_HALVES = ("ffn_gate_exps", "ffn_up_exps")
SHARED_BY_LAYERS = ("attn_k", "attn_v", "attn_k_norm")


def values_of(tensor: gguf.ReaderTensor) -> torch.Tensor:
    values = gguf.dequantize(np.asarray(tensor.data), tensor.tensor_type)  # twice as fast as on a memmap
    return torch.from_numpy(np.require(values, requirements="W"))  # F32 is still the file's own memory


def state_dict(
    tensors: Iterable[gguf.ReaderTensor], architecture: str, empty: Any, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """`empty` is the model on the meta device. Raises `UnsupportedError` for tensors that it has no place for."""
    config, shapes = empty.config, {name: tensor.shape for name, tensor in empty.state_dict().items()}
    places = _places(shapes, architecture, empty)
    rows = {name: shapes[place][0] for name, place in places.items()}
    state, unplaced = {}, []
    for name, tensor in _regrouped([one for one in tensors if _is_used(one.name, config)], rows):
        if name not in places:
            unplaced.append(name)
            continue
        tensor, shape = restored(tensor, name, architecture, config), shapes[places[name]]
        if list(tensor.squeeze().shape) == [side for side in shape if side != 1]:
            tensor = tensor.reshape(shape)
        state[places[name]] = tensor.to(dtype).contiguous()
    refuse_tensors(unplaced)
    if architecture in LIKE_LLAMA:  # Each bias is optional there, and transformers has all of a block's or none.
        absent = (name for name in shapes if name.endswith(".bias") and name not in state)
        state |= {name: torch.zeros(shapes[name], dtype=dtype) for name in absent}
    return state


def _is_used(name: str, config: Any) -> bool:
    """Not RoPE's factors, a tower, prediction layers, or the keys and values of a layer that takes another's."""
    (layer, part), layers = layer_and_part(name), config.num_hidden_layers
    shared = getattr(config, "num_kv_shared_layers", 0) if part in SHARED_BY_LAYERS else 0
    return layer < layers - shared and not part.startswith("rope_") and extra_kind(name, {}) != TOWER


def _places(names: Iterable[str], architecture: str, model: Any) -> dict[str, str]:
    """The file's name → the model's."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    known, places = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers), {}
    for name in names:
        if (inner := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)) and inner[2] in UNMAPPED:
            places[f"blk.{inner[1]}.{UNMAPPED[inner[2]]}"] = name
            continue
        for spelling in (name.removeprefix(f"{model.base_model_prefix}."), name):
            if found := known.get_name(spelling, try_suffixes=(".weight", ".bias")):
                places[found] = name
    return places


def _regrouped(tensors: list[gguf.ReaderTensor], rows: Mapping[str, int]) -> Iterator[tuple[str, torch.Tensor]]:
    """With the experts' two halves joined, and the converter's joined tensors apart."""
    by_name = {tensor.name: tensor for tensor in tensors}
    for name, tensor in by_name.items():
        part = layer_and_part(name)[1]
        halves = [name.replace(part, half) for half in EXPERT_HALVES]
        if part in EXPERT_HALVES and all(half in by_name for half in halves):
            if name == halves[0]:
                yield name.replace(part, "ffn_gate_up_exps"), torch.cat([values_of(by_name[one]) for one in halves], 1)
        elif part in JOINED and all(name.replace(part, piece) in rows for piece in JOINED[part]):
            pieces = [name.replace(part, piece) for piece in JOINED[part]]
            yield from zip(pieces, values_of(tensor).split([rows[piece] for piece in pieces]), strict=True)
        else:
            yield name, values_of(tensor)
