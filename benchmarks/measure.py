"""What every benchmark needs: interleaved timings, the machine's matrix peak, and a child's peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Timings:
    """For each contender, its seconds in every round and what it last returned."""

    seconds: dict[str, list[float]]
    results: dict[str, Any]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def ratio(self, slow: str, fast: str) -> float:
        """The median of each round's own ratio, which a machine that drifts between rounds does not bias."""
        return statistics.median(a / b for a, b in zip(self.seconds[slow], self.seconds[fast], strict=True))


def interleave(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    *,
    warm_up: bool = True,
    clock: Callable[[], float] = time.perf_counter,
) -> Timings:
    """Run each contender once a round, in an order that reverses from round to round."""
    results = {name: work() for name, work in contenders.items()} if warm_up else {}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            start = clock()
            results[name] = contenders[name]()
            seconds[name].append(clock() - start)
    return Timings(seconds, results)


# The libraries read these as they load, so they must be set before a process starts.
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def restart_with_avx2() -> None:
    """Run this script again, and its children, as on a CPU without AVX-512."""
    if not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2)


def describe_machine() -> str:
    import torch

    from lossbook.tasks.engines.transformers.machine import describe

    return f"{describe(torch.device('cpu'))}, load {os.getloadavg()[0]:.1f}"


def matrix_products(
    device: str = "cpu", dtype: str = "float32", size: int = 2048, repeats: int = 12
) -> tuple[dict[str, Callable[[], None]], float]:
    """A run of square products for each matrix library in torch, to interleave with other work, and its FLOPs."""
    import torch

    from lossbook.tasks.engines.transformers.cpu.threads import open_workers, worker_count

    a, b = torch.randn(2, size, size, device=device, dtype=getattr(torch, dtype))
    libraries: dict[str, Callable[[], object]] = {"torch.mm": lambda: a @ b.T}
    if device == "cpu" and dtype == "float32" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(b, size)
        libraries["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], "")

    def repeated(product: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(repeats):
                product()
            if a.is_cuda:
                torch.cuda.synchronize(a.device)

        return run

    def side_by_side() -> None:
        """As the engine runs its batches. On a busy machine this beats one product on all cores."""
        with open_workers(worker_count()) as pool:
            for _ in pool.map(lambda _: libraries["oneDNN"](), range(repeats)):
                pass

    runs = {name: repeated(product) for name, product in libraries.items()}
    return runs | (
        {"oneDNN in worker threads": side_by_side} if "oneDNN" in runs and worker_count() > 1 else {}
    ), 2.0 * size**3 * repeats


def matrix_peak(device: str = "cpu", dtype: str = "float32", size: int = 2048, rounds: int = 5) -> dict[str, float]:
    """FLOP/s of each library in its best round. The machine's peak is the largest."""
    products, flops = matrix_products(device, dtype, size)
    return {name: flops / min(seconds) for name, seconds in interleave(products, rounds).seconds.items()}


def flops_per_token(model: Any, length: int) -> float:
    """Two for each weight that a token is multiplied by, and 2 x layers x hidden x length for attention."""
    import torch

    layers = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
    weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1)
    return float(2 * weights + 2 * model.config.num_hidden_layers * model.config.hidden_size * length)


@dataclass(frozen=True)
class Child:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


# Linux starts a process's peak at its parent's, so the command is started by a small process in between. It also adds
# up the command and its own children, ten times a second where /proc lists them.
_LAUNCHER = """
import os, sys, _thread, time
pid, together = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), [0]

def sample():
    while not time.sleep(0.1):
        try:
            family = [pid, *open(f"/proc/{pid}/task/{pid}/children").read().split()]
            family = [one for one in family if b"server_process" not in open(f"/proc/{one}/cmdline", "rb").read()]
            pages = sum(int(open(f"/proc/{one}/statm").read().split()[1]) for one in family)
            together.append(pages * os.sysconf("SC_PAGE_SIZE") // 1024)
        except OSError:
            pass

_thread.start_new_thread(sample, ())
_, status, usage = os.wait4(pid, 0)
with open(sys.argv[1], "w") as report:
    print(usage.ru_utime + usage.ru_stime, max(usage.ru_maxrss, *together), file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def run_child(command: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None) -> Child:
    """Run a command to its end, with `env` added. Its peak is of resident memory, with its children's."""
    with tempfile.NamedTemporaryFile("r") as report:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, report.name, *command]
        start = time.perf_counter()
        done = subprocess.run(launch, env={**os.environ, **(env or {})}, cwd=cwd, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        cpu_seconds, peak = report.read().split()
    return Child(seconds, float(cpu_seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), done.stdout)
