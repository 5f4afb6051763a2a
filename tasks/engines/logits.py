"""Logits that are read a tile at a time, whichever engine gives them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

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
    rows: int | None = None
    """Of logits that are computed as they are read: the most tokens in a tile. They must then be read in order."""

    @staticmethod
    def of(matrix: torch.Tensor) -> "Logits":
        return Logits(matrix.shape[1], matrix.device, lambda tokens, ids: in_bits(matrix[tokens, ids]))

    def whole(self) -> torch.Tensor:
        """In nats. For a few tokens only."""
        return self.tile(slice(None), slice(None)) / LOG2_E


def in_bits(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().clamp(min=FLOOR).mul_(LOG2_E)
