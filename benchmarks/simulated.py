"""How busy the host keeps a fast device. The device is SIMULATED: it waits, and returns arrays of the real sizes.

    python benchmarks/simulated.py eval compare --text wiki.test.raw

All else is real: reading JSONL, GPT-2's tokenizer, Prefect with its server up, the store and the catalog. The time runs
from the call to its result, in a process that has imported its libraries. No model is loaded. The host waits for each
batch before it prepares the next, which is harder on it than a GPU is, where the engine keeps batches queued.
"""

import argparse
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import describe_machine, run_child
from workbench import lossbook, megabytes, workbench

from lossbook.tasks.engines.scorer import Losses, Window
from lossbook.tasks.engines.transformers.head import Head

TOKENIZER = "openai-community/gpt2"
BYTES_PER_TOKEN = 4.45  # of WikiText
LENGTH, WIDTH, BATCH_WINDOWS = 2048, 4096, 8
SPEEDS = {"eval": 200_000, "compare": 40_000}  # tokens a second: a 1B and an 8B model on an H100
TOKENS = {"eval": 20_000_000, "compare": 2_000_000}


class Device:
    """A scorer. Its values depend on the window, so that no two shards share a file, and compress as real ones do."""

    device = torch.device("cpu")

    def __init__(self, speed: float) -> None:
        self.speed, self.details = speed, {"device": "simulated"}
        self.head = Head(torch.zeros(8, WIDTH, dtype=torch.bfloat16), None, 1.0, None)
        self.batches: list[tuple[float, float]] = []  # when each started, and the seconds that it needed
        self._values = np.random.default_rng(0).exponential(3, 1 << 20).astype(np.float32)
        self._states = torch.randn(LENGTH, WIDTH).bfloat16()

    def score(self, windows: Iterable[Window], *, keep_hidden: bool = False, **_: Any) -> Iterator[Losses]:
        windows = iter(windows)
        while batch := list(itertools.islice(windows, BATCH_WINDOWS)):
            started, seconds = time.perf_counter(), sum(len(window.ids) for window in batch) / self.speed
            self.batches.append((started, seconds))
            results = [self._losses(window, keep_hidden) for window in batch]  # as a GPU copies them out meanwhile
            time.sleep(max(0, started + seconds - time.perf_counter()))
            yield from results

    def compare(self, pairs: Iterable[tuple[Window, torch.Tensor]], *_: Any, **__: Any) -> Iterator[Losses]:
        return self.score(window for window, _ in pairs)

    def _losses(self, window: Window, keep_hidden: bool) -> Losses:
        count, start = int(window.scored.sum()), int(window.ids.sum()) % (len(self._values) - 4 * LENGTH)
        nll, entropy, kl, delta_p = self._values[start : start + 4 * count].reshape(4, count)
        hidden = self._states[:count].clone() if keep_hidden else None
        if hidden is not None:
            hidden[:, 0] = torch.from_numpy(nll)
        return Losses(nll, entropy, nll < 1, hidden, kl, kl < 3, delta_p)


def measure(command: str, store: str) -> None:
    """In a process of its own, for its peak memory."""
    import prefect  # noqa: F401
    from transformers import AutoTokenizer  # noqa: F401

    import lossbook as api
    from lossbook.tasks.models import loaded

    device = Device(SPEEDS[command])
    loaded.engine = lambda *_, **__: device
    options = {"data": "corpus.jsonl", "length": LENGTH, "store": store, "quiet": True}
    cpu, started = time.process_time(), time.perf_counter()
    result = api.evaluate("a", **options) if command == "eval" else api.compare("a", "b", **options)
    ended = time.perf_counter()
    report = {
        "tokens": result.tokens,
        "result": f"{result.score_id}, perplexity {result.perplexity!r}",
        "seconds": ended - started,
        "cpu": time.process_time() - cpu,
        "busy": sum(seconds for _, seconds in device.batches),
        "before": device.batches[0][0] - started,
        "after": ended - sum(device.batches[-1]),
    }
    print(json.dumps(report))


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
            child = run_child([sys.executable, script, "--measure", command, f"store-{command}"])
            found = json.loads(child.output)
            between = found["seconds"] - found["busy"] - found["before"] - found["after"]
            print(
                f"{command}, {found['tokens']:,} tokens at {SPEEDS[command]:,} a second: "
                f"busy {found['busy'] / found['seconds']:.1%} of {found['seconds']:.1f} s "
                f"({found['busy'] / child.seconds:.1%} with the imports)\n"
                f"  idle {found['before']:.1f} s before, {between:.1f} s between and {found['after']:.1f} s after the "
                f"batches; {found['cpu']:.1f} CPU-seconds; peak {megabytes(child.peak_bytes)}; "
                f"load {os.getloadavg()[0]:.1f}\n  {found['result']}"
            )


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
