"""The one scoring engine. Every protocol is a stream of windows, and every model is run the same way."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch

from lossbook.store.errors import InputError
from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.logits import Logits
from lossbook.tasks.engines.scorer import Losses, NonFiniteLossError, Scorer, UnusableModelError, Window
from lossbook.tasks.engines.transformers import head_choice, plain, prefixes, shortcuts
from lossbook.tasks.engines.transformers.batches import Batch
from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.budget import pair_budget, sharing_budget, token_budget
from lossbook.tasks.engines.transformers.cpu import heap
from lossbook.tasks.engines.transformers.cpu.threads import one_worker
from lossbook.tasks.engines.transformers.devices import upload
from lossbook.tasks.engines.transformers.head import Head
from lossbook.tasks.engines.transformers.other_attention import textbook_attention, usual_attention
from lossbook.tasks.engines.transformers.quiet import quiet
from lossbook.tasks.engines.transformers.schedule import Job, Run, Schedule
from lossbook.tasks.engines.transformers.self_check import SelfCheck


class Shortcut(enum.Flag):
    """What an engine may do for speed. `check` adds them one by one."""

    NONE = 0
    TILES = enum.auto()
    TRITON = enum.auto()  # With TILES, where it is right and faster. Without, wherever it runs.
    BATCHES = enum.auto()
    PACKING = enum.auto()  # And the attention kernels and worker threads that come with it.
    PREFIXES = enum.auto()  # With PACKING.
    LAYERS = enum.auto()
    ALL = TILES | TRITON | BATCHES | PACKING | PREFIXES | LAYERS


class Engine:
    """Scores windows as the model's own forward pass would, by the fastest path that passes a self-check.

    An `owned` model may be changed for speed, and is of use only to this engine afterwards. Any other is left as found.
    With `Shortcut.NONE` it is the plain path: one window at a time through the whole model, then `log_softmax`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        name: str,
        batch_tokens: int | None = None,
        owned: bool = True,
        allowed: Shortcut = Shortcut.ALL,
    ) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise InputError(f"--batch-tokens is {batch_tokens}. Pass a positive number, or leave it out.")
        self.name, self._plain = name, not allowed
        self._body = body = Body(model, plain=Shortcut.BATCHES not in allowed)
        with quiet(), one_worker() if body.device.type == "cpu" else nullcontext():
            if owned and self._plain:
                shortcuts.drop_flash_attention(body)
            parameters = body.count_parameters()
            check = _first_check(body, name, owned)
            self.head: Head | None = check.find_head() if allowed & (Shortcut.TILES | Shortcut.TRITON) else None
            _require_causal(check, name)
            self._reduce = _reducer(self.head, check, allowed)
            tuned = allowed if owned else Shortcut.NONE
            layers = shortcuts.speed_up_layers(body, check) if Shortcut.LAYERS in tuned else "torch"
            # In 16 bits a batch's shape can change how each activation is rounded. A CPU can afford to do without.
            may_batch = Shortcut.BATCHES in allowed and (body.device.type != "cpu" or check.dtype.itemsize > 2)
            packing = sharing = False
            if Shortcut.PACKING in tuned:
                packing, sharing = shortcuts.pack_windows(body, check, share=may_batch and Shortcut.PREFIXES in tuned)
            # Activations quantized with one scale for a whole batch would make a window's losses depend on its company.
            batching = may_batch and (packing or check.holds())
        if tuned:
            heap.keep_freed_memory()
        self._ids = check.logits.shape[1]
        self._dtype = str(check.dtype).removeprefix("torch.")
        own_logits = 0 if self.head else self._ids
        budget = (batch_tokens or token_budget(body, check.dtype, own_logits)) if batching else 1
        shared_budget = (batch_tokens or sharing_budget(body, check.dtype, own_logits)) if sharing else 0
        pairs = pair_budget(body, check.dtype, packing) if batching and not batch_tokens else None
        workers = shortcuts.count_workers(body) if packing and self.head else 1
        queued = body.device.type == "cuda"
        self._schedule = Schedule(name, budget, body.limits, packing, queued, workers, pairs, shared_budget)
        head = "own logits" if not self.head else "tiled" if self._reduce is head_choice.tiled else "triton"
        self.details: dict[str, str | int | bool | list[str]] = {
            "device": str(body.device),
            "dtype": self._dtype,
            "attention": body.kernel,
            "packed": packing,
            "shared_prefixes": sharing,
            "layers": layers,
            "lanes": workers,  # the name that stored records have for it
            "head": "plain" if self._plain else head,
            "torch": str(torch.__version__),
            "batch_tokens": budget,
            "parameters": parameters,
        }
        notes = list(getattr(model, "load_notes", ()))
        if check.rounds_logits and not self.head:
            notes.append(
                f"Its own code rounds its logits to {self._dtype}, which adds to its loss and KL. "
                "Run it in float32 to avoid that."
            )
        if notes:
            self.details["notes"] = notes

    @property
    def device(self) -> torch.device:
        return self.head.weight.device if self.head else self._body.device

    def logits(self, window: Window, vocabulary: int | None = None) -> Logits:
        self._check(window, vocabulary)
        return self._logits(self._batch([Job(window)]))

    def score(
        self, windows: Iterable[Window], *, vocabulary: int | None = None, keep_hidden: bool = False
    ) -> Iterator[Losses]:
        """Losses for each window, lazily and in order. `vocabulary` takes the softmax over the first ids only.

        Hidden states are kept only where there is a `head` to read them.
        """

        def run(jobs: Sequence[Job]) -> tuple[torch.Tensor, torch.Tensor | None]:
            batch = self._batch(jobs)
            if self._plain:
                matrix = self._body.logits(batch)
                return plain.losses(matrix, upload(batch.targets, matrix.device), vocabulary), None
            if self.head is None:
                logits = self._logits(batch)
                return softmax.losses(logits, upload(batch.targets, logits.device), vocabulary), None
            hidden = self._body.hidden(batch).to(self.head.weight.device)
            rows = self._reduce(self.head, hidden, upload(batch.targets, hidden.device), vocabulary)
            return rows, hidden if keep_hidden else None

        return self._results(map(Job, windows), run, vocabulary)

    def compare(
        self,
        pairs: Iterable[tuple[Window, torch.Tensor]],
        reference: Head,
        *,
        shared: int,
        vocabulary: int | None = None,
    ) -> Iterator[Losses]:
        """Score each window, and compare with the reference's hidden states there, over the first `shared` ids."""

        def run(jobs: Sequence[Job]) -> tuple[torch.Tensor, None]:
            states = torch.cat([job.reference for job in jobs if job.reference is not None])
            theirs = reference.logits(upload(states, reference.weight.device))
            return self._divergence(self._batch(jobs), theirs, shared, vocabulary), None

        def job(window: Window, hidden: torch.Tensor) -> Job:
            if hidden.shape != (window.scored.sum(), reference.weight.shape[1]):
                raise ValueError(f"hidden states of shape {tuple(hidden.shape)} do not fit their window and head")
            return Job(window, hidden)

        limit = min(len(reference.weight), vocabulary or self._ids)
        return self._results((job(*pair) for pair in pairs), run, limit)

    def compare_live(
        self, windows: Iterable[Window], reference: Scorer, *, shared: int, vocabulary: int | None = None
    ) -> Iterator[Losses]:
        """`compare` for a reference that has no `head`, so that both models have to run."""

        def run(jobs: Sequence[Job]) -> tuple[torch.Tensor, None]:
            window = jobs[0].window
            if self._plain:
                batch = self._batch(jobs)
                if isinstance(reference, Engine):  # with no tiles at all
                    reference._check(window, vocabulary)
                    other = reference._body.logits(reference._batch(jobs))
                else:
                    other = reference.logits(window, vocabulary).whole()
                ours = self._body.logits(batch)
                return plain.divergence(ours, other, upload(batch.targets, ours.device), shared, vocabulary), None
            return self._divergence(self._batch(jobs), reference.logits(window, vocabulary), shared, vocabulary), None

        # One window at a time suits both models, whatever each allows, and holds the fewest logits.
        alone = replace(self._schedule, budget=1, workers=1, shared_budget=0)
        return self._results(map(Job, windows), run, vocabulary, alone)

    def _batch(self, jobs: Sequence[Job]) -> Batch:
        windows = [job.window for job in jobs]
        local = self._body.limits.is_local(max(window.fed for window in windows))
        packed = self._schedule.packing and not local
        shared = prefixes.shared_lengths(windows) if packed and self._schedule.shared_budget else ()
        return Batch.of(windows, packed=packed, shared=shared)

    def _logits(self, batch: Batch) -> Logits:
        if self.head is None:
            return Logits.of(self._body.logits(batch))
        return self.head.logits(self._body.hidden(batch))

    def _divergence(self, batch: Batch, theirs: Logits, shared: int, vocabulary: int | None) -> torch.Tensor:
        ours = self._logits(batch)
        return softmax.divergence(ours, theirs, upload(batch.targets, ours.device), shared, vocabulary)

    def _results(
        self, jobs: Iterable[Job], run: Run, vocabulary: int | None, schedule: Schedule | None = None
    ) -> Iterator[Losses]:
        def checked() -> Iterator[Job]:
            for job in jobs:
                self._check(job.window, vocabulary)
                yield job

        for index, losses in enumerate((schedule or self._schedule).results(checked(), run)):
            if not losses.is_finite:
                remedy = "Pass --dtype bfloat16 or float32" if self._dtype == "float16" else "Check its weights for NaN"
                raise NonFiniteLossError(
                    f"{self.name} gave a loss that is not finite in {self._dtype}. {remedy}.", index
                )
            yield losses

    def _check(self, window: Window, vocabulary: int | None) -> None:
        window.check(self.name, self._body.embeddings, min(self._ids, vocabulary or self._ids))


def _first_check(body: Body, name: str, owned: bool) -> SelfCheck:
    """FlashAttention takes neither float32 nor wide heads, such as Gemma 4's, and says so only as it runs."""
    if "flash" in body.kernel:
        with suppress(InputError):
            check = SelfCheck(body, name)
            if check.dtype.itemsize == 2 and not check.logits.isnan().any():
                return check
        if owned:
            body.model.set_attn_implementation(usual_attention(body.model))
        else:
            body.stand_in = usual_attention(body.model)
    return SelfCheck(body, name)


def _require_causal(check: SelfCheck, name: str) -> None:
    body = check.body
    tolerance = 0.25 if getattr(body.model, "is_quantized", False) else None
    if not check.sees_ahead(tolerance):
        return
    kernel, body.stand_in = body.kernel, None
    with textbook_attention(body.model):
        by_itself = check.sees_ahead(tolerance)
    if by_itself:
        raise UnusableModelError(
            f"{name} is not a causal language model: its predictions change with the tokens that follow. "
            "Choose a model that predicts the next token."
        )
    raise UnusableModelError(
        f"{name} is not causal with its attention kernel ({kernel}, on {body.device} in {check.dtype}): tokens see "
        "those that follow, so its loss would be too low. Upgrade torch, or pass --dtype float32 or another --device."
    )


def _reducer(head: Head | None, check: SelfCheck, allowed: Shortcut) -> head_choice.Reduce:
    if head is None or Shortcut.TRITON not in allowed:
        return head_choice.tiled
    if Shortcut.TILES in allowed:
        return head_choice.choose(head, check.hidden)
    return head_choice.kernel_for(head) or head_choice.tiled
