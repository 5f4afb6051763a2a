"""Load a checkpoint from local files, and refuse one that would score as something it is not."""

import contextlib
import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.scorer import UnusableModelError, model_error
from lossbook.tasks.engines.transformers import adapters, quantizers
from lossbook.tasks.engines.transformers.accounting import account, apply_attn_factor, warning_notes
from lossbook.tasks.engines.transformers.devices import is_out_of_memory, require_device
from lossbook.tasks.engines.transformers.placement import attention_kernels, placement
from lossbook.tasks.engines.transformers.quiet import quiet

ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}


def load_model(
    checkpoint: Checkpoint, *, device: str, dtype: str, max_memory: Mapping[str, str] | None = None
) -> torch.nn.Module:
    """The model on `device`, ready to score. `max_memory` is like `{"0": "20GiB", "cpu": "64GiB"}`.

    Its attribute `load_notes` holds what the user should hear about it.
    """
    target = require_device(device)
    with _loading(checkpoint) as warnings, _in_one_thread() if target.type == "mps" else contextlib.nullcontext():
        adapter = adapters.adapter_config(checkpoint) if checkpoint.adapter else None
        weights = adapters.adapter_weights(checkpoint) if adapter else {}
        whole = adapters.is_for_whole_model(weights)
        model, notes = _load(checkpoint, target, getattr(torch, dtype), max_memory, with_tower=whole)
        if adapter:
            model, more = adapters.adapt(model, checkpoint, adapter, weights)
            notes += more
    model.load_notes = notes + warning_notes(checkpoint, warnings)
    loaded: torch.nn.Module = model.eval().requires_grad_(False)
    return loaded


@contextlib.contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[list[str]]:
    """Gives the libraries' warnings, and turns their errors into ours."""
    if checkpoint.adapter:
        quantizers.require(checkpoint, "is a PEFT adapter", {"peft": "peft"})
    if not (checkpoint.allow_pickle or checkpoint.gguf_file):
        for folder in filter(None, (checkpoint.folder, checkpoint.adapter)):
            _refuse_pickle(checkpoint, folder)
    guard = contextlib.nullcontext if checkpoint.allow_hub_kernels else quantizers.no_hub_kernels
    try:
        with quiet() as warnings, guard():
            yield warnings
    except InputError:
        raise
    except Exception as error:  # Each file format and quantizer has exceptions of its own.
        raise _explain(checkpoint, error) from error


@contextlib.contextmanager
def _in_one_thread() -> Iterator[None]:
    """transformers copies and casts weights in several threads, on which MPS crashes or hangs."""
    if ONE_THREAD in os.environ:
        yield
        return
    os.environ[ONE_THREAD] = "1"
    try:
        yield
    finally:
        del os.environ[ONE_THREAD]


def _load(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    max_memory: Mapping[str, str] | None,
    *,
    with_tower: bool,
) -> tuple[Any, list[str]]:
    options: dict[str, Any] = placement(device, max_memory) | _trust(checkpoint) | REPORTING
    options |= {"dtype": dtype, "local_files_only": True, "use_kernels": False}
    with contextlib.ExitStack() as cleanup:
        if checkpoint.gguf_file:
            return _load_gguf(checkpoint, device, options, sum(options["max_memory"].values()) if max_memory else None)
        if not checkpoint.allow_pickle:
            options["use_safetensors"] = True
        if options.get("device_map") == "sequential":
            options["offload_folder"] = tempfile.mkdtemp(prefix="lossbook-offload-")
            cleanup.callback(shutil.rmtree, options["offload_folder"], ignore_errors=True)
        config = _config(checkpoint)
        folder, notes = checkpoint.folder, apply_attn_factor(config)
        if Path(folder, "adapter_config.json").exists():  # transformers would apply it, and report on it alone
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            for file in Path(checkpoint.folder).absolute().iterdir():
                if not file.name.startswith("adapter_"):
                    Path(folder, file.name).symlink_to(file)
        model, report = _from_pretrained(_auto_class(config, with_tower=with_tower), folder, config, device, options)
        notes += account(checkpoint, model, report)
        notes += quantizers.check_dequantized(checkpoint, config, model)
        weakref.finalize(model, cleanup.pop_all().close)
    return model, notes


def _load_gguf(
    checkpoint: Checkpoint, device: torch.device, options: dict[str, Any], limit: int | None
) -> tuple[Any, list[str]]:
    from lossbook.tasks.engines.transformers.gguf.load import read_model

    read = read_model(checkpoint, options["dtype"], limit)
    model, report = _from_pretrained(read.kind, None, read.config, device, options | {"state_dict": read.state})
    read.scale_rope(model)
    return model, account(checkpoint, model, report)


def _from_pretrained(kind: Any, folder: str | None, config: Any, device: torch.device, options: dict[str, Any]) -> Any:
    def attempt(kernel: str | None) -> Any:
        return kind.from_pretrained(
            folder, config=copy.deepcopy(config), attn_implementation=kernel, experts_implementation=None, **options
        )

    *preferred, last = attention_kernels(config, device, options["dtype"])
    for kernel in preferred:
        # This architecture or device cannot use it.
        with contextlib.suppress(ValueError, ImportError, quantizers.HubKernelError):
            return attempt(kernel)
    return attempt(last)


def _trust(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"trust_remote_code": checkpoint.trust_remote_code}


def _config(checkpoint: Checkpoint) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, local_files_only=True, **_trust(checkpoint))
    masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if masked or config.is_encoder_decoder or _auto_class(config) is None:
        kind = ", ".join(config.architectures or [config.model_type])
        raise UnusableModelError(
            f"{checkpoint.name} is not a causal language model (it is {kind}), so it has no perplexity. "
            "Choose a model that predicts the next token."
        )
    quantizers.prepare(checkpoint, config)
    return config


def _auto_class(config: Any, *, with_tower: bool = False) -> Any:
    """A vision-language model that is given no image runs its language model alone."""
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if own_code or (type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (known and with_tower)):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText if known else None


def _refuse_pickle(checkpoint: Checkpoint, folder: str) -> None:
    if not any(Path(folder).glob("*.safetensors")) and any(Path(folder).glob("*model*.bin")):
        raise InputError(
            f"{checkpoint.name} has only pickled weights (.bin), which can run code when loaded. "
            "Convert them to safetensors, or pass --allow-pickle if you trust them."
        )


def _explain(checkpoint: Checkpoint, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
    if "trust_remote_code" in str(error):
        return InputError(f"{checkpoint.name} needs to run its own code. Read it, then pass --trust-remote-code.")
    if isinstance(error, quantizers.HubKernelError):
        return quantizers.needs_leave(checkpoint, cause)
    if isinstance(error, ImportError):
        remedy = f"Run: pip install {error.name.partition('.')[0]}" if error.name else "Install what it names."
    elif isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
        remedy = "Pass a smaller --dtype, or --max-memory to spread it over devices, memory and disk."
    elif "does not recognize this architecture" in str(error):
        cause, remedy = "transformers does not know its architecture", "Run: pip install --upgrade transformers"
    else:
        remedy = "If its files are damaged or incomplete, download or save them again."
    return model_error(f"{checkpoint.name} could not be loaded: {cause}. {remedy}", error)
