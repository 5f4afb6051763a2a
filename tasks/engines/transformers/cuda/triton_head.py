"""The output head and its log-sum-exp in one Triton kernel, so that logits never leave the GPU's registers.

This is the forward pass that Cut Cross-Entropy describes (Wijmans et al., 2024). Instead of locks, each program
writes the sums for its own stretch of the vocabulary, and `softmax.rows_from` merges them.
"""

import torch
import triton
import triton.language as tl

from lossbook.tasks.engines.logits import LOG2_E
from lossbook.tasks.engines.softmax import rows_from
from lossbook.tasks.engines.transformers.head import Head

BLOCKS = {"BLOCK_TOKENS": 128, "BLOCK_IDS": 128, "BLOCK_WIDTH": 64}
LAUNCH = {"num_warps": 8, "num_stages": 3}

# Programs that run together cover a few blocks of tokens in this many stretches, so that both operands stay in L2.
STRETCHES = 32


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    hidden,
    weight,
    bias,
    targets,
    sums,
    chosen,
    tokens,
    ids,
    inner,
    outer,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    stretch = tl.program_id(0)
    rows = tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    real = rows < tokens
    depth = tl.arange(0, BLOCK_WIDTH)
    # Rows and ids past the end read the last one again, which is cheaper than a mask in the inner loop.
    left = hidden + tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * WIDTH + depth[None, :]
    target = tl.load(targets + rows, mask=real, other=-1).to(tl.int32)
    peak = tl.full((BLOCK_TOKENS,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_TOKENS,), tl.float32)
    moment = tl.zeros((BLOCK_TOKENS,), tl.float32)
    picked = tl.zeros((BLOCK_TOKENS,), tl.float32)
    first = stretch * STEPS * BLOCK_IDS
    for step in range(STEPS):
        columns = first + step * BLOCK_IDS + tl.arange(0, BLOCK_IDS)
        safe = tl.minimum(columns, ids - 1)
        right = weight + safe.to(tl.int64)[None, :] * WIDTH + depth[:, None]
        logits = tl.zeros((BLOCK_TOKENS, BLOCK_IDS), tl.float32)
        for at in range(0, WIDTH, BLOCK_WIDTH):
            if WIDTH % BLOCK_WIDTH == 0:
                a = tl.load(left + at)
                b = tl.load(right + at)
            else:
                a = tl.load(left + at, mask=depth[None, :] < WIDTH - at, other=0.0)
                b = tl.load(right + at, mask=depth[:, None] < WIDTH - at, other=0.0)
            logits = tl.dot(a, b, logits, input_precision="ieee")
        if BIASED:
            logits += tl.load(bias + safe).to(tl.float32)[None, :]
        logits *= inner
        if CAPPED:  # tanh, with its factor of 2 log2(e) already in `inner`.
            logits = outer * (1.0 - 2.0 / (tl.exp2(tl.minimum(logits, 64.0, tl.PropagateNan.ALL)) + 1.0))
        logits = tl.where(columns[None, :] < ids, logits, -1e30)
        picked += tl.sum(tl.where(columns[None, :] == target[:, None], logits, 0.0), 1)
        higher = tl.maximum(peak, tl.max(logits, 1))
        z = logits - higher[:, None]
        weights = tl.exp2(z)
        decay = tl.exp2(peak - higher)
        moment = (moment + (peak - higher) * total) * decay + tl.sum(weights * z, 1)
        total = total * decay + tl.sum(weights, 1)
        peak = higher
    place = sums + stretch * tokens + rows
    plane = tl.num_programs(0) * tokens
    tl.store(place, peak, mask=real)
    tl.store(place + plane, total, mask=real)
    tl.store(place + 2 * plane, moment, mask=real)
    tl.store(chosen + rows, picked, mask=(target >= first) & (target < first + STEPS * BLOCK_IDS))


def losses(head: Head, hidden: torch.Tensor, targets: torch.Tensor, vocabulary: int | None = None) -> torch.Tensor:
    """`softmax.losses(head.logits(hidden), targets, vocabulary)`."""
    weight = head.weight.contiguous()
    tokens, ids = len(targets), min(len(weight), vocabulary or len(weight))
    blocks = triton.cdiv(ids, BLOCKS["BLOCK_IDS"])
    steps = triton.cdiv(blocks, STRETCHES)
    grid = (triton.cdiv(blocks, steps), triton.cdiv(tokens, BLOCKS["BLOCK_TOKENS"]))
    sums = torch.empty((3, grid[0], tokens), dtype=torch.float32, device=weight.device)
    chosen = torch.empty(tokens, dtype=torch.float32, device=weight.device)
    inner = head.scale * LOG2_E * (1 if head.cap is None else 2 / head.cap)
    with torch.cuda.device(weight.device if weight.is_cuda else -1):
        kernel[grid](
            hidden.to(weight.device, weight.dtype).contiguous(),
            weight,
            weight if head.bias is None else head.bias,
            targets,
            sums,
            chosen,
            tokens,
            ids,
            inner,
            (head.cap or 0.0) * LOG2_E,
            WIDTH=weight.shape[1],
            STEPS=steps,
            BIASED=head.bias is not None,
            CAPPED=head.cap is not None,
            **BLOCKS,
            **LAUNCH,
        )
    return rows_from(sums[0], sums[1], sums[2], chosen)
