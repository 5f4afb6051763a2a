"""What a checkpoint may hold beside its language model, and the settings that must not go unread.

It imports nothing heavy, so that a cached run can say the same as one that loads the model.
"""

import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

TOWER = "a vision or audio tower"
CONSTANTS = "constants"  # masks and rotary tables that older models saved. They are made anew, so not worth a note.
PREDICTION = "multi-token prediction layers"
EXTRAS = {
    TOWER: re.compile(
        r"(?:^|\.)(?:visual|(?:vision|audio|image)_(?:tower|model|encoder|embed\w*|newline|proj\w*|resampler)"
        r"|embed_(?:vision|audio)|multi_modal_projector|mm_projector)(?:\.|$)|^(?:model\.connector|v|mm)\."
    ),
    "a value or reward head": re.compile(r"^(?:v_head|value_head|reward_head|score|classifier)\."),
    PREDICTION: re.compile(r"(?:^|\.)(?:mtp|mtp_layers|mtp_block|nextn|medusa_head)\."),
    CONSTANTS: re.compile(
        r"\.(?:attn|attention)\.(?:bias|masked_bias|causal_mask)$|(?:^|\.)position_ids$"
        r"|rotary_emb\.(?:inv_freq|cos_cached|sin_cached)$"
    ),
}
LAYER = re.compile(r"(?:^|\.)(?:layers|h|blk)\.(\d+)\.")

# Settings that change the forward pass of some family, with the value at which they do not.
FORWARD_SETTINGS = {
    **dict.fromkeys(("alibi", "rope_interleaved", "use_qk_norm", "qk_layernorm", "use_parallel_residual"), False),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "sliding_window"), 0),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth", "no_rope_layers"), 0),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), 1),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "rope_ratio"), 1),
}
ANY_ROPE = ("type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "finetuned")
# What transformers reads in any family, each for some kind of scaling. Beside another kind, they are left over.
SCALED_ROPE = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("long_factor", "short_factor", "low_freq_factor", "high_freq_factor"),
)


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    part = config.get("text_config")
    return {**config, **part} if isinstance(part, dict) else config


def extra_kind(name: str, config: Mapping[str, Any]) -> str | None:
    """What a tensor belongs to, if it plays no part in predicting the next token of a text."""
    if kind := next((kind for kind, pattern in EXTRAS.items() if pattern.search(name)), None):
        return kind
    layers, more = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if isinstance(layers, int) and isinstance(more, int) and (layer := LAYER.search(name)):
        return PREDICTION if layers <= int(layer[1]) < layers + more else None
    return None


def extras_notes(names: Iterable[str], config: Mapping[str, Any]) -> list[str]:
    """Sentences that follow the model's name."""
    first: dict[str, str] = {}
    for name in sorted(names):
        if (kind := extra_kind(name, config)) and kind != CONSTANTS:
            first.setdefault(kind, name)
    return [f"Scoring text does not use {kind} in its checkpoint ({name})." for kind, name in first.items()]


def ropes_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """RoPE's parameters: one set, or one for each kind of layer."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    return [] if not isinstance(rope, dict) else [one for one in rope.values() if isinstance(one, dict)] or [rope]


def unusual_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that would change the result, and that only some architectures read."""
    found = {name: config[name] for name, off in FORWARD_SETTINGS.items() if config.get(name) not in (None, off)}
    if not _window(config) or unread_window(config):
        found.pop("sliding_window", None)
    if str(config.get("model_type")).startswith("gemma3n"):  # whose configs carry Gemma 3's scale, and which has none
        found.pop("query_pre_attn_scalar", None)
    for rope in ropes_of(config):
        kind = str(rope.get("rope_type") or rope.get("type") or "default")
        read = ANY_ROPE if kind == "default" else (*ANY_ROPE, *SCALED_ROPE)
        found |= {key: value for key, value in rope.items() if key not in read and value not in (None, False, 1)}
        if rope.get("partial_rotary_factor") not in (None, 1):
            found["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if kind != "default":
            found["rope_parameters"] = kind
    return found


def unread_window(config: Mapping[str, Any]) -> int | None:
    """A sliding window that the architecture does not have. It changes nothing up to its own length."""
    window = _window(config)
    if not isinstance(window, int) or window < 1 or config.get("auto_map") or not (spec := find_spec("transformers")):
        return None
    family = str(config.get("model_type"))
    code = Path(spec.origin or "").parent / "models" / family / f"modeling_{family}.py"
    return window if family.isidentifier() and code.is_file() and b"sliding" not in code.read_bytes() else None


def _window(config: Mapping[str, Any]) -> Any:
    window, context = config.get("sliding_window"), config.get("max_position_embeddings")
    idle = isinstance(window, int) and isinstance(context, int) and window >= context
    return None if idle or config.get("use_sliding_window") is False else window


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3:,} more" if len(ordered) > 3 else "")
