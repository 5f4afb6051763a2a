"""Group windows into batches by token budget, and lay each batch out as the arrays that the model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lossbook.tasks.engines.scorer import Window

PADDING_SHARE = 0.04
FREE_PADDING = 32  # Tokens. Another forward pass costs more than these do.


@dataclass(frozen=True)
class Limits:
    """The lengths at which a model changes its behaviour, which no short probe can reveal."""

    rope_switches: tuple[int, ...] = ()
    """LongRoPE changes its frequencies for a whole batch when the longest input is past one of these."""
    dynamic_rope: int | None = None
    """Past this, every length has its own frequencies."""
    local_attention: int | None = None
    """Past this, some layers no longer see the whole window."""

    @staticmethod
    def of(config: Any) -> "Limits":
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
        kinds = {str(settings.get("rope_type", settings.get("type"))) for settings in ropes}
        switches = [settings.get("original_max_position_embeddings") for settings in ropes]
        switches.append(getattr(config, "original_max_position_embeddings", None))
        dynamic = any("dynamic" in kind for kind in kinds)
        spans = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
        return Limits(
            tuple(sorted({switch for switch in switches if switch})) if kinds & {"longrope", "su"} else (),
            getattr(config, "max_position_embeddings", 1) if dynamic else None,
            min((span for span in spans if isinstance(span, int) and span > 0), default=None),
        )

    def regime(self, length: int) -> tuple[int, int, bool]:
        """Windows may share a batch when this is equal."""
        own_frequencies = length if self.dynamic_rope and length >= self.dynamic_rope else 0
        return own_frequencies, sum(length > switch for switch in self.rope_switches), self.is_local(length)

    def is_local(self, length: int) -> bool:
        return self.local_attention is not None and length > self.local_attention


def plan(
    lengths: Sequence[int], budget: int, limits: Limits, *, packing: bool = False, pairs: int | None = None
) -> list[list[int]]:
    """Indices of the windows in each batch, longest first. A window over the budget is a batch of its own.

    `pairs` is a second budget, for a batch's tokens times the length of its longest window.
    """
    batches: list[list[int]] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        if batches:
            longest = lengths[batches[-1][0]]
            size = real + length if packing and not limits.is_local(longest) else longest * (len(batches[-1]) + 1)
            tight = size - real - length <= max(FREE_PADDING, PADDING_SHARE * size)
            fits = size <= budget and (pairs is None or size * longest <= pairs)
            if fits and tight and limits.regime(length) == limits.regime(longest):
                batches[-1].append(index)
                real += length
                continue
        batches.append([index])
        real = length
    return batches


@dataclass(frozen=True)
class Batch:
    ids: NDArray[np.int64]
    """A row for each window, or one row for all when packed."""
    lengths: tuple[int, ...]
    picks: NDArray[np.int64]
    """The positions, in the flattened ids, whose output predicts a scored token."""
    targets: NDArray[np.int64]
    packed: bool
    shared: tuple[int, ...]
    """How many of its first tokens each window takes from the one before it. Those are in the row only once."""
    places: NDArray[np.int64]
    """Where each token of each window is in the flattened ids."""

    @staticmethod
    def of(windows: Sequence[Window], *, packed: bool = False, shared: Sequence[int] = ()) -> "Batch":
        """Padding goes on the right, where a causal model cannot see it, so there is no attention mask."""
        lengths = tuple(window.fed for window in windows)
        shared = tuple(shared) or (0,) * len(windows)
        sizes = np.subtract(lengths, shared) if packed else [max(lengths)] * len(lengths)
        starts = np.cumsum([0, *sizes])
        ids = np.zeros(starts[-1], dtype=np.int64)
        own, places, picks = np.arange(0), [], []
        for window, start, length, taken in zip(windows, starts, lengths, shared, strict=False):
            own = np.concatenate([own[:taken], np.arange(start, start + length - taken)])
            ids[own] = window.ids[:length]
            places.append(own)
            picks.append(own[window.scored[1 : length + 1]])
        targets = np.concatenate([window.ids[window.scored] for window in windows]).astype(np.int64)
        rows = ids.reshape(1 if packed else len(windows), -1)
        return Batch(rows, lengths, np.concatenate(picks), targets, packed, shared, np.concatenate(places))
