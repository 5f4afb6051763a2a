"""Account for a whole checkpoint: each tensor and setting is applied, named in a note, or named in a refusal."""

import inspect
import math
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.scorer import UnusableModelError
from lossbook.tasks.engines.transformers.extras import (
    TOWER,
    extra_kind,
    extras_notes,
    listed,
    text_part,
    unusual_settings,
)
from lossbook.tasks.engines.transformers.weight_files import stored_tensors

WRAPPER = re.compile(r"(?:^|\.)(module|_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\.")
KV_SCALES = re.compile(r"\.(?:k|v|q|kv|prob)_scale$")
QUANTIZED = re.compile(r"scale|zero|qweight|packed|g_idx|absmax|SCB")
# Models that always norm their queries and keys do not read the setting that says so.
SHOWN_BY = dict.fromkeys(("use_qk_norm", "qk_layernorm"), ("q_norm", "q_layernorm", "query_layernorm"))
# Warnings that a note or a refusal here says better, or that are about generating text or about the library itself.
BESIDE_THE_POINT = re.compile(
    r"LOAD REPORT|[Gg]eneration|deprecat|_token_id|token ids|Unrecognized keys|explicitly set RoPE"
    r"|Please set the `factor`|offloaded to|The given NumPy array|loss_type|[Kk]ernel"
)


def account(checkpoint: Checkpoint, model: Any, report: Mapping[str, Any]) -> list[str]:
    """Notes on what loading left out. Raises if any of it could change a loss."""
    config = text_part(model.config.to_dict())
    refuse_wrapped(checkpoint, report["unexpected_keys"])
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    refuse_random(checkpoint, "are missing", [key for key in report["missing_keys"] if extra_kind(key, {}) != TOWER])
    refuse_random(checkpoint, "have another shape than the config's", mismatched)
    unused = {key for key in report["unexpected_keys"] if not extra_kind(key, config)}
    caches, biases = set(filter(KV_SCALES.search, unused)), {key for key in unused if key.endswith(".bias")}
    zeros = {
        name for name, file in stored_tensors(checkpoint) if name in biases and not file.get_tensor(name).any()
    }  # AutoGPTQ wrote one for every layer
    _refuse_unused(checkpoint, unused - caches - zeros, quantized="quantization_config" in config)
    _refuse_unread(checkpoint, model, config)
    notes = [f"Its scales for a quantized KV cache are not used ({listed(caches)})."] if caches else []
    notes += [f"Its config leaves out biases that are all zero ({listed(zeros)})."] if zeros else []
    # Those of other checkpoints are noted from their headers, without loading.
    pickled = next(stored_tensors(checkpoint), None) is None and not checkpoint.gguf_file
    return notes + (extras_notes(report["unexpected_keys"], config) if pickled else [])


def apply_attn_factor(config: Any) -> list[str]:
    """YaRN's own code multiplies its attention scale by `attn_factor`. transformers takes only the whole product."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    whole = any(rope.get(name) for name in ("attention_factor", "mscale", "mscale_all_dim"))
    if rope.get("rope_type") != "yarn" or rope.get("attn_factor") in (None, 1) or whole:
        return []
    rope["attention_factor"] = rope.pop("attn_factor") * (1 + 0.1 * math.log(max(rope["factor"], 1)))
    return ["YaRN's attn_factor in its config is applied. transformers alone ignores it, and gives another loss."]


def warning_notes(checkpoint: Checkpoint, warnings: Iterable[str]) -> list[str]:
    said = (" ".join(text.replace(checkpoint.folder, "the checkpoint").split()) for text in warnings)
    return [f"Loading it gave a warning: {text}" for text in dict.fromkeys(said) if not BESIDE_THE_POINT.search(text)]


def refuse_wrapped(checkpoint: Checkpoint, keys: Iterable[str]) -> None:
    if found := next(filter(None, map(WRAPPER.search, sorted(keys))), None):
        raise UnusableModelError(
            f"{checkpoint.name} was saved from inside a wrapper, such as torch.compile or DistributedDataParallel, so "
            f"its weights' names have '{found[1]}.' in them ({found.string}). Take that out of the names, or save "
            "accelerator.unwrap_model(model, keep_torch_compile=False)."
        )


def refuse_random(checkpoint: Checkpoint, fault: str, keys: list[str]) -> None:
    """transformers fills such weights with random numbers and only logs it."""
    if keys:
        remedy = (
            "Its tensors do not fit its keys. Convert it again, or score the checkpoint that it came from."
            if checkpoint.gguf_file
            else "Check that it is a whole causal language model and that config.json belongs to it."
        )
        raise UnusableModelError(
            f"{checkpoint.name}: {len(keys)} weights {fault} ({listed(keys)}), and would be random. {remedy}"
        )


def _refuse_unused(checkpoint: Checkpoint, keys: set[str], *, quantized: bool) -> None:
    if not keys:
        return
    if any(map(QUANTIZED.search, keys)):
        lack = "does not cover them" if quantized else "is missing"
        remedy = f"They belong to quantized weights, and the quantization_config in config.json {lack}. Restore it."
    elif all(key.endswith(".bias") for key in keys):
        remedy = "Declare the biases in config.json (such as attention_bias or mlp_bias), or correct its model_type."
    else:
        remedy = "Check model_type and num_hidden_layers in config.json. If the tensors are spare, remove them."
    raise UnusableModelError(
        f"{checkpoint.name} has {len(keys)} tensors that its config has no place for ({listed(keys)}), so it would be "
        f"scored as another model. {remedy}"
    )


def _refuse_unread(checkpoint: Checkpoint, model: Any, config: Mapping[str, Any]) -> None:
    """A config keeps any setting that it is given. One that the model's code never names is not applied."""
    settings = unusual_settings(config)
    if not settings:
        return
    parts = (model.config, model.config.get_text_config(), *model.modules())
    modules = {kind.__module__ for kind in {type(part) for part in parts} for kind in kind.__mro__}
    own = (name for name in modules if name.startswith(("transformers.models.", "transformers_modules.")))
    source = "".join(inspect.getsource(sys.modules[name]) for name in own).replace("rope_scaling", "rope_parameters")
    words = set(re.findall(r"""(?<=[."'])\w+|\w+(?= ?[:=])""", source))  # names, and not the words of comments
    unnamed = (name for name in settings if words.isdisjoint([name, *SHOWN_BY.get(name, ())]))
    if unread := [f"{name} = {settings[name]!r:.60}" for name in unnamed]:
        raise UnusableModelError(
            f"config.json of {checkpoint.name} has settings that {type(model).__name__} does not apply "
            f"({listed(unread)}), so it would be scored as another model. Correct its model_type, pass "
            "--trust-remote-code if it has code of its own, or remove the settings if they are left over."
        )
