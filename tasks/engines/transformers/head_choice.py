"""Choose how a head is reduced to losses: by the Triton kernel where it is right and faster, else in tiles."""

import importlib.util
import time
from collections.abc import Callable

import torch

from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.transformers.head import Head
from lossbook.tasks.engines.transformers.self_check import succeeds

AGREEMENT = 1e-4  # Nats.

Reduce = Callable[[Head, torch.Tensor, torch.Tensor, int | None], torch.Tensor]
"""From a head, hidden states, targets and a vocabulary to the rows of `softmax.losses`."""


def tiled(head: Head, hidden: torch.Tensor, targets: torch.Tensor, vocabulary: int | None) -> torch.Tensor:
    return softmax.losses(head.logits(hidden), targets, vocabulary)


def kernel_for(head: Head) -> Reduce | None:
    """The Triton kernel, where it may help. In float32 it has no tensor cores to use."""
    if not head.weight.is_cuda or head.weight.itemsize != 2 or importlib.util.find_spec("triton") is None:
        return None

    def losses(head: Head, hidden: torch.Tensor, targets: torch.Tensor, vocabulary: int | None) -> torch.Tensor:
        from lossbook.tasks.engines.transformers.cuda import triton_head

        return triton_head.losses(head, hidden, targets, vocabulary)

    return losses


def choose(head: Head, hidden: torch.Tensor) -> Reduce:
    """`hidden` is a few real hidden states. The clock has a say only once both are seen to give the same result."""
    kernel = kernel_for(head)
    if kernel and succeeds(
        lambda: is_right(kernel, head, hidden) and _seconds(kernel, head, hidden) < _seconds(tiled, head, hidden)
    ):
        return kernel
    return tiled


def is_right(candidate: Reduce, head: Head, hidden: torch.Tensor) -> bool:
    """Against tiles, also with hidden states large enough to reach a cap."""
    hidden = torch.cat([hidden, hidden * 8]).to(head.weight.device, head.weight.dtype)
    targets = _targets(head, len(hidden))
    # Two orders of summing in float32 differ in the last bits of the largest logit.
    allowed = AGREEMENT + 16 * torch.finfo(torch.float32).eps * head.logits(hidden).whole().abs().amax(1)
    differences = candidate(head, hidden, targets, None)[:2] - tiled(head, hidden, targets, None)[:2]
    return bool((differences.abs() <= allowed).all())


def _targets(head: Head, count: int) -> torch.Tensor:
    return torch.arange(count, device=head.weight.device) * (len(head.weight) - 1) // (count - 1)


def _seconds(reduce: Reduce, head: Head, hidden: torch.Tensor) -> float:
    hidden = hidden.to(head.weight.device).repeat(4096 // len(hidden), 1)
    targets, times = _targets(head, len(hidden)), []
    for _ in range(3):
        torch.cuda.synchronize(hidden.device)
        start = time.perf_counter()
        reduce(head, hidden, targets, None)
        torch.cuda.synchronize(hidden.device)
        times.append(time.perf_counter() - start)
    return min(times)
