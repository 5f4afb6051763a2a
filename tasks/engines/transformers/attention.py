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

from lossbook.tasks.engines.transformers.batches import Batch
from lossbook.tasks.engines.transformers.devices import upload

NAME = "lossbook"
QUERIES_AT_ONCE = 256  # After a shared prefix. This bounds the mask, and skips most of what it hides.


@dataclass(frozen=True)
class _Layout:
    """See `Batch`. The bounds are those of each window's queries in the row, and of its keys in `places`."""

    lengths: tuple[int, ...]
    shared: tuple[int, ...]
    query_bounds: torch.Tensor
    key_bounds: torch.Tensor
    places: torch.Tensor | None
    """None if nothing is shared."""


_layout: ContextVar[_Layout | None] = ContextVar("layout", default=None)


@contextmanager
def packed(batch: Batch, device: torch.device, kernel: str) -> Iterator[dict[str, Any]]:
    """Keep the batch's windows apart. Yields the arguments that the model's forward pass needs for that."""
    lengths, shared = batch.lengths, batch.shared
    positions = np.concatenate([np.arange(*span, dtype=np.int64) for span in zip(shared, lengths, strict=True)])
    bounds = upload(np.cumsum([0, *np.subtract(lengths, shared)], dtype=np.int32), device)
    if any(shared):
        key_bounds = upload(np.cumsum([0, *lengths], dtype=np.int32), device)
        layout = _Layout(lengths, shared, bounds, key_bounds, upload(batch.places, device))
    else:
        layout = _Layout(lengths, shared, bounds, bounds, None)
    options: dict[str, Any] = {"position_ids": upload(positions[None], device)}
    if kernel == NAME:
        # Without a mask transformers searches the positions for boundaries, which makes the host wait for the device.
        options["attention_mask"] = torch.ones((1, len(positions)), dtype=torch.bool, device=device)
    else:  # FlashAttention takes the boundaries as arguments.
        options |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        options |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    token = _layout.set(layout)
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
    if (len(runs) > 1 or layout.places is not None) and _has_flash(query, value):
        return _flash(query, key, value, layout, scale), None
    if layout.places is not None:
        return _with_prefixes(query[0], key[0], value[0], layout, scale)[None], None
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


def _with_prefixes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: _Layout, scale: float) -> torch.Tensor:
    """Window by window, each with the keys and values of all its tokens, wherever in the row they are."""
    assert layout.places is not None
    own = [length - shared for length, shared in zip(layout.lengths, layout.shared, strict=True)]
    outputs = []
    for queries, places in zip(q.split(own, dim=1), layout.places.to(k.device).split(layout.lengths), strict=True):
        keys, values = k.index_select(1, places), v.index_select(1, places)
        seen = len(places) - queries.shape[1]
        if not seen:
            outputs.append(_equal_lengths(queries, keys, values, len(places), scale))
            continue
        for block in queries.split(QUERIES_AT_ONCE, dim=1):
            seen += block.shape[1]
            outputs.append(_last_tokens(block, keys[:, :seen], values[:, :seen], scale))
    return torch.cat(outputs)


def _last_tokens(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
    """Causal attention where the queries are those of the last keys. `is_causal` would take them for the first."""
    heads, count, width = q.shape
    key_heads, length, _ = k.shape
    future = q.new_full((count, length), -torch.inf).triu_(length - count + 1)
    # Heads that share their keys go as one longer head, since few kernels take both shared keys and a mask.
    output = torch.nn.functional.scaled_dot_product_attention(
        q.reshape(1, key_heads, -1, width), k[None], v[None], future.repeat(heads // key_heads, 1), scale=scale
    )
    return output.reshape(heads, count, -1).transpose(0, 1)


def _has_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    width = query.shape[-1]
    fits = query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 256
    if not (fits and query.is_cuda and torch.backends.cuda.is_flash_attention_available()):
        return False
    return torch.cuda.get_device_capability(query.device)[0] >= 8


def _flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: _Layout, scale: float) -> torch.Tensor:
    """The FlashAttention kernel inside torch, which takes windows of any lengths in one launch.

    Where a window has fewer queries than keys, its causal mask takes them for the last.
    """
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if layout.places is not None:
        k, v = (tensor.index_select(0, layout.places.to(query.device)) for tensor in (k, v))
    bounds = layout.query_bounds.to(query.device), layout.key_bounds.to(query.device)
    most_queries = max(length - shared for length, shared in zip(layout.lengths, layout.shared, strict=True))
    output: torch.Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *bounds, most_queries, max(layout.lengths), 0.0, True, False, scale=scale
    )[0]
    return output.contiguous()[None]
