"""What limits cost a scheduled run that has nothing to do, and what a metric costs. The models are tiny.

python benchmarks/gates.py [idle] [metric]
"""

import argparse
import contextlib
import os
import sqlite3
import statistics
from pathlib import Path
from unittest import mock

from measure import describe_machine, interleave
from safetensors.torch import load_file, save_file
from workbench import lossbook, megabytes, result_of, workbench

import tiny

CHECKPOINTS, FAILING, RUNS = 1000, 50, 10
PROJECT = """
datasets.docs = "docs.jsonl"
models = { base = "base", all = "run/*" }
[[comparisons]]
reference = "base"
data = "docs"
protocol = "documents"
"""
LIMITS = "max_kl = {}\nmax_increase = 1e6\nmax_perplexity = 1e6\n"


def checkpoints() -> None:
    tiny.make_model(Path("base"))
    weights = load_file("base/model.safetensors")
    for step in range(CHECKPOINTS):
        (folder := Path(f"run/checkpoint-{step}")).mkdir(parents=True)
        for file in set(Path("base").iterdir()) - {Path("base/model.safetensors")}:
            (folder / file.name).write_bytes(file.read_bytes())
        moved = {name: one * (1 + (step + 1) / 5000) for name, one in weights.items()}
        save_file(moved, folder / "model.safetensors", {"format": "pt"})


def idle() -> None:
    """As a schedule runs it: in a flow, which Prefect records. Some checkpoints fail a limit in every run."""
    import lossbook as api
    from lossbook.flows import local_server, project_flow

    tiny.write_jsonl(Path("docs.jsonl"), ({"text": tiny.prose(8, seed)} for seed in range(2)))
    checkpoints()
    Path("plain.toml").write_text(PROJECT)
    with mock.patch.dict(os.environ, LOSSBOOK_BACKEND="direct"), mock.patch("os.fsync"):
        found = sorted(one.kl_mean for one in api.run("plain.toml", quiet=True).comparisons)
    Path("limits.toml").write_text(PROJECT + LIMITS.format(found[-FAILING - 1]))

    def sizes() -> tuple[int, int]:
        api.sql("FROM runs")  # the catalog counts too
        (file,) = Path(os.environ["LOSSBOOK_HOME"]).rglob("*.db")
        with contextlib.closing(sqlite3.connect(file)) as database:
            query = "SELECT page_size * (page_count - freelist_count) FROM pragma_page_size, pragma_page_count, "
            used = database.execute(query + "pragma_freelist_count").fetchone()[0]
        return sum(path.lstat().st_blocks * 512 for path in Path(".lossbook").rglob("*")), used

    with local_server(), mock.patch("lossbook.flows.public.is_scheduled", lambda _: True):
        sides = {
            name: lambda name=name: project_flow(f"{name}.toml", return_state=True) for name in ("plain", "limits")
        }
        timings = interleave(sides, 5)
        before = sizes()
        for _ in range(RUNS):
            sides["limits"]()
        store, prefect = ((now - then) / RUNS / 1e3 for now, then in zip(sizes(), before, strict=True))
    rows = api.sql("SELECT status, count(*) AS rows FROM gates GROUP BY ALL")
    print(f"{CHECKPOINTS:,} checkpoints under 3 limits: {rows}")
    ratio, seconds = timings.ratio("limits", "plain"), timings.median("limits")
    print(f"an idle run: {ratio:.2f} times as long as without ({seconds:.1f} s)")
    print(f"it adds {store:.1f} KB to the store, and {prefect:.1f} KB to Prefect's database")


def metric() -> None:
    """Whole commands that compute nothing but one more metric, with the server up."""
    tiny.make_model(Path("small"), hidden_size=8, intermediate_size=8, num_hidden_layers=1, context=512)
    rows = ({"domain": f"d{seed % 20}", "text": tiny.prose(230, seed)} for seed in range(25_000))
    tiny.write_jsonl(Path("large.jsonl"), rows)
    command = ("eval", "small", "--data", "large.jsonl", "--protocol", "documents", "--json")
    print(f"scored: {result_of(lossbook(*command))['tokens']:,} tokens")
    expression = "CASE WHEN domain <> 'd{}' AND regexp_matches(token, '[a-m]') THEN nll END"
    runs = [lossbook(*command, "--metric", f"m={expression.format(number)}") for number in range(5)]
    hits = [lossbook(*command) for _ in range(3)]
    seconds, hit = (statistics.median(run.seconds for run in some) for some in (runs, hits))
    print(f"a new metric: {seconds:.1f} s, {megabytes(max(run.peak_bytes for run in runs))}; a hit takes {hit:.1f} s")
    print(lossbook("sql", "SELECT median(seconds) AS step_seconds FROM internal.records WHERE step = 'measure'").output)


def main() -> None:
    rows = {row.__name__: row for row in (idle, metric)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(rows))
    chosen = parser.parse_args().rows
    print(describe_machine())
    for name in chosen:
        with workbench():
            rows[name]()


if __name__ == "__main__":
    main()
