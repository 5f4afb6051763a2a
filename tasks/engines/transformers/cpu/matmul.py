"""Float32 matrix products on a CPU. torch's default library can be half as fast as oneDNN, which it also ships."""

import functools
import os
import time
from collections.abc import Callable

import torch

# oneDNN and torch each keep the kernels of 1,024 shapes by default. Batches of documents seldom have the same length
# twice, so memory would grow by hundreds of megabytes. Both read their setting at the first product.
for _capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "128")


def onednn(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, activation: tuple[str, str] = ("none", "")
) -> torch.Tensor:
    """`activation(x @ weight.T + bias)`. The weight may be plain or come from `pack`."""
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation[0], [], activation[1])
    return product


def pack(weight: torch.Tensor, rows: int = 1024) -> torch.Tensor:
    """The weight in oneDNN's blocked layout, which saves rearranging it in every product."""
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def suits_onednn(weight: torch.Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and onednn_gain() > 1


@functools.cache
def onednn_gain() -> float:
    """Its speed over that of torch's default, or 0 if it cannot be used. Timed once in a process, in about 20 ms."""
    x = torch.arange(384 * 384, dtype=torch.float32, device="cpu").sin().view(384, 384)
    try:
        # Some builds compute float32 products in bfloat16 when an environment variable says so.
        if not torch.allclose(onednn(x, packed := pack(x)), x @ x.T, atol=2e-3):
            return 0.0
    except (AttributeError, RuntimeError):  # A build without oneDNN.
        return 0.0
    times = [(_seconds(lambda: onednn(x, packed)), _seconds(lambda: x @ x.T)) for _ in range(8)]
    return min(default for _, default in times) / min(ours for ours, _ in times)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
