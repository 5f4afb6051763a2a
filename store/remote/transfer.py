"""`push` and `pull`. Objects go before their records and records before their runs, so both can be stopped."""

import contextlib
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from lossbook.store import damage, journal, migrations
from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.records import Record, read_record
from lossbook.store.remote import objects, runs
from lossbook.store.remote.checks import MALFORMED, RUN
from lossbook.store.remote.files import Remote
from lossbook.store.remote.records import RecordReader, listed_records, send_records
from lossbook.store.remote.runs import WholeRun
from lossbook.store.remote.selection import with_lineage
from lossbook.store.runs import StoredRun, file_of

T = TypeVar("T")
# Given what is moved, how much and in which unit, it gives a function to tell of each advance.
Progress = Callable[[str, int, str], contextlib.AbstractContextManager[Callable[[int], None]]]


@dataclass
class Transfer:
    """What a push or a pull copied, or in a dry run would copy."""

    remote: str
    objects: int = 0
    bytes: int = 0  # of those objects
    records: int = 0
    runs: int = 0
    left_out: int = 0  # objects: the weights in a push, and the large ones in a light pull
    damaged: list[str] = field(default_factory=list)  # files that were not copied
    notes: list[str] = field(default_factory=list)


def no_progress(*_: object) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    return contextlib.nullcontext(lambda _: None)


@dataclass(frozen=True, kw_only=True)
class Push:
    """The store must be pinning, unless this is a dry run or it is read-only."""

    store: Store
    remote: Remote
    weights: bool = False
    force: bool = False  # send also what seems to be there
    dry_run: bool = False
    progress: Progress = no_progress

    def everything(self, only: Sequence[str] = ()) -> Transfer:
        """All that the remote lacks, or `only` some results."""
        store, done = self.store, Transfer(self.remote.url.name)
        found = _valid(runs.local_runs(store, journal.names(store, "runs")), done)  # first, as a flow may be adding
        records = _valid({name: read_record(store, name) for name in journal.names(store, "records")}, done)
        if only:
            records, found = _chosen(only, records, found)
        is_empty = not (self.force or self.remote.open())
        self.remote.open(create=not self.dry_run, repair=self.force)
        sent = self.records(records, done, are_new=is_empty)
        sizes = runs.listed_runs(self.remote)
        there = {file_of(name): name for name in sizes}

        def is_there(whole: WholeRun) -> bool:
            name = there.get(file_of(whole.name), "")
            if name and posixpath.basename(name) != posixpath.basename(whole.name):
                return not self.force  # in another version, which whoever pulls it can use too
            files = {**whole.lists, name: whole.content}
            return not self.force and all(sizes.get(name) == len(content) for name, content in files.items())

        def placed(whole: WholeRun) -> WholeRun:
            folder = posixpath.dirname(there.get(file_of(whole.name), whole.name))
            return whole.named(posixpath.join(folder, posixpath.basename(whole.name)))

        new = self.excerpts((whole for whole in found.values() if not is_there(whole)), sent)
        new = [placed(whole) for whole in new if not is_there(whole)]
        done.runs = len(new)
        runs.send_runs(self.remote, [] if self.dry_run else new)
        return done

    def records(self, records: Mapping[str, Record], done: Transfer, *, are_new: bool = False) -> set[str]:
        """Send them with their objects, and return the ids of those that the remote has now.

        If they `are_new`, it is not asked what it has.
        """
        store, remote, is_blind = self.store, self.remote, are_new or self.force
        made = _made(self._whole(records).values())
        store.pin([artifact.file for artifact in made])
        made = list(filter(store.has, made))
        made = made if is_blind else objects.lacking(remote, store, made)
        wanted = [artifact for artifact in made if self.weights or not objects.is_weights(artifact)]
        spoiled: set[str] = set()
        if not self.dry_run:
            with self.progress("push objects", sum(one.size for one in wanted), "bytes") as advance:
                valid = remote.each(partial(objects.send_object, remote, store, advance=advance), wanted)
            if spoiled := {one.file for one, is_valid in zip(wanted, valid, strict=True) if not is_valid}:
                done.damaged += sorted(spoiled)
                with contextlib.suppress(OSError):  # a read-only store
                    damage.set_aside(store, spoiled)
        done.left_out = len(made) - len(wanted)
        _count(done, [artifact for artifact in wanted if artifact.file not in spoiled])
        kept = self._whole(records, spoiled)
        if held := len(records) - len(kept):
            done.notes.append(
                f"{held:,} records stay here, because a file of theirs is damaged or missing. "
                "Run the commands that made them again."
            )
        there = [] if are_new else listed_records(remote, kept)
        whole = {one.name for one in there if one.name in kept and one.size == (store.root / one.name).stat().st_size}
        new = {name: record for name, record in kept.items() if self.force or name not in whole}
        done.records = len(new)
        if not self.dry_run:
            with self.progress("push records", len(new), "records") as advance:
                send_records(remote, store, new, there, advance)
        return {record.id for record in kept.values()}

    def excerpts(self, found: Iterable[WholeRun], record_ids: Collection[str]) -> list[WholeRun]:
        """The runs as they go to the remote: without the results whose records did not."""
        ids = {None, *record_ids}
        kept = (whole.excerpt(lambda entry: entry["record_id"] in ids) for whole in found)
        return runs.as_sent(self.store, filter(None, kept))

    def _whole(self, records: Mapping[str, Record], spoiled: Collection[str] = ()) -> dict[str, Record]:
        store = self.store
        lost = {one.file for one in _made(records.values()) if not store.has(one) and not store.was_collected(one)}
        lost.update(spoiled)
        return {name: record for name, record in records.items() if lost.isdisjoint(one.file for one in record.made)}


def pull(
    store: Store,
    remote: Remote,
    check: Callable[[StoredRun], object],
    *,
    only: Sequence[str] = (),
    light: bool = False,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Transfer:
    """`check` raises for a run that the catalog could not take in. The remote must be open, and the store pinning."""
    done = Transfer(remote.url.name)
    found = _new_runs(store, remote, check, done)  # first, as somebody may be pushing
    listed, reader = listed_records(remote), RecordReader(remote)
    ours = {one.name: record for one in listed if (record := read_record(store, one.name))}
    reader.read_packs(new := [one for one in listed if one.name not in ours])
    fetched = {one.name: one for one in remote.each(reader.read, new) if one}
    done.damaged += [one.file for one in new if one.name not in fetched]
    records = ours | {name: one.record for name, one in fetched.items()}
    if only:
        named = _valid(runs.local_runs(store, journal.names(store, "runs")), Transfer(""))
        records, found = _chosen(only, records, found, named.values())
        found = {name: whole for name, whole in found.items() if not journal.read(store, whole.name)}

    absent = [artifact for artifact in _made(records.values()) if not store.has(artifact)]
    wanted = [artifact for artifact in absent if not light or artifact.kind in objects.SUMMARY_KINDS]
    names = [name for name in records if name in fetched]
    done.left_out, done.records, done.runs = len(absent) - len(wanted), len(names), len(found)
    if dry_run:
        _count(done, wanted)
        return done
    with progress("pull objects", sum(one.size for one in wanted), "bytes") as advance:
        problems = remote.each(partial(objects.fetch_object, remote, store, advance=advance), wanted)
    _count(done, [one for one, problem in zip(wanted, problems, strict=True) if not problem])
    for artifact in {*absent} - {*wanted}:
        objects.leave_behind(store, artifact)
    missing = []
    for artifact, problem in zip(wanted, problems, strict=True):
        if problem == "damaged" or (problem and artifact.kind in objects.SUMMARY_KINDS):
            done.damaged.append(artifact.file)
            store.mark_lost(artifact.file)
        elif problem:
            missing.append(artifact.file)
            objects.do_without(store, artifact)
    if missing:
        done.notes.append(
            f"{len(missing):,} objects are missing from the remote, such as {missing[0]}. They may be weights, or "
            "`gc` may have taken them before the push. A step that needs one makes it again."
        )
    contents = [*(fetched[name].content for name in names), *(whole.content for whole in found.values())]
    is_older = migrations.needs_migration(contents, records.values(), {one.file for one in wanted if store.has(one)})
    with migrations.importing(store) if is_older else contextlib.nullcontext():
        with progress("pull records", len(names), "records") as advance:

            def keep(name: str) -> None:
                migrations.add_record(store, name, fetched[name].content)
                advance(1)

            remote.each(keep, names)
        for whole in found.values():
            runs.keep_run(store, whole)
    return done


def _new_runs(
    store: Store, remote: Remote, check: Callable[[StoredRun], object], done: Transfer
) -> dict[str, WholeRun]:
    """An excerpt has the time of its run, and one of our own runs must not come back as another store's."""
    sizes, ours = runs.listed_runs(remote), set(map(file_of, journal.names(store, "runs")))
    times = {file_of(name).partition("-")[0] for name in runs.own_runs(store)}
    new = {file_of(name): name for name in sorted(sizes, key=lambda name: (len(name), name)) if RUN.fullmatch(name)}
    names = [name for file, name in new.items() if file not in ours and file.partition("-")[0] not in times]
    found = runs.fetch_runs(remote, store, names, sizes)
    for name, whole in found.items():
        try:
            if whole:
                check(whole.run)
        except MALFORMED:
            found[name] = None
    return _valid(found, done)


def _chosen(
    only: Sequence[str], records: dict[str, Record], found: dict[str, WholeRun], others: Iterable[WholeRun] = ()
) -> tuple[dict[str, Record], dict[str, WholeRun]]:
    lists = {whole.run.listing: whole.run for whole in (*found.values(), *others)}
    records, keeps = with_lineage(only, records, [entry for run in lists.values() for entry in run.entries()])
    return records, {
        name: part for name, whole in found.items() if whole.run.entries() and (part := whole.excerpt(keeps))
    }


def _valid(found: Mapping[str, T | None], done: Transfer) -> dict[str, T]:
    done.damaged += [name for name, one in found.items() if one is None]
    return {name: one for name, one in found.items() if one is not None}


def _made(records: Iterable[Record]) -> list[Stored]:
    return list({artifact.file: artifact for record in records for artifact in record.made}.values())


def _count(done: Transfer, artifacts: list[Stored]) -> None:
    done.objects, done.bytes = len(artifacts), sum(artifact.size for artifact in artifacts)
