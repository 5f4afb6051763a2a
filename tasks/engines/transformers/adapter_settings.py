"""The adapters whose files and base give back the model that was trained. It imports nothing heavy."""

from collections.abc import Mapping
from typing import Any

from lossbook.store.errors import InputError

# The tests train, save and load each of these. PSOFT is not one: it depends on the signs that an SVD happens to give.
# fmt: off
METHODS = (
    "LORA", "ADALORA", "ADAPTION_PROMPT", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA",
    "GRALORA", "HIRA", "HRA", "IA3", "LILY", "LN_TUNING", "LOHA", "LOKR", "MISS", "OFT", "OSF", "PACA", "PEANUT",
    "PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA",
    "VERA", "WAVEFT",
)
# fmt: on
VIRTUAL_TOKENS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE")
LEAVE_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
REDO_THE_BASE = ("pissa", "olora")  # They change it by an exact decomposition, which loading repeats.
# With these values, a part of the model is made anew at each load, and may differ from machine to machine.
NOT_SAVED = {"save_projection": False, "save_precomputed_indices": False, "sample_at_inference": True}
MERGE = "Score the trained model in memory, or save its merge_and_unload() and score that."


def start_of(settings: Mapping[str, Any]) -> str:
    return str(settings.get("init_lora_weights")).lower()


def check_adapter(name: str, settings: Mapping[str, Any]) -> None:
    """`settings` are those of adapter_config.json."""
    method = settings.get("peft_type")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"{name} is an adapter for {settings['task_type']}, not for a causal language model.")
    if method in VIRTUAL_TOKENS:
        raise InputError(
            f"{name} is a {method} adapter, which adds virtual tokens to every window. "
            "Only adapters that change weights, such as LoRA, can be scored."
        )
    if settings.get("alora_invocation_tokens"):
        raise InputError(
            f"{name} is an activated LoRA (alora_invocation_tokens), which looks ahead in its input for "
            "where to start. Only adapters that apply to every token can be scored."
        )
    if method not in METHODS:
        raise InputError(f"{name} has peft_type = {method}, whose files may not give the trained model. {MERGE}")
    if start_of(settings) not in (*LEAVE_THE_BASE, *REDO_THE_BASE):
        raise InputError(
            f"{name} has init_lora_weights = {settings['init_lora_weights']!r}, which changed its base before training "
            "in a way that loading cannot repeat. Save it as a plain LoRA, with save_pretrained's "
            "path_initial_model_for_weight_conversion, or save its merge_and_unload() and score that."
        )
    for setting, value in NOT_SAVED.items():
        if settings.get(setting) is value:
            raise InputError(
                f"{name} has {setting} = {str(value).lower()}, so its files do not hold all of the trained model. "
                f"{MERGE}"
            )
