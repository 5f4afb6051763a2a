"""A model's output head, as plain numbers that can be applied a tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lossbook.tasks.engine.matmul import onednn, suits_onednn


@dataclass(frozen=True)
class Logits:
    """A `[tokens, ids]` matrix that need not exist. `tile(tokens, ids)` gives a fresh float32 piece of it."""

    ids: int
    device: torch.device
    tile: Callable[[slice, slice], torch.Tensor]

    @staticmethod
    def of(matrix: torch.Tensor) -> "Logits":
        return Logits(
            matrix.shape[1], matrix.device, lambda tokens, ids: matrix[tokens, ids].to(torch.float32, copy=True)
        )


@dataclass(frozen=True, eq=False)
class Head:
    """`logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)`, where bias and cap are optional."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: torch.Tensor) -> Logits:
        hidden = hidden.to(self.weight.dtype)
        linear = onednn if suits_onednn(self.weight) else torch.nn.functional.linear

        def tile(tokens: slice, ids: slice) -> torch.Tensor:
            bias = None if self.bias is None else self.bias[ids]
            return self.finish(linear(hidden[tokens], self.weight[ids], bias).float())

        return Logits(len(self.weight), self.weight.device, tile)

    def finish(self, products: torch.Tensor) -> torch.Tensor:
        """Scale and cap, in place."""
        if self.cap is not None:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return products if self.scale == 1 else products.mul_(self.scale)
