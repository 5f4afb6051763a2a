"""The work of the migration. A file that is right as it is keeps its bytes and its id.

A record that must change gets a successor. A run that must change is written again, under its first name and a second
id, and only then removed. Whatever version of a run this is given, it makes the same of it.
"""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lossbook.store import journal
from lossbook.store.credentials import HIDDEN, redacted
from lossbook.store.folder import DAMAGED, Store, leave_mark
from lossbook.store.keys import digest_of
from lossbook.store.migrations.faults import MALFORMED, Evidence, Lineage, is_unchecked, lacks_kl_sums, warning_of
from lossbook.store.migrations.first_release import MARK, Corrections, Origins, is_first_release
from lossbook.store.migrations.kl_sums import with_kl_sums
from lossbook.store.records import Record, read_record, record_folder, retired_mark
from lossbook.store.runs import LISTS, StoredRun, file_of, packed, read_run, stored_runs

Json = dict[str, Any]
WITH_TOOL_OPTIONS = ("quantize_gguf", "quantize_by_command", "compress")
DOUBTED, TRACED = ".doubted", ".traced"  # format 2's marks, beside records and objects


def rewrite(store: Store, place: Path, sources: list[Store]) -> None:
    """`place` is where the store is at home, and `sources` are those from which files have just been copied."""
    records = {name: record for name in journal.names(store, "records") if (record := read_record(store, name))}
    clean = functools.cache(redacted)
    successors, with_secrets = _succeed(store, records, clean)
    versions = _older_runs(store)
    origins, corrections = Origins(place), Corrections(records.values())
    hub_sources, parameters = set[str](), dict[str, int]()
    seen: set[tuple[object, ...]] = set()
    for run, _ in _read(store, versions):
        if _same_for(run) not in seen:
            seen.add(_same_for(run))
            with contextlib.suppress(*MALFORMED):
                origins.see(run, entries := run.entries())
                corrections.see(entries)
                hub_sources.update(_hub_sources(entries))
                parameters |= {one["digest"]: n for one in entries if (n := one["body"].get("parameters"))}
    evidence = Evidence(store, hub_sources, parameters, _took_damaged(records, [store, *sources]))
    lineage = Lineage(records.values(), _retire(records, evidence))
    by_id = {record.id: record for record in records.values()}

    def revised(entry: Json, run: StoredRun) -> Json:
        body, record = entry["body"], by_id.get(entry["record_id"])
        key, faults = "unconfirmed", lineage.of_record(record) if record else frozenset[str]()
        if entry["kind"] == "registration":  # its warnings stay with the bytes, until they are quantized again
            key, faults = "warnings", lineage.of_digest(entry["digest"])
        texts = {*map(warning_of, faults), *corrections.rounded_logits(entry)}
        texts.update(corrections.warnings(entry, record) if is_first_release(run) else ())
        if new := sorted(texts - set(body.get(key, ()))):
            body = body | {key: [*body.get(key, ()), *new]}
        record_id = successors.get(entry["record_id"], entry["record_id"])
        return entry | {"record_id": record_id, "body": _scrubbed(body, clean)}

    last: tuple[object, list[Json]] = None, []  # most runs repeat the one before
    for run, names in _read(store, versions):
        entries = run.entries()
        if last[0] != _same_for(run):
            last = _same_for(run), entries
            with contextlib.suppress(*MALFORMED):
                placed = origins.added_to(entries, run.merged_from) if is_first_release(run) else entries
                last = last[0], [revised(entry, run) for entry in placed]
        kept = _write_again(run, last[1] if last[1] != entries else None, place, clean)
        _remove(store, set(names) - {kept})
    _remove(store, [*with_secrets, *_unused_lists_with_secrets(store, clean)])
    for mark in [*store.root.glob(f"records/*/*/*{DOUBTED}"), *store.root.glob(f"objects/*/*/*{TRACED}")]:
        with contextlib.suppress(OSError):  # the objects of a read-only store
            mark.unlink()


def _succeed(store: Store, records: dict[str, Record], clean: Callable[[str], str]) -> tuple[dict[str, str], list[str]]:
    """Adds the successors to `records`. Gives their ids by those of the old ones, and the files that hold a secret."""
    whole = {(one.key, one.created_at): one.id for one in records.values() if not lacks_kl_sums(one)}
    successors, with_secrets = {}, []
    for name, record in list(records.items()):
        new = None
        if record.format is None and lacks_kl_sums(record):
            if known := whole.get((record.key, record.created_at)):
                successors[record.id] = known
            else:
                with contextlib.suppress(*MALFORMED):
                    new = with_kl_sums(store, record)
        elif record.format is None and record.step in WITH_TOOL_OPTIONS:
            parts = {part: _scrubbed(getattr(record, part), clean) for part in ("parameters", "facts", "details")}
            if (new := replace(record, **parts)) == record:
                continue
            new = replace(new, key=digest_of([new.action, new.libraries]))
            with_secrets.append(name)
        if new:
            content = journal.encoded({key: value for key, value in asdict(new).items() if key not in ("id", "format")})
            successors[record.id] = journal.id_for(content)
            file = f"{record_folder(new.action)}/{file_of(name).partition('-')[0]}-{successors[record.id]}.json"
            journal.add(store, file, content)
            records[file] = replace(new, id=successors[record.id])
    return successors, with_secrets


def _retire(records: dict[str, Record], evidence: Evidence) -> dict[str, list[str]]:
    """Mark the records that must serve no hit, and no others. Gives what is wrong with each, by id."""
    found = {}
    for name, record in records.items():
        if record.format is None:
            with contextlib.suppress(*MALFORMED):
                faults, mark = list(evidence.faults_of(record)), retired_mark(evidence.store, name)
                leave_mark(mark) if any(one.keeps_key for one in faults) else mark.unlink(missing_ok=True)
                if texts := [one.what for one in faults if one.what]:
                    found[record.id] = texts
    return found


def _took_damaged(records: dict[str, Record], stores: list[Store]) -> set[str]:
    """The ids of the first release's records that took an object that is damaged, or ever was."""
    unchecked = {name: record for name, record in records.items() if is_unchecked(record)}
    wanted = {digest for record in unchecked.values() for digest in record.taken}
    damaged = {
        artifact.digest
        for artifact in {one for record in records.values() for one in record.made if one.digest in wanted}
        for store in stores
        if (store.root / DAMAGED / artifact.file.replace("/", "+")).exists() or store.is_damaged(artifact.file)
    }
    return {
        record.id
        for name, record in unchecked.items()
        if record.taken & damaged or any((store.root / f"{name}{DOUBTED}").exists() for store in stores)
    }


def _older_runs(store: Store) -> list[list[str]]:
    """The files of each, oldest run first. There are several only after a kill, and a rewritten one leads."""
    versions = defaultdict[str, list[str]](list)
    for run in stored_runs(store):
        if "format" not in run.head:
            versions[file_of(run.name)].append(run.name)
    return [sorted(versions[file], key=lambda name: -name.rpartition("/")[2].count("-")) for file in sorted(versions)]


def _read(store: Store, versions: list[list[str]]) -> Iterator[tuple[StoredRun, list[str]]]:
    return ((run, names) for names in versions if (run := read_run(store, names[0])))


def _same_for(run: StoredRun) -> tuple[object, ...]:
    """Runs that agree in this have the same entries, before and after."""
    return run.list_id, run.head.get("hits"), run.merged_from, run.head["host"], is_first_release(run)


def _hub_sources(entries: list[Json]) -> Iterator[str]:
    for entry in entries:
        body = entry["body"]
        if entry["kind"] == "input" and body["name"].startswith("hf:"):
            yield entry["digest"]
        if body.get("origins", {}).get("dataset", "").startswith("hf:"):
            yield body["dataset_digest"]


def _write_again(run: StoredRun, entries: list[Json] | None, place: Path, clean: Callable[[str], str]) -> str:
    """Give the name of the file that has the run now. Without `entries`, it keeps its own."""
    texts = {which: run.texts(which) for which in ("notes", "errors")}
    lists = {which: new for which in texts if (new := list(map(clean, texts[which]))) != texts[which]}
    head = run.head
    if "root" not in head:
        head = head | {"root": "" if run.merged_from else place.as_posix(), MARK: True}
    elif entries is None and not lists:
        return run.name
    listing = run.listing if entries is None and isinstance(run.listing, str) else entries or run.entries()
    content = journal.encoded(packed(run.store, head | lists | {"entries": listing}))
    name = f"{run.name.rpartition('/')[0]}/{file_of(run.name).removesuffix('.json')}-{journal.id_for(content)}.json"
    journal.add(run.store, name, content)
    return name


def _scrubbed(value: Any, clean: Callable[[str], str], name: str = "") -> Any:
    """Without secrets. A calibration part's `first` and `last` are the corpus's own text."""
    if isinstance(value, dict):
        return {key: one if key in ("first", "last") else _scrubbed(one, clean, key) for key, one in value.items()}
    if isinstance(value, list):
        flags = ["", *(one if isinstance(one, str) and re.fullmatch(r"--?[\w-]+", one) else "" for one in value)]
        return [_scrubbed(one, clean, flag or name) for flag, one in zip(flags, value, strict=False)]
    if not isinstance(value, str):
        return value
    text = clean(value)
    return text if clean(f"{name}={text}") == f"{name}={text}" else HIDDEN


def _unused_lists_with_secrets(store: Store, clean: Callable[[str], str]) -> Iterator[str]:
    used = {name for run in stored_runs(store) for name in run.shared_files}
    for name in set(journal.names(store, LISTS.rstrip("/"))) - used:
        if _scrubbed(items := json.loads(journal.read(store, name) or "[]"), clean) != items:
            yield name


def _remove(store: Store, names: Iterable[str]) -> None:
    for name in names:
        for file in (store.root / name, retired_mark(store, name)):
            file.unlink(missing_ok=True)
        journal.mark_published(store, [name])
