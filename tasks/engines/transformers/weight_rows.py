"""Where the rows of a GGUF file's tensors are among a model's weights.

Converters permute rows, split fused projections and transpose. Going by the rows' values finds all that with no code
for any architecture. A tensor that was rescaled, or whose values two weights have, is not found.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lossbook.store.errors import InputError

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
COLUMNS = 64  # that tell one row from another
MULTIPLIERS = np.random.default_rng(0).integers(1 << 62, size=COLUMNS, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


@dataclass(frozen=True)
class FileTensor:
    shape: list[int]  # with the width first
    columns: Callable[[NDArray[np.int64]], NDArray[np.float32]]  # those columns of every row


@dataclass(frozen=True, eq=False)
class Rows:
    weight: torch.Tensor
    is_transposed: bool
    places: NDArray[np.int64]  # of each of the file's rows

    def among(self, tensor: torch.Tensor) -> torch.Tensor:
        """The weight or its gradient, as a list of rows."""
        return _oriented(tensor, self.is_transposed).flatten(0, -2)


def find_rows(model: Any, tensors: Mapping[str, FileTensor]) -> dict[str, Rows]:
    """A tied head is untied if the file has it as a tensor of its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if HEAD in tensors and head is not None and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    ends = {EMBEDDING: embedding.weight, HEAD: getattr(head, "weight", None)}  # they may well have the same values

    weights = [weight for weight in model.parameters() if weight.dim() > 1 and weight.is_floating_point()]
    if any(weight.is_meta for weight in weights):
        raise InputError("Gradients need the whole model on its devices. Raise --max-memory, or give --device cpu.")
    widths = {tensor.shape[0] for tensor in tensors.values()}
    views = [
        _View.of(weight, is_transposed)
        for weight in weights
        for is_transposed in (False, True)
        if _oriented(weight, is_transposed).shape[-1] in widths
    ]

    found = {}
    for name, tensor in tensors.items():
        width = tensor.shape[0]
        values = torch.from_numpy(np.ascontiguousarray(tensor.columns(_columns(width))))
        keys = {dtype: _keys(values.to(dtype)) for dtype in {weight.dtype for weight in weights}}
        possible = (one for one in views if one.width == width and ends.get(name, one.weight) is one.weight)
        matches = [rows for view in possible if (rows := view.find(keys[view.weight.dtype]))]
        if len(matches) == 1:
            found[name] = matches[0]
    return found


@dataclass(frozen=True)
class _View:
    weight: torch.Tensor
    is_transposed: bool
    width: int
    keys: NDArray[np.uint64]  # sorted
    places: NDArray[np.int64]  # of each key

    @classmethod
    def of(cls, weight: torch.Tensor, is_transposed: bool) -> "_View":
        rows = _oriented(weight.detach(), is_transposed)
        keys = _keys(rows[..., _columns(rows.shape[-1]).tolist()].flatten(0, -2))
        places = np.argsort(keys, kind="stable")
        return cls(weight, is_transposed, rows.shape[-1], keys[places], places)

    def find(self, keys: NDArray[np.uint64]) -> Rows | None:
        for some in (keys[:1], keys):  # one row rules out nearly every weight
            at = np.searchsorted(self.keys, some).clip(max=len(self.keys) - 1)
            if (self.keys[at] != some).any():
                return None
        return Rows(self.weight, self.is_transposed, self.places[at])


def _oriented(tensor: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    return tensor.mT if is_transposed else tensor


def _columns(width: int) -> NDArray[np.int64]:
    return np.linspace(0, width - 1, COLUMNS).astype(np.int64)


def _keys(values: torch.Tensor) -> NDArray[np.uint64]:
    bits = values.float().contiguous().cpu().numpy().view(np.uint32)
    keys: NDArray[np.uint64] = bits.astype(np.uint64) @ MULTIPLIERS
    return keys
