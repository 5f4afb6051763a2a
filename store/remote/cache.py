"""A remote as one run sees it: looked in after the store, and if the run may upload, sent each task's results.

Nothing that the remote does can fail the run. Once it has failed it is left alone, with one warning.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lossbook.store import journal
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.memo import recall, remember
from lossbook.store.migrations.faults import is_suspect
from lossbook.store.records import Record, name_of, record_folder
from lossbook.store.remote import objects, runs
from lossbook.store.remote.files import Remote, RemoteError
from lossbook.store.remote.records import Fetched, Listed, RecordReader, fetched, listed_in
from lossbook.store.remote.transfer import Push, Transfer
from lossbook.store.remote.url import RemoteUrl
from lossbook.store.steps import Call

PATIENCE_SECONDS = 6  # with the imports and a first failure, under 10
MAX_PROBES = 512  # at once
NOTABLE_BYTES = 100_000_000

log = logging.getLogger("lossbook")


class RemoteCache:
    def __init__(
        self,
        url: RemoteUrl,
        store: Store,
        *,
        upload: bool = False,
        weights: bool = False,
        dry_run: bool = False,
        is_quiet: bool = False,
    ) -> None:
        self.remote, self.store, self.uploads, self._dry_run = Remote(url, PATIENCE_SECONDS), store, upload, dry_run
        self.url = url
        self.may_upload, self.weights, self._is_quiet = upload, weights, is_quiet
        self.problem: str | None = None  # why it is no longer used, or uploaded to
        self.warnings: list[str] = []  # they are logged at once, since the work that follows may take hours
        self.hits: set[str] = set()  # keys
        self.has_workers = False  # whether others upload results of this very run
        self._lock, self._reader = threading.RLock(), RecordReader(self.remote)
        self._listed: dict[str, list[Listed]] = {}  # by action
        self._read: dict[str, Fetched | None] = {}  # by name
        self._offered: set[str] = set()  # objects
        self._unusable: set[str] = set()
        self._there: set[str] = set()  # ids of records
        self._unsent: list[Record] = []
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="lossbook-upload")
        self._is_down = False

    def look_up(
        self, calls: Sequence[Call], accepts: Callable[[Record], bool], *, any_version: bool, needed: Collection[str]
    ) -> dict[str, Record]:
        """The records that answer the calls, by key. They are kept, with those of their objects that views read."""
        with self._lock, self.tolerated():
            if not self.remote.open():
                if not self.uploads:
                    raise RemoteError(f"Nothing has been pushed to the remote {self.url}. Check the URL.")
                return {}
            found = self._answers(calls, accepts, any_version)
            made = [artifact for one in found.values() for artifact in one.record.made]
            wanted = {one for one in made if one.kind in objects.SUMMARY_KINDS or one.file in needed}
            self._fetch([] if self._dry_run else wanted)
            failed = {
                artifact for artifact in wanted if artifact.file in self._unusable and not self.store.has(artifact)
            }
            found = {key: one for key, one in found.items() if failed.isdisjoint(one.record.made)}
            self.remote.each(self._keep, found.values())
            self.hits |= found.keys()
            return {key: one.record for key, one in found.items()}
        return {}

    def other_version(self, call: Call) -> Record | None:
        """A record that a lookup has seen, and that differs from the call only in a library."""
        seen = (self._read.get(one.name) for one in self._listed.get(call.action, ()))
        return next((one.record for one in seen if one and one.record.key != call.key), None)

    def holds(self, artifact: Stored) -> bool:
        """Whether it was left there, and as far as we know can be fetched."""
        is_left = artifact.file in self._offered or self.store.mark(artifact.file, "remote").exists()
        return is_left and not (self._is_down or artifact.file in self._unusable)

    def fetch(self, artifacts: Iterable[Stored]) -> None:
        """Bring those that are not here, if they can be had."""
        if absent := [artifact for artifact in artifacts if not (self._dry_run or self.store.has(artifact))]:
            with self._lock, self.tolerated():
                if self.remote.open():
                    self._fetch(absent)

    def expect_more(self) -> None:
        """Workers with stores of their own have uploaded results."""
        with self._lock:
            self._listed, self._unusable, self.has_workers = {}, set(), True

    def add(self, *records: Record) -> None:
        """They go with the next `flush`."""
        self._unsent += records if self.uploads else ()

    def flush(self) -> None:
        """Upload, in another thread, what has been added."""
        if self._unsent:
            self._uploader.submit(self._send)

    def drained(self) -> bool:
        """Wait for the uploads, and say whether all went well."""
        self._uploader.submit(self._send).result()
        return self.uploads

    def finish(self, records: Collection[Record], run: str) -> None:
        """Upload what the remote lacks of a finished run. A run that only repeats its last one is not sent."""
        if not self.drained() or not (whole := runs.local_runs(self.store, [run])[run]) or not whole.run.entries():
            return
        slots = [entry["slot"] for entry in whole.run.entries()]
        subject = ["last upload", self.url.name, self.url.endpoint, str(self.store.root), slots]
        state = digest_of([whole.run.list_id, sorted(record.id for record in records)])
        with self.tolerated(is_upload=True):
            self.remote.open(create=True)
            self._there |= (push := self._push()).records(self._named(records), done := Transfer(""))
            self._warn(*done.notes)
            last_state, names = recall(subject) or (None, [])
            if last_state != state or not all(self.remote.read(name, 1) for name in names):
                runs.send_runs(self.remote, sent := push.excerpts([whole], self._there))
                remember(subject, [state, [name for one in sent for name in (one.name, *one.lists)]])

    def stop(self) -> None:
        self._uploader.shutdown(wait=False, cancel_futures=True)

    def _send(self) -> None:
        records = [self._unsent.pop() for _ in range(len(self._unsent))]
        with self.tolerated(is_upload=True):
            if self.uploads and (new := self._named(records)):
                self.remote.open(create=True)
                self._there |= self._push().records(new, Transfer(""), are_new=True)

    def _push(self) -> Push:
        return Push(store=self.store, remote=self.remote, weights=self.weights)

    def _named(self, records: Iterable[Record]) -> dict[str, Record]:
        new = (record for record in records if record.id not in self._there)
        return {name: record for record in new if (name := name_of(self.store, record))}

    def _answers(
        self, calls: Sequence[Call], accepts: Callable[[Record], bool], any_version: bool
    ) -> dict[str, Fetched]:
        """Ask for a few of the calls, then for ever more of those that their packs have not answered."""

        def answer(call: Call) -> Fetched | None:
            listed = self._listed.get(call.action, ())
            packed = self._reader.packed.get(record_folder(call.action), {})
            other = None
            for name in sorted({*packed, *(one.name for one in listed)}, reverse=True):
                if name not in self._read:
                    files = (self._reader.read(one) for one in listed if one.name == name)
                    self._read[name] = (
                        fetched(name, packed[name]) if name in packed else next(filter(None, files), None)
                    )
                    damaged.extend([] if self._read[name] else [name])
                if (one := self._read[name]) and accepts(one.record) and not is_suspect(one.record):
                    if one.record.key == call.key:
                        return one
                    other = other or one
            return other if any_version and call.action in self._listed else None

        def listing(call: Call) -> list[Listed]:
            return listed_in(self.remote, record_folder(call.action), is_long=False)

        found: dict[str, Fetched] = {}
        damaged: list[str] = []
        left, count = list({call.key: call for call in calls}.values()), 1
        while left:
            probes = left[:: -(-len(left) // count)]
            new = [call for call in probes if call.action not in self._listed]
            self._listed |= zip((call.action for call in new), self.remote.each(listing, new), strict=True)
            self._reader.read_packs(one for call in probes for one in self._listed[call.action][:1])
            packed = [call for call in left if record_folder(call.action) in self._reader.packed]
            answers = [*zip(probes, self.remote.each(answer, probes), strict=True)]
            answers += [(call, answer(call)) for call in packed]
            found |= {call.key: one for call, one in answers if one}
            done = found.keys() | {call.key for call in probes}
            before, left = len(left), [call for call in left if call.key not in done]
            # About one for each pack that is left, going by how many calls each of these has settled.
            count = min(len(left) * len(probes) // (before - len(left)) + 1, 16 * count, MAX_PROBES)
        self._warn_of(damaged, "damaged or malformed")
        return found

    def _keep(self, one: Fetched) -> None:
        self._offered.update(artifact.file for artifact in one.record.made)
        self._there.add(one.record.id)
        if not self._dry_run:
            for artifact in one.record.made:
                objects.leave_behind(self.store, artifact)
            if not journal.read(self.store, one.name):
                journal.add(self.store, one.name, one.content)

    def _fetch(self, artifacts: Iterable[Stored]) -> None:
        absent = {one.file: one for one in artifacts if one.file not in self._unusable and not self.store.has(one)}
        if (size := sum(one.size for one in absent.values())) > NOTABLE_BYTES:
            log.info(f"Fetching {size / 1e6:,.0f} MB from {self.url}.")
        problems = self.remote.each(partial(objects.fetch_object, self.remote, self.store), absent.values())
        failed = {file: problem for file, problem in zip(absent, problems, strict=True) if problem}
        self._unusable |= failed.keys()
        self._warn_of([file for file in failed if failed[file] == "damaged"], "damaged")
        missing = [file for file in failed if failed[file] == "missing" and self._was_promised(file)]
        if weights := {file for file in missing if objects.is_weights(absent[file])}:
            self._warn(f"The remote {self.url} lacks weights that are needed. Only `push --weights` uploads them.")
        self._warn_of([file for file in missing if file not in weights], "missing")

    def _was_promised(self, file: str) -> bool:
        """What `gc` took here may never have been pushed."""
        return self.store.eviction(file) != "collected" and not self.store.mark(file, "lost").exists()

    def _warn_of(self, files: list[str], problem: str) -> None:
        if files:
            more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
            self._warn(f"A file of the remote {self.url} is {problem}, so it is a miss: {min(files)}{more}.")

    def _warn(self, *texts: str) -> None:
        for text in texts:
            self.warnings.append(text)
            log.log(logging.DEBUG if self._is_quiet else logging.WARNING, f"warning: {text}")

    @contextlib.contextmanager
    def tolerated(self, *, is_upload: bool = False) -> Iterator[None]:
        try:
            yield
        except (RemoteError, InputError, OSError) as error:
            if not (is_upload or isinstance(error, RemoteError)):
                raise
            is_refusal = is_upload and not self.remote.failure
            if not is_refusal:
                self.remote.failure = self.remote.failure or RemoteError(str(error))
            with self._lock:
                if self.uploads if is_refusal else not self._is_down:
                    later = " `lossbook push` uploads the results later." * self.uploads
                    self._warn(f"{error} The work goes on here.{later}")
                self.problem = self.problem or str(error)
                self.uploads, self._is_down = False, self._is_down or not is_refusal
