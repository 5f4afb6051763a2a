"""What an engine is, what goes into it and what comes out. Importing this imports neither torch nor numpy."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from lossbook.store.errors import InputError

TRANSFORMERS, LLAMA_CPP = "transformers", "llama.cpp"
OF_THE_MACHINE = re.compile(
    r"memory|alloc|buffer size|cud[an]|cublas|gpu|mps|device|install|package|import|space|os error|connect|thread",
    re.IGNORECASE,
)

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from lossbook.tasks.engines.logits import Logits


@dataclass(frozen=True)
class EngineSpec:
    """Which engine runs a model, with those of its settings that can move the result. It is keyed."""

    name: str = TRANSFORMERS
    settings: tuple[tuple[str, str], ...] = ()

    @property
    def libraries(self) -> tuple[str, ...]:
        """The distributions whose versions define its results."""
        return ("llama-cpp-python",) if self.name == LLAMA_CPP else ("transformers",)


DEFAULT_ENGINE = EngineSpec()
PLAIN = ("plain", "true")  # A setting: the model's own forward pass, with no shortcut.
FLOAT32_LOGITS = ("logits", "float32")  # A setting of every 16-bit result whose logits were not rounded.


@dataclass(frozen=True)
class Window:
    """Token ids, and which of them are scored: `scored[i]` means that `ids[i]` is predicted from `ids[:i]`."""

    ids: NDArray[np.integer[Any]]
    scored: NDArray[np.bool_]

    @property
    def fed(self) -> int:
        """How many ids the model reads: those before the last scored one."""
        return len(self.scored) - 1 - int(self.scored[::-1].argmax())

    def check(self, name: str, embedded: int | None, predicted: int) -> None:
        """For a model with so many ids. On the host, because an id out of range ends a process's use of a GPU."""
        ids, scored = self.ids, self.scored
        if ids.shape != scored.shape or scored.dtype != bool or not scored.any() or scored[0]:
            raise ValueError("a window needs one flag for each id, with the first False and at least one True")
        for used, size in ((ids[: self.fed], embedded), (ids[scored], predicted)):
            if size is not None and not 0 <= used.min() <= used.max() < size:
                raise UnusableModelError(
                    f"{name} has {size:,} token ids, but the data has id "
                    f"{used.min() if used.min() < 0 else used.max()}. Tokenize it with this model's tokenizer."
                )


@dataclass(frozen=True)
class Losses:
    """One value for each scored token of a window, in order. Losses, entropy and KL are in nats."""

    nll: NDArray[np.float32]
    entropy: NDArray[np.float32]
    top: NDArray[np.bool_]
    """Whether the model's top guess was right."""
    hidden: torch.Tensor | None = None
    """What the output head read, on the CPU and in the model's dtype."""
    kl: NDArray[np.float32] | None = None
    """KL(reference || model)."""
    same_top: NDArray[np.bool_] | None = None
    delta_p: NDArray[np.float32] | None = None
    """The model's minus the reference's probability of the true token."""

    @staticmethod
    def of(rows: NDArray[np.float32], hidden: torch.Tensor | None = None) -> Losses:
        """From the rows of `softmax.losses` or `softmax.divergence`."""
        nll, entropy, top, *compared = rows
        kl, same_top, delta_p = (compared[0], compared[1] > 0, compared[2]) if compared else (None, None, None)
        return Losses(nll, entropy, top > 0, hidden, kl, same_top, delta_p)

    @property
    def is_finite(self) -> bool:
        return all((abs(row) < math.inf).all() for row in (self.nll, self.entropy, self.kl) if row is not None)


class Scorer(Protocol):
    """A loaded model, as the scoring steps see it."""

    @property
    def details(self) -> Mapping[str, Any]:
        """How it runs, for the record."""

    @property
    def device(self) -> torch.device:
        """Where its logits are."""

    @property
    def head(self) -> Any:
        """A `Head` that gives its logits back exactly from its hidden states. Without one, a reference runs live."""

    def logits(self, window: Window, vocabulary: int | None = None) -> Logits:
        """At the window's scored positions. They are good until the next call."""

    def score(
        self, windows: Iterable[Window], *, vocabulary: int | None = None, keep_hidden: bool = False
    ) -> Iterator[Losses]:
        """Losses for each window, lazily and in order. `vocabulary` takes the softmax over the first ids only."""

    def compare(
        self,
        pairs: Iterable[tuple[Window, torch.Tensor]],
        reference: Any,
        *,
        shared: int,
        vocabulary: int | None = None,
    ) -> Iterator[Losses]:
        """`score`, and the divergence over the first `shared` ids from a reference's hidden states and `head`."""

    def compare_live(
        self, windows: Iterable[Window], reference: Scorer, *, shared: int, vocabulary: int | None = None
    ) -> Iterator[Losses]:
        """`compare` with a reference that runs too, under any engine."""


class UnusableModelError(InputError):
    """The model's own bytes are at fault, so the same question would fail again. Runs remember that."""


def model_error(message: str, cause: BaseException) -> InputError:
    """For an exception from a library, which may as well be the machine's fault. In doubt, it is."""
    links: BaseException | None = cause
    while links is not None:
        if isinstance(links, OSError | MemoryError | ImportError) or OF_THE_MACHINE.search(str(links)):
            return InputError(message)
        links = links.__cause__
    return UnusableModelError(message)


class BadWindowError(UnusableModelError):
    """Its arguments are the message, a shard's digest and a window's index in it: a shard does not know its place."""


class NonFiniteLossError(UnusableModelError):
    """A loss was NaN or infinite. `window` counts from 0 within the call that raised this."""

    def __init__(self, message: str, window: int = 0) -> None:
        super().__init__(message)
        self.window = window
