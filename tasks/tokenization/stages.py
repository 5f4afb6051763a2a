"""A Rust tokenizer's normalizers and pre-tokenizers, as flat lists of their settings."""

import json
from typing import Any

Stage = dict[str, Any]


def stages_of(component: Any) -> list[Stage]:
    """The steps of a normalizer, pre-tokenizer or decoder, in order."""
    return [] if component is None else flatten(json.loads(component.__getstate__()))


def normalizer_of(stage: Stage) -> Any:
    """One normalizer step that can be run alone."""
    from tokenizers import Tokenizer  # a cached run does without it

    model = {"type": "BPE", "vocab": {}, "merges": []}
    return Tokenizer.from_str(json.dumps({"normalizer": stage, "model": model})).normalizer


def flatten(stage: Stage) -> list[Stage]:
    if stage["type"] != "Sequence":
        return [stage]
    children = next(value for value in stage.values() if isinstance(value, list))
    return [step for child in children for step in flatten(child)]
