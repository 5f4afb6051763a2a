"""Run a model with another attention than its own for a while, and leave it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from lossbook.tasks.engines.transformers.placement import own_attention

TEXTBOOK = "lossbook_textbook"


def usual_attention(model: Any) -> str:
    """What it runs with where there is no FlashAttention."""
    return own_attention(model.config) or ("sdpa" if getattr(model, "_supports_sdpa", False) else "eager")


@contextmanager
def attention_as(model: Any, kernel: str) -> Iterator[None]:
    """For each part of the model that has a fused kernel. `set_attn_implementation` would load the old one again."""
    configs = {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
    kernels = [(config, getattr(config, "_attn_implementation_internal", None)) for config in configs.values()]
    fused = [(config, own) for config, own in kernels if own == "sdpa" or "flash" in str(own)]
    for config, _ in fused:
        config._attn_implementation_internal = kernel
    try:
        yield
    finally:
        for config, own in fused:
            config._attn_implementation_internal = own


@contextmanager
def textbook_attention(model: Any) -> Iterator[None]:
    """With no fused kernel. transformers' eager attention would round its scores to the model's dtype."""
    AttentionInterface.register(TEXTBOOK, _attend)
    AttentionMaskInterface.register(TEXTBOOK, eager_mask)
    plain = hasattr(getattr(model, "config", None), "get_text_config") and usual_attention(model) == "sdpa"
    with attention_as(model, TEXTBOOK if plain else "eager"):
        yield


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes `[rows, heads, tokens, width]` and gives `[rows, tokens, heads, width]`. One head's scores at a time."""
    heads, scale = query.shape[1], options.get("scaling") or query.shape[-1] ** -0.5
    biases = [bias for bias in (attention_mask, options.get("position_bias")) if bias is not None]
    outputs = []
    for head in range(heads):
        shared = head * key.shape[1] // heads
        scores = query[:, head].float() @ key[:, shared].float().mT * scale
        for bias in biases:
            scores = scores + bias[:, head % bias.shape[1]].float()
        outputs.append(scores.softmax(-1) @ value[:, shared].float())
    return torch.stack(outputs, dim=2).to(query.dtype), None
