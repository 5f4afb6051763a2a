"""Whether one model is clearly closer to the reference than another, on the same windows."""

import math
from typing import Any

from lossbook.tasks.scoring.verdicts import Floats, student

ERROR = 0.05


def paired_kl(ours: Floats, theirs: Floats) -> dict[str, Any]:
    """Each has a row for each window: its tokens, and its summed KL. The difference is ours less theirs."""
    tokens, differences, windows = ours[:, 0], ours[:, 1] - theirs[:, 1], len(ours)
    total = float(tokens.sum())
    difference = float(differences.sum()) / total
    variance = float(((differences - tokens * difference) ** 2).sum()) / total**2 * windows / (windows - 1)
    margin = student(windows - 1, ERROR) * math.sqrt(variance)
    return {
        "windows": windows,
        "kl_mean": float(theirs[:, 1].sum()) / total,
        "difference": difference,
        "difference_low": difference - margin,
        "difference_high": difference + margin,
        "verdict": "worse" if difference > margin else "better" if difference < -margin else "no clear difference",
    }
