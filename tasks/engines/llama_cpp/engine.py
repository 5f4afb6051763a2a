"""Scores a GGUF file as llama.cpp runs it. Its logits come a few rows at a time, and go through the tiled softmax."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.llama_cpp.head import CheckedHead, checked_head, rounded
from lossbook.tasks.engines.llama_cpp.process import BLAS_TOKENS, Process
from lossbook.tasks.engines.logits import Logits, in_bits
from lossbook.tasks.engines.scorer import Losses, NonFiniteLossError, Scorer, Window
from lossbook.tasks.engines.transformers.head import Head

# Warnings that say nothing of the logits. Those of `load` are about the vocabulary: we give ids, and never generate.
# The context is rounded up, and a window's length has been checked before.
HARMLESS = re.compile(
    r"^load:|^warning: |n_ctx_train|full-size SWA|padding V cache|sharing with layer|new yarn_attn_factor|buffered I/O"
)
UNUSED_TENSOR = re.compile(r"model has unused tensor (\S+)")
CHECKED_TOKENS = BLAS_TOKENS + 2  # enough for the kernels of a large batch


class LlamaEngine:
    """`parts` are the model's files, and `settings` those of its `EngineSpec`.

    `check_build` is given what the worker says of its own build.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        parts: Sequence[Path],
        settings: Mapping[str, str],
        *,
        name: str,
        threads: int | None = None,
        gpu: int | None = None,
        check_build: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        self.name, self._parts, self._settings = name, parts, settings
        self._threads, self._gpu = threads or torch.get_num_threads(), gpu
        self._process = process = Process(f"run {name}")
        check_build(build := process.ask("build"))
        self._blas = build["blas"]
        arguments = {
            "settings": dict(settings),
            "threads": self._threads,
            "gpu": gpu,
            "shared": process.shared.fileno(),
        }
        loaded = process.ask("load", path=str(parts[0]), **arguments)
        self._parameters, self._context = loaded["parameters"], loaded["context"]
        self._shared = torch.from_numpy(np.memmap(process.shared, np.float32, "r+", shape=tuple(loaded["shape"])))

    @property
    def is_running(self) -> bool:
        return self._process.is_running

    @property
    def details(self) -> dict[str, Any]:
        device = "cpu" if self._settings["gpu_layers"] == "0" else "gpu" if self._gpu is None else f"cuda:{self._gpu}"
        notes = notes_of(list(self._process.warnings))
        if self._blas and self._settings["gpu_layers"] != "all" and int(self._settings["micro_batch"]) >= BLAS_TOKENS:
            notes.append(f"This build dequantizes weights for BLAS in a micro_batch of {BLAS_TOKENS} or more.")
        details = {"device": device, "threads": self._threads, "parameters": self._parameters}
        return details | ({"notes": notes} if notes else {})

    @property
    def head(self) -> Head | None:
        return self._checked.head if self._checked else None

    @functools.cached_property
    def _checked(self) -> CheckedHead | None:
        """None where the kernels round in a way that we cannot repeat, as a GPU's or BLAS's may."""
        ids, hidden, expected = np.random.default_rng(0).integers(self._shared.shape[1], size=CHECKED_TOKENS), [], []
        for length in (2, min(CHECKED_TOKENS, self._context)):  # one token has kernels of its own
            expected.append(self.logits(Window(ids[:length], np.arange(length) > 0), keep_states=True).whole())
            hidden.append(self._read_states())
        return checked_head(self._parts, torch.cat(hidden), torch.cat(expected))

    def _read_states(self) -> torch.Tensor:
        """Of the window whose logits have been read, as one row."""
        count, file = self._process.ask("read_states")["bytes"] // 4, self._process.shared
        file.seek(self._shared.nbytes)
        return torch.from_numpy(np.fromfile(file, np.float32, count))

    def tokenize(self, text: str) -> dict[str, Any]:
        return self._process.ask("tokenize", text=text)

    def logits(self, window: Window, vocabulary: int | None = None, *, keep_states: bool = False) -> Logits:
        most, ids = self._shared.shape
        window.check(self.name, ids, min(ids, vocabulary or ids))
        fed, count = window.fed, int(window.scored.sum())
        outputs = window.scored[1 : fed + 1].tolist()
        self._process.ask("start", ids=window.ids[:fed].tolist(), outputs=outputs, keep_states=keep_states)

        @functools.lru_cache(maxsize=1)
        def rows(start: int, stop: int) -> torch.Tensor:
            self._process.ask("read", count=stop - start)
            return self._shared[: stop - start]

        def tile(tokens: slice, ids: slice) -> torch.Tensor:
            start, stop, _ = tokens.indices(count)
            pieces = [in_bits(rows(at, min(at + most, stop))[:, ids]) for at in range(start, stop, most)]
            return torch.cat(pieces) if pieces[1:] else pieces[0]

        return Logits(ids, self.device, tile, most)

    def score(
        self, windows: Iterable[Window], *, vocabulary: int | None = None, keep_hidden: bool = False
    ) -> Iterator[Losses]:
        checked = self._checked if keep_hidden else None

        def scored(window: Window) -> Losses:
            rows = softmax.losses(
                self.logits(window, vocabulary, keep_states=keep_hidden), _targets(window), vocabulary
            )
            if not checked:
                return Losses.of(rows.numpy())
            return Losses.of(rows.numpy(), rounded(self._read_states().view(rows.shape[1], -1), checked.rounding))

        return self._finite(map(scored, windows))

    def compare(
        self,
        pairs: Iterable[tuple[Window, torch.Tensor]],
        reference: Any,
        *,
        shared: int,
        vocabulary: int | None = None,
    ) -> Iterator[Losses]:
        def compared(window: Window, hidden: torch.Tensor) -> Losses:
            window.check(self.name, None, len(reference.weight))
            ours = self.logits(window, vocabulary)
            theirs = reference.logits(hidden)
            return Losses.of(softmax.divergence(ours, theirs, _targets(window), shared, vocabulary).numpy())

        return self._finite(compared(*pair) for pair in pairs)

    def compare_live(
        self, windows: Iterable[Window], reference: Scorer, *, shared: int, vocabulary: int | None = None
    ) -> Iterator[Losses]:
        def compared(window: Window) -> Losses:
            ours = self.logits(window, vocabulary)
            theirs = ours if reference is self else reference.logits(window, vocabulary)
            return Losses.of(softmax.divergence(ours, theirs, _targets(window), shared, vocabulary).numpy())

        return self._finite(map(compared, windows))

    def _finite(self, results: Iterator[Losses]) -> Iterator[Losses]:
        for index, losses in enumerate(results):
            if not losses.is_finite:
                raise NonFiniteLossError(
                    f"{self.name} gave a loss that is not finite under llama.cpp. Check its weights for NaN; "
                    "if 16 bits overflow, try the engine options kv_type=f32 and flash_attention=false.",
                    index,
                )
            yield losses


def notes_of(warnings: list[str]) -> list[str]:
    unused = [found[1] for text in warnings if (found := UNUSED_TENSOR.match(text))]
    notes = [
        f"llama.cpp warns: {text}" for text in warnings if not (HARMLESS.search(text) or UNUSED_TENSOR.match(text))
    ]
    return notes + ([f"llama.cpp leaves out {len(unused)} of its tensors, such as {unused[0]}."] if unused else [])


def _targets(window: Window) -> torch.Tensor:
    return torch.tensor(window.ids[window.scored], dtype=torch.long)
