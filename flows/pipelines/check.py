"""`check`: whether the fast paths give the plain path's result on this machine. It is never cached."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from lossbook.flows.inputs import text_of
from lossbook.flows.options.declare import checked
from lossbook.flows.options.groups import CheckOptions, Spec
from lossbook.flows.pipelines.scores import placement_of
from lossbook.store.errors import InputError
from lossbook.tasks.engines.check_report import Check
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engines.transformers import dtype_for
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles, locate_model, locate_tokenizer

CPU_LENGTH, GPU_LENGTH = 256, 2048
RANDOM_IDS = 100  # low ones, because they exist in every vocabulary


def check_model(spec: Spec | ModelFiles, **given: Any) -> Check:
    options = checked(given, CheckOptions)
    placement, model = placement_of(options), _model(spec, options)
    dtype, length = dtype_for(model, placement, options.get("dtype")), options.get("length")
    if length and model.context and length > model.context:
        raise InputError(f"--length {length} is above the context of {model.name}, {model.context}. Give less.")
    model.require_window(length or 0)
    tokenizer = _tokenizer(options) or model.tokenizer

    from lossbook.tasks.engines.transformers.check import check_paths, sample_windows

    loaded.models.get().make_room(model)
    module = loaded.module(model, dtype, placement)
    on_cpu = all(parameter.device.type in ("cpu", "meta") for parameter in module.parameters())
    length = length or min(filter(None, (CPU_LENGTH if on_cpu else GPU_LENGTH, model.context, model.unread_window)))
    windows = sample_windows(_ids(tokenizer, 4 * length), length)
    with loaded.precision_for(model):
        owned = model.digest not in loaded.in_memory
        return check_paths(module, windows, name=model.name, owned=owned, batch_tokens=placement.batch_tokens)


def _model(spec: Spec | ModelFiles, options: CheckOptions) -> ModelFiles:
    if isinstance(spec, ModelFiles):
        return spec
    trust, pickle = bool(options.get("trust_remote_code")), bool(options.get("allow_pickle"))
    model = locate_model(text_of(spec), base=Path.cwd(), trust_remote_code=trust, allow_pickle=pickle)
    return replace(model, allow_hub_kernels=bool(options.get("allow_hub_kernels")))


def _tokenizer(options: CheckOptions) -> TokenizerFiles | None:
    spec: Any = options.get("tokenizer")
    if spec is None or isinstance(spec, TokenizerFiles):
        return spec
    return locate_tokenizer(text_of(spec), base=Path.cwd(), trust_remote_code=bool(options.get("trust_remote_code")))


def _ids(tokenizer: TokenizerFiles | None, count: int) -> list[int]:
    """Of Python's own manual, since real text gives logits of real sizes. Without a tokenizer they are random."""
    if tokenizer is None:
        return random.Random(0).choices(range(RANDOM_IDS), k=count)
    from pydoc_data.topics import topics

    text = "\n\n".join(text for _, text in sorted(topics.items()))
    ids: list[int] = loaded.encoder(tokenizer).encode_documents([text[: 6 * count]])[0].ids.tolist()
    return ids
