"""The engine on one CUDA device, with random weights, against the plain loop and the bfloat16 matrix peak.

PYTHONPATH=src python benchmarks/gpu.py [1B] [8B] [--length N] [--windows N] [--rounds N] [--peak TFLOPS]

For each shape it prints the report of `lossbook check`, and stops if that fails. Then it times blocks, documents, chats
that share a system prompt, and the sensitivities of `quantize --size`.
It needs only torch, transformers, Triton, numpy and the checkout. `tiny --device cpu` tries the script without a GPU.
"""

import argparse
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from measure import flops_per_token, interleave, matrix_products

from lossbook.tasks.engines.scorer import Window
from lossbook.tasks.engines.transformers.check import check_paths, sample_windows
from lossbook.tasks.engines.transformers.engine import Engine, Shortcut
from lossbook.tasks.engines.transformers.sensitivity import predicted_kl
from lossbook.tasks.engines.transformers.weight_rows import EMBEDDING, HEAD, FileTensor, find_rows

SHAPES = {
    # Ids, width, feed-forward width, layers, heads, key heads: those of Llama-3.2-1B and Llama-3.1-8B.
    "1B": (128_256, 2048, 8192, 16, 32, 8),
    "8B": (128_256, 4096, 14_336, 32, 32, 8),
    "tiny": (1000, 64, 128, 2, 4, 2),
}
TOLERANCE = 5e-3  # On the perplexity, relative. The usual loop rounds its logits to bfloat16.
# NVIDIA's dense bfloat16 TFLOP/s, by the device's name. No real product reaches them.
RATED = {"H100 80GB HBM3": 989.0, "H100 PCIe": 756.0, "H100 NVL": 835.0}
TARGET = 0.6  # of that peak, for blocks at the 8B shape on an H100
PROMPT = 500  # tokens
GRADIENT_ROWS, GRADIENT_LENGTH = 8, 512


def build(shape: str, device: str, length: int, dtype: str) -> Any:
    ids, width, feed_forward, layers, heads, key_heads = SHAPES[shape]
    config = transformers.LlamaConfig(
        vocab_size=ids,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=max(length, 2 * PROMPT),
        tie_word_embeddings=shape == "1B",
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def copy_of(model: Any) -> Any:
    """An engine changes its model's modules. The weights are shared, so that the 8B shape is in memory once."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def plain_loop(model: Any, windows: Sequence[Window]) -> float:
    total = 0.0
    with torch.no_grad():
        for window in windows:
            ids = torch.as_tensor(window.ids, device=model.device)
            logits = model(ids[None]).logits[0, :-1].float()
            total += float(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum"))
    return total


def gibibytes_above_weights(work: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - weights) / 2**30


def engine_loop(engine: Engine, windows: Sequence[Window]) -> float:
    return sum(float(losses.nll.sum(dtype=np.float64)) for losses in engine.score(windows))


def require_same(ours: float, theirs: float, tokens: int, what: str) -> str:
    difference = abs(math.expm1((ours - theirs) / tokens))
    if not difference <= TOLERANCE:
        raise SystemExit(f"The engine's perplexity differs from {what} by {difference:.1e}")
    return f"perplexity differs by {difference:.0e}"


def scoring(model: Any, engine: Engine, lengths: Sequence[int], rounds: int) -> tuple[str, float]:
    """A line to print, and the engine's TFLOP/s."""
    rng, on_gpu = np.random.default_rng(0), model.device.type == "cuda"
    windows = [Window(rng.integers(0, model.config.vocab_size, length), np.arange(length) > 0) for length in lengths]
    contenders = {"plain": lambda: plain_loop(model, windows), "engine": lambda: engine_loop(engine, windows)}
    products, product_flops = matrix_products(str(model.device), "bfloat16", 8192 if on_gpu else 64, repeats=100)
    timings = interleave(contenders | products, rounds)
    tokens = sum(window.fed for window in windows)
    same = require_same(timings.results["engine"], timings.results["plain"], tokens, "the plain loop's")
    flops = sum(window.fed * flops_per_token(model, window.fed) for window in windows)
    line = (
        f"{tokens / timings.median('engine'):,.0f} tokens/s, {timings.ratio('plain', 'engine'):.2f} times the plain "
        f"loop, {flops / product_flops * timings.ratio('torch.mm', 'engine'):.0%} of torch.mm "
        f"({product_flops / timings.median('torch.mm') / 1e12:.1f} TFLOP/s); {same}"
    )
    if on_gpu:
        line += "".join(f"; {name} {gibibytes_above_weights(work):.1f} GiB" for name, work in contenders.items())
    return line, flops / timings.median("engine") / 1e12


def against_peak(shape: str, tflops: float, device: torch.device, peak: float | None) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    peak = peak or next((rated for kind, rated in RATED.items() if kind in name), None)
    if peak is None:
        return f"{tflops:.3g} TFLOP/s. Give --peak for its share of this device's bfloat16 peak."
    line = f"{tflops:.3g} TFLOP/s, {tflops / peak:.1%} of the bfloat16 peak of {peak:g}"
    if shape == "8B" and "H100" in name:
        line += f", which {'meets' if tflops >= TARGET * peak else 'misses'} the target of {TARGET:.0%}"
    return line


def chats(model: Any, engine: Engine, count: int, rounds: int) -> str:
    """One system prompt, then 30 to 70 tokens, of which the last 20 are scored."""
    if not engine.details["shared_prefixes"]:
        raise SystemExit("The engine's proof of shared prefixes failed on this device.")
    rng, ids = np.random.default_rng(0), model.config.vocab_size
    prompt = rng.integers(0, ids, PROMPT)
    rows = [np.concatenate([prompt, rng.integers(0, ids, rng.integers(30, 71))]) for _ in range(count)]
    windows = [Window(row, np.arange(len(row)) >= len(row) - 20) for row in rows]
    without = Engine(copy_of(model), name=engine.name, allowed=Shortcut.ALL & ~Shortcut.PREFIXES)
    contenders = {"on": lambda: engine_loop(engine, windows), "off": lambda: engine_loop(without, windows)}
    timings = interleave(contenders, rounds)
    same = require_same(timings.results["on"], timings.results["off"], 20 * count, "that without shared prefixes")
    line = f"{count / timings.median('on'):,.0f} a second, {timings.ratio('off', 'on'):.2f} times as fast as with "
    line += f"no shared prefixes; {same}"
    if model.device.type == "cuda":
        line += "".join(f"; {name} {gibibytes_above_weights(work):.1f} GiB" for name, work in contenders.items())
    return line


def sensitivities(model: Any, length: int, rounds: int) -> str:
    """Of every matrix, with random errors in place of llama.cpp's."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, model.config.vocab_size, (GRADIENT_ROWS, min(length, GRADIENT_LENGTH)))
    ends = {"model.embed_tokens.weight": EMBEDDING, "lm_head.weight": HEAD}
    weights = {ends.get(name, name): one.detach() for name, one in model.named_parameters() if one.ndim == 2}

    def in_file(weight: torch.Tensor) -> FileTensor:
        return FileTensor([*weight.shape[::-1]], lambda columns: weight[:, columns.tolist()].float().cpu().numpy())

    def errors_of(drawn: dict[str, Any]) -> dict[str, Any]:
        shapes = {name: (len(chosen), weights[name].shape[1]) for name, chosen in drawn.items()}
        return {name: {"noise": 1e-3 * rng.standard_normal(shape, np.float32)} for name, shape in shapes.items()}

    rows = find_rows(model, {name: in_file(weight) for name, weight in weights.items()})
    contenders = {
        "forward": lambda: plain_loop(model, [Window(row, np.arange(len(row)) > 0) for row in ids]),
        "gradients": lambda: predicted_kl(model, rows, ids, errors_of, name="random", on_row=lambda: None),
    }
    timings = interleave(contenders, rounds)
    predicted = [kinds["noise"] for kinds in timings.results["gradients"].values()]
    if len(predicted) != len(weights) or not all(0 < kl < math.inf for kl in predicted):
        raise SystemExit(f"Not each of the {len(weights)} matrices has a predicted KL above 0: {predicted}")
    line = f"{len(predicted)} tensors in {timings.median('gradients'):.1f} s, the time of "
    line += f"{timings.ratio('gradients', 'forward'):.1f} forward passes over {ids.size:,} tokens"
    if model.device.type == "cuda":
        line += f"; {gibibytes_above_weights(contenders['gradients']):.1f} GiB"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["1B", "8B"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peak", type=float, help="the device's dense bfloat16 TFLOP/s; known for an H100")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    mixed = np.random.default_rng(0).lognormal(5.5, 1, 4 * options.windows).astype(int).clip(2, options.length)
    for shape in options.shapes:
        # In 16 bits a CPU runs each window alone, and would not try batches or shared prefixes.
        model = build(shape, options.device, options.length, "float32" if options.device == "cpu" else "bfloat16")
        ids = np.random.default_rng(0).integers(0, model.config.vocab_size, 4 * options.length).tolist()
        found = check_paths(copy_of(model), sample_windows(ids, options.length), name=shape)
        print(found, flush=True)
        if not found.passed:
            raise SystemExit(1)
        engine = Engine(copy_of(model), name=shape)
        line, tflops = scoring(model, engine, [options.length] * options.windows, options.rounds)
        print(shape, "blocks:", line)
        print(shape, "blocks:", against_peak(shape, tflops, model.device, options.peak), flush=True)
        print(shape, "documents:", scoring(model, engine, mixed.tolist(), options.rounds)[0], flush=True)
        print(shape, "chats:", chats(model, engine, 8 * options.windows, options.rounds), flush=True)
        print(shape, "sensitivities:", sensitivities(model, options.length, options.rounds), flush=True)
        del model, engine


if __name__ == "__main__":
    main()
