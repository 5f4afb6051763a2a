"""A model's output head, as plain numbers that can be applied a tile at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lossbook.tasks.engine.matmul import onednn, suits_onednn

LOG2_E = math.log2(math.e)
FLOOR = -1e30  # Stands in for a logit of -inf, which would put 0 * -inf into the entropy.


@dataclass(frozen=True)
class Logits:
    """A `[tokens, ids]` matrix that need not exist. `tile(tokens, ids)` gives a fresh float32 piece of it.

    Tiles are in bits (logits times log2 e), because torch's `exp2` is up to four times as fast as its `exp`.
    """

    ids: int
    device: torch.device
    tile: Callable[[slice, slice], torch.Tensor]

    @staticmethod
    def of(matrix: torch.Tensor) -> "Logits":
        def tile(tokens: slice, ids: slice) -> torch.Tensor:
            return matrix[tokens, ids].float().clamp(min=FLOOR).mul_(LOG2_E)

        return Logits(matrix.shape[1], matrix.device, tile)

    def whole(self) -> torch.Tensor:
        """In nats. For a few tokens only."""
        return self.tile(slice(None), slice(None)) / LOG2_E


@dataclass(frozen=True, eq=False)
class Head:
    """`logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)`, where bias and cap are optional."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: torch.Tensor) -> Logits:
        hidden, bias = hidden.to(self.weight.device, self.weight.dtype), self.bias
        linear = onednn if suits_onednn(self.weight) else torch.nn.functional.linear
        factor = self.scale * (LOG2_E if self.cap is None else 1 / self.cap)
        if hidden.dtype == torch.float32:  # Saves a pass over every tile. In 16 bits it would cost precision.
            hidden, bias, factor = hidden * factor, None if bias is None else bias * factor, 1

        def tile(tokens: slice, ids: slice) -> torch.Tensor:
            values = linear(hidden[tokens], self.weight[ids], None if bias is None else bias[ids]).float()
            values = values if factor == 1 else values.mul_(factor)
            return values if self.cap is None else values.tanh_().mul_(self.cap * LOG2_E)

        return Logits(len(self.weight), self.weight.device, tile)
