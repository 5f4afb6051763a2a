"""Losses and KL divergence from logits that arrive a tile at a time, with the log-sum-exp in float32.

Each tile is reduced to a few sums for each token, relative to the tile's own peak, and the sums are then merged.
"""

import math
from collections.abc import Iterator

import torch

from lossbook.tasks.engines.logits import Logits

# Tokens by ids. On a CPU a tile stays in the cache; on a GPU it is large enough to hide the kernel launches.
TILES = {"cpu": (1024, 512), "mps": (2048, 8192), "cuda": (4096, 8192)}

ROWS = 32  # Tiles whose sums are held before they are merged into one row.
KL_RESOLUTION = 1e-6  # Float32 sums cannot tell a smaller divergence from none.
LN2 = math.log(2)


def losses(logits: Logits, targets: torch.Tensor, vocabulary: int | None = None) -> torch.Tensor:
    """Rows of NLL, entropy and whether the top guess was right, over the first `vocabulary` ids.

    With `p = log_softmax(logits)`, they are `-p[target]`, `-(p.exp() * p).sum()` and `p[target] == p.max()`.
    """
    height, width = _tile_shape(targets, logits)
    parts = []
    for tokens in _pieces(len(targets), height):
        sums = _Sums(targets[tokens], width, min(logits.ids, vocabulary or logits.ids))
        for ids in _pieces(sums.ids, width):
            sums.add(logits.tile(tokens, ids))
        parts.append(sums.rows())
    return torch.cat(parts, dim=1)


def divergence(
    logits: Logits, reference: Logits, targets: torch.Tensor, shared: int, vocabulary: int | None = None
) -> torch.Tensor:
    """The rows of `losses`, then KL(reference || model), whether the top ids agree, and the change in probability.

    KL and the top ids are taken over the first `shared` ids.
    """
    height, width = _tile_shape(targets, logits, reference)
    ends = [min(source.ids, vocabulary or source.ids) for source in (logits, reference)]
    shared = min(shared, *ends)
    parts = []
    for tokens in _pieces(len(targets), height):
        ours, theirs = (_Sums(targets[tokens], width, end) for end in ends)
        cross, joint = targets.new_empty((2, ROWS, len(ours.targets)), dtype=torch.float32)
        for ids in _pieces(shared, width):
            if ours.used == ROWS:
                cross[0], joint[0] = _merge_cross(cross, ours, theirs), joint.amax(0)
            b, a = logits.tile(tokens, ids), reference.tile(tokens, ids).to(targets.device)
            # The top ids agree exactly when one id reaches both peaks, which spares two slow argmax passes.
            both = (a + b).amax(1)
            ours.add(b, keep=True)
            joint[ours.used - 1] = both
            torch.sum(b.mul_(theirs.add(a)), 1, out=cross[ours.used - 1])
        (our_peak, our_total, _), (peak, total, moment) = ours.merged(), theirs.merged()
        kl = (moment - _merge_cross(cross, ours, theirs)) / total * LN2 + (our_total / total).log()
        same_top = joint[: ours.used].amax(0) == our_peak + peak
        for sums, source in ((ours, logits), (theirs, reference)):
            for ids in _pieces(sums.ids, width, shared):
                sums.add(source.tile(tokens, ids).to(targets.device))
        rows = ours.rows()
        delta_p = (-rows[0]).exp() - (-theirs.rows()[0]).exp()
        parts.append(torch.stack([*rows, kl.masked_fill(kl < KL_RESOLUTION, 0), same_top.float(), delta_p]))
    return torch.cat(parts, dim=1)


def rows_from(peaks: torch.Tensor, totals: torch.Tensor, moments: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """The rows of `losses` from `[tiles, tokens]` sums, as `_Sums` defines them, and the targets' logits."""
    peak, total, moment = _merge(peaks, totals, moments)
    log_total = total.log()
    return torch.stack([log_total + (peak - chosen) * LN2, log_total - moment / total * LN2, (chosen == peak).float()])


class _Sums:
    """For each tile and token, with `z = logit - peak`: the peak, the total of `2**z` and the moment, of `z * 2**z`."""

    def __init__(self, targets: torch.Tensor, width: int, ids: int) -> None:
        self.targets, self.ids, self.used = targets, ids, 0
        sums = targets.new_empty((4, ROWS, len(targets)), dtype=torch.float32)
        self.peaks, self.totals, self.moments, self._candidates = sums
        self._tiles = self._seen = 0
        # Each target's tile and column, as long as all tiles have the same width.
        self._width, self._homes, self._columns = width, targets // width, (targets % width)[:, None]

    def add(self, tile: torch.Tensor, keep: bool = False) -> torch.Tensor:
        """Takes the tiles in order. Leaves `z` in the tile with `keep`, and otherwise returns `2**z`."""
        if self.used == ROWS:
            self._candidates[0] = self._chosen()
            self.peaks[0], self.totals[0], self.moments[0] = self.merged()
            self.used = 1
        row, start, width, columns = self.used, self._seen, tile.shape[1], self._columns
        if width != self._width or start != self._tiles * width:
            columns = (self.targets - start).clamp(0, width - 1)[:, None]
            self._homes = self._homes.masked_fill(self.targets >= start, self._tiles)
        torch.gather(tile, 1, columns, out=self._candidates[row, :, None])
        weights: torch.Tensor = tile.sub_(torch.amax(tile, 1, out=self.peaks[row])[:, None]).exp2()
        torch.sum(weights, 1, out=self.totals[row])
        torch.sum(weights.mul_(tile) if keep else tile.mul_(weights), 1, out=self.moments[row])
        self.used, self._tiles, self._seen = row + 1, self._tiles + 1, start + width
        return weights

    def merged(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return _merge(self.peaks[: self.used], self.totals[: self.used], self.moments[: self.used])

    def rows(self) -> torch.Tensor:
        return rows_from(self.peaks[: self.used], self.totals[: self.used], self.moments[: self.used], self._chosen())

    def _chosen(self) -> torch.Tensor:
        rows = torch.clamp(self._homes - (self._tiles - self.used), 0, self.used - 1)
        return torch.gather(self._candidates, 0, rows[None])[0]


def _merge_cross(cross: torch.Tensor, ours: _Sums, theirs: _Sums) -> torch.Tensor:
    """`cross` sums our `z` weighted by their `2**z`."""
    used = slice(ours.used)
    our_shifts, their_shifts = (sums.peaks[used] - sums.peaks[used].amax(0) for sums in (ours, theirs))
    return torch.sum((cross[used] + our_shifts * theirs.totals[used]) * their_shifts.exp2(), 0)


def _merge(
    peaks: torch.Tensor, totals: torch.Tensor, moments: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    peak = peaks.amax(0)
    shifts = peaks - peak
    decays = shifts.exp2()
    return peak, (totals * decays).sum(0), ((moments + shifts * totals) * decays).sum(0)


def _tile_shape(targets: torch.Tensor, *sources: Logits) -> tuple[int, int]:
    """Where only a few rows come at a time, tiles are as much wider as they are lower."""
    height, width = TILES.get(targets.device.type, TILES["cuda"])
    rows = min(height, *(source.rows or height for source in sources))
    return rows, width * (height // rows)


def _pieces(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))
