"""Score a few windows by the plain path and by each fast one, on the device that the model is on.

The self-check at load sees eight tokens. This sees windows of real lengths, and says where a difference comes in.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lossbook.tasks.engines.check_report import Check, PathCheck
from lossbook.tasks.engines.scorer import Losses, Window
from lossbook.tasks.engines.transformers import machine, prefixes
from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.engine import Engine, Shortcut
from lossbook.tasks.engines.transformers.head_choice import AGREEMENT
from lossbook.tasks.engines.transformers.other_attention import textbook_attention

TOKEN_AGREEMENT = 1e-3  # Nats, in the mean absolute difference. Errors that cancel in the perplexity show here.
NO_DIVERGENCE = 1e-5  # The most mean KL of a model against itself.

# Each path has the shortcuts of the one before, but for the Triton head. Those from BATCHES on run the model's
# own attention kernel, and those from PACKING on change the model.
_HEAD = Shortcut.TILES
PATHS = {
    "tiled head": _HEAD,
    "Triton head": Shortcut.TRITON,
    "comparison": _HEAD,
    "padded batches": _HEAD | Shortcut.BATCHES,
    "packed batches": _HEAD | Shortcut.BATCHES | Shortcut.PACKING,
    "shared prefixes": _HEAD | Shortcut.BATCHES | Shortcut.PACKING | Shortcut.PREFIXES,
    "all, as in eval": Shortcut.ALL,
}


def sample_windows(ids: Sequence[int], length: int) -> list[Window]:
    """Equal, nearly equal and odd lengths, since each is batched in its own way.

    One window is only partly scored, and it and the next start as the first does.
    """
    lengths = [max(2, size) for size in (length, length, length // 2 + 1, length // 2 - 2, length // 7, length // 31)]
    pieces = np.split(np.resize(np.asarray(ids, dtype=np.int64), sum(lengths)), np.cumsum(lengths)[:-1])
    for piece in pieces[2:4]:
        common = len(piece) * 3 // 4
        piece[:common] = pieces[0][:common]
    windows = [Window(piece, np.arange(len(piece)) > 0) for piece in pieces]
    windows[2].scored[2::3] = False
    return windows


def check_paths(
    model: Any, windows: Sequence[Window], *, name: str, owned: bool = True, batch_tokens: int | None = None
) -> Check:
    """An `owned` model is changed as an engine would change it. An error of the plain path is raised."""
    body = Body(model)
    engine_with = partial(Engine, model, name=name, owned=owned, batch_tokens=batch_tokens)
    with textbook_attention(model):  # A fault in the device's kernel must not be in the reference too.
        plain = engine_with(allowed=Shortcut.NONE)
        expected, reference = _measure("plain", plain.score, windows, body.device)
        rounding = _rounding(model, plain, windows, expected)
    dtype, details = str(plain.details["dtype"]), plain.details
    rows = [reference]
    related = bool(prefixes.plan(dict(enumerate(windows)), 1, body.limits, 1))
    for path, allowed in PATHS.items():
        whole_model = Shortcut.BATCHES in allowed
        try:
            with nullcontext() if whole_model else textbook_attention(model):
                engine = engine_with(allowed=allowed)
                details = engine.details
                if reason := _unused(path, engine, owned, related):
                    rows.append(PathCheck(path=path, verdict="unused", reason=reason))
                    continue
                run = _against_itself(engine) if path == "comparison" else engine.score
                found, row = _measure(path, run, windows, body.device)
        except Exception as error:
            # `eval` does without a kernel that does not compile or launch, so that is no fault in its results.
            verdict = "unused" if path == "Triton head" else "failed"
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
            rows.append(PathCheck(path=path, verdict=verdict, reason=reason))
            continue
        # Another kernel or batch shape rounds every activation differently, as it would in any program.
        noise = 2 * rounding if whole_model else 0.0
        rows.append(_judged(row, found, expected, noise, narrow=dtype in ("bfloat16", "float16")))
    return Check(
        model=name,
        passed=not any(row.verdict in ("disagrees", "failed") for row in rows),
        device=machine.describe(body.device),
        dtype=dtype,
        windows=[len(window.ids) for window in windows],
        tokens=len(_joined(expected, "nll")),
        rounding=rounding,
        paths=rows,
        engine={"architecture": type(model).__name__}
        | {
            key.replace("lanes", "workers"): value
            for key, value in details.items()
            if key not in ("device", "dtype", "torch")
        },
        versions=machine.versions(),
    )


def _unused(path: str, engine: Engine, owned: bool, related: bool) -> str | None:
    if path == "Triton head" and engine.details["head"] != "triton":
        return "it needs Triton, CUDA, 16 bits and a plain linear head."
    if path in ("tiled head", "comparison") and engine.head is None:
        return "the head is not a plain linear layer, so the model's own logits are used."
    if path == "padded batches" and engine.details["batch_tokens"] == 1:
        return "windows run one at a time, since sharing a batch could change their losses."
    if path == "packed batches" and not engine.details["packed"]:
        return "its attention cannot be packed." if owned else "a model in memory is left as it is."
    if path == "shared prefixes" and not engine.details["shared_prefixes"]:
        return "it needs packed batches, and a model that gives the same losses with them."
    if path == "shared prefixes" and not related:
        return "these windows are too short to share one, or longer than the model's sliding window."
    return None


def _against_itself(engine: Engine) -> Callable[[Sequence[Window]], Iterator[Losses]]:
    """Both passes of a comparison: the reference's, which keeps its hidden states, and the model's."""

    def run(windows: Sequence[Window]) -> Iterator[Losses]:
        assert engine.head is not None
        states = [losses.hidden for losses in engine.score(windows, keep_hidden=True) if losses.hidden is not None]
        return engine.compare(zip(windows, states, strict=True), engine.head, shared=len(engine.head.weight))

    return run


def _measure(
    path: str, run: Callable[[Sequence[Window]], Iterable[Losses]], windows: Sequence[Window], device: torch.device
) -> tuple[list[Losses], PathCheck]:
    list(run(windows[-1:] if device.type == "cpu" else windows))  # A GPU compiles and plans for each shape.
    found: list[Losses] = []
    seconds = 0.0

    def work() -> None:
        nonlocal seconds
        start = time.perf_counter()
        found.extend(run(windows))
        seconds = time.perf_counter() - start

    peak = machine.peak_bytes(work, device)
    nll = _joined(found, "nll")
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(nll.mean()))
    speed = sum(window.fed for window in windows) / seconds
    row = PathCheck(path=path, verdict="reference", perplexity=perplexity, tokens_per_second=speed, peak_bytes=peak)
    return found, row


def _judged(
    row: PathCheck, found: Sequence[Losses], expected: Sequence[Losses], noise: float, *, narrow: bool
) -> PathCheck:
    errors, entropy = (_joined(found, field) - _joined(expected, field) for field in ("nll", "entropy"))
    difference, token_mean = abs(math.expm1(min(errors.mean(), 700))), float(abs(errors).mean())
    # Most of the noise cancels in a perplexity. Not all, since a window's tokens share their context.
    limit = max(AGREEMENT, noise / 4, 3 * noise / len(errors) ** 0.5) if narrow else AGREEMENT
    token_limit = max(TOKEN_AGREEMENT, noise)
    kl = float(_joined(found, "kl").mean()) if found[0].kl is not None else 0.0
    measures = (
        ("its perplexity differs by", difference, limit),
        ("its tokens' losses differ on average by", token_mean, token_limit),
        ("its tokens' entropies differ on average by", float(abs(entropy).mean()), 2 * token_limit),
        ("the model's KL against itself is", kl, NO_DIVERGENCE),
    )
    faults = [f"{what} {value:.1e}, above {most:.1e}" for what, value, most in measures if not value <= most]
    return replace(
        row,
        verdict="disagrees" if faults else "agrees",
        reason="; ".join(faults) + "." if faults else None,
        difference=difference,
        token_mean=token_mean,
        token_max=float(abs(errors).max()),
        limit=limit,
    )


def _rounding(model: torch.nn.Module, plain: Engine, windows: Sequence[Window], expected: Sequence[Losses]) -> float:
    """The model's own noise: the mean change in a token's loss when each embedding moves by a last bit."""
    step, rng = torch.finfo(getattr(torch, str(plain.details["dtype"]))).eps * 0.75, torch.Generator().manual_seed(0)

    def nudge(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        signs = torch.randint(2, output.shape, generator=rng, device="cpu").to(output.device) * 2 - 1
        return (output + output * (step * signs).float()).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(nudge))
        return float(abs(_joined(list(plain.score(windows)), "nll") - _joined(expected, "nll")).mean())


def _joined(results: Sequence[Losses], field: str) -> NDArray[np.float64]:
    return np.concatenate([getattr(losses, field) for losses in results], dtype=np.float64)
