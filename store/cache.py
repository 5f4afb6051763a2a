"""Looking a call up, and performing it exactly once.

The order of a commit is: lock the key, look again, write the objects, write the record. There is no stored "running"
state, so a run can be killed at any point, and the next one needs no repair.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from lossbook.store import journal
from lossbook.store.artifacts import Artifact, Outside, Stored
from lossbook.store.errors import LossbookError
from lossbook.store.folder import DamagedError, GoneError, Store
from lossbook.store.queues import write_behind
from lossbook.store.records import Record, records_of, write_record
from lossbook.store.steps import Call, Deferred, Output, join, library_version
from lossbook.store.watch import TouchedError, Watch

if TYPE_CHECKING:
    from lossbook.store.remote.cache import RemoteCache

MAX_READS = 3  # of input files that are touched while a step reads them
MAX_UNWRITTEN = 8  # deferred outputs, which are held in memory and would be lost to a kill


@dataclass(frozen=True)
class Cache:
    """A store as one run sees it."""

    store: Store
    run_id: str
    force: bool = False  # only this run's own records are hits
    across_versions: bool = False
    needed: frozenset[str] = frozenset()  # objects that must really be there, even if `gc` took them on purpose
    remote: "RemoteCache | None" = field(default=None, compare=False)

    def find(self, call: Call) -> Record | None:
        """The record that answers the call, if there is one and its objects are whole."""
        record = self._newest(call)
        return record if record and all(map(self._is_valid, record.made)) else None

    def look_up(self, calls: Sequence[Call]) -> dict[str, Record]:
        """The remote's records for those of the calls that it can answer, by key."""
        if not (self.remote and calls) or (self.force and not self.remote.has_workers):
            return {}
        return self.remote.look_up(calls, self._may_serve, any_version=self.across_versions, needed=self.needed)

    def why_missing(self, call: Call) -> str | None:
        """Why a call that has been made before is not a hit. None for a new call."""
        earlier = next(records_of(self.store, call.action), None) or (self.remote and self.remote.other_version(call))
        if not earlier:
            return None
        if self.force:
            return "--force was given"
        if newest := self._newest(call):
            tombstones = {self.store.eviction(one.file) for one in newest.made if one.file in self.needed}
            if "collected" in tombstones:
                return "gc took its output, which is needed now"
            if "remote" in tombstones:
                return "its output is needed now, and was left in a remote from which it could not be fetched"
            return "a file of its output was damaged or missing"
        changes = ", ".join(
            f"{name} {earlier.libraries.get(name, 'absent')} is now {version}"
            for name, version in call.libraries.items()
            if earlier.libraries.get(name) != version
        )
        return f"only a library changed ({changes}); --reuse-across-versions accepts the old result"

    def perform(self, calls: Sequence[Call]) -> int:
        """Compute those of `calls`, the pieces of one `Call.split`, that are missing. Return how many that was."""
        wanted = {call.key: call for call in calls}
        with contextlib.ExitStack() as locks:
            if self.remote:
                locks.callback(self.remote.flush)
            for key in sorted(wanted):  # one order for everyone, so no deadlock
                locks.enter_context(self.store.lock(key, waiting_for=f"the same {calls[0].step.name} step"))
            missing = left = [call for call in wanted.values() if not self.find(call)]
            for attempt in range(1, MAX_READS + 1):
                try:
                    if left:
                        self._compute(left)
                    break
                except TouchedError:
                    if attempt == MAX_READS:
                        raise
                    left = [call for call in left if not self.find(call)]
        return len(missing)

    def _may_serve(self, record: Record) -> bool:
        return not self.force or record.run_id == self.run_id

    def _newest(self, call: Call) -> Record | None:
        other_version, records = None, filter(self._may_serve, records_of(self.store, call.action))
        for record in records:
            if record.key == call.key:
                if all(map(self._is_valid, record.made)):
                    return record
                # It may be from a machine whose clock is ahead, and must not hide the one that this run made instead.
                return next((own for own in records if (own.key, own.run_id) == (call.key, self.run_id)), record)
            if self.across_versions and other_version is None and all(map(self._is_valid, record.made)):
                other_version = record
        return other_version

    def _is_valid(self, artifact: Stored) -> bool:
        return self.store.has(artifact) or (artifact.file not in self.needed and self.store.was_collected(artifact))

    def _compute(self, calls: list[Call]) -> None:
        whole = join(calls)
        self._check(whole)
        outside = [item for items in whole.inputs.values() for item in items if isinstance(item, Outside)]
        watch = Watch(file for item in outside for file in item.hashed)
        store = self.store.watched()

        def finish(call: Call, made: Output | Deferred, seconds: float) -> None:
            output = made if isinstance(made, Output) else made()
            watch.check()
            store.check_reads()
            # Byproducts go first, so that a kill in between cannot leave them to be computed again. They take no
            # lock, which could deadlock; at worst a race leaves two records of the same thing.
            for other, byproduct in output.byproducts:
                if not self.find(other):
                    self._commit(other, byproduct, seconds)
            self._commit(call, output, seconds)

        try:
            with write_behind(MAX_UNWRITTEN) as queue:
                started = time.monotonic()
                result = whole.step.function(store, **whole.arguments)
                for call, made in zip(calls, [result] if isinstance(result, Output) else result, strict=True):
                    seconds, started = time.monotonic() - started, time.monotonic()
                    if isinstance(made, Output):
                        finish(call, made, seconds)
                    else:
                        queue(partial(finish, call, made, seconds))
        except DamagedError:
            self.store.check(*whole.stored_inputs)  # names them all, so that they are made again in one go
            raise
        except GoneError:
            raise
        except Exception:
            # A file that changes under its reader can cause any error, and is the one to tell of.
            watch.check()
            store.check_reads()
            raise

    def _check(self, call: Call) -> None:
        self.store.need(*call.stored_inputs)
        for name, version in call.libraries.items():
            if library_version(name) != version:
                raise LossbookError(
                    f"This worker has {name} {library_version(name)}, but the run was planned with {version}. "
                    "Install the same versions on every machine."
                )

    def _commit(self, call: Call, output: Output, seconds: float) -> None:
        record = Record(
            key=call.key,
            step=call.step.name,
            version=call.step.version,
            inputs={
                name: [Artifact(kind=item.kind, digest=item.digest) for item in items]
                for name, items in call.inputs.items()
            },
            parameters=call.parameters,
            libraries=call.libraries,
            output=output.artifact,
            pieces=list(output.pieces),
            facts=output.facts,
            details=output.details,
            run_id=self.run_id,
            created_at=journal.now(),
            seconds=round(seconds, 3),
        )
        record = write_record(self.store, call.action, record)
        if self.remote:
            self.remote.add(record)
