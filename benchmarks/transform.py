"""A transform that passes short rows through, from JSONL and from parquet, against a plain loop that writes parquet.

    python benchmarks/transform.py [--rows 1000000] [--rounds 5]

Both sides run in this process, after their imports. Ours is the whole call, with its Prefect task and the catalog.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measure import describe_machine, interleave, run_child

import lossbook


@lossbook.transform
def same(rows):
    yield from rows


def write_source(path: Path, rows: int) -> Path:
    with path.open("w") as file:
        for number in range(rows):
            print(
                json.dumps({"id": number, "text": f"Row {number} has a short sentence of {number % 97} cats."}),
                file=file,
            )
    return path


def plain(source: Path, out: Path) -> None:
    schema = pa.schema([("id", pa.int64()), ("text", pa.string())])
    with source.open() as file, pq.ParquetWriter(out, schema) as writer:
        if source.suffix == ".jsonl":
            rows = map(json.loads, file)
        else:
            rows = (row for batch in pq.ParquetFile(source).iter_batches(10_000) for row in batch.to_pylist())
        while batch := list(itertools.islice(rows, 10_000)):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def ours(source: Path, out: Path) -> None:
    out.unlink(missing_ok=True)
    same(source).write(out, store=out.with_name("store"), force=True, quiet=True)


def compare(source: Path, rounds: int) -> None:
    outs = {side: source.with_name(f"{side.__name__}.parquet") for side in (plain, ours)}
    sides = {side.__name__: partial(side, source, out) for side, out in outs.items()}
    timings = interleave(sides, rounds, clock=time.process_time)
    assert pq.read_table(outs[ours]).equals(pq.read_table(outs[plain]))
    seconds = f"{timings.median('ours'):.2f} against {timings.median('plain'):.2f} CPU seconds"
    print(f"{source.name}: a median ratio of {timings.ratio('ours', 'plain'):.2f}, {seconds}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", type=Path, help="pass this source through, and end")
    given = parser.parse_args()
    if given.only:
        return ours(given.only, given.only.with_name("ours.parquet"))
    with tempfile.TemporaryDirectory() as name:
        source = write_source(Path(name, "rows.jsonl"), given.rows)
        plain(source, source.with_suffix(".parquet"))
        for file in (source, source.with_suffix(".parquet")):
            compare(file, given.rounds)
        for rows in (given.rows, 10 * given.rows):
            child = run_child([sys.executable, __file__, "--only", str(write_source(source, rows))])
            print(f"{rows:,} rows: a peak of {child.peak_bytes / 1e6:.0f} MB, {child.cpu_seconds:.1f} CPU seconds")
    print(describe_machine())
    return None


if __name__ == "__main__":
    main()
