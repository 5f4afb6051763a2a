"""Running tasks on Dask: a cluster that is already up, or a local one with a worker for each GPU.

Workers exchange nothing but the store or the remote, so a task that dies with its worker is run again by another.
"""

import asyncio
import contextlib
import logging
import os
import platform
import queue
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from prefect import Task
from prefect.settings import get_current_settings

from lossbook.store import progress
from lossbook.store.artifacts import HashedFile
from lossbook.store.cache import Cache
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.pins import pin_file
from lossbook.store.steps import library_version
from lossbook.tasks.models import loaded
from lossbook.tasks.models.placement import best_device

MAX_ITEMS_PER_TASK = 16
TASKS_PER_WORKER = 4  # at least, so that workers of unequal speed finish together
WAIT_SECONDS = 60  # for a worker


class Cluster:
    """It connects, or starts its workers, only when there is a task for them."""

    def __init__(self, address: str | None, workers: int | None) -> None:
        self._address, self._workers = address, workers
        self._is_apart: bool | None = None
        self._stack = contextlib.ExitStack()
        self._runner: Any = None
        self._failure: LossbookError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def workers(self) -> int:
        return max(1, len(self._connected().client.nthreads()))

    def items_per_task(self, items: int) -> int:
        return max(1, min(MAX_ITEMS_PER_TASK, items // (TASKS_PER_WORKER * self.workers)))

    def is_apart(self, cache: Cache) -> bool:
        """Whether some worker has a store of its own, so that all must work through the remote."""
        if self._is_apart is None:
            client, root = self._connected().client, cache.store.root
            if self._address and cache.remote and cache.remote.may_upload:
                self._is_apart = any(client.run(_has_own_store, root, cache.run_id).values())
            elif blind := [
                one for one, sees in client.run(Path.exists, pin_file(root, cache.run_id)).items() if not sees
            ]:
                raise InputError(
                    f"The worker {blind[0]} cannot see {root}. Mount the store there at that path, "
                    "or work through a remote: --remote URL --upload."
                )
        return bool(self._is_apart)

    def lacking(self, files: list[HashedFile]) -> set[HashedFile]:
        """Those that some worker does not have at the same path."""
        return {file for found in self._connected().client.run(_not_here, files).values() for file in found}

    def run(self, tasks: Sequence[tuple[Task[..., Any] | None, Any]], on_done: Callable[[Any], None]) -> None:
        """Work that comes without a task goes to Dask alone."""
        from distributed import KilledWorker

        runner, waiting, finished = self._connected(), {}, queue.SimpleQueue[Any]()
        for task, work in tasks:
            if task:
                future = runner.submit(task, {"work": work})
                sent = future.wrapped_future
            else:
                future = sent = runner.client.submit(work.perform_with_retries, pure=False)
            waiting[sent] = future, work
            sent.add_done_callback(finished.put)
        try:
            while waiting:
                future, work = waiting.pop(self._next(finished))
                future.result()
                on_done(work)
                progress.advance(sum(call.amount for call in work.calls))
        except KilledWorker:
            raise LossbookError(
                f"Each Dask worker that took the step {work.calls[0].step.name} died, as when memory runs out. "
                "Use fewer workers or a smaller --batch-tokens, or run without Dask to see the cause."
            ) from None
        finally:
            with contextlib.suppress(OSError):  # the scheduler may be gone too
                runner.client.cancel(list(waiting))

    def _next(self, finished: "queue.SimpleQueue[Any]") -> Any:
        """Dask would wait for ever for a worker to come back."""
        last_seen = time.monotonic()
        while time.monotonic() - last_seen < WAIT_SECONDS:
            with contextlib.suppress(queue.Empty):
                return finished.get(timeout=1)
            if self._runner.client.nthreads():
                last_seen = time.monotonic()
        remedy = "See their logs, and start them again." if self._address else "Run without --workers."
        self._failure = LossbookError(
            f"Every Dask worker has died or left, and none came back within {WAIT_SECONDS} s. "
            f"{self._last_words()}{remedy} Finished shards are kept."
        )
        raise self._failure

    def _last_words(self) -> str:
        """What the scheduler heard of the last worker that it lost."""
        events = self._runner.client.get_events
        for _, lost in reversed(events("all")):
            if lost.get("action") != "remove-worker":
                continue
            worker = lost["worker"]
            causes = [one.get("exception_text") for _, one in events("worker-fail-hard") if one.get("worker") == worker]
            causes += [one.get("reason") for _, one in events(worker)]
            unexplained = "it was shut down" if lost.get("expected") else "its connection broke"
            return f"The last was {worker}: {next(filter(None, causes), unexplained)}. "
        return ""

    def _connected(self) -> Any:
        if self._failure:
            raise self._failure
        if self._runner is None:
            try:
                self._runner = self._connect()
            except LossbookError as error:
                self._failure = error
                raise
        return self._runner

    def _connect(self) -> Any:
        try:
            from prefect_dask.task_runners import DaskTaskRunner
        except ImportError:
            raise InputError("--dask and --workers need prefect-dask. Install it: pip install prefect-dask") from None
        if loaded.in_memory:
            raise InputError("A model or tokenizer in memory cannot go to Dask workers. Save it and give its folder.")
        if not self._address:
            logger = logging.getLogger("distributed")
            self._stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)  # what fails comes back as an error
        local = None if self._address else self._stack.enter_context(_local_cluster(self._workers or 1))
        address, login = (local.scheduler_address, {"security": local.security}) if local else (self._address, {})
        runner: Any = self._stack.enter_context(DaskTaskRunner(address=address, client_kwargs=login))
        try:
            runner.client.wait_for_workers(self._workers or 1, timeout=WAIT_SECONDS)
            found = runner.client.run(_describe_worker)
        except (OSError, TimeoutError, ValueError) as error:
            raise LossbookError(f"No Dask scheduler with a worker answers at {address} ({error}). Start one.") from None
        except ImportError as error:
            raise LossbookError(f"A Dask worker lacks {error.name}. Install lossbook[dask] on every worker.") from None
        for worker, (host, version) in found.items():
            self._check_worker(worker, host, version)
        return runner

    def _check_worker(self, worker: str, host: str, version: str) -> None:
        if version != library_version("lossbook"):
            raise InputError(f"The worker {worker} has lossbook {version}. Install the same version everywhere.")
        if host != platform.node() and "//127.0.0.1" in str(get_current_settings().api.url):
            raise InputError(
                f"The worker {worker} is on {host}, and cannot reach a Prefect server on this machine's loopback. "
                "Set PREFECT_API_URL to a server that every worker can reach."
            )


def _describe_worker() -> tuple[str, str]:
    return platform.node(), library_version("lossbook")


def _has_own_store(client: Path, run_id: str) -> bool:
    from lossbook.flows.backends.worker_stores import own_store

    return own_store(client, run_id) is not None


async def _not_here(files: list[HashedFile]) -> list[HashedFile]:
    from lossbook.flows.backends.worker_stores import not_here

    return await asyncio.to_thread(not_here, files)  # the worker must go on answering while it hashes


def worker_environments(workers: int, gpus: Sequence[str], cores: int) -> list[dict[str, str]]:
    """Dask assigns no GPU by itself, and would give each worker one thread."""
    threads = str(max(1, cores // workers))
    shared = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), threads)
    shared |= {"PREFECT_LOGGING_LEVEL": "CRITICAL"}
    # With fewer workers than GPUs, each gets several, to spread a large model over.
    visible = [",".join(gpus[index % len(gpus) :: workers]) for index in range(workers)] if gpus else []
    return [shared | ({"CUDA_VISIBLE_DEVICES": visible[index]} if gpus else {}) for index in range(workers)]


def _visible_gpus() -> list[str]:
    if best_device() != "cuda":
        return []
    import torch

    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",") if named else [str(index) for index in range(torch.cuda.device_count())]


def _local_cluster(workers: int) -> Any:
    import dask
    from dask.system import CPU_COUNT
    from distributed import Nanny, Scheduler, Security, SpecCluster

    # Each worker is a `python -c`, which would let the files in the working folder shadow its imports.
    os.environ["PYTHONSAFEPATH"] = "1"
    # Dask's defaults bind every interface, and probe an outside address to find its own.
    loopback: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    # Whoever can connect can run code as this user. Only this process and its children have the certificate.
    security = Security.temporary()
    loopback |= {"protocol": "tls", "security": security}
    no_pages: dict[str, Any] = {f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}
    own = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    specs = {
        index: {"cls": Nanny, "options": loopback | own | {"env": environment}}
        for index, environment in enumerate(worker_environments(workers, _visible_gpus(), CPU_COUNT))
    }
    with dask.config.set({"distributed.nanny.pre-spawn-environ": {}, **no_pages}):
        scheduler = {"cls": Scheduler, "options": loopback | {"port": 0}}
        return SpecCluster(workers=specs, scheduler=scheduler, security=security, silence_logs=logging.CRITICAL)
