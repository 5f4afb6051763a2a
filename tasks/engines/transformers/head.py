"""A model's output head, as plain numbers that can be applied a tile at a time."""

import functools
from dataclasses import dataclass

import torch

from lossbook.tasks.engines.logits import LOG2_E, Logits
from lossbook.tasks.engines.transformers import float32_logits
from lossbook.tasks.engines.transformers.cpu.matmul import onednn, pack, suits_onednn


@dataclass(frozen=True, eq=False)
class Head:
    """`logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)`, where bias and cap are optional.

    Weight and hidden states may be in 16 bits. The logits never are.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    dtype: torch.dtype | None = None
    """That of the product, where the weight is kept narrower and widened a tile at a time."""

    def logits(self, hidden: torch.Tensor) -> Logits:
        hidden, bias = hidden.to(self.weight.device, self.dtype or self.weight.dtype), self.bias
        factor = self.scale * (LOG2_E if self.cap is None else 1 / self.cap)
        if hidden.dtype == torch.float32:  # Saves a pass over every tile. In 16 bits it would cost precision.
            hidden, bias, factor = hidden * factor, None if bias is None else bias * factor, 1
        by_onednn = hidden.device.type == "cpu" and hidden.itemsize <= 4 and suits_onednn(hidden[:1].float())

        @functools.lru_cache(maxsize=1)
        def packed(start: int | None, stop: int | None) -> torch.Tensor:
            return pack(hidden[start:stop].float(), 512)

        def product(tokens: slice, ids: slice) -> torch.Tensor:
            if not by_onednn:
                weight = self.weight[ids].to(hidden.dtype)
                return float32_logits.linear(hidden[tokens], weight, None if bias is None else bias[ids])
            # Transposed: the hidden states are packed once for all tiles, and the head needs no packed copy.
            with torch.autocast("cpu", enabled=False):
                values = onednn(self.weight[ids].float(), packed(tokens.start, tokens.stop)).T
            return values if bias is None else values.add_(bias[ids])

        def tile(tokens: slice, ids: slice) -> torch.Tensor:
            values = product(tokens, ids).float()
            values = values if factor == 1 else values.mul_(factor)
            return values if self.cap is None else values.tanh_().mul_(self.cap * LOG2_E)

        return Logits(len(self.weight), self.weight.device, tile)
