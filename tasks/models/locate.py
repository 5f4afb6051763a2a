"""From what the user typed to a model's files and their digest, without loading it.

The checks run from cheap to expensive: the config, then the tokenizer, then the weights. So a model that will be
refused is refused before its weights are fetched or hashed.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.tasks.engines.transformers.adapter_settings import check_adapter
from lossbook.tasks.engines.transformers.extras import extras_notes, text_part, unread_window, unusual_settings
from lossbook.tasks.models.architectures import (
    architecture_of,
    check_causal,
    context_of,
    is_built_in,
    scaled_context_of,
)
from lossbook.tasks.models.gguf_header import read_parts
from lossbook.tasks.models.own_code import code_files, needs_trust
from lossbook.tasks.models.places import IncompleteCheckpointError, Place, open_place
from lossbook.tasks.models.quantization import quantization_of
from lossbook.tasks.models.tokenizer_files import TokenizerFiles, find_tokenizer
from lossbook.tasks.models.training import Training, training_of
from lossbook.tasks.models.weights import ADAPTER_WEIGHTS, MODEL_WEIGHTS, find_weights, refuse_shards

__all__ = ["IncompleteCheckpointError", "ModelFiles", "TokenizerFiles", "locate_model", "locate_tokenizer"]

ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", "quantize_config.json", "quant_config.json")


@dataclass(frozen=True, kw_only=True)
class ModelFiles(Outside):
    """The digest covers what loads: weights, config, own code, an adapter and its base. Never a name or a path."""

    kind: str = "model"
    name: str
    location: str  # "hf:NAME@COMMIT", or the path; `locate_model` takes it back
    folder: Path  # the base model's, for an adapter
    gguf_file: str | None = None
    adapter: Path | None = None
    base: "ModelFiles | None" = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    allow_hub_kernels: bool = False
    tokenizer: TokenizerFiles | None = None
    context: int | None = None  # the longest window that it can read
    declared_context: int | None = None  # before RoPE scaling, where that reaches further
    unread_window: int | None = None  # a sliding window that it names, and that its architecture does not have
    checkpoint_dtype: str | None = None
    architecture: str | None = None
    quantization: str | None = None
    size: int = 0  # bytes of weights on disk
    parameters: int | None = None
    bits_per_weight: float | None = None  # where `size` holds much beside the weights
    accounted: bool = True  # False if loading applies a setting that transformers ignores, which its keys then say
    libraries: tuple[str, ...] = ()  # distributions, beside transformers, whose versions define its result
    notes: tuple[str, ...] = ()
    training: Training = field(default_factory=Training)

    def require_window(self, length: int) -> None:
        if self.unread_window and length > self.unread_window:
            raise InputError(
                f"{self.name} has sliding_window = {self.unread_window}, which {self.architecture} does not apply, so "
                f"at the length {length} it would be scored as another model. Give --length {self.unread_window} or "
                "less, correct its architecture, or remove the setting if it is left over."
            )


def locate_model(spec: str, *, base: Path, trust_remote_code: bool = False, allow_pickle: bool = False) -> ModelFiles:
    """Find a Hub id (`name@revision`), a folder, a GGUF file or a PEFT adapter. Paths are relative to `base`."""
    with open_place(spec, base) as place:
        if ADAPTER_CONFIG not in place.files:
            return replace(_whole_model(place, trust_remote_code, allow_pickle), training=training_of(place))
        check_adapter(place.name, place.settings(ADAPTER_CONFIG))
        with open_place(_base_of(place, base), base) as beneath:
            if ADAPTER_CONFIG in beneath.files and not _is_whole(place):
                raise InputError(f"The base of the adapter {place.name} is an adapter too. Merge that one first.")
            return _adapted(place, _whole_model(beneath, trust_remote_code, allow_pickle))


def locate_tokenizer(spec: str, *, base: Path, trust_remote_code: bool = False) -> TokenizerFiles:
    """Find the tokenizer of what `locate_model` takes, or one saved alone. Only for a GGUF are weights fetched."""
    with open_place(spec, base) as place:
        tokenizer = find_tokenizer(place, trust_remote_code=trust_remote_code)
        if tokenizer is None and ADAPTER_CONFIG in place.files:
            with open_place(_base_of(place, base), base) as beneath:
                tokenizer = find_tokenizer(beneath, trust_remote_code=trust_remote_code)
        if tokenizer is None:
            raise InputError(f"{place.name} has no tokenizer files, such as tokenizer.json. Name a model that has.")
        return tokenizer


def _whole_model(place: Place, trust_remote_code: bool, allow_pickle: bool) -> ModelFiles:
    if place.gguf_file:
        return _gguf_model(place, place.gguf_file)
    if "config.json" not in place.files:
        if place.repo and place.repo.online:
            raise InputError(f"{place.name} has no config.json, so it is not a transformers model.")
        refuse_shards(place)
        raise IncompleteCheckpointError.of(place.name, "it has no config.json")
    config = place.settings("config.json")
    check_causal(place.name, config)
    described_by = [file for file in CONFIGS if file in place.files] + _own_code(place, config, trust_remote_code)
    tokenizer = find_tokenizer(place, trust_remote_code=trust_remote_code)
    quantization = quantization_of(config)
    names = (str(config["transformers_weights"]),) if config.get("transformers_weights") else MODEL_WEIGHTS
    weights = find_weights(place, names, allow_pickle=allow_pickle, bits=quantization.bits)
    dtype = config.get("dtype") or config.get("torch_dtype")
    notes = extras_notes(weights.tensors, text_part(config))
    own_code = isinstance(config.get("auto_map"), dict) and "AutoModelForCausalLM" in config["auto_map"]
    if own_code and not trust_remote_code:
        notes.append(f"It runs as transformers' {config['model_type']}. Its own code runs with --trust-remote-code.")
    return ModelFiles(
        digest=digest_of({"weights": weights.digests, "files": {file: place.digest(file) for file in described_by}}),
        name=place.name,
        location=place.location,
        folder=place.folder,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        tokenizer=tokenizer,
        context=scaled_context_of(config),
        declared_context=context_of(config),
        unread_window=unread_window(text_part(config)),
        checkpoint_dtype=dtype if isinstance(dtype, str) else weights.dtype,
        architecture=architecture_of(config),
        quantization=quantization.method,
        size=weights.size,
        parameters=weights.parameters,
        accounted="attn_factor" not in unusual_settings(text_part(config)),
        libraries=quantization.libraries,
        notes=(*place.notes, *(f"{place.name}: {note}" for note in notes)),
    )


def _own_code(place: Place, config: dict[str, Any], trust_remote_code: bool) -> list[str]:
    """Where transformers has the architecture built in, the model's own code runs, and counts, only when trusted."""
    auto_map = config.get("auto_map")
    if not isinstance(auto_map, dict):
        return []
    if trust_remote_code:
        return code_files(place, [auto_map.get("AutoConfig"), auto_map.get("AutoModelForCausalLM")])
    if not is_built_in(config):
        raise needs_trust(place.name)
    return []


def _gguf_model(place: Place, file: str) -> ModelFiles:
    from lossbook.tasks.engines.transformers.gguf.settings import Settings, UnsupportedError, settings_of

    header, digests, size = read_parts(place, file)
    if not header.causal:
        raise InputError(f"{place.name} is not a causal language model (it is a {header.architecture}).")
    try:
        found = settings_of(header.settings, header.tensors)
    except UnsupportedError:  # transformers refuses it as it loads. llama.cpp may run it.
        found = Settings(corrected=True)
    return ModelFiles(
        digest=digest_of({"gguf": digests if digests[1:] else digests[0]}),
        name=place.name,
        location=place.location,
        folder=place.folder,
        gguf_file=file,
        tokenizer=find_tokenizer(place, trust_remote_code=False),
        context=scaled_context_of({"max_position_embeddings": header.context, "rope_parameters": found.rope}),
        declared_context=header.context,
        unread_window=found.unread_window,
        checkpoint_dtype={"F32": "float32", "F16": "float16", "BF16": "bfloat16"}.get(header.weight_type),
        architecture=header.architecture,
        quantization=f"gguf {header.weight_type}",
        size=size,
        parameters=header.parameters,
        bits_per_weight=header.bits_per_weight,
        accounted=not found.corrected,
        libraries=("gguf",),
        notes=(*place.notes, *(f"{place.name}: {note}" for note in found.notes)),
    )


def _is_whole(place: Place) -> bool:
    return "config.json" in place.files and any(name in place.files for name in MODEL_WEIGHTS)


def _base_of(adapter: Place, base: Path) -> str:
    """The spec of the base model that an adapter names."""
    settings = adapter.settings(ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    folders = (base, adapter.folder, adapter.folder.parent)
    if _is_whole(adapter):
        if adapter.repo and name in (".", adapter.repo.name):
            return adapter.location
        if name and any((folder / str(name)).resolve() == adapter.folder.resolve() for folder in folders):
            return str(adapter.folder)
        raise InputError(
            f"{adapter.name} holds both a whole model and an adapter for another base ({name}). If the adapter is "
            "merged into those weights, move the files adapter_* out of the folder. If it is not, set "
            f'base_model_name_or_path to "." in {ADAPTER_CONFIG}.'
        )
    if not isinstance(name, str) or not name:
        raise InputError(f"The adapter {adapter.name} names no base. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
    for folder in folders:
        if (folder / name).exists():
            return str(folder / name)
    if name.startswith(("/", ".")):
        raise InputError(
            f"The base of the adapter {adapter.name} is not at {name}. Set base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    return f"{name}@{revision}" if revision else name


def _adapted(place: Place, model: ModelFiles) -> ModelFiles:
    settings = place.settings(ADAPTER_CONFIG)
    tokenizer = find_tokenizer(place, trust_remote_code=model.trust_remote_code)
    weights = find_weights(place, ADAPTER_WEIGHTS, allow_pickle=model.allow_pickle)
    method = str(settings.get("peft_type", "adapter")).lower()
    return replace(
        model,
        digest=digest_of({"base": model.digest, "weights": weights.digests, "config": place.digest(ADAPTER_CONFIG)}),
        name=place.name,
        location=place.location,
        adapter=place.folder,
        base=model,
        training=training_of(place),
        tokenizer=tokenizer or model.tokenizer,
        quantization=f"{model.quantization} + {method}" if model.quantization else method,
        size=model.size + weights.size,
        parameters=model.parameters and weights.parameters and model.parameters + weights.parameters,
        libraries=(*model.libraries, "peft"),
        notes=(*place.notes, *model.notes),
    )
