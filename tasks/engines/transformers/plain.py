"""The rows of `softmax.losses` and `softmax.divergence` by their textbook formulas, from whole rows of logits."""

import torch

from lossbook.tasks.engines.softmax import KL_RESOLUTION

TOKENS_AT_ONCE = 128


def losses(logits: torch.Tensor, targets: torch.Tensor, vocabulary: int | None = None) -> torch.Tensor:
    parts = []
    for rows, wanted in zip(logits[:, :vocabulary].split(TOKENS_AT_ONCE), targets.split(TOKENS_AT_ONCE), strict=True):
        log_p = rows.float().log_softmax(1)
        top = rows.gather(1, wanted[:, None])[:, 0] == rows.amax(1)
        nll = -log_p.gather(1, wanted[:, None])[:, 0]
        parts.append(torch.stack([nll, -_expected(log_p, log_p), top.float()]))
    return torch.cat(parts, dim=1)


def divergence(
    logits: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor, shared: int, vocabulary: int | None = None
) -> torch.Tensor:
    reference = reference.to(logits.device)
    shared = min(shared, vocabulary or shared, logits.shape[1], reference.shape[1])
    parts = []
    for b, a in zip(*(each[:, :shared].split(TOKENS_AT_ONCE) for each in (logits, reference)), strict=True):
        log_q, log_p = b.float().log_softmax(1), a.float().log_softmax(1)
        kl = _expected(log_p, log_p - log_q)
        same_top = ((a == a.amax(1, keepdim=True)) & (b == b.amax(1, keepdim=True))).any(1)
        parts.append(torch.stack([kl.masked_fill(kl < KL_RESOLUTION, 0), same_top.float()]))
    ours, theirs = (losses(each, targets, vocabulary) for each in (logits, reference))
    return torch.cat([ours, torch.cat(parts, dim=1), ((-ours[0]).exp() - (-theirs[0]).exp())[None]])


def _expected(log_p: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """An id that is masked with -inf adds nothing."""
    return (log_p.exp() * values).masked_fill(log_p == -torch.inf, 0).sum(1)
