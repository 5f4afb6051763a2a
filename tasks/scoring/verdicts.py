"""Which calibration recipes give a quantizer clearly less KL than others, counting the noise of seeds and of text.

A difference is clear if it is beyond a margin with a term for each. Each term has its own Student's t, as Banerjee's
interval does: one t with Satterthwaite's degrees of freedom is fooled whenever two or three seeds happen to agree.
The chance of an error is shared out among all pairs of recipes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ERROR = 0.04  # of the verdicts. They promise 5%, and t is a little too kind to a few skewed windows.
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Builds:
    """One recipe's quantized models, a model for each seed."""

    means: Floats  # each model's mean KL
    units: Floats  # each window's or document's summed KL, averaged over the models
    is_calibrated: bool = True  # else no seed could change it

    @property
    def has_known_spread(self) -> bool:
        return len(self.means) > 1 or not self.is_calibrated


def verdicts(recipes: Sequence[Builds], tokens: Floats, *, absent: int = 0) -> list[dict[str, Any]]:
    """The figures and the verdict of each recipe. `absent` more were asked for and failed, so none is the best."""
    noise, count = _Noise(recipes, tokens), len(recipes) + absent
    beats = np.zeros((len(recipes), len(recipes)), dtype=bool)
    for (i, one), (j, other) in itertools.combinations(enumerate(recipes), 2):
        margin = noise.margin([one, other], one.units - other.units, ERROR / math.comb(count, 2))
        difference = one.means.mean() - other.means.mean()
        beats[i, j], beats[j, i] = difference < -margin, difference > margin
    found = []
    for index, one in enumerate(recipes):
        mean, margin = float(one.means.mean()), noise.margin([one], one.units, 0.05)
        is_best = beats[index].sum() == count - 1 > 0
        found.append(
            {
                "kl_mean": mean,
                "kl_sd": float(one.means.std(ddof=1)) if len(one.means) > 1 else None,
                "kl_low": max(0.0, mean - margin) if math.isfinite(margin) else None,
                "kl_high": mean + margin if math.isfinite(margin) else None,
                "verdict": "worse" if beats[:, index].any() else "best" if is_best else "no clear difference",
            }
        )
    return found


class _Noise:
    def __init__(self, recipes: Sequence[Builds], tokens: Floats) -> None:
        self._tokens, self._units = tokens, int(np.count_nonzero(tokens))
        # A few seeds say little about their spread, so the recipes pool theirs. The more that one recipe's spread
        # stands out, the fewer degrees of freedom the pool has.
        freedom = np.array([len(one.means) - 1 for one in recipes if len(one.means) > 1])
        squares = freedom * np.array([one.means.var(ddof=1) for one in recipes if len(one.means) > 1])
        self._most = max(len(one.means) for one in recipes)
        self._pooled = squares.sum() / max(1, freedom.sum())
        self._freedom = squares.sum() ** 2 / (squares**2 / freedom).sum() if self._pooled else 1

    def margin(self, recipes: Sequence[Builds], units: Floats, error: float) -> float:
        """Of the mean of `units`, which are one recipe's or the difference of two."""
        if self._units < 2 or not all(one.has_known_spread for one in recipes):
            return math.inf
        total = self._tokens.sum()
        residuals = units - self._tokens * units.sum() / total
        text = (residuals**2).sum() / total**2 * self._units / (self._units - 1)
        seeded = [one.means for one in recipes if len(one.means) > 1]
        seeds = sum(max(means.var(ddof=1), self._pooled) / len(means) for means in seeded)
        # A recipe that lost seeds could hide a wide spread in the pool, so it gets no more freedom than its own.
        freedom = min([self._freedom, *(len(means) - 1 for means in seeded if len(means) < self._most)])
        return math.sqrt(student(freedom, error) ** 2 * seeds + student(self._units - 1, error) ** 2 * text)


def student(freedom: float, error: float) -> float:
    """What |t| exceeds with the probability `error`. As an angle, t has the density of a power of the cosine."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 401)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - error, mass / mass[-1], edges[1:]))
