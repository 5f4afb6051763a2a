"""lossbook against each peer on the same work, interleaved, with the results checked against each other.

python benchmarks/speed.py --data FOLDER [--lm-eval PATH] [--dvc PATH] [--llama-perplexity PATH --gguf FILE] [ROW ...]

FOLDER holds mixed.jsonl and wikitext-2/wiki.test.raw. A row whose peer is not given is skipped. Every timed lossbook
command gets an empty store, and starts with no server running unless its row says otherwise.
"""

import argparse
import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import Child, describe_machine, interleave, restart_with_avx2, run_child
from workbench import check_same, lossbook, megabytes, result_of, stop_server, workbench

DISTILGPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
PLAIN = [sys.executable, str(Path(__file__).with_name("plain.py").absolute())]
stores = (f"store-{number}" for number in itertools.count())


def ours(*arguments: object, cold: bool = True) -> Child:
    try:
        return lossbook("eval", *arguments, "--store", next(stores), "--json")
    finally:
        if cold:
            stop_server()  # also keeps it from taking any time from the peer


def race(options: argparse.Namespace, peer: Callable[[], Child], mine: Callable[[], Child]) -> tuple[str, Child, Child]:
    """The times are the children's own, without the stopping of the server."""
    runs: dict[str, list[Child]] = {"peer": [], "ours": []}
    sides = {"peer": lambda: runs["peer"].append(peer()), "ours": lambda: runs["ours"].append(mine())}
    interleave(sides, options.rounds, warm_up=False)
    pairs = [(a.seconds, b.seconds) for a, b in zip(runs["peer"], runs["ours"], strict=True)]
    seconds = [statistics.median(side) for side in zip(*pairs, strict=True)]
    peaks = [megabytes(max(run.peak_bytes for run in side)) for side in runs.values()]
    cpu = statistics.median(a.cpu_seconds / b.cpu_seconds for a, b in zip(runs["peer"], runs["ours"], strict=True))
    line = (
        f"{statistics.median(a / b for a, b in pairs):.2f} times as fast, "
        f"{statistics.median(b - a for a, b in pairs):+.2f} s "
        f"({seconds[1]:.2f} s against {seconds[0]:.2f} s; {peaks[1]} against {peaks[0]}; "
        f"{cpu:.2f} by CPU time, without the server's)"
    )
    return line, runs["peer"][-1], runs["ours"][-1]


def against_plain(
    options: argparse.Namespace, kind: str, file: Path, length: int, limit: int, cold: bool = True
) -> str:
    protocol = {"blocks": "blocks", "padded": "documents"}[kind]
    line, peer, mine = race(
        options,
        lambda: run_child([*PLAIN, kind, DISTILGPT2, str(file), str(length), str(limit)]),
        lambda: ours(
            DISTILGPT2, "--data", file, "--protocol", protocol, "--length", length, "--limit", limit, cold=cold
        ),
    )
    return f"{line}; {check_same(kind, result_of(mine)['perplexity'], float(peer.output))}"


def scoring(options: argparse.Namespace) -> str:
    """Scoring alone, against the plain loop and the matrix peak."""
    import engine

    return "".join(f"\n  {engine.blocks_row(model, options.rounds)}" for model in engine.MODELS)


def blocks(options: argparse.Namespace) -> str:
    return against_plain(options, "blocks", options.data / "wikitext-2/wiki.test.raw", 1024, options.windows)


def documents(options: argparse.Namespace) -> str:
    return against_plain(options, "padded", options.data / "mixed.jsonl", 512, 128)


def rolling(options: argparse.Namespace) -> str | None:
    if not options.lm_eval:
        return None
    file, limit = options.data / "mixed.jsonl", 64
    task = {
        "task": "mixed",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    Path("tasks").mkdir(exist_ok=True)
    Path("tasks/mixed.yaml").write_text(json.dumps(task))

    def peer(batch: int) -> Child:
        model = f"pretrained={DISTILGPT2},dtype=float32,max_length=512"
        flags = f"--tasks mixed --include_path tasks --device cpu --limit {limit} --batch_size {batch}".split()
        return run_child([options.lm_eval, "--model", "hf", "--model_args", model, *flags], {"HF_DATASETS_CACHE": "hf"})

    best = min((8, 2, 1), key=lambda batch: peer(batch).seconds)
    mine = functools.partial(
        ours, DISTILGPT2, "--data", file, "--protocol", "rolling", "--length", 512, "--limit", limit
    )
    line, theirs, result = race(options, lambda: peer(best), mine)
    found = float(re.findall(r"bits_per_byte *\|[^|]*\| *([\d.]+)", theirs.output)[0])
    return f"{line}; its best batch size is {best}; {check_same('rolling', result_of(result)['bits_per_byte'], found)}"


def llamacpp(options: argparse.Namespace) -> str | None:
    if not (options.llama_perplexity and options.gguf):
        return None
    file = options.data / "wikitext-2/wiki.test.raw"
    command = [options.llama_perplexity, "-m", str(options.gguf), "-f", str(file), "-c", "512", "--chunks", "64"]
    merged = ["sh", "-c", '"$@" -t "$(getconf _NPROCESSORS_ONLN)" 2>&1', "sh", *command]
    mine = functools.partial(ours, SMOL, "--data", file, "--protocol", "llamacpp", "--limit", 64)
    line, theirs, result = race(options, lambda: run_child(merged), mine)
    found = float(re.findall(r"PPL = ([\d.]+)", theirs.output)[0])
    # Its attention cache is float16.
    return f"{line}; {check_same('llamacpp', result_of(result)['perplexity'], found, 1e-3)}"


def nothing(options: argparse.Namespace) -> str:
    """A repeated command on a local model."""
    model, file = snapshot_download(DISTILGPT2, allow_patterns=["config.json"]), options.data / "mixed.jsonl"
    Path("lossbook.toml").write_text(
        f"[datasets]\nmixed = {json.dumps(str(file))}\n[models]\nbase = {json.dumps(model)}\n"
        '[[evaluations]]\ndata = "mixed"\nlength = 256\nlimit = 2\n'
    )
    commands = {"eval": ("eval", model, "--data", file, "--length", 256, "--limit", 2), "run": ("run",)}
    for command in commands.values():
        lossbook(*command)
    stop_server()
    peers = {"import torch": [sys.executable, "-c", "import torch"]}
    if options.dvc:
        peers["dvc repro"] = [options.dvc, "repro"]
        stage = ["stage", "add", "-n", "score", "-d", model, "-d", str(file), "-o", "score.txt", "echo 1 > score.txt"]
        for words in (
            ["init", "--no-scm"],
            ["config", "core.analytics", "false"],
            ["config", "core.check_update", "false"],
            stage,
            ["repro"],
        ):
            subprocess.run(
                [options.dvc, *words], check=True, capture_output=True, env=os.environ | {"DVC_NO_ANALYTICS": "1"}
            )
    time.sleep(2)  # files that changed just now would be hashed again
    many = argparse.Namespace(rounds=3 * options.rounds)
    return "".join(
        f"\n  {name} against {peer}: "
        + race(many, functools.partial(run_child, words), functools.partial(lossbook, *command))[0]
        for name, command in commands.items()
        for peer, words in peers.items()
    )


def tiny(options: argparse.Namespace) -> str:
    """One tiny window, with the server already up."""
    Path("tiny.txt").write_text((options.data / "wikitext-2/wiki.test.raw").read_text(encoding="utf-8")[:2000])
    lossbook("server", "ui")
    try:
        return against_plain(options, "blocks", Path("tiny.txt"), 64, 1, cold=False)
    finally:
        stop_server()


ROWS = {row.__name__: row for row in (scoring, blocks, documents, rolling, llamacpp, nothing, tiny)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--gguf", type=lambda text: Path(text).absolute(), help="SmolLM2-135M as F32")
    for peer in ("--lm-eval", "--dvc", "--llama-perplexity"):
        parser.add_argument(peer, type=lambda text: str(Path(text).absolute()), help="the peer's program")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--windows", type=int, default=48, help="in the row blocks")
    parser.add_argument("--avx2", action="store_true", help="as on a CPU without AVX-512")
    options = parser.parse_args()
    if options.avx2:
        restart_with_avx2()
    print(describe_machine(), flush=True)
    with workbench():
        # Downloads, and the creation of Prefect's database, happen once on a machine, and are not timed.
        models = (DISTILGPT2, SMOL) if "llamacpp" in options.rows else (DISTILGPT2,)
        ours(*models, "--data", options.data / "mixed.jsonl", "--length", 16, "--limit", 1)
        for name in options.rows:
            print(f"{name}: {ROWS[name](options) or 'skipped, since its peer was not given'}", flush=True)


if __name__ == "__main__":
    main()
