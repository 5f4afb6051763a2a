"""How much goes into one batch when the user does not say. The schedule halves an estimate that is too high."""

import torch

from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.placement import free_on

CPU_TOKENS = 1024  # Enough for matrix products to reach their peak. More only pushes activations out of the cache.
CPU_SHARING_TOKENS = 4096  # Each batch computes its prefix again, which costs more than the cache gains.
MPS_TOKENS = 4096
CUDA_TOKENS = 32_768
CUDA_STATE_BYTES = 128 << 20  # Of a batch's hidden states. Wider models need fewer tokens, and a kill would lose more.
OWN_LOGITS_TOKENS = 512  # Off CUDA, where running out of memory may end the process.


def token_budget(body: Body, dtype: torch.dtype, own_logits: int) -> int:
    """`own_logits` is the number of ids where the model computes all its logits, and otherwise 0."""
    if body.device.type != "cuda":
        return OWN_LOGITS_TOKENS if own_logits else CPU_TOKENS if body.device.type == "cpu" else MPS_TOKENS
    return tokens_that_fit(_free(body), getattr(body.config, "hidden_size", 4096), dtype.itemsize, own_logits)


def sharing_budget(body: Body, dtype: torch.dtype, own_logits: int) -> int:
    """`token_budget` for windows that share prefixes."""
    return CPU_SHARING_TOKENS if body.device.type == "cpu" and not own_logits else token_budget(body, dtype, own_logits)


def pair_budget(body: Body, dtype: torch.dtype, packing: bool) -> int | None:
    """The most tokens times window length, where attention may hold a score for each such pair and head.

    Eager attention does, and so does SDPA whenever it falls back on its reference kernel. Packed rows on CUDA never do.
    """
    heads = getattr(body.config, "num_attention_heads", None)
    if not isinstance(heads, int) or body.device.type == "cpu" or (packing and body.device.type == "cuda"):
        return None
    return pairs_that_fit(_free(body), heads, dtype.itemsize)


def tokens_that_fit(free: int, width: int, itemsize: int, own_logits: int) -> int:
    """In half the free memory. A layer's temporaries are about 32 widths, and logits are in float32, three times."""
    per_token = 32 * width * itemsize + 12 * own_logits
    return max(256, min(CUDA_TOKENS, CUDA_STATE_BYTES // (width * itemsize), free // 2 // per_token) // 256 * 256)


def pairs_that_fit(free: int, heads: int, itemsize: int) -> int:
    """In a third of the free memory. The scores are held about three times, and once more in float32."""
    return free // 3 // (heads * (3 * itemsize + 4))


def _free(body: Body) -> int:
    if body.device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    gpus = {parameter.device for parameter in body.model.parameters() if parameter.is_cuda}
    return min(
        free_on(gpu) + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        for gpu in gpus or {body.device}
    )
