"""Put a PEFT adapter on its base, resized if the adapter was trained with added tokens."""

import json
from pathlib import Path
from typing import Any

import torch

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.scorer import UnusableModelError
from lossbook.tasks.engines.transformers.accounting import refuse_random, refuse_wrapped
from lossbook.tasks.engines.transformers.adapter_settings import REDO_THE_BASE, check_adapter, start_of
from lossbook.tasks.engines.transformers.extras import TOWER, extra_kind, listed

CHECKED_AT_ONCE = 64  # added tokens


def adapter_config(checkpoint: Checkpoint) -> Any:
    import peft

    folder = Path(str(checkpoint.adapter))
    # PEFT takes a folder that lacks these for a Hub name, and goes to the network.
    if not any(folder.glob("adapter_model.*")):
        raise InputError(f"{checkpoint.name} has no adapter_model.safetensors. Save or download the adapter again.")
    settings = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    check_adapter(checkpoint.name, settings)
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    given = (name for name, value in settings.items() if value and not name.startswith("unsloth_"))  # its remarks
    if unknown := [name for name in given if not hasattr(config, name)]:
        raise UnusableModelError(
            f"{checkpoint.name} has settings that peft {peft.__version__} would ignore ({listed(unknown)}). "
            "Run: pip install --upgrade peft. If they do not change the model, remove them from adapter_config.json."
        )
    config.inference_mode = True
    return config


def adapter_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    import peft

    weights: dict[str, torch.Tensor] = peft.load_peft_weights(str(checkpoint.adapter), device="cpu")
    refuse_wrapped(checkpoint, weights)
    return weights


def is_for_whole_model(weights: dict[str, torch.Tensor]) -> bool:
    """Whether it was trained on a vision-language model, and not on its language model alone."""
    return any(".language_model." in name for name in weights)


def adapt(
    model: Any, checkpoint: Checkpoint, config: Any, weights: dict[str, torch.Tensor]
) -> tuple[torch.nn.Module, list[str]]:
    """The adapted model, and notes."""
    import peft

    if start_of(vars(config)) in REDO_THE_BASE and any(parameter.is_meta for parameter in model.parameters()):
        raise UnusableModelError(
            f"{checkpoint.name} changes its base as it loads, which cannot be done to offloaded weights. "
            "Give it more memory, or save its merge_and_unload() and score that."
        )
    before = len(model.get_input_embeddings().weight)
    rows = _rows(model, weights, config) or before
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters(recurse=False):
                parameter.data[before:] = torch.nan  # so that a row which the adapter leaves unset shows
    adapted = peft.PeftModel(model, config)
    report = adapted.load_adapter(str(checkpoint.adapter), "default", torch_device="cpu")
    refuse_random(checkpoint, "are missing", [key for key in report.missing_keys if extra_kind(key, {}) != TOWER])
    unused = [key for key in report.unexpected_keys if extra_kind(key, {}) != TOWER]
    if unexpected := [key for key in unused if not _is_copy(key, weights, unused)]:
        raise UnusableModelError(
            f"{checkpoint.name}: its base has no place for {len(unexpected)} of the adapter's weights "
            f"({listed(unexpected)}). Check base_model_name_or_path in adapter_config.json."
        )
    added = torch.arange(before, max(rows, before), device=model.device)
    with torch.no_grad():
        if len(added) and any(adapted(ids[None]).logits.isnan().any() for ids in added.split(CHECKED_AT_ONCE)):
            raise UnusableModelError(
                f"{checkpoint.name} adds {len(added)} tokens to its base, but lacks their rows of the embeddings or "
                "the output head, which would be random. Save it with save_embedding_layers=True."
            )
    return adapted, [f"Its base was resized from {before:,} to {rows:,} token ids."] if rows != before else []


def _is_copy(key: str, weights: dict[str, torch.Tensor], unused: list[str]) -> bool:
    """peft saves embeddings that were resized and trained twice, once under a name that it cannot load."""
    if key not in weights or not (".modules_to_save." in key or ".token_adapter." in key):
        return False
    return any(torch.equal(weights[key], tensor) for name, tensor in weights.items() if name not in unused)


def _rows(model: Any, weights: dict[str, torch.Tensor], config: Any) -> int | None:
    """How many token ids the base had when the adapter was saved, if that shows."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    prefixes = tuple(f"base_model.model.{name}." for name, module in model.named_modules() if module in ends)
    for name, tensor in weights.items():
        if name.startswith(prefixes) and name.endswith("lora_embedding_A"):
            return tensor.shape[1]
        if name.startswith(prefixes) and name.endswith(".weight") and ".lora_A." not in name:
            return len(tensor)
    trained = getattr(config, "trainable_token_indices", None) or []
    ids = [id_ for group in trained.values() for id_ in group] if isinstance(trained, dict) else trained
    return max(len(ends[0].weight), max(ids, default=0) + 1)
