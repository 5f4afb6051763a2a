"""Which split of a dataset is meant when none is named."""

from collections.abc import Sequence
from typing import Literal

from lossbook.store.errors import InputError

Purpose = Literal["score", "calibrate"]

# Calibrating on test data would flatter the quantized model, so that split is taken only when it is the only one.
PREFERRED = {"score": ("test", "validation", "valid", "dev", "train"), "calibrate": ("train", "validation", "valid")}


def usual_split(splits: Sequence[str], purpose: Purpose, name: str, *, example: str) -> str:
    """`example` is what the user would type before a split's name."""
    if not splits:
        raise InputError(f"{name} has no splits. Check that it was saved whole.")
    if len(splits) == 1:
        return splits[0]
    for split in PREFERRED[purpose]:
        if split in splits:
            return split
    raise InputError(f"{name} has the splits {', '.join(splits)}. Name one, as in {example}{splits[0]}.")
