"""Seeded faults in one store, beside real runs. The script ends with an error if a result is wrong or lost.

python benchmarks/faults.py [faults] [crowd] [gc] [--faults N] [--writers N] [--seed N]

Writers are `eval --out` and `compare --out`, two to a dataset, and each is replaced when it ends. They report their
commits, and a fault follows every few. The seed fixes the faults and their spacing; what they hit depends on timing.
`crowd` has eight processes want one result, with queries beside them. `gc` takes all it can, again and again,
beside runs that mostly hit.
"""

import argparse
import gc
import importlib
import json
import math
import os
import random
import select
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from workbench import workbench

import tiny

STORE = Path("shared")
WEIGHTS = {"kill": 40, "flip": 25, "delete": 15, "gc": 20}
LAST_STEPS = {"eval": "summarize", "compare": "summarize_comparison"}
FIGURES = ("tokens", "nll_sum", "perplexity", "ratio", "kl_mean")
WARM = """transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto
    transformers.models.llama.modeling_llama lossbook.cli.main lossbook.flows.backends.flow
    lossbook.flows.backends.tasks lossbook.flows.pipelines.compare lossbook.flows.pipelines.upkeep
    lossbook.tasks.engines.transformers.engine lossbook.tasks.engines.transformers.load
    lossbook.tasks.tokenization.encoder lossbook.tasks.scoring.score_files prefect.flow_engine prefect.task_engine"""


def command(question: int, out: str) -> list[str]:
    data = Path(f"docs-{question}.jsonl")
    if not data.exists():
        tiny.write_jsonl(data, ({"text": tiny.prose(20, 1000 * question + seed)} for seed in range(150)))
    start = ["compare", "alpha", "beta"] if question % 2 else ["eval", "alpha"]
    return [*start, "--data", str(data), "--protocol", "documents", "--shard-tokens", "150", "--out", out, "--quiet"]


def forked(work: Callable[[], int | None]) -> int:
    """Work in a copy of this process, which has done the imports. It must start no threads, so it runs no model."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = work() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def has_ended(pid: int) -> bool:
    return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def finish(work: Callable[[], int | None]) -> None:
    if os.waitpid(forked(work), 0)[1]:
        raise SystemExit(1)


def lossbook(name: str, *arguments: object) -> int:
    """Run a command in this process, with its output in NAME.json and NAME.log."""
    from lossbook.cli.main import run

    with Path(f"{name}.json").open("w") as sys.stdout, Path(f"{name}.log").open("w") as sys.stderr:
        status = run(list(map(str, arguments)))
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    return status


def ask(name: str, question: int, store: Path) -> int:
    return lossbook(name, *command(question, f"{name}.parquet"), "--json", "--store", store)


def write(name: str, question: int, commits: int) -> int:
    from lossbook.store import journal

    add = journal.add

    def reported(store: Any, file: str, content: bytes) -> None:
        add(store, file, content)
        if file.startswith("records/"):
            body = json.loads(content)
            made = [artifact["file"] for artifact in (body["output"], *body["pieces"][:8])]
            os.write(commits, json.dumps([os.getpid(), body["step"], file, made]).encode() + b"\n")

    journal.add = reported
    return ask(name, question, STORE)


@dataclass
class Writer:
    name: str
    question: int
    steps: list[str] = field(default_factory=list)  # that it has committed
    killed: bool = False


class Trial:
    def __init__(self, seed: int) -> None:
        self.plan, self.aim = random.Random(seed), random.Random(seed + 1)
        self.reading, self.writing = os.pipe()
        self.writers: dict[int, Writer] = {}  # by pid, ended ones too
        self.live: set[int] = set()
        self.done: list[Writer] = []
        self.questions = 0
        self.committed: list[str] = []
        self.recent: deque[str] = deque(maxlen=60)  # objects, which are about to be read
        self.struck: set[str] = set()  # the files that a fault has changed or taken
        self.faults: Counter[str] = Counter()

    def run(self, faults: int, writers: int) -> None:
        kinds = self.plan.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)
        waiting, unread = deque((kind, self.plan.randint(1, 8)) for kind in kinds), b""
        since = asked = 0
        while waiting or self.live:
            while waiting and len(self.live) < writers:
                self.start(asked // 2)
                asked += 1
            if select.select([self.reading], [], [], 0.2)[0]:
                *lines, unread = (unread + os.read(self.reading, 1 << 16)).split(b"\n")
                for pid, step, record, made in map(json.loads, lines):
                    self.writers[pid].steps.append(step)
                    self.committed.append(record)
                    self.recent += made
                    since += 1
                    if waiting and since >= waiting[0][1] and getattr(self, waiting[0][0])(pid):
                        self.faults[waiting.popleft()[0]] += 1
                        since = 0
            self.reap()

    def start(self, question: int) -> None:
        writer = Writer(f"writer-{len(self.writers)}", question)
        command(question, "")  # writes its data before two writers can want to
        pid = forked(partial(write, writer.name, question, self.writing))
        self.writers[pid], self.questions = writer, max(self.questions, question + 1)
        self.live.add(pid)

    def reap(self) -> None:
        for pid in list(self.live):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self.live.remove(pid)
                if not status:
                    self.done.append(writer := self.writers[pid])
                    writer.killed = False
                elif (writer := self.writers[pid]).killed:
                    self.start(writer.question)
                else:
                    raise SystemExit(f"{writer.name} failed:\n{Path(f'{writer.name}.log').read_text()}")

    def kill(self, pid: int) -> bool:
        """Mostly the writer that has just committed, a moment later; else any, which may be starting or publishing."""
        pid = pid if self.aim.random() < 0.85 else self.aim.choice(sorted(self.live) or [pid])
        time.sleep(self.aim.uniform(0, 0.02))
        if pid not in self.live or self.writers[pid].killed or has_ended(pid):
            return False
        self.writers[pid].killed = True
        os.kill(pid, signal.SIGKILL)
        return True

    def flip(self, _: int) -> bool:
        """One bit of an object or, one time in five, of a record; in place, with its time kept."""
        name = self.aim.choice(self.committed[-30:] if self.aim.random() < 0.2 else self.recent)
        try:
            before = (path := STORE / name).stat()
            path.chmod(0o644)
            with path.open("r+b", buffering=0) as file:
                place = self.aim.randrange(before.st_size)
                byte = os.pread(file.fileno(), 1, place)[0] ^ 1 << self.aim.randrange(8)
                os.pwrite(file.fileno(), bytes([byte]), place)
                os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
        except FileNotFoundError:
            return False
        self.struck.add(name)
        return True

    def delete(self, _: int) -> bool:
        try:
            (STORE / (name := self.aim.choice(self.recent))).unlink()
        except FileNotFoundError:
            return False
        self.struck.add(name)
        return True

    def gc(self, _: int) -> bool:
        from lossbook.flows.pipelines import upkeep
        from lossbook.store.folder import Store

        done = upkeep.collect(Store.find(STORE), older_than="0", max_size=None, per_token=True, dry_run=False)
        self.struck |= {artifact.file for artifact in done.taken}
        return True

    def stop(self) -> None:
        for pid in self.live:
            os.kill(pid, signal.SIGKILL)


def require(holds: object, problem: str) -> None:
    if not holds:
        raise SystemExit(problem)


def row_of(name: str) -> dict[str, Any]:
    return json.loads(Path(f"{name}.json").read_text())["results"][-1]


def check_answer(name: str, question: int) -> None:
    """Against a store that had no faults. Batches differ after a kill, and with them the last bits."""
    import numpy as np
    import pyarrow.parquet as pq

    ours, right = row_of(name), row_of(f"right-{question}")
    same = all(math.isclose(ours[one], right[one], rel_tol=1e-6) for one in FIGURES if one in right)
    require(same and ours["score_id"] == right["score_id"], f"{name} gave {ours}, not {right}")
    table, right_table = pq.read_table(f"{name}.parquet"), pq.read_table(f"right-{question}.parquet")
    for column in right_table.column_names:
        a, b = table[column], right_table[column]
        is_float = str(b.type) == "float"
        same = np.allclose(a.to_numpy(), b.to_numpy(), atol=1e-4, equal_nan=True) if is_float else a.equals(b)
        require(same, f"{name} wrote a wrong column {column}")


def check(trial: Trial) -> None:
    from lossbook.store import journal
    from lossbook.store.folder import Store
    from lossbook.store.records import all_records

    store, questions = Store.find(STORE), range(trial.questions)
    for question in questions:
        require(not ask(f"right-{question}", question, Path("clean")), "a run without faults failed")
    for writer in trial.done:
        check_answer(writer.name, writer.question)
    lost = [name for name in trial.committed if name not in trial.struck and not journal.read(store, name)]
    require(not lost, f"committed records are gone: {lost}")
    by_key = defaultdict(list)
    for record in all_records(store):
        by_key[record.key].append(record)
    for records in by_key.values():
        struck = any(artifact.file in trial.struck for record in records for artifact in record.made)
        require(len(records) == 1 or struck, f"{records[0].step} was computed again, though its result was whole")

    lossbook("verify", "verify", "--store", STORE)
    require(not lossbook("verify", "verify", "--store", STORE), "a second verify still found damage")
    for question in questions:
        require(not ask("again", question, STORE), "a run after the faults failed")
        check_answer("again", question)
    query = """
        SELECT score_id, nll_sum, (SELECT round(sum(nll)) FROM token_nll t WHERE t.score_id = p.score_id) AS summed
        FROM perplexity p ORDER BY ALL
    """
    for folder in (STORE, "clean"):
        require(not lossbook(f"{folder}-rows", "sql", query, "--format", "json", "--store", folder), "a query failed")
    rows = (json.loads(Path(f"{folder}-rows.json").read_text()) for folder in (STORE, "clean"))
    for ours, right in zip(*rows, strict=True):
        same = ours["score_id"] == right["score_id"] and math.isclose(ours["nll_sum"], right["nll_sum"], rel_tol=1e-6)
        require(same and abs(ours["summed"] - right["summed"]) <= 1, f"the catalog has {ours}, not {right}")


def crowd() -> None:
    store, query = Path("crowd"), "SELECT count(*), (SELECT max(nll) FROM token_nll) FROM perplexity"
    finish(partial(ask, "first", 2, store))
    runs, queries = {forked(partial(ask, f"crowd-{number}", 0, store)) for number in range(8)}, 0
    while not all(map(has_ended, runs)):
        finish(partial(lossbook, "query", "sql", query, "--store", store))
        queries += 1
    require(not any(os.waitpid(pid, 0)[1] for pid in runs), "a run of the crowd failed")
    names = ["alone", *(f"crowd-{number}" for number in range(8))]
    steps, *computed = (json.loads(Path(f"{name}.json").read_text())["steps"]["computed"] for name in names)
    steps -= 1  # the vocabulary was there already
    require(sum(computed) == steps, f"eight processes computed {computed}, of {steps} steps")
    print(f"eight processes computed {computed} of {steps} steps, beside {queries} queries of which none failed")


def beside_gc(runs: int = 15) -> None:
    store, rounds = Path("collected"), 0

    def asking() -> None:
        for question in (0, 1):
            require(not ask(f"right-{question}", question, Path("clean")), "a run without faults failed")
        for number in range(runs):
            require(not ask("beside", number % 2, store), Path("beside.log").read_text())
            check_answer("beside", number % 2)

    finish(partial(ask, "beside", 0, store))
    pid = forked(asking)
    while not has_ended(pid):
        require(not lossbook("gc", "gc", "--older-than", 0, "--per-token", "--store", store), "gc failed")
        rounds += 1
    require(not os.waitpid(pid, 0)[1], "a run beside gc failed")
    finish(partial(lossbook, "verify", "verify", "--store", store))
    print(f"{runs} runs beside {rounds:,} rounds of gc gave the right result, and the store verified")


def faults(count: int, writers: int, seed: int) -> None:
    trial = Trial(seed)
    try:
        trial.run(count, writers)
    finally:
        trial.stop()
    finish(partial(check, trial))
    killed = [writer for writer in trial.writers.values() if writer.killed]
    midway = sum(bool(one.steps) and LAST_STEPS[command(one.question, "")[0]] not in one.steps for one in killed)
    repairs = sum("was damaged or missing" in path.read_text() for path in Path().glob("writer-*.log"))
    print(f"{count} faults beside {writers} writers: {dict(trial.faults)}")
    print(f"  {midway} of {len(killed)} kills came after the writer's first commit and before its last")
    print(f"  {len(trial.done)} runs ended by themselves, all with the right result; {repairs} made something again")
    print(f"  {len(trial.committed):,} commits on {trial.questions} datasets: none lost, or repeated without cause")


def make_models() -> None:
    tokenizer = tiny.make_tokenizer()
    for seed, name in enumerate(("alpha", "beta")):
        tiny.make_model(name, seed=seed, tokenizer=tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["faults", "crowd", "gc"])
    for name, default in (("faults", 200), ("writers", 16), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with workbench():
        for module in WARM.split():
            importlib.import_module(module)
        gc.freeze()  # or each copy would spend its time in the collector, and copy every page
        finish(make_models)
        finish(partial(ask, "alone", 0, Path("clean")))  # starts the server
        if "faults" in options.rows:
            faults(options.faults, options.writers, options.seed)
        if "crowd" in options.rows:
            crowd()
        if "gc" in options.rows:
            beside_gc()


if __name__ == "__main__":
    main()
