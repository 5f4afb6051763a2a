"""A sweep on one Dask worker and on two, each with one thread: whole commands, with the server and the workers up.

python benchmarks/workers.py --programs FOLDER --gguf smol-f16.gguf --text CALIBRATION EVALUATION

FOLDER has llama-quantize and llama-imatrix. A model of SmolLM2-135M is made for each seed, from a set of its own.
"""

import argparse
import contextlib
import itertools
import json
import os
from functools import partial
from pathlib import Path

from distributed import LocalCluster
from measure import describe_machine, interleave
from workbench import check_same, lossbook, workbench

GRID = "--with llama.cpp --threads 1 --scheme Q4_0 --recipe gptq --calibration-rows 4 --calibration-length 256"
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
stores = (f"store-{number}" for number in itertools.count())


def sweep(options: argparse.Namespace, address: str, seeds: int, windows: int) -> float:
    calibration, evaluation = options.text
    grid = (*GRID.split(), "--tool-dir", options.programs, "--seeds", seeds, "--calibration-data", calibration)
    flags = ("--data", evaluation, "--length", 512, "--limit", windows, "--dask", address, "--store", next(stores))
    return json.loads(lossbook("sweep", options.gguf, *grid, *flags, "--json").output)["results"][0]["kl_mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, count in (("--programs", None), ("--gguf", None), ("--text", 2)):
        parser.add_argument(flag, type=lambda text: Path(text).absolute(), nargs=count, required=True)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    with workbench(), contextlib.ExitStack() as stack:
        os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PREFECT_LOGGING_LEVEL": "CRITICAL"}
        sides = {}
        for workers in (1, 2):
            cluster = stack.enter_context(
                LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=0, **LOOPBACK)
            )
            with cluster.get_client() as client:  # a standing cluster has done its imports
                client.run(exec, "import prefect, lossbook.tasks.engines.transformers.engine")
            sides[str(workers)] = partial(sweep, options, cluster.scheduler_address, options.seeds, 4)
        lossbook("tokenize", options.text[1], "--tokenizer", options.gguf, "--out", "warm.bin")  # starts the server
        timings = interleave(sides, options.rounds, warm_up=False)
    same = check_same("KL", timings.results["2"], timings.results["1"])
    print(f"Two workers are {timings.ratio('1', '2'):.2f} times as fast as one: {timings.seconds}; {same}")


if __name__ == "__main__":
    main()
