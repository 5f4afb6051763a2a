"""Causal attention over windows that are packed into one row, registered with transformers as a kernel.

Outside `packed()` the kernel is transformers' own SDPA, so a model that uses it still works as before.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lossbook.tasks.engines.transformers.devices import upload

NAME = "lossbook"


@dataclass(frozen=True)
class _Layout:
    lengths: tuple[int, ...]
    bounds: torch.Tensor


_layout: ContextVar[_Layout | None] = ContextVar("layout", default=None)


@contextmanager
def packed(lengths: tuple[int, ...], device: torch.device, kernel: str) -> Iterator[dict[str, Any]]:
    """Keep windows of these lengths apart. Yields the arguments that the model's forward pass needs for that."""
    positions = np.concatenate([np.arange(length, dtype=np.int64) for length in lengths])
    bounds = upload(np.cumsum([0, *lengths], dtype=np.int32), device)
    options: dict[str, Any] = {"position_ids": upload(positions[None], device)}
    if kernel == NAME:
        # Without a mask transformers searches the positions for boundaries, which makes the host wait for the device.
        options["attention_mask"] = torch.ones((1, len(positions)), dtype=torch.bool, device=device)
    else:  # FlashAttention takes the boundaries as arguments.
        options |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        options |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    token = _layout.set(_Layout(lengths, bounds))
    try:
        yield options
    finally:
        _layout.reset(token)


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*args: Any, **options: Any) -> torch.Tensor | None:
    return None if _layout.get() else sdpa_mask(*args, **options)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, width]` and gives `[1, tokens, heads, width]`."""
    layout = _layout.get()
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    extras = [attention_mask, *(options.get(name) for name in ("softcap", "s_aux", "position_bias"))]
    if any(extra is not None for extra in extras) or (options.get("sliding_window") or np.inf) < max(layout.lengths):
        raise NotImplementedError("only plain causal attention can be packed")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    runs = [(length, len(list(equal))) for length, equal in itertools.groupby(layout.lengths)]
    if len(runs) > 1 and _has_flash(query, value):
        return _flash(query, key, value, layout, scale), None
    sizes = [length * count for length, count in runs]
    pieces = zip(*(tensor[0].split(sizes, dim=1) for tensor in (query, key, value)), runs, strict=True)
    outputs = [_equal_lengths(q, k, v, length, scale) for q, k, v, (length, _) in pieces]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None], None


def _equal_lengths(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, length: int, scale: float) -> torch.Tensor:
    q, k, v = (tensor.unflatten(1, (-1, length)).transpose(0, 1) for tensor in (q, k, v))
    groups = q.shape[1] // k.shape[1]
    if groups > 1 and q.device.type != "cpu" and not _has_flash(q, v):
        # With shared key heads, SDPA would fall back on a kernel that holds every score.
        k, v, groups = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), 1
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=groups > 1
    )
    return output.transpose(1, 2).flatten(0, 1).contiguous()


def _has_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    width = query.shape[-1]
    fits = query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 256
    if not (fits and query.is_cuda and torch.backends.cuda.is_flash_attention_available()):
        return False
    return torch.cuda.get_device_capability(query.device)[0] >= 8


def _flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: _Layout, scale: float) -> torch.Tensor:
    """The FlashAttention kernel inside torch, which takes windows of any lengths in one launch."""
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    bounds, longest = layout.bounds.to(query.device), max(layout.lengths)
    output: torch.Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale
    )[0]
    return output.contiguous()[None]
