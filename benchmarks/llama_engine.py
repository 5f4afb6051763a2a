"""`--engine llama.cpp` against llama-perplexity: the same figures, the speed, and memory.

    python benchmarks/llama_engine.py smol-f16.gguf wiki.test.raw --programs FOLDER [--only accuracy|speed|memory]

The file is SmolLM2-135M in F16, and FOLDER has llama-perplexity and llama-quantize. Both sides use torch's threads.
For equal kernels, build llama-perplexity from vendor/llama.cpp in the binding's source package.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import psutil
import torch
from measure import describe_machine, interleave, run_child
from workbench import LOSSBOOK, lossbook, megabytes, workbench

from lossbook.tasks.engines.gguf_reader import Reader
from lossbook.tasks.engines.llama_cpp.engine import LlamaEngine
from lossbook.tasks.engines.llama_cpp.process import ask_once
from lossbook.tasks.engines.scorer import Window
from lossbook.tasks.models.engines.llama_cpp import llama_spec

LENGTH, SCHEMES, ORIGINAL = 512, ("Q8_0", "Q4_0"), "HuggingFaceTB/SmolLM2-135M"
SCORING = ("--data", "text.txt", "--engine", "llama.cpp", "--json")


def perplexity(programs: Path, file: object, windows: int, micro_batch: int, *more: str) -> str:
    flags = f"-f text.txt -c {LENGTH} --chunks {windows} -ub {micro_batch} -t {torch.get_num_threads()} --no-warmup"
    command = [programs / "llama-perplexity", "-m", str(file), *flags.split(), "-fit", "off", *more]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def accuracy(programs: Path, base: Path, windows: int) -> None:
    perplexity(programs, base, windows, 512, "--kl-divergence-base", "logits")  # BLAS loses nothing of F16
    files = [f"{scheme}.gguf" for scheme in SCHEMES]
    done = lossbook("compare", base, *files, *SCORING, "--protocol", "llamacpp", "--limit", windows)
    for row in json.loads(done.output)["results"]:
        log = perplexity(programs, row["model"], windows, 16, "--kl-divergence-base", "logits", "--kl-divergence")
        for name, pattern, target in (("kl_mean", "KLD", 0.1), ("perplexity", r"PPL\(Q\)", 0.005)):
            theirs = float(re.findall(rf"Mean +{pattern} *: *([\d.]+)", log)[0])
            off = row[name] / theirs - 1
            verdict = "within" if abs(off) <= target else "BEYOND"
            print(f"{row['model']} {name}: {row[name]:.5g} against {theirs:.5g}, {off:+.2%}, {verdict} {target:.1%}")


def speed(programs: Path, windows: int, rounds: int) -> None:
    """In CPU time. Each side loads the file and scores; what a command of ours spends before that is not counted."""
    ids = np.array(ask_once("tokenize", "tokenize", path="Q4_0.gguf", text=Path("text.txt").read_text())["ids"])
    cut = [Window(row, np.arange(LENGTH) > LENGTH // 2) for row in ids[: windows * LENGTH].reshape(windows, LENGTH)]

    def ours(file: str, options: dict[str, int]) -> float:
        """The share of the time that is spent outside llama.cpp's process."""
        before = os.times()
        list(LlamaEngine([Path(file)], dict(llama_spec(options, "cpu").settings), name=file).score(cut))
        spent = np.subtract(os.times(), before)
        return float(spent[:2].sum() / spent[:4].sum())

    for file in (f"{scheme}.gguf" for scheme in SCHEMES):
        for title, options, micro_batch in (("-ub 16", {"micro_batch": 16}, 16), ("defaults", {}, 512)):
            sides = {
                "ours": partial(ours, file, options),
                "theirs": partial(perplexity, programs, file, windows, micro_batch),
            }
            timed = interleave(sides, rounds, warm_up=False, clock=lambda: sum(os.times()[:4]))
            rates = " against ".join(f"{windows * LENGTH / timed.median(side):,.0f}" for side in sides)
            ratio, outside = timed.ratio("theirs", "ours"), timed.results["ours"]
            print(f"{file}, {title}: {rates} tokens/s, {ratio:.2f} times; {outside:.1%} outside llama.cpp", flush=True)


def write_large(vocabulary: Path, path: str, *, width: int = 2048, layers: int = 24) -> int:
    """A random Q4_0 Llama with the tokenizer of another file. Returns the bytes of its KV cache for one token."""
    fields, writer, rng = Reader(vocabulary).fields, gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    ids = len(fields["tokenizer.ggml.tokens"].data)
    sizes = {"block_count": layers, "context_length": 2048, "embedding_length": width, "feed_forward_length": 4 * width}
    for key, value in (sizes | {"attention.head_count": 16}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, field in fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)
    block = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    block |= {"ffn_gate": (4 * width, width), "ffn_up": (4 * width, width), "ffn_down": (width, 4 * width)}
    block |= {"attn_norm": (width,), "ffn_norm": (width,)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    kind = gguf.GGMLQuantizationType.Q4_0
    rows = gguf.quantize(rng.normal(0, 0.02, (width, width)).astype(np.float32), kind)
    for name, shape in (shapes | {"token_embd": (ids, width), "output": (ids, width), "output_norm": (width,)}).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", np.tile(rows, [size // width for size in shape]), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return 2 * 2 * layers * width


def memory(vocabulary: Path) -> None:
    """The peak of the command's and its llama.cpp's resident memory, while both run. The shared server is apart."""
    small, large = 2 * 2 * 30 * 192, write_large(vocabulary, "large.gguf")
    for *given, file, per_token in (
        ("eval", "Q4_0.gguf", small),
        ("compare", ORIGINAL, "Q4_0.gguf", small),
        ("eval", "large.gguf", large),
    ):
        command = [LOSSBOOK, *given, file, *SCORING, "--length", str(LENGTH), "--limit", "1", "--force", "--quiet"]
        child, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                workers = [one for one in child.children() if "".join(one.cmdline()).endswith("worker.py")]
                peak = max(peak, sum(one.memory_info().rss for one in (child, *workers)) if workers else 0)
            time.sleep(0.05)
        assert child.returncode == 0
        size, cache = Path(file).stat().st_size, per_token * LENGTH
        parts = f"the file {megabytes(size)}, the KV cache {megabytes(cache)}, and {megabytes(peak - size - cache)}"
        print(f"{given[0]} {file}: {megabytes(peak)}: {parts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("base", "text", "--programs"):
        parser.add_argument(name, type=lambda path: Path(path).absolute(), **{"required": True} if "-" in name else {})
    parser.add_argument("--vocabulary", type=lambda path: Path(path).absolute(), help="a GGUF, for the large model")
    parser.add_argument("--only", choices=["accuracy", "speed", "memory"])
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(describe_machine())
    with workbench():
        Path("text.txt").write_text(given.text.read_text()[: 8 * LENGTH * max(given.windows, 2)])
        for scheme in SCHEMES:
            run_child([str(given.programs / "llama-quantize"), str(given.base), f"{scheme}.gguf", scheme])
        parts = {
            "accuracy": partial(accuracy, given.programs, given.base, given.windows),
            "speed": partial(speed, given.programs, given.windows, given.rounds),
            "memory": partial(memory, given.vocabulary or given.base),
        }
        for name in [given.only] if given.only else parts:
            parts[name]()


if __name__ == "__main__":
    main()
