"""Models and tokenizers that the caller already has in memory, as inputs of a run."""

import contextlib
import json
import secrets
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.tasks.models import loaded
from lossbook.tasks.models.architectures import architecture_of, context_of, scaled_context_of
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles, locate_tokenizer
from lossbook.tasks.models.precision import autocast_dtypes, matmul_precision
from lossbook.tasks.models.state import module_state, tokenizer_state

LOCATION = "memory"
SHARDED = ("ds_id", "_fsdp_flattened", "device_mesh")  # attributes of weights under ZeRO-3, FSDP 1, and as DTensors

_users: dict[str, list[Any]] = {}  # by digest: the object of each call that is open, in any thread
_registering = threading.Lock()


@contextlib.contextmanager
def model_in_memory(model: Any, version: str | None) -> Iterator[ModelFiles]:
    """No hash sees a model's hooks or patched methods, so it can hit only with a `version` that vouches for them."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise InputError(f"A {type(model).__name__} is not a model. Give a Hub id, a folder, or a torch module.")
    refuse_sharded(model)
    settings: Any = getattr(model, "config", None)
    config = json.loads(settings.to_json_string()) if hasattr(settings, "to_json_string") else {}
    parameters = list(model.parameters())
    autocast = autocast_dtypes({tensor.device.type for tensor in parameters})
    identity: object = secrets.token_hex(32)
    if version:
        identity = [module_state(model), json.dumps(config, sort_keys=True), autocast, matmul_precision(), version]
    own = next((tensor.dtype for tensor in parameters if tensor.is_floating_point()), torch.float32)
    dtype = min(autocast.values(), default=own)
    files = ModelFiles(
        digest=digest_of([LOCATION, identity]),
        name=f"{getattr(model, 'name_or_path', None) or type(model).__name__} (in memory)",
        location=LOCATION,
        folder=Path(),
        context=scaled_context_of(config),
        declared_context=context_of(config),
        checkpoint_dtype=str(dtype).removeprefix("torch."),
        architecture=architecture_of(config),
        size=sum(tensor.numel() * tensor.element_size() for tensor in parameters),
        parameters=sum(tensor.numel() for tensor in parameters),
    )
    with _registered(files, model):
        yield files


def refuse_sharded(model: Any) -> None:
    """Its forward pass would wait for the other processes, or run on a part of each weight."""
    if any(hasattr(one, mark) for one in model.parameters() for mark in SHARDED) or any(
        "_is_fsdp_managed_module" in vars(one) for one in model.modules()
    ):
        raise InputError(
            "The model's weights are sharded over processes (FSDP, DeepSpeed ZeRO-3 or tensor parallelism), so no one "
            "process can score it. Score its saved checkpoints with `lossbook eval`."
        )


@contextlib.contextmanager
def tokenizer_in_memory(tokenizer: Any) -> Iterator[TokenizerFiles]:
    """One with code of the caller's own is keyed by chance. It tokenizes anew, and the same ids then hit as ever."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"A {type(tokenizer).__name__} is not a tokenizer. Give a Hub id, a folder, or a tokenizer.")
    identity: object = secrets.token_hex(32)
    if state := tokenizer_state(tokenizer):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)  # for what Python cannot see, such as a SentencePiece model
            identity = [locate_tokenizer(folder, base=Path(folder), trust_remote_code=True).digest, state]
    name = f"{getattr(tokenizer, 'name_or_path', None) or type(tokenizer).__name__} (in memory)"
    files = TokenizerFiles(digest=digest_of([LOCATION, identity]), name=name, folder=Path())
    with _registered(files, tokenizer):
        yield files


@contextlib.contextmanager
def _registered(files: ModelFiles | TokenizerFiles, thing: Any) -> Iterator[None]:
    with _registering:
        if loaded.in_memory.setdefault(files.digest, thing) is not thing and isinstance(files, ModelFiles):
            raise InputError(
                "Two models in memory have the same weights and the same version, so they would share one result. "
                "Give version= a list, with a different string for each model."
            )
        (users := _users.setdefault(files.digest, [])).append(thing)
    try:
        yield
    finally:
        with _registering:
            users.remove(thing)
            loaded.forget(files.digest, successor=users[0] if users else None)
            if not users:
                del _users[files.digest]
