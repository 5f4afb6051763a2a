"""What a sweep costs a second time, and after an edit to one part of one recipe. The model is tiny.

python benchmarks/sweep.py --programs FOLDER

FOLDER has llama-quantize and llama-imatrix.
"""

import argparse
import json
import statistics
from pathlib import Path

from measure import describe_machine
from workbench import lossbook, workbench

RECIPE = "length = 32\n" + 2 * '[[part]]\nname = "{}"\nsource = "{}.txt"\npacker = "sampled"\nrows = {}\n'
GRID = "--scheme Q4_0 --scheme Q4_1 --scheme Q5_0 --recipe none --recipe one.toml --recipe two.toml --seeds 3"
MEASURED = "SELECT count(*) AS parts FROM artifacts WHERE step = 'measure_importance'"


def write_inputs() -> None:
    from transformers import AutoModelForCausalLM

    import tiny
    from gguf_models import write_gguf

    tiny.make_model("base", tokenizer=(tokenizer := tiny.make_tokenizer()))
    write_gguf("base.gguf", AutoModelForCausalLM.from_pretrained("base"), tokenizer=tokenizer)
    for seed, name in enumerate("abcde"):
        Path(f"{name}.txt").write_text(tiny.prose(400, seed))
    Path("one.toml").write_text(RECIPE.format("a", "a", 2, "b", "b", 2))
    Path("two.toml").write_text(RECIPE.format("a", "a", 2, "c", "c", 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=lambda path: Path(path).absolute(), required=True)
    tool = ["--with", "llama.cpp", "--tool-dir", parser.parse_args().programs]

    def sweep(what: str, times: int = 1) -> None:
        data = ["--data", "d.txt", "--data", "e.txt", "--length", 32, "--json"]
        runs = [lossbook("sweep", "base.gguf", *tool, *GRID.split(), *data) for _ in range(times)]
        seconds, steps = statistics.median(run.seconds for run in runs), json.loads(runs[-1].output)["steps"]
        (measured,) = json.loads(lossbook("sql", MEASURED, "--format", "json").output)
        print(f"{what}: {seconds:.2f} s, {steps}, {measured['parts']} parts measured so far", flush=True)

    print(describe_machine())
    with workbench():
        write_inputs()
        sweep("21 models on two datasets")
        sweep("again", times=5)
        Path("two.toml").write_text(RECIPE.format("a", "a", 2, "c", "c", 3))
        sweep("after an edit")


if __name__ == "__main__":
    main()
