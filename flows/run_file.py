"""The one run file that a run writes however it ends, and the results that are then read back from the catalog."""

import contextlib
import logging
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lossbook.catalog.breakdowns import add_breakdown
from lossbook.catalog.publish import publish
from lossbook.catalog.results import Result, results_of
from lossbook.flows.failures import explained
from lossbook.flows.outcome import Outcome
from lossbook.flows.plan import plan_of
from lossbook.flows.run import Run
from lossbook.flows.sweep_notes import once_for_each_scheme
from lossbook.flows.verdicts import Problem
from lossbook.store import journal
from lossbook.store.errors import LossbookError
from lossbook.store.folder import GoneError
from lossbook.store.records import all_records
from lossbook.store.runs import RunFile, write_run
from lossbook.store.steps import library_version

# Writes or returns what is made from the published results, while their objects are still safe from `gc`.
Deliver = Callable[[Outcome], Any]

log = logging.getLogger("lossbook")


class RunWriter:
    def __init__(self, run: Run, command: str, identity: Callable[[], tuple[str | None, str | None]]) -> None:
        """`identity` gives the id of the flow run, and the schedule that started it."""
        self._run, self._command, self._identity, self._store = run, command, identity, run.inputs.store
        self._started_at, self._is_written = journal.now(), False
        self._file: str | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Write the run file also if the run fails as a whole, or is stopped."""
        try:
            with self._run.pins:
                yield
                self._share()
        except Exception as error:
            failure = explained(error, self._store, self._command)
            self._abandon(failure)
            with contextlib.suppress(Exception):
                self._share()
            raise failure from failure.__cause__
        except BaseException:
            self._abandon(None)
            if remote := self._run.cache.remote:
                remote.stop()
            raise

    def dry_run(self) -> Outcome:
        run = self._run
        plan = plan_of(run.done.jobs, run.cache)
        return Outcome(
            command=self._command,
            run_id=run.cache.run_id,
            store=self._store,
            computed=sum(step.count or 0 for job in plan for step in job.steps if step.state == "would run"),
            cached=len(run.records),
            plan=plan,
            notes=self._notes(),
            problems=list(run.done.problems.values()),
        )

    def publish(self, deliver: Deliver | None) -> Outcome:
        run = self._run
        problems = self._problems()
        file = self._write("failed" if problems else "done", problems)
        results = self._results(file)
        for result in results:
            if (column := run.done.breakdowns.get(result.entry.slot)) is not None:
                add_breakdown(self._store, result, column)
        warnings = (text for result in results for text in result.row.get("warnings", ()))  # the catalog adds some
        outcome = Outcome(
            command=self._command,
            run_id=file.id,
            store=replace(self._store, fetch=run.cache.store.fetch).watched(),
            computed=file.computed,
            cached=file.cached,
            entries=[entry for entry in file.entries if entry.kind not in ("failure", "gate")],
            results=results,
            records={record.id: record for record in run.records.values()},
            notes=once_for_each_scheme(dict.fromkeys([*self._notes(), *warnings]), results),
            problems=problems,
            accepted=run.done.accepted,
            is_gated=bool(run.done.gates),
        )
        try:
            delivered = deliver(outcome) if deliver else None
        finally:
            outcome.store.check_reads()
        return replace(outcome, store=self._store, delivered=delivered)

    def _results(self, file: RunFile) -> list[Result]:
        try:
            return results_of(self._store, file)
        except KeyError:  # the catalog has no row for a record that went bad after this run had read or written it
            valid = {record.id for record in all_records(self._store)}
            if gone := {entry.record_id for entry in file.entries if entry.record_id} - valid:
                raise GoneError(frozenset(f"The record {name}" for name in gone)) from None
            raise

    def _problems(self) -> list[Problem]:
        """New ones first, so that none hides behind those that are known. Call it before the run is published."""
        found = [replace(one, is_new=self._run.verdicts.is_new(one)) for one in self._run.done.problems.values()]
        return sorted(found, key=lambda one: not one.is_new)

    def _share(self) -> None:
        run = self._run
        if remote := run.cache.remote:
            if hits := sum(run.is_hit(run.records[key]) for key in remote.hits & run.records.keys()):
                log.info(f"Found {hits:,} steps in {remote.url}.")
            if self._file:
                remote.finish(list(run.records.values()), self._file)

    def _abandon(self, failure: LossbookError | None) -> None:
        if self._is_written or self._run.dry_run or not self._store.exists:
            return
        if failure:
            self._run.fail(failure)
        with contextlib.suppress(Exception):  # the first fault is the one to tell of
            self._store.create()
            if self._write("failed" if failure else "stopped", list(self._run.done.problems.values())).entries:
                publish(self._store)

    def _notes(self) -> list[str]:
        return list(dict.fromkeys([*self._run.inputs.notes, *self._run.notes]))

    def _write(self, status: str, problems: list[Problem]) -> RunFile:
        run, remote = self._run, self._run.cache.remote
        cached = sum(map(run.is_hit, run.records.values()))
        entries = [*run.done.entries, *run.done.gates.values(), *run.unusable.entries]
        flow_run_id, schedule = self._identity()
        file = RunFile(
            id=run.cache.run_id,
            command=self._command,
            status=status,
            started_at=self._started_at,
            finished_at=journal.now(),
            computed=len(run.records) - cached,
            cached=cached,
            host=platform.node(),
            version=library_version("lossbook"),
            flow_run_id=flow_run_id,
            schedule=schedule,
            notes=[*self._notes(), *(remote.warnings if remote else ())],
            errors=[problem.text for problem in problems],
            entries=list({entry.slot: entry for entry in entries}.values()),
        )
        self._is_written = True
        self._file = write_run(self._store, file)
        return file
