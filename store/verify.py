"""Checking every file of a store against its name, and setting aside what is damaged."""

import contextlib
import platform
import time
from dataclasses import dataclass

from lossbook.store import journal, pins
from lossbook.store.damage import set_aside
from lossbook.store.folder import Store
from lossbook.store.hashing import SETTLE_SECONDS, stamp
from lossbook.store.memo import recall, remember
from lossbook.store.records import all_records
from lossbook.store.runs import stored_runs

CHANGED = "its bytes do not match its name"
RECHECK_SECONDS = 7 * 24 * 3600  # a failing disk changes no stat field


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str


@dataclass(frozen=True)
class Verdict:
    checked: int
    damage: list[Damage]


def verify(store: Store) -> Verdict:
    """Damaged files move to `damaged/`, which makes their steps misses. Each loss is reported once.

    What a killed run left, such as a temporary file or an object without a record, is not damage.
    """
    names = [name for folder in ("records", "runs") for name in journal.names(store, folder)]
    broken = [name for name in names if not journal.read(store, name) and (store.root / name).exists()]
    for name in broken:
        store.move_aside(name)
    objects = list(store.objects())
    spoiled = list(filter(store.is_damaged, objects))
    set_aside(store, spoiled)
    damage = [Damage(name, CHANGED) for name in (*broken, *spoiled)]
    for record in all_records(store):
        for file in (artifact.file for artifact in record.made):
            if is_absent(store, file) and not store.mark(file, "lost").exists():
                damage.append(Damage(file, f"it is missing (made by {record.step})"))
                store.mark_lost(file)
    for name in sorted({name for run in stored_runs(store) for name in run.shared_files}):
        if not ((store.root / name).exists() or store.mark(name, "lost").exists()):
            damage += [] if name in broken else [Damage(name, "it is missing (runs refer to it)")]
            store.mark_lost(name)
    return Verdict(len(names) + len(objects), damage)


def is_absent(store: Store, file: str) -> bool:
    """Whether the object is not there, although `gc` did not take it and it was not left in a remote."""
    if (store.root / file).exists():
        return False
    # A run that makes it again puts the file there before it clears the mark, so the file is looked for last.
    with pins.gc_paused(store.root):
        return not (store.eviction(file) or (store.root / file).exists())


def damaged_of_kind(store: Store, kind: str) -> list[str]:
    """For a reader that cannot check for itself, as DuckDB cannot.

    An object that was valid is hashed again only when its stat fields change, or after a week.
    """
    subject, now = ["valid objects", platform.node(), str(store.root), kind], time.time()
    known, valid, damaged = recall(subject) or {}, {}, []
    for file in store.objects(kind):
        with contextlib.suppress(FileNotFoundError):
            found = stamp(path := store.root / file)
            if file in known and known[file][0] == found and now - known[file][1] < RECHECK_SECONDS:
                valid[file] = known[file]
            elif store.is_damaged(file):
                damaged.append(file)
            elif now - path.stat().st_ctime > SETTLE_SECONDS:
                valid[file] = [found, int(now)]
    if valid != known:
        remember(subject, valid)
    return damaged
