"""Undo what llama.cpp's converter does to each architecture's tensors."""

from typing import Any

import torch

from lossbook.tasks.engines.transformers.gguf.architectures import LIKE_LLAMA
from lossbook.tasks.engines.transformers.gguf.settings import layer_and_part

# The converter adds 1 to these norms' weights, where transformers adds it in the forward pass.
SHIFTED_NORMS = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")


def restored(tensor: torch.Tensor, name: str, architecture: str, config: Any) -> torch.Tensor:
    """The tensor that has this name in the file, as transformers holds it."""
    part = layer_and_part(name)[1]
    if architecture in SHIFTED_NORMS and name.endswith("norm.weight") and part != "ssm_norm":
        return tensor - 1
    if part == "ssm_a":
        tensor = torch.log(-tensor)
    if architecture in LIKE_LLAMA and part in ("attn_q", "attn_k"):  # RoPE's pairs are side by side in the file
        return _swapped(tensor, -1, config.head_dim // 2, 2, 1)
    if architecture == "bloom" and part == "attn_qkv":
        return _swapped(tensor, 1, 3, config.n_head, -1)
    if architecture == "gpt2" and part in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        return tensor.t()
    if architecture.startswith("qwen35"):
        return _values_by_key(tensor, part, config)
    return tensor


def _values_by_key(tensor: torch.Tensor, part: str, config: Any) -> torch.Tensor:
    """In linear attention, the file takes each key head in turn, and transformers groups the value heads by theirs."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def grouped(rows: torch.Tensor) -> torch.Tensor:
        return _swapped(rows, 1, values // keys, keys, -1)

    if part in ("attn_qkv", "ssm_conv1d"):
        first = 2 * keys * config.linear_key_head_dim
        return torch.cat([tensor[:first], grouped(tensor[first:])])
    if part == "ssm_out":
        return grouped(tensor.t()).t()
    return grouped(tensor) if part in ("attn_gate", "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else tensor


def _swapped(tensor: torch.Tensor, *sides: int) -> torch.Tensor:
    """Its rows taken as an array with four sides, of which the middle two change places."""
    return torch.unflatten(tensor, 0, sides).transpose(1, 2).flatten(0, 3)
