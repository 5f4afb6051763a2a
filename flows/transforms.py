"""How a run makes an ordinary source of a transform's rows.

The transform is a job of its own, which comes as soon as its source is asked for. Its readers go by the digest of the
rows, and their file is fetched or made again only when one of them has to read it.
"""

import os
from functools import partial

from lossbook.flows.inputs import name_entry
from lossbook.flows.run import Done, Run
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.splits import Purpose
from lossbook.tasks.steps.documents import reading_notes
from lossbook.tasks.steps.transforms import transform_call
from lossbook.tasks.user_code.transforms import Code, Transformed


class Transforms:
    def __init__(self, run: Run, reading: Reading) -> None:
        """`reading` is for the sources of those that have none of their own."""
        self._run, self._reading = run, reading
        self._codes: dict[Transformed, Code] = {}  # keyed once, since a function may change its globals as it runs
        self._in_memory: dict[Transformed, Source] = {}
        self._sources: dict[tuple[Transformed, str], Source | None] = {}  # by the input's digest; None if it failed
        self._done: Done | None = None  # that has their jobs
        self._checked: set[str] = set()  # keys

    def source(self, spec: Transformed, purpose: Purpose) -> Source:
        if self._done is not self._run.done:
            self._done, self._sources = self._run.done, {}
        source = self._input(spec, purpose)
        if (key := (spec, source.digest)) not in self._sources:
            self._sources[key] = self._made(spec, source)
        return self._sources[key] or self._run.stop()

    def _input(self, spec: Transformed, purpose: Purpose) -> Source:
        if isinstance(spec.data, str | os.PathLike | Source | Transformed):
            return self._run.inputs.source(spec.data, purpose)
        from lossbook.tasks.sources.in_memory import source_in_memory  # it imports pyarrow

        if spec not in self._in_memory:
            self._in_memory[spec] = self._run.pins.enter_context(source_in_memory(spec.data))
        return self._in_memory[spec]

    def _made(self, spec: Transformed, source: Source) -> Source | None:
        run, inputs = self._run, self._run.inputs
        if spec not in self._codes:
            arguments = spec.transform.with_paths(spec.arguments, spec.folder or inputs.base)
            self._codes[spec] = Code.of(spec.transform, arguments)
        code, imported = self._codes[spec], spec.transform.imported
        inputs.paths.files.update((file.path for file in code.hashed), imported.files if imported else ())
        call = transform_call(source, code, spec.reading or self._reading)
        shown = code.arguments(lambda path: inputs.name_of(path.absolute()))
        given = [f"{name}={value}" for name, value in shown.items()]
        described = f"{spec.transform.name}({', '.join([source.name, *given])})"
        name = spec.given_name or described
        label = f"transform {name}"

        def work() -> Record:
            digests = {"source_digest": source.digest, "way of reading_digest": digest_of(call.arguments["reading"])}
            digests |= {f"{part}_digest": digest for part, digest in code.parts.items()}
            run.asking(slot := digest_of(["transform", spec.place or described]), digests)
            record = run.step(call)
            entry = Entry(
                kind="transform",
                slot=slot,
                digest=record.output.digest,
                record_id=record.id,
                cached=run.is_hit(record),
                body={"name": name} | digests,
            )
            code_name = f"{spec.transform.name}({', '.join(given)})"
            run.add(name_entry(source, source.name), name_entry(code, code_name), entry)
            return record

        record, has_failed = run.side_job(label, work)
        if has_failed:
            return None
        if record is None:  # in a dry run, whatever reads it waits
            return Source(
                digest=call.key, name=name, origin=source.origin, columns={}, provide=partial(run.stop, label)
            )
        inputs.notes += (notes := reading_notes(source.name, record.facts))
        return Source(
            digest=record.output.digest,
            name=name,
            origin=source.origin,
            files=(inputs.store.root / record.output.file,),
            labels=(name,),
            size=record.output.size,
            notes=(*source.notes, *notes),
            stored=(("rows.parquet", record.output),),
            columns=record.facts["schema"],
            provide=partial(self._provide, call, record, f"the rows of {name}"),
        )

    def _provide(self, call: Call, record: Record, label: str) -> None:
        run = self._run
        if call.key in self._checked and call.key in run.records:
            return

        def work() -> Record:
            found = run.step(call)
            run.need(found.output)
            return found

        found, has_failed = run.side_job(label, work)
        if found is None or not run.cache.store.has(found.output):  # a dry run fetches nothing
            run.stop(None if has_failed else label)
        if found.output != record.output:  # made again, it gave other rows or bytes
            run.done.is_stale = True
            run.stop()
        self._checked.add(call.key)
