"""A team's cache in minio on loopback, with 50 ms added to each request.

    python benchmarks/remote.py hit|copy|large --minio PROGRAM [--dvc PROGRAM] [--objects N] [--rounds N]

`--dvc` is the `dvc` of an environment of its own that has `dvc[s3]`.
"""

import argparse
import os
import random
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import Child, run_child
from workbench import lossbook, megabytes, result_of, workbench

from lossbook.store.artifacts import Stored
from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step

import s3_server
import tiny

DELAY_SECONDS = 0.05
OBJECT_BYTES = 16_000


def put_noise(store: Store, kind: str, size: int) -> Stored:
    with store.temporary(".bin") as path:
        with path.open("wb") as file:
            for start in range(0, size, 1 << 24):
                file.write(os.urandom(min(1 << 24, size - start)))
        return store.put(path, kind)


@step(version=1)
def cut_noise(store: Store, *, count: int, size: int) -> Output:
    first, *rest = (put_noise(store, "shard", size) for _ in range(count))
    return Output(first, rest)


@step(version=1, each=("shards",))
def score_noise(store: Store, *, shards: list[Stored]) -> Iterator[Output]:
    return (Output(put_noise(store, "losses", OBJECT_BYTES)) for _ in shards)


def hit(options: argparse.Namespace, requests: list[str]) -> None:
    tiny.make_model(Path("model"), seed=0, tokenizer=tiny.make_tokenizer())
    tiny.write_jsonl(Path("docs.jsonl"), [{"text": f"{index} {tiny.prose(3, index)}"} for index in range(1000)])
    command = ["eval", "model", "--data", "docs.jsonl", "--protocol", "documents", "--shard-tokens", 1, "--json"]
    first = result_of(lossbook(*command, "--store", "first", "--remote", "s3://team/hit", "--upload"))
    print(f"{len(list(Store(Path('first')).objects('losses'))):,} shards, uploaded as they were scored")
    lossbook("push", "s3://team/pushed", "--store", "first")
    home = os.environ["LOSSBOOK_HOME"]
    for others in (0, 100_000):
        for prefix in ("hit", "pushed"):
            if prefix == "pushed" and others:
                continue
            add_records(Path("minio/data/team") / prefix, others)
            runs = []
            for number in range(options.rounds):
                os.environ["LOSSBOOK_HOME"] = f"{home}-{prefix}-{others}-{number}"
                requests.clear()
                store = f"store-{prefix}-{others}-{number}"
                runs.append(lossbook(*command, "--store", store, "--remote", f"s3://team/{prefix}"))
                assert '"computed": 0' in runs[-1].output and result_of(runs[-1])["perplexity"] == first["perplexity"]
            print(f"{prefix}, {others:,} other records: {summary(runs)}, {len(requests)} requests")
    os.environ["LOSSBOOK_HOME"] = home


def add_records(prefix: Path, count: int) -> None:
    """Links to one record in minio's own folder, under other actions. Uploading them would take many minutes."""
    model = next(prefix.glob("records/*/*/*/xl.meta"))
    for number in range(count):
        if number % 50_000 == 0:  # a file can have only so many links
            source = shutil.copy(model, prefix.parents[2] / f"record-{number}")
        action = f"{random.getrandbits(256):064x}"
        (folder := prefix / "records" / action[:2] / action / model.parent.name).mkdir(parents=True)
        os.link(source, folder / model.name)


def copy(options: argparse.Namespace, requests: list[str]) -> None:
    """Half the objects are shards, and half are losses with a record each. dvc gets the objects alone."""
    cache = Cache(Store.find("first").create(), "benchmark")
    cache.perform([cut := cut_noise(count=options.objects // 2, size=OBJECT_BYTES)])
    calls = score_noise(shards=cache.find(cut).made).split()  # type: ignore[union-attr]
    for start in range(0, len(calls), 64):
        cache.perform(calls[start : start + 64])
    quiet = {"DVC_NO_ANALYTICS": "1", "DVC_SITE_CACHE_DIR": str(Path("dvc-site").absolute())}
    quiet |= {name: str(Path("dvc-config").absolute()) for name in ("DVC_GLOBAL_CONFIG_DIR", "DVC_SYSTEM_CONFIG_DIR")}

    def dvc(folder: str, *arguments: str) -> Child:
        return run_child([options.dvc, *arguments], env=quiet, cwd=folder)

    Path("dvc-config").mkdir()
    (empty := Path("dvc-config/aws").absolute()).touch()  # dvc refuses /dev/null
    quiet |= {"AWS_CONFIG_FILE": str(empty), "AWS_SHARED_CREDENTIALS_FILE": str(empty)}
    Path("dvc-config/config").write_text("[core]\nanalytics = false\ncheck_update = false\n")
    shutil.copytree("first/objects", "dvc/objects")
    dvc("dvc", "init", "--no-scm")
    dvc("dvc", "add", "objects")
    jobs = ["--jobs", str(options.jobs)] if options.jobs else []
    found: dict[str, list[Child]] = {}
    for number in range(options.rounds):
        dvc("dvc", "remote", "add", "--default", "--force", "team", f"s3://team/dvc-{number}")
        (clone := Path(f"dvc-{number}/.dvc")).mkdir(parents=True)
        shutil.copy("dvc/.dvc/config", clone)
        shutil.copy("dvc/objects.dvc", clone.parent)
        url = f"s3://team/ours-{number}"
        commands: dict[str, Any] = {
            "lossbook push": (lossbook, "push", url, "--store", "first"),
            "dvc push": (dvc, "dvc", "push", *jobs),
            "lossbook pull": (lossbook, "pull", url, "--store", f"ours-{number}"),
            "dvc pull": (dvc, f"dvc-{number}", "pull", *jobs),
        }
        for name, (program, *arguments) in commands.items():
            requests.clear()
            found.setdefault(name, []).append(program(*arguments))
            print(f"{name}: {summary(found[name][-1:])}, {len(requests):,} requests", flush=True)
        assert len(list(Store(Path(f"ours-{number}")).objects())) == options.objects
        assert len(list(clone.parent.glob("objects/*/*/*"))) == options.objects
    for verb in ("push", "pull"):
        pairs = zip(found[f"lossbook {verb}"], found[f"dvc {verb}"], strict=True)
        print(f"{verb}: {statistics.median(ours.seconds / theirs.seconds for ours, theirs in pairs):.2f} of dvc's time")


def large(options: argparse.Namespace, requests: list[str]) -> None:
    Cache(Store.find("first").create(), "benchmark").perform([cut_noise(count=1, size=2 << 30)])
    print(f"push: {summary([lossbook('push', 's3://team/large', '--store', 'first')])}")
    shutil.rmtree("first")
    print(f"pull: {summary([lossbook('pull', 's3://team/large', '--store', 'second')])}")
    lossbook("verify", "--store", "second")


def summary(runs: list[Child]) -> str:
    seconds, cpu = (statistics.median(getattr(run, name) for run in runs) for name in ("seconds", "cpu_seconds"))
    return f"{seconds:.1f} s, {cpu:.1f} CPU s, {megabytes(max(run.peak_bytes for run in runs))}"


def main() -> None:
    parts = {"hit": hit, "copy": copy, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--minio", required=True, type=os.path.abspath)
    parser.add_argument("--dvc", type=os.path.abspath)
    parser.add_argument("--jobs", type=int, help="for dvc; by default its own")
    parser.add_argument("--objects", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options, port = parser.parse_args(), s3_server.free_port()
    with (
        workbench() as folder,
        s3_server.minio(options.minio, folder / "minio", port),
        s3_server.slow_proxy(port, DELAY_SECONDS) as (slow_port, requests),
    ):
        os.environ |= s3_server.client_environment(slow_port)
        s3_server.s3_client(port).mkdir("team")
        parts[options.part](options, requests)


if __name__ == "__main__":
    main()
