"""Losses and KL divergence from logits that arrive a tile at a time, with a running log-sum-exp in float32."""

from collections.abc import Iterator

import torch

from lossbook.tasks.engine.head import Logits

# Tokens by ids. On a CPU a tile stays in the cache; on a GPU it is large enough to hide the kernel launches.
TILES = {"cpu": (1024, 512), "mps": (2048, 8192), "cuda": (4096, 8192)}

# Stands in for a logit of -inf, which would make 0 * -inf of the entropy.
FLOOR = -1e30

# Float32 sums cannot tell a smaller divergence from none.
KL_RESOLUTION = 1e-6


def losses(logits: Logits, targets: torch.Tensor, vocabulary: int | None = None) -> torch.Tensor:
    """Rows of NLL, entropy and whether the top guess was right, over the first `vocabulary` ids.

    With `p = log_softmax(logits)`, they are `-p[target]`, `-(p.exp() * p).sum()` and `p[target] == p.max()`.
    """
    height, width = TILES.get(targets.device.type, TILES["cuda"])
    parts = []
    for tokens in _pieces(0, len(targets), height):
        running = _Softmax(targets[tokens])
        for ids in _pieces(0, min(logits.ids, vocabulary or logits.ids), width):
            running.add(logits.tile(tokens, ids), ids)
        parts.append(running.rows())
    return torch.cat(parts, dim=1)


def divergence(
    logits: Logits, reference: Logits, targets: torch.Tensor, shared: int, vocabulary: int | None = None
) -> torch.Tensor:
    """The rows of `losses`, then KL(reference || model), whether the top ids agree, and the change in probability.

    KL and the top ids are taken over the first `shared` ids.
    """
    height, width = TILES.get(targets.device.type, TILES["cuda"])
    ends = [min(source.ids, vocabulary or source.ids) for source in (logits, reference)]
    shared = min(shared, *ends)
    parts = []
    for tokens in _pieces(0, len(targets), height):
        ours, theirs = _Softmax(targets[tokens]), _Softmax(targets[tokens])
        cross, joint = torch.zeros_like(ours.total), torch.full_like(ours.total, -torch.inf)
        for ids in _pieces(0, shared, width):
            b, a = logits.tile(tokens, ids), reference.tile(tokens, ids).to(targets.device)
            # The top ids agree exactly when one id reaches both peaks, which spares two slow argmax passes.
            joint = torch.maximum(joint, (a + b).amax(1))
            our_peak, their_peak, their_total = ours.peak, theirs.peak, theirs.total
            ours.add(b, ids)
            weights = theirs.add(a, ids)
            cross = (cross + (our_peak - ours.peak) * their_total) * (their_peak - theirs.peak).exp()
            cross += weights.mul_(b).sum(1)
        kl = (theirs.moment - cross) / theirs.total + (ours.total / theirs.total).log()
        kl = kl.masked_fill(kl < KL_RESOLUTION, 0)
        same_top = joint == ours.peak + theirs.peak
        for running, source, end in zip((ours, theirs), (logits, reference), ends, strict=True):
            for ids in _pieces(shared, end, width):
                running.add(source.tile(tokens, ids).to(targets.device), ids)
        rows = ours.rows()
        delta_p = (-rows[0]).exp() - (-theirs.rows()[0]).exp()
        parts.append(torch.cat([rows, torch.stack([kl, same_top.float(), delta_p])]))
    return torch.cat(parts, dim=1)


class _Softmax:
    """With `z = logit - peak` over the ids seen so far: `total` sums `exp(z)` and `moment` sums `z * exp(z)`."""

    def __init__(self, targets: torch.Tensor) -> None:
        self.targets = targets
        self.total = self.moment = self.chosen = torch.zeros(len(targets), dtype=torch.float32, device=targets.device)
        self.peak = self.total + FLOOR

    def add(self, tile: torch.Tensor, ids: slice) -> torch.Tensor:
        """Leaves `z` in the tile, and returns `exp(z)`."""
        column = (self.targets - ids.start).clamp(0, tile.shape[1] - 1)
        self.chosen = torch.where(self.targets >= ids.start, tile.gather(1, column[:, None])[:, 0], self.chosen)
        peak = torch.maximum(self.peak, tile.amax(1))
        weights = tile.sub_(peak[:, None]).clamp_(min=FLOOR).exp()
        shift = self.peak - peak
        decay = shift.exp()
        self.moment = (self.moment + shift * self.total) * decay + (weights * tile).sum(1)
        self.total = self.total * decay + weights.sum(1)
        self.peak = peak
        return weights

    def rows(self) -> torch.Tensor:
        log_total = self.total.log()
        nll, entropy = log_total + (self.peak - self.chosen), log_total - self.moment / self.total
        return torch.stack([nll, entropy, (self.chosen == self.peak).float()])


def _pieces(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))
