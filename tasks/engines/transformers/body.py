"""Run any causal language model as far as its output head, or through it.

The model's own `forward` does the work and is stopped by a hook as it calls the head. So projections, adapters and
the user's hooks all apply, and no architecture needs code here.
"""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from lossbook.tasks.engines.transformers import attention
from lossbook.tasks.engines.transformers.batches import Batch, Limits
from lossbook.tasks.engines.transformers.devices import upload, without_cudnn_attention
from lossbook.tasks.engines.transformers.float32_logits import Float32Logits, logits_of
from lossbook.tasks.engines.transformers.other_attention import attention_as


class _ReachedHead(BaseException):
    """Not an Exception, so that no handler in a model's code swallows it."""


class Body:
    def __init__(self, model: Any, *, plain: bool = False) -> None:
        self.model, self._plain = model, plain
        self._hooking = threading.Lock()
        self.stand_in: str | None = None  # an attention that runs in place of the model's own, during each call
        config: Any = getattr(model, "config", None)
        self.config = config.get_text_config() if hasattr(config, "get_text_config") else config
        self.limits = Limits.of(self.config)
        self.output: torch.nn.Module | None = _part(model, "get_output_embeddings")
        self._float32 = Float32Logits(model, self.output)
        self._compiled = any(
            part._compiled_call_impl or hasattr(part.forward, "_torchdynamo_orig_callable") for part in model.modules()
        )
        embedding = _part(model, "get_input_embeddings")
        self.device = _device(embedding or model)
        self.embeddings: int | None = getattr(embedding, "num_embeddings", None)
        accepted = inspect.signature(model.forward).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        self._options = {"use_cache": False} if open_ended or "use_cache" in accepted else {}

    @property
    def kernel(self) -> str:
        """transformers' name for the attention in use."""
        return self.stand_in or str(getattr(self.config, "_attn_implementation", None))

    def count_parameters(self) -> int:
        """A quantized tensor may hold several weights in each element, so then the config is counted."""
        model = self.model
        if getattr(model, "is_quantized", False):
            plain = model.get_base_model() if hasattr(model, "get_base_model") else model
            with suppress(Exception), torch.device("meta"):
                model = type(plain)(copy.deepcopy(plain.config))
        return sum(parameter.numel() for parameter in model.parameters())

    def hidden(self, batch: Batch) -> torch.Tensor:
        """What the head would read at the scored positions: `[scored, width]`."""
        assert self.output is not None
        seen: list[torch.Tensor] = []
        caller = threading.get_ident()

        def stop(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            if threading.get_ident() == caller:  # Other worker threads run this model too.
                seen.append(inputs[0])
                raise _ReachedHead

        self._reset_rope(batch)
        with self._hooking:
            hook = self.output.register_forward_pre_hook(stop)
        with hook, suppress(_ReachedHead):
            self._forward(batch)
        return _pick(seen.pop(), batch)

    def logits(self, batch: Batch) -> torch.Tensor:
        """The model's own logits at the scored positions: `[scored, ids]`."""
        self._reset_rope(batch)
        return _pick(self._float32(lambda: self._forward(batch), self.device), batch)

    def loss(self, ids: torch.Tensor, labels: torch.Tensor) -> float:
        """What the model itself makes of `labels=`."""
        ids, labels = ids.to(self.device), labels.to(self.device)
        with torch.no_grad(), _evaluating(self.model), self._attention():
            return float(self._float32(lambda: self.model(input_ids=ids, labels=labels), self.device).loss)

    def _forward(self, batch: Batch) -> torch.Tensor:
        ids = upload(batch.ids, self.device)
        if not batch.packed:
            return self._call(ids)
        # An installed FlashAttention cannot be told where a shared prefix is.
        replaced = any(batch.shared) and self.kernel != attention.NAME
        with (
            attention_as(self.model, attention.NAME) if replaced else nullcontext(),
            attention.packed(batch, self.device, self.kernel) as options,
        ):
            return self._call(ids, **options)

    def _call(self, ids: torch.Tensor, **options: Any) -> torch.Tensor:
        kernels = without_cudnn_attention() if self.device.type == "cuda" and not self._plain else nullcontext()
        # Compiled code does not notice a new hook, and would be compiled again for each shape.
        eager = torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()
        with eager, torch.no_grad(), _evaluating(self.model), kernels, self._attention():
            return logits_of(self.model(ids, **self._options, **options))

    def _attention(self) -> AbstractContextManager[None]:
        return attention_as(self.model, self.stand_in) if self.stand_in else nullcontext()

    def _reset_rope(self, batch: Batch) -> None:
        """Dynamic RoPE keeps the frequencies of the longest input so far, until it sees a short one."""
        if self.limits.dynamic_rope and max(batch.lengths) >= self.limits.dynamic_rope:
            self._call(torch.zeros((1, 1), dtype=torch.int64, device=self.device))


def _pick(outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
    if outputs.shape[:-1] != batch.ids.shape:
        raise ValueError(f"it gave outputs of shape {tuple(outputs.shape)} for ids of shape {batch.ids.shape}")
    flat = outputs.flatten(0, 1)
    first, last = int(batch.picks[0]), int(batch.picks[-1])
    if np.array_equal(batch.picks, np.arange(first, last + 1)):
        return flat[first : last + 1]
    return flat.index_select(0, upload(batch.picks, flat.device))


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Module by module, because a model in training may hold some of its parts in evaluation mode."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _part(model: Any, getter: str) -> torch.nn.Module | None:
    with suppress(AttributeError, NotImplementedError):
        part: torch.nn.Module | None = getattr(model, getter)()
        return part
    return None


def _device(module: torch.nn.Module) -> torch.device:
    """Offloaded weights are on the meta device until accelerate's hook fetches them; it moves the inputs too."""
    devices = (parameter.device for parameter in module.parameters())
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))
