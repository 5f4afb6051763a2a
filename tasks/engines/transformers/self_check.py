"""Check each shortcut against the model's own forward pass, on a few short windows, before relying on it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from lossbook.tasks.engines.logits import FLOOR
from lossbook.tasks.engines.scorer import Window, model_error
from lossbook.tasks.engines.transformers.batches import Batch
from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.devices import empty_cache, is_out_of_memory
from lossbook.tasks.engines.transformers.head import Head

LENGTH = 8
SHARED = 4  # The first two windows start with this many equal ids.
PROBED = 10  # positions that are probed for causality. Up to 8, a device may use another kernel than for real text.
PROBES_AT_ONCE = 3
SAMPLED_IDS = 2048  # Once the head is known, so many of its logits show a change in what it reads as well as all do.

# The error allowed, as a share of the values' spread. Rounding stays well below it, and a wrong formula far above.
TOLERANCES = {torch.float64: 2e-4, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class SelfCheck:
    """The untouched model's answers, and checks against them."""

    def __init__(self, body: Body, name: str) -> None:
        self.body = body
        # Low ids, because they exist in every vocabulary.
        ids = np.random.default_rng(0).integers(0, min(body.embeddings or 2, 1000), (2, LENGTH + 1))
        ids[1, :SHARED] = ids[0, :SHARED]
        ids[1, SHARED] = (ids[0, SHARED] + 1) % (body.embeddings or 2)
        self.windows = [Window(row, np.arange(LENGTH + 1) > 0) for row in ids]
        self.batch = Batch.of(self.windows)
        self._heard: list[torch.Tensor] = []
        self._sampled_head: Head | None = None
        try:
            with ExitStack() as hooks:
                if body.output is not None:
                    hooks.enter_context(body.output.register_forward_pre_hook(lambda _, x: self._heard.extend(x[:1])))
                self.logits = body.logits(self.batch)
        except Exception as error:
            remedy = "Check that it is a causal language model that runs on this device in this dtype."
            if is_out_of_memory(error):
                remedy = "Pass a --max-memory that leaves more room beside the weights."
            elif getattr(body.model, "is_quantized", False) and "BFloat16" in str(error):
                remedy = "Its quantizer unpacks weights to bfloat16, so pass --dtype bfloat16."
            raise model_error(
                f"{name} failed on a short test input ({type(error).__name__}: {error}). {remedy}", error
            ) from error
        self._expected = self.logits  # of `_run`
        floats = (parameter.dtype for parameter in body.model.parameters() if parameter.dtype in TOLERANCES)
        self.dtype = max(floats, key=TOLERANCES.__getitem__, default=self.logits.dtype)
        if torch.is_autocast_enabled(body.device.type) and self.dtype == torch.float32:
            self.dtype = torch.get_autocast_dtype(body.device.type)
        self.tolerance = TOLERANCES.get(self.dtype, TOLERANCES[torch.bfloat16])

    @property
    def hidden(self) -> torch.Tensor:
        """What the output head read."""
        return self._heard[0].flatten(0, 1)

    @cached_property
    def rounds_logits(self) -> bool:
        """Whether they pass through 16 bits all the same, as in a quantized head with a kernel of its own."""
        logits = self.logits[self.logits.isfinite()]
        if self.dtype.itemsize > 2 or logits.unique().numel() < 8:
            return False
        return torch.equal(logits.to(self.dtype).to(logits.dtype), logits)

    def agrees(
        self,
        ours: torch.Tensor,
        theirs: torch.Tensor,
        tolerance: float | None = None,
        rounding: torch.dtype | None = None,
    ) -> bool:
        """Beside the tolerance, the logits may differ as if they had been rounded to the dtype `rounding`."""
        if ours.shape != theirs.shape:
            return False
        ours, theirs = (x.to(theirs.device).float() for x in (ours, theirs))
        # Masked ids and overflows must match, but have no size to compare.
        ours, theirs = (x.where(x.abs() < -FLOOR / 2, 0) for x in (ours, theirs))
        # A softmax ignores an offset, so a large one (Pythia's is 1,000) must not loosen the test.
        error, spread = ((x - x.mean(-1, keepdim=True)).norm() for x in (ours - theirs, theirs))
        slack = 4 * torch.finfo(rounding or (self.dtype if self.rounds_logits else torch.float32)).eps * theirs.norm()
        return bool(error <= (tolerance or self.tolerance) * spread + slack)

    def sees_ahead(self, tolerance: float | None = None) -> bool:
        """At any position, since a kernel's mask may be right between groups of tokens and wrong within them."""
        length = min(PROBED, getattr(self.body.config, "max_position_embeddings", None) or PROBED)
        count = min(self.body.embeddings or 2, 1000)
        first = np.random.default_rng(1).integers(0, count, length + 1)
        scored = np.arange(length + 1) > 0
        for start in range(1, length, PROBES_AT_ONCE):
            shared = range(start, min(start + PROBES_AT_ONCE, length))
            rows = [first, *(np.concatenate([first[:same], (first[same:] + 1) % count]) for same in shared)]
            logits = self._run(Batch.of([Window(row, scored) for row in rows]))
            original, *changed = logits.unflatten(0, (len(rows), length))
            for same, row in zip(shared, changed, strict=True):
                parts = (slice(same), slice(same - 1, same))  # the last alone too, so that the others do not dilute it
                if not all(self.agrees(row[part], original[part], tolerance, self.dtype) for part in parts):
                    return True
        return False

    def holds(self, *, packed: bool = False, alone: bool = False) -> bool:
        """Whether the logits are still the same: in a batch of mixed lengths, or `alone` in the first batch again."""
        if alone:
            return self._gives(self.batch, self._expected)
        batch = Batch.of([self._short, self.windows[1], self._short], packed=packed)
        return self._gives(batch, torch.cat([self._expected[:3], self._expected[LENGTH:], self._expected[:3]]))

    def keeps_apart(self) -> bool:
        """In 16 bits a small leak between packed windows hides in the rounding. Between runs of one shape it cannot."""
        if self.dtype in (torch.float32, torch.float64):
            return True
        first, second = (Batch.of([window, self.windows[1]], packed=True) for window in self.windows)
        return succeeds(lambda: self._is_same(self._run(first)[LENGTH:], self._run(second)[LENGTH:]))

    def shares_prefixes(self) -> bool:
        """Whether a packed window can take its first tokens from another, and go on anywhere further down the row.

        As in `holds`, some tokens of the first batch are left out, so that a scale taken over a whole batch moves.
        """
        batch = Batch.of([self._short, *[self.windows[1]] * 3], packed=True, shared=(0, 0, SHARED, SHARED))
        expected = torch.cat([self._expected[:3], self._expected[LENGTH:].repeat(3, 1)])

        def is_right() -> bool:
            logits = self._run(batch)
            near, far = logits[-2 * LENGTH :].unflatten(0, (2, LENGTH))[:, SHARED:]
            return self.agrees(logits, expected) and self._is_same(near, far)

        return succeeds(is_right)

    @property
    def _short(self) -> Window:
        return Window(self.windows[0].ids[:4], self.windows[0].scored[:4])

    def _run(self, batch: Batch) -> torch.Tensor:
        if self._sampled_head is None:
            return self.body.logits(batch)
        return self._sampled_head.logits(self.body.hidden(batch)).whole()

    def _gives(self, batch: Batch, expected: torch.Tensor) -> bool:
        return succeeds(lambda: self.agrees(self._run(batch), expected))

    def _is_same(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        """For results of the same kernels at the same shape, which round alike even in 16 bits."""
        return self.agrees(ours, theirs, 2e-3, torch.float32)

    def find_head(self) -> Head | None:
        """The head, if the model's logits are a linear map of what it reads, perhaps scaled and capped.

        Later checks then go through it, as scoring does.
        """
        found: list[Head] = []
        if not succeeds(lambda: self._check_head(found)):
            return None
        (head,) = found
        ids = slice(None, None, max(1, len(head.weight) // SAMPLED_IDS))
        bias = None if head.bias is None else head.bias[ids].contiguous()
        self._sampled_head = replace(head, weight=head.weight[ids].contiguous(), bias=bias)
        self._expected = self.logits[:, ids]
        return head

    def _check_head(self, found: list[Head]) -> bool:
        output = self.body.output
        # A hook may do anything on some other input, so no probe can vouch for it.
        if not isinstance(output, torch.nn.Linear) or output._forward_hooks or self.body.model._forward_hooks:
            return False
        # Rounding in 16 bits could hide from the comparison below that the head quantizes its input or weight.
        if hasattr(output, "quantization_scheme"):
            return False
        weight, bias = _tensor(output, "weight"), _tensor(output, "bias")
        if weight is None or weight.dtype not in TOLERANCES or len(self._heard) != 1:
            return False
        head = self._measure(output, weight, bias)
        if head is None:
            return False
        found.append(head)
        ours = head.logits(self.hidden).whole()
        # Stricter than elsewhere, since both sides read the same hidden states.
        return self.agrees(ours, self.logits, TOLERANCES[torch.float32])

    def _measure(self, output: torch.nn.Module, weight: torch.Tensor, bias: torch.Tensor | None) -> Head | None:
        """Replace the head's output by values from tiny to huge, and read scale and cap off what the model returns."""
        sizes = torch.tensor(
            [2.0**-20, 2.0**30, *(sign * 2.0**power for power in range(LENGTH + 3) for sign in (1, -1))]
        )
        ramp = sizes[torch.arange(len(weight)) % len(sizes)]
        window = Window(self.windows[0].ids[:3], self.windows[0].scored[:3])
        with output.register_forward_hook(lambda _, __, out: ramp.to(out.device).expand(out.shape).clone()):
            answer = self.body.logits(Batch.of([window])).float().cpu()
        scale, ceiling = float(answer[0, 0] / ramp[0]), float(answer[0, 1])
        head = Head(weight, bias, scale, ceiling if ceiling < scale * float(ramp[1]) / 2 else None)
        expected = scale * ramp if head.cap is None else head.cap * torch.tanh(scale * ramp / head.cap)
        return head if torch.allclose(expected.expand(answer.shape), answer, rtol=1e-5, atol=0) else None


def _tensor(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    tensor: torch.Tensor | None = getattr(module, name, None)
    if tensor is not None and tensor.is_meta:  # Offloaded by accelerate.
        hook = getattr(module, "_hf_hook")  # noqa: B009 (torch types unknown attributes as tensors)
        tensor = hook.weights_map[name].to(hook.execution_device, tensor.dtype)
    return None if tensor is None else tensor.detach()


def succeeds(check: Callable[[], bool]) -> bool:
    """A shortcut that makes a model's code fail, in whatever way, is one that this model cannot take."""
    try:
        with torch.no_grad():
            return check()
    except Exception as error:
        if is_out_of_memory(error):
            empty_cache()
        return False
