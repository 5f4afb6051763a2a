"""`--protocol responses` on short chats that share a system prompt, with shared prefixes on and off.

python benchmarks/chats.py [--chats N] [--prompts N] [--prompt-tokens N] [--rounds N] [--model NAME]

These are whole commands with the server up and an empty store. Each token's loss must agree between the two.
"""

import argparse
import itertools
import json
import statistics
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from measure import Child, describe_machine, interleave, run_child
from transformers import AutoTokenizer
from workbench import LOSSBOOK, check_same, lossbook, megabytes, result_of, workbench

QUESTION_TOKENS, ANSWER_TOKENS = 20, 30  # on average
TOLERANCE = 2e-4  # Nats, in one token's loss.
# The command as it runs a model that fails the proof. No option does that, since the results are the same.
WITHOUT = """
from lossbook.cli.main import main
from lossbook.tasks.engines.transformers.self_check import SelfCheck
SelfCheck.shares_prefixes = lambda _: False
main()
"""
COMMANDS = {"on": [LOSSBOOK], "off": [sys.executable, "-c", WITHOUT]}
stores = (f"store-{number}" for number in itertools.count())


def write_chats(file: Path, options: argparse.Namespace) -> None:
    """From Python's manual. The system prompts take turns."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = itertools.cycle(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])

    def text(tokens: int) -> str:
        return tokenizer.decode(list(itertools.islice(ids, tokens))).strip()

    prompts = [text(options.prompt_tokens) for _ in range(options.prompts)]
    with file.open("w", encoding="utf-8") as lines:
        for number in range(options.chats):
            turns = {
                "system": prompts[number % len(prompts)],
                "user": text(QUESTION_TOKENS + number % 21 - 10),
                "assistant": text(ANSWER_TOKENS + number % 31 - 15),
            }
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"messages": messages}), file=lines)


def evaluate(side: str, model: str, *flags: str) -> tuple[Child, str]:
    store = next(stores)
    words = ["eval", model, "--data", "chats.jsonl", "--protocol", "responses", "--store", store, "--json", *flags]
    return run_child([*COMMANDS[side], *words]), store


def token_losses(store: str) -> list[float]:
    query = "SELECT nll FROM token_nll ORDER BY document, position"
    rows = lossbook("sql", query, "--store", store, "--format", "json")
    return [row["nll"] for row in json.loads(rows.output)]


def race(options: argparse.Namespace) -> str:
    runs: dict[str, list[Child]] = {side: [] for side in COMMANDS}

    def run(side: str) -> str:
        child, store = evaluate(side, options.model)
        runs[side].append(child)
        return store

    timings = interleave({side: partial(run, side) for side in COMMANDS}, options.rounds, warm_up=False)
    on, off = (token_losses(store) for store in timings.results.values())
    largest = max(abs(ours - theirs) for ours, theirs in zip(on, off, strict=True))
    if not largest <= TOLERANCE:
        raise SystemExit(f"A token's loss differs by {largest:.1e} nats")
    same = check_same("chats", *(result_of(children[-1])["perplexity"] for children in runs.values()))
    sides = "; ".join(
        f"{side} {timings.median(side):.1f} s, {statistics.median(one.cpu_seconds for one in children):.0f} s of CPU, "
        f"{megabytes(max(one.peak_bytes for one in children))}"
        for side, children in runs.items()
    )
    return (
        f"{timings.ratio('off', 'on'):.2f} times as fast ({sides}); {same}, "
        f"and the losses of {len(on):,} tokens by at most {largest:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or an absolute path")
    parser.add_argument("--chats", type=int, default=200)
    parser.add_argument("--prompts", type=int, default=1, help="different system prompts")
    parser.add_argument("--prompt-tokens", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    with workbench():
        write_chats(Path("chats.jsonl"), options)
        lossbook("server", "ui")
        evaluate("on", options.model, "--limit", "1")  # Downloads and hashes happen once on a machine.
        print("chats:", race(options))


if __name__ == "__main__":
    main()
