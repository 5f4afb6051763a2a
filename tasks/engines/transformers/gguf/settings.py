"""From a GGUF file's keys and tensor names to the config fields that transformers drops. It imports nothing heavy."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lossbook.tasks.engines.transformers.extras import TOWER, extra_kind, extras_notes, listed
from lossbook.tasks.engines.transformers.gguf.architectures import (
    ARCHITECTURES,
    COMMON_KEYS,
    LIKE_LLAMA,
    NEUTRAL,
    ROPE_KEYS,
    Architecture,
)


class UnsupportedError(Exception):
    """Completes a sentence that starts with the model's name."""


@dataclass
class Settings:
    config: dict[str, Any] = field(default_factory=dict)
    rope: dict[str, Any] = field(default_factory=dict)
    """For `rope_parameters`, except the factors that are tensors."""
    notes: list[str] = field(default_factory=list)
    unread_window: int | None = None
    """A sliding window that neither llama.cpp nor transformers applies to this architecture."""
    corrected: bool = False
    """Whether transformers alone would load the file, but as another model."""

    def apply(self, name: str, value: Any, assumed: Any) -> None:
        """Set a field for which transformers takes `assumed`, whatever the file says."""
        self.config[name] = value
        rounded = isinstance(value, float) and isinstance(assumed, float) and math.isclose(value, assumed, rel_tol=1e-6)
        self.corrected |= value != assumed and not rounded


def settings_of(values: Mapping[str, Any], tensors: Sequence[str]) -> Settings:
    """Raises `UnsupportedError` for a file with anything that would not be applied."""
    name = str(values.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise UnsupportedError(f"has the architecture {name!r}, and only these load right: {', '.join(ARCHITECTURES)}")
    architecture, found = ARCHITECTURES[name], Settings()
    # The other keys describe the file or its tokenizer.
    own = (key for key in values if key.startswith(f"{name}.") and key.split(".")[1] not in ("vision", "mm"))
    keys = {key.removeprefix(f"{name}."): values[key] for key in own}
    known = f"{COMMON_KEYS} {ROPE_KEYS if architecture.rope else ''} {architecture.keys}".split()
    known += architecture.sizes
    _refuse(keys, (key for key in keys if key not in known and keys[key] != NEUTRAL.get(key)))
    try:
        _check_tensors(architecture, keys, tensors)
        more = keys.get("nextn_predict_layers", 0)
        layers = {"num_hidden_layers": keys["block_count"] - more, "num_nextn_predict_layers": more}
        found.notes += extras_notes(tensors, layers)
        found.config |= {field: keys[key] for key, field in architecture.sizes.items() if key in keys}
        found.config |= {"tie_word_embeddings": "output.weight" not in tensors, "pad_token_id": None}
        if architecture.rope:
            _rope(found, architecture, keys, tensors)
        _particulars(found, name, keys, tensors)
    except KeyError as error:
        raise UnsupportedError(f"lacks the key {name}.{error.args[0]}") from None
    except (TypeError, IndexError, ValueError, ArithmeticError):
        raise UnsupportedError("has sizes that are zero or that differ from layer to layer") from None
    if not name.startswith(("gemma", "phi3")):
        found.unread_window = keys.get("attention.sliding_window") or None
    # transformers takes a file of this name for a Mistral, and assumes a window.
    if name == "llama" and values.get("general.name") == "mistral" and "model_type" not in found.config:
        found.apply("model_type", "llama", "mistral")
    return found


def _refuse(keys: Mapping[str, Any], unapplied: Iterable[str]) -> None:
    if named := [f"{key} = {keys[key]!r:.60}" for key in unapplied]:
        raise UnsupportedError(f"has settings that transformers cannot apply ({listed(named)})")


def _require(keys: Mapping[str, Any], key: str, value: float) -> None:
    _refuse(keys, [] if math.isclose(keys.get(key, value), value, rel_tol=1e-6) else [key])


def _check_tensors(architecture: Architecture, keys: Mapping[str, Any], tensors: Sequence[str]) -> None:
    known = {*architecture.tensors.split(), *architecture.tensors.replace("+", "").split()}
    layers = keys["block_count"]
    predicting = range(layers - keys.get("nextn_predict_layers", 0), layers)  # a note names these

    def is_known(tensor: str) -> bool:
        layer, part = layer_and_part(tensor)
        return layer in predicting or (layer < layers and part + "+" * tensor.endswith(".bias") in known)

    refuse_tensors([tensor for tensor in tensors if not is_known(tensor) and extra_kind(tensor, {}) != TOWER])


def layer_and_part(tensor: str) -> tuple[int, str]:
    """`blk.3.attn_q.bias` gives 3 and `attn_q`. Outside the layers, the number is -1."""
    layer = re.match(r"blk\.(\d+)\.", tensor)
    return int(layer[1]) if layer else -1, re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", tensor)


def refuse_tensors(names: Sequence[str]) -> None:
    if names:
        raise UnsupportedError(f"has {len(names)} tensors that transformers would leave out ({listed(names)})")


def _head_width(keys: Mapping[str, Any]) -> int:
    return int(keys.get("attention.key_length") or keys["embedding_length"] // keys["attention.head_count"])


def _rope(found: Settings, architecture: Architecture, keys: Mapping[str, Any], tensors: Sequence[str]) -> None:
    width, base = _head_width(keys), keys.get("rope.freq_base", 10_000.0)
    _require(keys, "attention.value_length", width)
    found.config["head_dim"] = width
    if "attention.head_count_kv" not in keys:  # without which transformers leaves Llama's q and k in the file's order
        found.apply("num_key_value_heads", keys["attention.head_count"], None)
    found.rope = {"rope_theta": base} | _scaling(keys, tensors)
    found.corrected |= found.rope["rope_type"] != "default" or "rope_freqs.weight" in tensors
    found.corrected |= architecture.rope_base not in (None, base)
    if architecture.rotary_share:
        share = keys.get("rope.dimension_count", width) / width
        found.apply("partial_rotary_factor", share, architecture.rotary_share)
        found.rope["partial_rotary_factor"] = share
    elif "rope.dimension_count" not in architecture.keys:
        _require(keys, "rope.dimension_count", width)


def _scaling(keys: Mapping[str, Any], tensors: Sequence[str]) -> dict[str, Any]:
    kind = keys.get("rope.scaling.type", "linear")
    factor = 1.0 if kind == "none" else keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1.0
    original = keys.get("rope.scaling.original_context_length") or keys.get("context_length", 2048)
    if factors := {"rope_factors_long.weight", "rope_factors_short.weight"}.intersection(tensors):
        if len(factors) < 2 or factor != 1 or "rope_freqs.weight" in tensors:
            raise UnsupportedError("has LongRoPE factors that are incomplete, or mixed with another scaling")
        return {
            "rope_type": "longrope",
            "factor": max(1.0, keys["context_length"] / original),
            "original_max_position_embeddings": original,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
        }
    _refuse(keys, [] if kind in ("none", "linear", "yarn") else ["rope.scaling.type"])
    _require(keys, "rope.scaling.attn_factor", 1)
    if factor == 1:
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    # The converter writes two settings under this key, one that replaces YaRN's own factor and one that multiplies it.
    _require(keys, "rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    optional = {name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")}
    given = {name: keys[key] for name, key in optional.items() if key in keys}
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original} | given


def _particulars(found: Settings, name: str, keys: Mapping[str, Any], tensors: Sequence[str]) -> None:
    if name in LIKE_LLAMA:
        if name == "granite":
            _granite(found, keys)
        elif experts := keys.get("expert_count"):
            found.apply("model_type", "mixtral", "llama")
            found.config |= {"num_local_experts": experts, "num_experts_per_tok": keys["expert_used_count"]}
        for setting, part in (("attention_bias", ".attn_"), ("mlp_bias", ".ffn_")):
            found.apply(setting, any(part in tensor and tensor.endswith(".bias") for tensor in tensors), False)
    elif name.startswith("gemma"):
        _gemma(found, keys, int(name[-1]))
        if name == "gemma4":
            _gemma4(found, keys, tensors)
    elif name == "phi3":
        window = keys.get("attention.sliding_window", 0)
        found.apply("sliding_window", window if 0 < window < keys["context_length"] else None, None)
        found.config["original_max_position_embeddings"] = found.rope.get(
            "original_max_position_embeddings", keys["context_length"]
        )
    elif name == "nemotron":
        epsilon = keys["attention.layer_norm_epsilon"]
        found.apply("norm_eps", epsilon, keys.get("attention.layer_norm_rms_epsilon", 1e-5))
    elif name == "falcon":
        _require(keys, "attention.head_count_kv", 1)  # With more, the converter reorders attn_qkv.
        del found.config["head_dim"]  # which its config derives
        found.apply("layer_norm_epsilon", keys["attention.layer_norm_epsilon"], 1e-5)
    elif name == "minimax-m2":
        _require(keys, "expert_gating_func", 2)  # a sigmoid
    elif recurrent := keys.get("attention.recurrent_layers"):
        layers = keys["block_count"] - keys.get("nextn_predict_layers", 0)
        found.config["layer_types"] = ["linear_attention" if one else "full_attention" for one in recurrent[:layers]]


def _granite(found: Settings, keys: Mapping[str, Any]) -> None:
    """llama.cpp takes a scale of 0 for none."""
    _require(keys, "rope.scaling.finetuned", True)  # for Granite, whether there is RoPE at all
    heads = keys.get("attention.head_count_kv", keys["attention.head_count"])
    (heads,) = set(heads) if isinstance(heads, list) else [heads]
    found.corrected = True
    found.config |= {
        "model_type": "granite",
        "max_position_embeddings": keys["context_length"],
        "num_hidden_layers": keys["block_count"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": int(keys["feed_forward_length"]),
        "num_attention_heads": int(keys["attention.head_count"]),
        "num_key_value_heads": heads,
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "attention_multiplier": keys.get("attention.scale") or _head_width(keys) ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys["logit_scale"],
    }


def _gemma(found: Settings, keys: Mapping[str, Any], generation: int) -> None:
    layers, period = keys["block_count"], 2 if generation == 2 else 6
    if generation < 4:
        # No key holds the attention scale. llama.cpp knows the 27B models, whose scale differs, by their depth.
        large = layers == (46 if generation == 2 else 62)
        scalar = keys["embedding_length"] // keys["attention.head_count"] if large else _head_width(keys)
        found.apply("query_pre_attn_scalar", scalar, 256)

    def kinds(pattern: int | list[bool]) -> list[str]:
        sliding = pattern if isinstance(pattern, list) else [not pattern or (i + 1) % pattern for i in range(layers)]
        return ["sliding_attention" if one else "full_attention" for one in sliding]

    windowed = keys.get("attention.sliding_window", generation == 2)
    pattern = keys.get("attention.sliding_window_pattern", period) if windowed else 1
    found.apply("layer_types", kinds(pattern), kinds(period))
    cap = 30.0 if generation == 2 else None
    found.apply("final_logit_softcapping", keys.get("final_logit_softcapping", cap) or None, cap)
    if generation == 2:
        found.apply("attn_logit_softcapping", keys.get("attn_logit_softcapping", 50.0), 50.0)
        _require(keys, "rope.freq_base_swa", found.rope["rope_theta"])
    else:
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
        found.corrected |= local["rope_theta"] != 10_000 or "rope.freq_base" not in keys
        found.rope = {"full_attention": found.rope, "sliding_attention": local}


def _gemma4(found: Settings, keys: Mapping[str, Any], tensors: Sequence[str]) -> None:
    """Its layers of full attention have heads of their own width and number, and may take their keys as values."""
    local_width, layers = keys["attention.key_length_swa"], keys["block_count"]
    _require(keys, "attention.value_length_swa", local_width)
    _require(keys, "rope.dimension_count_swa", local_width)
    widths, heads = (
        value if isinstance(value, list) else [value] * layers
        for value in (keys["feed_forward_length"], keys["attention.head_count_kv"])
    )
    kinds = found.config["layer_types"]
    full, sliding = kinds.index("full_attention"), kinds.index("sliding_attention")
    found.corrected = True
    found.config |= {
        "head_dim": local_width,
        "global_head_dim": _head_width(keys),
        "num_key_value_heads": heads[sliding],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys["embedding_length_per_layer_input"],
    }
