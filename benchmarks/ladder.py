"""A ladder of quantizations of SmolLM2-135M: whole commands with the server up and an empty store.

python benchmarks/ladder.py --programs FOLDER --gguf smol-f16.gguf --text WIKI CODE MULTILINGUAL [ROW ...]

FOLDER has llama-quantize and llama-perplexity. The row `kl` needs llama-cpp-python, and uses the first two texts.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from measure import describe_machine, interleave, run_child
from workbench import check_same, lossbook, megabytes, workbench

SMOL, SCHEMES, WINDOWS = "HuggingFaceTB/SmolLM2-135M", ("Q8_0", "Q5_0", "Q4_0"), 4
TEXT_CHARACTERS = 30_000  # llama-perplexity tokenizes its whole file, which should not count against it
stores = (f"store-{number}" for number in itertools.count())


def script(options: argparse.Namespace) -> dict[tuple[str, str], float]:
    """What people write: the reference's logits go to a file, against which each quantization is run."""

    def call(*words: object) -> str:
        command = [options.programs / "llama-perplexity", "-c", 512, "--chunks", WINDOWS, "-t", os.cpu_count(), *words]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
        return done.stdout + done.stderr

    found, base = {}, ("--kl-divergence-base", "base.kld")
    for text in options.names[:2]:
        call("-m", options.gguf, "-f", text, *base)
        for scheme in SCHEMES:
            output = call("-m", f"{scheme}.gguf", "--kl-divergence", *base)
            found[f"{scheme}.gguf", text] = float(re.findall(r"Mean +KLD: +([\d.]+)", output)[0])
    return found


def kl(options: argparse.Namespace) -> None:
    peaks = {}

    def compare(reference: object, *more: str) -> dict[tuple[str, str], float]:
        data = [word for text in options.names[:2] for word in ("--data", text)]
        flags = ("--protocol", "llamacpp", "--limit", WINDOWS, "--store", store := next(stores), "--json")
        child = lossbook("compare", reference, *(f"{scheme}.gguf" for scheme in SCHEMES), *data, *flags, *more)
        size = sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())
        peaks[reference] = f"peak {megabytes(child.peak_bytes)}, store {megabytes(size)}"
        return {(row["model"], row["dataset"]): row["kl_mean"] for row in json.loads(child.output)["results"]}

    ours = {"transformers": (SMOL,), "llama.cpp": (options.gguf, "--engine", "llama.cpp")}
    sides = {name: partial(compare, *arguments) for name, arguments in ours.items()}
    timings = interleave({"script": partial(script, options), **sides}, options.rounds, warm_up=False)
    print(timings.seconds, f"\nThe script's logits file has {megabytes(Path('base.kld').stat().st_size)}.")
    for name, (reference, *_) in ours.items():
        # The peer's build dequantizes for BLAS. With the real kernels, only Q4_0's KL is near that.
        checked = [key for key in timings.results["script"] if name == "transformers" or key[0] == "Q4_0.gguf"]
        same = [
            check_same(str(key), timings.results[name][key], timings.results["script"][key], 0.1) for key in checked
        ]
        print(
            f"{name}: {timings.ratio('script', name):.2f} times as fast "
            f"({timings.median(name):.1f} s against {timings.median('script'):.1f} s); {peaks[reference]}; {same}"
        )


def project(options: argparse.Namespace) -> None:
    """How often each model is loaded, and the share of the run that this takes."""
    lines = ["[datasets]", *(f'{Path(name).stem} = "{name}"' for name in options.names)]
    lines += ["[models]", f'base = "{options.gguf}"', "[quantizations.q]", 'base = "base"', 'with = "llama.cpp"']
    lines += [f'tool_dir = "{options.programs}"', f"scheme = {json.dumps(SCHEMES)}"]
    data = f"data = {json.dumps([Path(name).stem for name in options.names])}"
    lines += ["[[comparisons]]", 'reference = "base"', data, 'protocol = "llamacpp"', f"limit = {WINDOWS}"]
    Path("lossbook.toml").write_text("\n".join(lines))
    child = run_child([sys.executable, __file__, "--count-loads", "run", "--allow-commands", "--store", next(stores)])
    loads = [json.loads(line) for line in Path("loads.jsonl").read_text().splitlines()]
    share = sum(seconds for _, seconds in loads) / child.seconds
    print(f"project: loads {dict(Counter(name for name, _ in loads))}, {share:.0%} of {child.seconds:.1f} s")


def count_loads() -> None:
    from lossbook.cli.main import main
    from lossbook.tasks.models.engines import transformers

    def load(model, *arguments, real=transformers.load):
        started, loaded = time.perf_counter(), real(model, *arguments)
        with Path("loads.jsonl").open("a") as log:
            print(json.dumps([model.name, time.perf_counter() - started]), file=log)
        return loaded

    transformers.load = load
    sys.argv.remove("--count-loads")
    main()


def main() -> None:
    rows, absolute = {"kl": kl, "project": project}, lambda text: Path(text).absolute()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(rows), help=", ".join(rows))
    parser.add_argument("--programs", type=absolute, required=True)
    parser.add_argument("--gguf", type=absolute, required=True, help="SmolLM2-135M as F16")
    parser.add_argument("--text", type=absolute, nargs=3, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.names = [f"{path.name.partition('.')[0]}.txt" for path in options.text]
    print(describe_machine(), flush=True)
    with workbench():
        for path, name in zip(options.text, options.names, strict=True):
            Path(name).write_text(path.read_text(encoding="utf-8")[:TEXT_CHARACTERS], encoding="utf-8")
        for scheme in SCHEMES:
            command = [options.programs / "llama-quantize", options.gguf, f"{scheme}.gguf", scheme]
            subprocess.run(command, capture_output=True, check=True)
        for model in (SMOL, options.gguf):  # starts the server; a tokenizer's first use on a machine is not timed
            lossbook("tokenize", options.names[0], "--tokenizer", model, "--out", "warm.bin")
        for name in options.rows:
            rows[name](options)


if __name__ == "__main__":
    count_loads() if "--count-loads" in sys.argv else main()
