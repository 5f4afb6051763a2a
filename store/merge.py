"""Bringing one store's results into another. Every file is named after its content, so nothing can conflict."""

import posixpath
from dataclasses import dataclass, field, replace

from lossbook.store import journal
from lossbook.store.exports import copy_object
from lossbook.store.folder import OBJECT_NAME, Store, leave_mark
from lossbook.store.migrations import add_record, importing
from lossbook.store.records import read_record
from lossbook.store.runs import LISTS, names_once_merged, new_run_id


@dataclass
class Merged:
    objects: int = 0
    records: int = 0
    runs: int = 0
    damaged: list[str] = field(default_factory=list)  # in the other store, and so left out


def merge(store: Store, other: Store) -> Merged:
    """Objects come before their records and records before their runs, so it can be stopped and repeated."""
    merged, store = Merged(), replace(store, run_id=new_run_id())
    runs = names_once_merged(store, other)  # listed first, in case a flow is still adding to the other store
    records: list[str] = []
    files: dict[str, bool] = {}  # whether we have each
    for name in journal.names(other, "records"):
        record = read_record(other, name)
        if record is None or not all(OBJECT_NAME.fullmatch(artifact.file) for artifact in record.made):
            merged.damaged.append(name)
        else:
            records.append(name)
            files |= {artifact.file: store.has(artifact) for artifact in record.made}
    with store.pinning():
        for file, ours in files.items():
            _bring_object(store, other, file, ours, merged)
        with importing(store, other):
            merged.records = sum(_bring_file(store, other, name, name, merged) for name in records)
            brought = [name for name, ours in runs.items() if _bring_file(store, other, name, ours, merged)]
    merged.runs = sum(not name.startswith(LISTS) for name in brought)
    return merged


def _bring_object(store: Store, other: Store, file: str, ours: bool, merged: Merged) -> None:
    if not ours:
        with store.temporary() as temporary:
            if copy_object(other, file, temporary):
                store.admit(temporary, file)
                merged.objects += 1
                return
    spoiled = other.is_damaged(file)
    eviction = None if spoiled else other.eviction(file)
    if spoiled or not (ours or eviction or other.mark(file, "lost").exists()):
        merged.damaged.append(file)
    if not ours:
        leave_mark(store.mark(file, eviction or "lost"))


def _bring_file(store: Store, other: Store, name: str, ours: str, merged: Merged) -> bool:
    if journal.read(store, ours):
        return False
    if content := journal.read(other, name):
        add = add_record if name.startswith("records/") else journal.add
        add(store, posixpath.join(posixpath.dirname(ours), posixpath.basename(name)), content)
    else:
        merged.damaged.append(name)
    return content is not None
