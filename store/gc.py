"""Freeing space. Only objects are ever taken: records and runs, and so every score and its lineage, stay.

A taken object is marked first, so that it is neither damage nor a miss. Its step runs again only if something needs
the bytes themselves. What a live run has pinned is left, so collecting is safe beside any number of runs.
"""

import contextlib
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from lossbook.store import pins
from lossbook.store.artifacts import Stored
from lossbook.store.folder import LEFTOVER_SECONDS, Store
from lossbook.store.records import Record, all_records
from lossbook.store.runs import distinct_runs
from lossbook.store.weights import WORK, remove_broken_layouts


@dataclass(frozen=True)
class Collection:
    taken: list[Stored]
    leftover_bytes: int  # of killed runs
    kept_bytes: int  # of all the objects that remain


def collect(
    store: Store,
    rank: Callable[[Stored], int | None],
    *,
    older_than: float | None = None,
    max_bytes: int | None = None,
    dry_run: bool = False,
) -> Collection:
    """Take what no run has used for `older_than` seconds, then the least recently used until `max_bytes` remain.

    `rank` is None for what must stay; to reach a size, lower ranks go first.
    """
    records = list(all_records(store))
    present = {artifact.file: artifact for record in records for artifact in record.made if store.has(artifact)}
    used, now = _last_used(store, records), time.time()
    free = [(at, artifact) for artifact in present.values() if (at := rank(artifact)) is not None]
    free.sort(key=lambda pair: (pair[0], used[pair[1].file], -pair[1].size))
    recorded = {artifact.file for record in records for artifact in record.made}
    unrecorded = [name for name in store.objects() if name not in recorded]
    with contextlib.nullcontext() if dry_run else pins.collecting(store.root):
        in_use = _in_use(store, records, tidy=not dry_run)
        takeable = [artifact for _, artifact in free if artifact.file not in in_use]
        taken = {one.file: one for one in takeable if older_than is not None and now - used[one.file] >= older_than}
        kept = sum(artifact.size for file, artifact in present.items() if file not in taken)
        for artifact in takeable:
            if max_bytes is not None and kept > max_bytes and artifact.file not in taken:
                taken[artifact.file] = artifact
                kept -= artifact.size
        leftovers = dict(_leftovers(store, [name for name in unrecorded if name not in in_use]))
        if not dry_run:
            for path in leftovers:  # first, since on a full disk even a mark needs room
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
            _take(store, taken)
    return Collection(list(taken.values()), sum(leftovers.values()), kept)


def drop(store: Store, artifacts: Iterable[Stored]) -> None:
    """Take objects that the run `store.run_id` is done with, unless another live run has pinned them."""
    with pins.collecting(store.root):
        others = _pinned(store, tidy=False, but=pins.pin_file(store.root, store.run_id or ""))
        _take(store, {artifact.file for artifact in artifacts if store.has(artifact)} - others)


def _take(store: Store, files: Iterable[str]) -> None:
    for file in files:
        store.mark(file, "collected").touch()
        (store.root / file).unlink(missing_ok=True)
    remove_broken_layouts(store)


def _in_use(store: Store, records: list[Record], *, tidy: bool) -> set[str]:
    """What live runs have made or pinned. With `tidy`, the pins of dead ones are removed."""
    alive = {run for run in {record.run_id for record in records} if _is_held(store, pins.alive_lock(run))}
    files = {artifact.file for record in records if record.run_id in alive for artifact in record.made}
    return files | _pinned(store, tidy=tidy)


def _pinned(store: Store, *, tidy: bool, but: Path | None = None) -> set[str]:
    files: set[str] = set()
    for listing in set((store.root / "locks").glob(f"*{pins.SUFFIX}")) - {but or Path()}:
        with contextlib.suppress(FileNotFoundError):  # its run ended just now
            if _is_held(store, listing.stem):
                files.update(listing.read_text().split())
            elif tidy:
                listing.unlink()
                listing.with_suffix("").unlink()
    return files


def _is_held(store: Store, lock: str) -> bool:
    return (store.root / "locks" / lock).exists() and store.is_locked(lock)


def _last_used(store: Store, records: list[Record]) -> dict[str, float]:
    """A hit touches no file. But a run names its results, and so has used all that they were made from."""
    makers: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        for artifact in record.made:
            makers[artifact.digest].append(record)
    uses = [(record.created_at, record.output.digest) for record in records]
    asked: dict[str, str] = {}
    for run in distinct_runs(store):
        asked |= {
            entry.digest: run.finished_at for entry in run.entries if run.finished_at > asked.get(entry.digest, "")
        }
    uses += [(at, digest) for digest, at in asked.items()]
    used: dict[str, float] = {}
    seen: set[str] = set()
    for at, digest in sorted(uses, reverse=True):
        waiting, seconds = [digest], datetime.fromisoformat(at).timestamp()
        while waiting:
            for record in makers.pop(waiting.pop(), ()):
                if record.id not in seen:
                    seen.add(record.id)
                    waiting += [item.digest for items in record.inputs.values() for item in items]
                    used |= {artifact.file: seconds for artifact in record.made if artifact.file not in used}
    return used


def _leftovers(store: Store, unrecorded: list[str]) -> Iterator[tuple[Path, int]]:
    notes = (store.root / "unpublished").iterdir()
    unfinished = (note for note in notes if not (store.root / note.name.replace("+", "/")).exists())
    for path in (*(store.root / "tmp").iterdir(), *(store.root / name for name in unrecorded), *unfinished):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            if path.is_file() and time.time() - stat.st_mtime > LEFTOVER_SECONDS:
                yield path, stat.st_size
            elif path.suffix == WORK and not _is_held(store, path.name):
                yield path, sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())
