"""How busy the host keeps a fast device. The device is SIMULATED: it waits, and returns arrays of the real sizes.

    python benchmarks/simulated.py eval compare --text wiki.test.raw

All else is real: the whole command from the start of its process, reading JSONL, GPT-2's tokenizer, Prefect with its
server up, the store and the catalog. The engine's libraries are imported, but no weights are loaded. The host waits for
each batch before it prepares the next, which is harder on it than a GPU is, where the engine keeps batches queued.
"""

import argparse
import functools
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

from measure import describe_machine, run_child
from workbench import lossbook, megabytes, result_of, workbench

TOKENIZER = "openai-community/gpt2"
BYTES_PER_TOKEN = 4.45  # of WikiText
LENGTH = 2048
SPEEDS = {"eval": 200_000, "compare": 40_000}  # tokens a second: a 1B and an 8B model on an H100
TOKENS = {"eval": 20_000_000, "compare": 2_000_000}


def measure(command: str, *arguments: str) -> None:
    """Run the command in this process, and leave the device's batches in a file."""
    from lossbook.cli import main
    from lossbook.tasks.models import loaded

    @functools.cache
    def device() -> Any:
        from simulated_device import Device

        return Device(SPEEDS[command], LENGTH)

    def run(_: object, real: Any = main.run) -> int:
        status = real([command, *arguments])
        Path("batches.json").write_text(json.dumps(device().batches))
        return status

    loaded.engine, main.run = lambda *_, **__: device(), run
    main.main()


def prepare(text: Path, tokens: int) -> None:
    """Two checkpoints that are never run, and documents of ten paragraphs drawn from `text`."""
    from transformers import AutoTokenizer

    from tiny import make_model

    for seed, name in enumerate("ab"):
        make_model(Path(name), seed=seed, tokenizer=AutoTokenizer.from_pretrained(TOKENIZER), context=LENGTH)
    Path("small.txt").write_text("A few words.")
    paragraphs, draw = [line for line in text.read_text().splitlines() if line.strip()], random.Random(0)
    with Path("corpus.jsonl").open("w") as corpus:
        size = 0
        while size < tokens * BYTES_PER_TOKEN:
            size += len(document := "\n".join(draw.choices(paragraphs, k=10)))
            print(json.dumps({"text": document}), file=corpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="+", choices=SPEEDS)
    parser.add_argument("--text", type=Path, required=True, help="English prose, a paragraph on each line")
    parser.add_argument("--scale", type=float, default=1, help="of the corpus")
    given, script = parser.parse_args(), str(Path(__file__).resolve())
    text = given.text.resolve()
    print(f"SIMULATED device. Host: {describe_machine()}")
    with workbench():
        for command in given.commands:
            prepare(text, round(TOKENS[command] * given.scale))
            lossbook("tokenize", "small.txt", "--tokenizer", "a", "--out", "small.bin", "--force")  # starts the server
            models, started = "a" if command == "eval" else "ab", time.time()
            flags = f"--data corpus.jsonl --length {LENGTH} --store store-{command} --json".split()
            child = run_child([sys.executable, script, "--measure", command, *models, *flags])
            batches, result = json.loads(Path("batches.json").read_text()), result_of(child)
            busy, before = sum(seconds for _, seconds in batches), batches[0][0] - started
            after = started + child.seconds - sum(batches[-1])
            between = child.seconds - busy - before - after
            print(
                f"{command}, {result['tokens']:,} tokens at {SPEEDS[command]:,} a second: "
                f"busy {busy / child.seconds:.1%} of {child.seconds:.1f} s\n"
                f"  idle {before:.1f} s before, {between:.1f} s between and {after:.1f} s "
                f"after the batches; {child.cpu_seconds:.1f} CPU-seconds; peak {megabytes(child.peak_bytes)}; "
                f"load {os.getloadavg()[0]:.1f}\n  {result['score_id']}, perplexity {result['perplexity']!r}"
            )


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
