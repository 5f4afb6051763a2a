"""A GGUF file's output head as a `Head`, so that a reference's cached states can stand for its logits.

llama.cpp rounds the hidden states to suit the head's type before it multiplies. With states that are rounded in the
same way, a float32 product with the dequantized head gives its logits, but for the order of the sums.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch

from lossbook.tasks.engines.gguf_reader import Reader
from lossbook.tasks.engines.transformers.gguf.weights import values_of
from lossbook.tasks.engines.transformers.head import Head

Kind = gguf.GGMLQuantizationType
FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
K_BLOCK = 256  # of the K and most IQ types, whose states have a float32 scale; the others' have a float16 one
SCALE_AND_CAP = ("logit_scale", "final_logit_softcapping")
AGREEMENT = 1e-5  # of a token's largest logit: what summing in another order moves


@dataclass(frozen=True)
class CheckedHead:
    head: Head
    rounding: Kind  # for `rounded`


def checked_head(parts: Sequence[Path], states: torch.Tensor, logits: torch.Tensor) -> CheckedHead | None:
    """The head in these files, if it gives these logits from these states, which are in one row."""
    readers = [Reader(part) for part in parts]
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    stored = tensors.get("output.weight") or tensors.get("token_embd.weight")
    if not stored or stored.shape.tolist() != [len(states) / len(logits), logits.shape[1]]:
        return None
    try:
        weight = _weight(stored)
    except NotImplementedError:  # a type that the package gguf cannot dequantize
        return None
    bias = values_of(tensors["output.bias"]) if "output.bias" in tensors else None
    values = readers[0].settings()
    scale, cap = (values.get(f"{values['general.architecture']}.{key}") for key in SCALE_AND_CAP)
    allowed = AGREEMENT * logits.abs().amax(1, keepdim=True)
    # Some architectures multiply by their scale and others divide by it. Some builds round nothing for F16.
    for factor, rounding in itertools.product([scale, 1 / scale] if scale else [1.0], [stored.tensor_type, Kind.F32]):
        head = Head(weight, bias, factor, cap or None, torch.float32)
        found = head.logits(rounded(states.view(len(logits), -1), rounding)).whole()
        if ((found - logits).abs() <= allowed).all():
            return CheckedHead(head, rounding)
    return None


def _weight(stored: gguf.ReaderTensor) -> torch.Tensor:
    if dtype := FLOATS.get(stored.tensor_type):
        return torch.tensor(stored.data).view(dtype)
    return values_of(stored)


def rounded(states: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Float32 states, as a head of this type reads them."""
    if kind in FLOATS:
        return states.to(FLOATS[kind]).float()
    size = gguf.GGML_QUANT_SIZES[kind][0]
    blocks = states.unflatten(1, (-1, size))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    steps = peaks / 127 if size == K_BLOCK else (peaks / 127).half().float()
    return torch.flatten(torch.round(blocks * (peaks.new_tensor(127) / peaks)) * steps, 1)
