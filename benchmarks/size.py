"""Chosen tensor types against llama.cpp's stock mixes: KL at no more bytes, with the same importance matrix.

    python benchmarks/size.py FOLDER --tool-dir DIR --converter DIR --text WIKI CODE MULTILINGUAL --budget Q3_K_M:held

The first third of each text calibrates, and the last third is scored. No verdict goes by it, so it flatters nothing.
`:held` keeps the embedding in the stock mix's type. With `--whole` it runs the command itself, with repetitive code
among the held-out sources. FOLDER keeps the store, so a second run computes only what is new.
"""

import argparse
import contextlib
import os
from dataclasses import replace
from pathlib import Path

import lossbook
from lossbook.flows.execute import pipeline
from lossbook.flows.options.quantizers import QuantizeOptions
from lossbook.flows.pipelines.comparisons import compared
from lossbook.flows.pipelines.holdout import Holdout
from lossbook.flows.pipelines.quantization import Quantization
from lossbook.flows.pipelines.quantize import find_set
from lossbook.flows.pipelines.size_plan import plan_for
from lossbook.store.errors import InputError
from lossbook.tasks.quantizers.llama_cpp.programs import exactly
from lossbook.tasks.quantizers.llama_cpp.size_steps import judge_types

TEXTS = ("wiki", "code", "multilingual")
EMBEDDING = "token_embd.weight"


@contextlib.contextmanager
def timed(what):
    """In CPU time, with that of the tools, so that other work on the machine does not count."""
    start = sum(os.times()[:4])
    yield
    print(f"{what}: {sum(os.times()[:4]) - start:.1f} CPU-seconds")


def write_texts(texts, rows):
    recipe = "length = 256\n"
    for index, (name, path) in enumerate(zip(TEXTS, texts, strict=True)):
        text = path.read_text()
        third = len(text) // 3
        Path(f"calibrate-{name}.txt").write_text(text[:third])
        Path(f"test-{name}.txt").write_text(text[2 * third :])
        share = len(range(index, rows, len(texts)))
        recipe += f'[[part]]\nname = "{name}"\nsource = "calibrate-{name}.txt"\npacker = "sampled"\nrows = {share}\n'
    Path("mix.toml").write_text(recipe)
    lines = (f"    self.assertEqual(table[{row}], expected[{row}])\n" for row in range(400))
    Path("repetitive.txt").write_text("".join(lines))
    return [f"test-{name}.txt" for name in TEXTS]


@pipeline("quantize", QuantizeOptions)
def against_stock(run, options, model, scheme, is_held, tests):
    """The command's own steps, but for its other rivals and its verdict."""
    inputs = run.inputs
    base = inputs.model(model)
    rows = find_set(inputs, "mix.toml", base, {})
    scoring = {key: options[key] for key in ("limit", "engine") if key in options}
    holdout = Holdout.of(inputs, base, rows, [(inputs.source(test), {}) for test in tests], scoring)
    stock = Quantization.of(inputs, base, "llama.cpp", scheme, options)

    def work():
        baselines, calibration, ours = holdout.checked(run), rows(run), stock
        with contextlib.suppress(InputError):  # this is refused just before the sensitivities
            plan_for(run, ours, calibration, holdout.reference, 1)
        with timed("sensitivities, with loading"):
            plan = plan_for(run, ours, calibration, holdout.reference, scheme)
        if is_held:
            types = ((exactly(EMBEDDING), plan.stock[scheme][EMBEDDING]),)
            ours = replace(stock, setup=replace(stock.setup, tensor_types=types))
            plan = plan_for(run, ours, calibration, holdout.reference, scheme)
        chosen = tuple((exactly(name), kind) for name, kind in plan.chosen.items())
        ours = replace(ours, setup=replace(ours.setup, scheme=plan.scheme, chosen_types=chosen))

        for baseline in baselines:
            with timed(f"forward pass of {baseline.reference.label}"):
                baseline.prepare(run)
        sums, sizes = [], []
        for name, one in {f"chosen for {scheme}{' held' * is_held}": ours, scheme: stock}.items():
            made = one.made(run, calibration, name, origin=name).model
            results = [each.compare(run, compared(made, each.reference, scoring)) for each in baselines]
            sums += [result.record.pieces[-1] for result in results]
            sizes.append(made.size)
        print(f"{scheme}{', embedding held' * is_held}: {sizes[0]:,} bytes against {sizes[1]:,}")
        figures = run.step(judge_types(divergences=sums, sources=len(tests))).facts["figures"]
        for test, theirs in zip([*tests, "all"], figures[1], strict=True):
            ratio, low, high = (1 + theirs[f"difference{end}"] / theirs["kl_mean"] for end in ("", "_low", "_high"))
            print(f"  {test}: stock KL {theirs['kl_mean']:.4f}, ratio {ratio:.2f} ({low:.2f} to {high:.2f})")
        computed = {record.step for record in run.records.values() if not run.is_hit(record)}
        print("  measured:", sorted(step for step in computed if step.startswith("measure")) or "nothing")

    run.job(scheme, work)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    for flag in ("--tool-dir", "--converter"):
        parser.add_argument(flag, type=os.path.abspath, required=True)
    parser.add_argument("--text", type=lambda path: Path(path).absolute(), nargs=3, metavar=TEXTS, required=True)
    parser.add_argument("--budget", nargs="+", default=["Q4_K_M", "Q4_K_M:held", "Q3_K_M:held", "IQ4_XS:held"])
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--windows", type=int, default=10, help="of each text")
    parser.add_argument("--engine", default="transformers", help="which dequantizes; or llama.cpp, for its kernels")
    parser.add_argument("--python", type=os.path.abspath, help="for the converter")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--whole", action="store_true")
    asked = parser.parse_args()

    asked.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(asked.folder)
    tests = write_texts(asked.text, asked.rows)
    options = {name: getattr(asked, name) for name in ("tool_dir", "converter", "python", "engine", "threads")}
    options |= {"limit": asked.windows, "store": ".lossbook", "quiet": True}
    for budget in asked.budget:
        scheme, _, held = budget.partition(":")
        if asked.whole:
            given = {"size": scheme, "calibration": "mix.toml", "holdout": [*tests, "repetitive.txt"], **options}
            rows = lossbook.quantize(asked.model, "llama.cpp", out="best.gguf", **given).allocation
            for row in rows:
                print(*(row[name] for name in ("dataset", "scheme", "size_bytes", "kl_mean", "ratio", "verdict")))
            print(rows[0]["reason"])
        else:
            against_stock(asked.model, scheme, bool(held), tests, **options).or_raise()


if __name__ == "__main__":
    main()
