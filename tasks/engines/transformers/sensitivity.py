"""The KL that an error in a model's weights is predicted to cause, from the model's own gradients.

With labels drawn from the model, a sequence's gradient G is a sample of its Fisher information. An error E then
adds half the sum of (G[row] · E[row])² over rows and sequences, for each token. A few rows hold most of that sum, so a
first pass finds which to draw, and a second adds theirs up. Each gradient is dropped as soon as it is used.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lossbook.store.errors import InputError
from lossbook.tasks.engines.transformers.devices import is_out_of_memory
from lossbook.tasks.engines.transformers.weight_rows import EMBEDDING, HEAD, Rows

Indices = NDArray[np.int64]
Errors = Callable[[dict[str, Indices]], dict[str, dict[str, NDArray[np.float32]]]]  # of rows, by tensor and type
DRAWN, DRAWN_OF_EXPERTS, DRAWN_OF_VOCABULARY = 48, 192, 768
EVEN_SHARE = 0.1  # of the draws, since the first pass can be wrong about a row


def predicted_kl(
    model: Any,
    tensors: Mapping[str, Rows],
    ids: NDArray[Any],
    errors_of: Errors,
    *,
    name: str,
    on_row: Callable[[], None],
) -> dict[str, dict[str, float]]:
    """By tensor and type. A tensor that the rows of `ids` never reach is left out."""
    each_gradient = partial(_each_gradient, model, tensors, ids, name, on_row)
    squares: dict[str, Any] = defaultdict(float)

    def add_squares(tensor: str, gradient: torch.Tensor) -> None:
        squares[tensor] += _row_squares(gradient)

    each_gradient(add_squares)
    drawn, weights, random = {}, {}, np.random.default_rng(0)
    for tensor, rows in tensors.items():
        # A row's error grows with its values.
        scores = (squares[tensor] * _row_squares(rows.among(rows.weight.detach())))[rows.places]
        if not math.isfinite(scores.sum()):
            raise InputError(f"The gradient of {tensor} in {name} is not finite. Give --dtype float32.")
        if scores.any():
            drawn[tensor], weights[tensor] = draw(scores, _count(tensor, rows), random)

    errors = errors_of(drawn)
    sums = {tensor: dict.fromkeys(kinds, 0.0) for tensor, kinds in errors.items()}

    def add_changes(tensor: str, gradient: torch.Tensor) -> None:
        if tensor in drawn:
            chosen = gradient[tensors[tensor].places[drawn[tensor]].tolist()].float().cpu().numpy()
            for kind, error in errors[tensor].items():
                sums[tensor][kind] += float(weights[tensor] @ np.einsum("rc,rc->r", chosen, error) ** 2)

    each_gradient(add_changes)
    return {tensor: {kind: total / 2 / ids.size for kind, total in kinds.items()} for tensor, kinds in sums.items()}


def draw(scores: NDArray[np.float64], count: int, random: np.random.Generator) -> tuple[Indices, NDArray[np.float64]]:
    """Distinct rows, by their scores, and how many rows each stands for. Those with the highest scores are sure."""
    if len(scores) <= count:
        return np.arange(len(scores)), np.ones(len(scores))
    shares = (1 - EVEN_SHARE) * scores / scores.sum() + EVEN_SHARE / len(scores)
    chances = count * shares
    while chances.max() > 1:
        sure = chances >= 1
        chances = np.where(sure, 1, (count - sure.sum()) * shares / shares[~sure].sum())
    marks = random.random() + np.arange(count)
    rows = np.searchsorted(np.cumsum(chances), marks).clip(max=len(scores) - 1)
    return rows, 1 / chances[rows]


def _count(tensor: str, rows: Rows) -> int:
    return DRAWN_OF_VOCABULARY if tensor in (EMBEDDING, HEAD) else DRAWN_OF_EXPERTS if rows.weight.dim() > 2 else DRAWN


def _row_squares(rows: torch.Tensor) -> NDArray[np.float64]:
    norms: NDArray[np.float32] = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32).cpu().numpy()
    return norms.astype(np.float64) ** 2


def _each_gradient(
    model: Any,
    tensors: Mapping[str, Rows],
    ids: NDArray[Any],
    name: str,
    on_row: Callable[[], None],
    use: Callable[[str, torch.Tensor], None],
) -> None:
    """For each sequence, give `use` the gradient of each tensor's weight. Every call draws the same labels."""

    def hand_over(weight: torch.Tensor) -> None:
        assert weight.grad is not None
        for tensor, rows in tensors.items():
            if rows.weight is weight:
                use(tensor, rows.among(weight.grad))
        weight.grad = None

    weights = {id(rows.weight): rows.weight.requires_grad_() for rows in tensors.values()}
    hooks = [weight.register_post_accumulate_grad_hook(hand_over) for weight in weights.values()]
    random = np.random.default_rng(1)
    try:
        for row in ids:
            _backward(model, row, random)
            on_row()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise InputError(
                f"The gradients of {name} for a row of {ids.shape[1]:,} tokens do not fit in memory. "
                "Give a set with shorter rows, or another --device."
            ) from None
        raise InputError(f"{name} gives no gradients ({error}). Give --scheme in place of --size.") from error
    finally:
        for hook in hooks:
            hook.remove()


def _backward(model: Any, row: NDArray[Any], random: np.random.Generator) -> None:
    inputs = torch.tensor(row[None], dtype=torch.long, device=model.get_input_embeddings().weight.device)
    logits = model(input_ids=inputs, use_cache=False).logits[0]
    slopes = logits.detach().float().softmax(-1)
    marks = torch.tensor(random.random((len(row), 1)), dtype=torch.float32, device=slopes.device)
    sums = slopes.cumsum(-1)
    labels = torch.searchsorted(sums, marks * sums[:, -1:]).clamp(max=slopes.shape[-1] - 1)
    del sums
    slopes.scatter_add_(1, labels, -torch.ones_like(marks))  # the gradient of the cross-entropy
    logits.backward(slopes.to(logits.dtype))
