"""`lossbook tokenize` against one call of the tokenizer, and its memory at ten times the size.

python benchmarks/tokenizing.py [--rounds N] [--megabytes N]

The text is the Python source on this machine: the standard library, then the installed packages. Nothing in the first
size is repeated, since repeats would flatter a tokenizer that remembers words. The larger size numbers its copies.
Each side also runs on one line, which gives the time that it needs to start.
"""

import argparse
import itertools
import sys
import sysconfig
from pathlib import Path

from measure import Timings, interleave, run_child
from workbench import lossbook, megabytes, workbench

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_CALL = """
import sys, numpy, transformers
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(open(sys.argv[2]).read(), verbose=False).input_ids
numpy.array(ids, "<u2").tofile(f"{sys.argv[2]}.theirs.bin")
"""


def source_text(size: int) -> str:
    folders = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    texts, held = {}, 0
    for path in itertools.chain.from_iterable(sorted(folder.rglob("*.py")) for folder in folders):
        text = path.read_text("utf-8", "ignore").replace("\0", "").replace("\ufeff", "")
        held += len(text) * (text not in texts)
        texts[text] = None
        if held >= size:
            break
    return "".join(texts)[:size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=20)
    options = parser.parse_args()
    stores = itertools.count()

    def ours(file: str):
        out, store = f"{file}.ours.bin", f"s{next(stores)}"
        return lossbook("tokenize", file, "--tokenizer", TOKENIZER, "--out", out, "--store", store)

    def one_call(file: str):
        return run_child([sys.executable, "-c", ONE_CALL, TOKENIZER, file])

    with workbench():
        Path("small.txt").write_text(text := source_text(options.megabytes * 10**6))
        with Path("large.txt").open("w") as large:
            large.writelines(text.replace("\n\n\n", f"\n# {copy}\n") for copy in range(10))
        Path("line.txt").write_text(text[:80])
        lossbook("server", "ui")
        sides = {
            "one call, start": lambda: one_call("line.txt"),
            "one call": lambda: one_call("small.txt"),
            "ours": lambda: ours("small.txt"),
            "ours, start": lambda: ours("line.txt"),
        }
        timings = interleave(sides, options.rounds, warm_up=False)
        if Path("small.txt.ours.bin").read_bytes() != Path("small.txt.theirs.bin").read_bytes():
            raise SystemExit("the ids differ")
        net = {
            name: [a - b for a, b in zip(timings.seconds[name], timings.seconds[f"{name}, start"], strict=True)]
            for name in ("one call", "ours")
        }
        ratio = Timings(net, timings.results).ratio("one call", "ours")
        print(
            f"{options.megabytes} MB, same ids: {ratio:.2f} times as fast without each side's start, "
            f"{timings.ratio('one call', 'ours'):.2f} with it (server up)"
        )
        for name, child in timings.results.items():
            print(f"  {name}: {timings.median(name):.1f} s, {megabytes(child.peak_bytes)}")
        child = ours("large.txt")
        print(f"{10 * options.megabytes} MB: {child.seconds:.1f} s, {megabytes(child.peak_bytes)}")


if __name__ == "__main__":
    main()
