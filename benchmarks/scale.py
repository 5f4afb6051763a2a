"""How lossbook holds up as the store and the corpus grow. The models are tiny, since they are not what is measured.

python benchmarks/scale.py [records] [project] [year] [documents] [tokens] [disk]
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import sqlite3
import statistics
from dataclasses import replace
from pathlib import Path
from unittest import mock

from aging import HOURS, age
from measure import interleave
from workbench import lossbook, megabytes, result_of, stop_server, workbench

from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.records import all_records, write_record
from lossbook.store.runs import all_runs, write_run

import tiny

EVAL = ("eval", "model", "--data", "docs.jsonl", "--protocol", "documents", "--json")
LEADERBOARD = "SELECT model, perplexity, ci_low, ci_high FROM perplexity ORDER BY perplexity LIMIT 20"
RECORDS_IN_A_RUN = 50
PROJECT = """
datasets = { docs = "../docs.jsonl" }
models = { all = "models/*" }
evaluations = [{ data = "docs", protocol = "documents" }]
"""


def corpus(documents: int, words: int = 20) -> None:
    tiny.write_jsonl(Path("docs.jsonl"), ({"text": tiny.prose(words, seed)} for seed in range(documents)))


def pad(store: Store, total: int) -> None:
    """Add copies of a real run under other keys and names, as if many models had been scored."""
    by_step, (run,) = {record.step: record for record in all_records(store)}, all_runs(store)
    (entry,) = (entry for entry in run.entries if entry.kind == "score")
    with mock.patch("os.fsync"):
        for number in range(total):
            last = number % RECORDS_IN_A_RUN == RECORDS_IN_A_RUN - 1
            model, key = by_step["summarize" if last else "score"], digest_of(number)
            output = replace(model.output, digest=digest_of(key), file=f"objects/losses/00/{digest_of([key])}.parquet")
            inputs = {
                role: [replace(one, digest=digest_of([key, role])) for one in items]
                for role, items in model.inputs.items()
            }
            record = write_record(store, key, replace(model, key=key, output=output, inputs=inputs))
            if last:
                body = entry.body | {"model": f"model-{number}", "score_id": key[:12]}
                write_run(
                    store, replace(run, id=key[:12], entries=[replace(entry, slot=key, record_id=record.id, body=body)])
                )


def records() -> None:
    corpus(100)
    lossbook(*EVAL, "--store", "few")
    stop_server()
    shutil.copytree("few", "many")
    for name, total in (("few", 100), ("many", 100_000)):
        pad(Store.find(name), total)
        rebuild = lossbook("sql", LEADERBOARD, "--store", name)
    print(f"rebuilding the catalog from 100,000 records: {rebuild.seconds:.1f} s, {megabytes(rebuild.peak_bytes)}")
    commands = {
        "a cached run": [EVAL],
        "a leaderboard query": [("sql", LEADERBOARD)],
        "both in turn": [EVAL, ("sql", LEADERBOARD)],
    }
    for title, some in commands.items():
        print(f"{title}, 100,000 records against 100: {compared(some, 'many', 'few', rounds=9)}")


def compared(commands: list[tuple[str, ...]], large: str, small: str, *, rounds: int) -> str:
    """How long the commands take in one store, against another."""
    sides = {name: lambda name=name: [lossbook(*one, "--store", name) for one in commands] for name in (small, large)}
    timings = interleave(sides, rounds)
    return f"{timings.ratio(large, small):.2f} times as long ({timings.median(large):.2f} s)"


def project() -> None:
    """A new checkpoint in a project that has 100 cached ones, against the same in a project that has none."""
    corpus(20)
    tokenizer, seeds = tiny.make_tokenizer(), itertools.count()
    for name, models in (("crowded", 100), ("empty", 0)):
        for seed in itertools.islice(seeds, models):
            tiny.make_model(f"{name}/models/{seed}", seed=seed, tokenizer=tokenizer)
        tiny.make_model(f"{name}/models/new", seed=next(seeds), tokenizer=tokenizer)
        Path(name, "lossbook.toml").write_text(PROJECT)
        lossbook("run", name)

    def with_a_new_model(name: str) -> float:
        tiny.make_model(f"{name}/models/new", seed=next(seeds), tokenizer=tokenizer)
        return lossbook("run", name).seconds

    rounds = [{name: with_a_new_model(name) for name in ("crowded", "empty")[::way]} for way in (1, -1, 1, -1, 1)]
    extra = statistics.median(one["crowded"] - one["empty"] for one in rounds)
    alone = statistics.median(one["empty"] for one in rounds)
    print(f"a new model alone takes {alone:.1f} s, and beside 100 cached ones {extra:.1f} s more")


def year() -> None:
    """A project of 100 models after a year of hourly runs, with new weights once a day, against its first day."""
    corpus(20)
    tokenizer = tiny.make_tokenizer()
    for seed in range(100):
        tiny.make_model(f"hourly/models/{seed}", seed=seed, tokenizer=tokenizer)
    Path("hourly/lossbook.toml").write_text(PROJECT)
    Path("hourly/reporting.toml").write_text(PROJECT + 'report = { out = "report.html" }')
    lossbook("run", "hourly", "--store", "day")
    idle_growth()
    stop_server()
    a_year_later()


def idle_growth(runs: int = 20) -> None:
    """As a schedule runs it: in a flow, which Prefect records."""
    from lossbook.flows import local_server, project_flow

    def sizes() -> tuple[int, int]:
        lossbook("sql", LEADERBOARD, "--store", "day")  # the catalog counts too, and Prefect records meanwhile
        (database,) = Path(os.environ["LOSSBOOK_HOME"]).rglob("*.db")
        with contextlib.closing(sqlite3.connect(database)) as connection:
            query = "SELECT page_size * (page_count - freelist_count) FROM "
            query += "pragma_page_size, pragma_page_count, pragma_freelist_count"
            return sum(path.lstat().st_blocks * 512 for path in Path("day").rglob("*")), *connection.execute(
                query
            ).fetchone()

    with local_server():
        before = sizes()
        for _ in range(runs):
            project_flow("hourly", {"store": "day"})
        store, prefect = ((now - then) / runs / 1e3 for now, then in zip(sizes(), before, strict=True))
    print(f"an idle run adds {store:.1f} KB to the store, and {prefect:.1f} KB to Prefect's database")


def a_year_later() -> None:
    age(Store.find(shutil.copytree("day", "year")))
    rebuild = lossbook("sql", LEADERBOARD, "--store", "year")
    print(f"rebuilding the catalog after {HOURS:,} runs: {rebuild.seconds:.1f} s, {megabytes(rebuild.peak_bytes)}")
    commands = {
        "a query": [("sql", LEADERBOARD)],
        "an idle run": [("run", "hourly")],
        "both in turn": [("run", "hourly"), ("sql", LEADERBOARD)],
        "an idle run with a report": [("run", "hourly/reporting.toml")],
    }
    for title, some in commands.items():
        print(f"{title}, after a year against the first day: {compared(some, 'year', 'day', rounds=5)}")


def documents() -> None:
    for count in (10_000, 10_100, 100_000):
        corpus(count)
        child = lossbook(*EVAL, "--store", "large" if count > 20_000 else "growing")
        print(
            f"{count:,} documents, {result_of(child)['tokens']:,} tokens: "
            f"{child.seconds:.0f} s, {megabytes(child.peak_bytes)}"
        )
    query = """SELECT sum(count) AS tokens, count(*) AS shards FROM artifacts JOIN runs USING (run_id)
        WHERE kind = 'losses' GROUP BY started_at ORDER BY started_at"""
    first, second = json.loads(lossbook("sql", query, "--format", "json", "--store", "growing").output)
    print(
        f"appending 1% scored {second['tokens'] / first['tokens']:.1%} again: "
        f"{second['shards']} shards, of {first['shards']}"
    )


def tokens() -> None:
    """The 20 worst of one model's 10 million tokens, beside another model's."""
    import numpy as np

    np.random.default_rng(0).integers(0, 300, 10_200_000).astype("<u2").tofile("ids.bin")
    for seed in (1, 2):
        tiny.make_model(
            f"lean-{seed}", seed=seed, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
    scored = result_of(lossbook("eval", "lean-1", "--data", "ids.bin", "--store", "wide", "--json"))["tokens"]
    lossbook("eval", "lean-2", "--data", "ids.bin", "--store", "wide", "--limit", 10_000)
    stop_server()
    query = "FROM token_nll JOIN perplexity USING (score_id) WHERE model = 'lean-1' ORDER BY nll DESC LIMIT 20"
    seconds = interleave({"query": lambda: lossbook("sql", query, "--store", "wide")}, 5).median("query")
    print(f"the 20 worst of {scored:,} tokens, whole command: {seconds:.2f} s")


def disk() -> None:
    """llama.cpp's logits file has two bytes for each id of each scored token."""
    models = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("text.txt").write_text(tiny.prose(8000))
    row = result_of(
        lossbook(
            "compare",
            *models,
            "--data",
            "text.txt",
            "--protocol",
            "llamacpp",
            "--limit",
            8,
            "--store",
            "disk",
            "--json",
        )
    )
    ours, theirs = sum(path.stat().st_size for path in Path("disk/objects").rglob("*.*")), row["tokens"] * 2 * 49_152
    print(f"a comparison of {row['tokens']:,} tokens: {ours / 1e6:.1f} MB, {ours / theirs:.1%} of a logits file")


def main() -> None:
    rows = {row.__name__: row for row in (records, project, year, documents, tokens, disk)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(rows))
    chosen = parser.parse_args().rows
    with workbench():
        tiny.make_model("model")
        for name in chosen:
            rows[name]()


if __name__ == "__main__":
    main()
