"""The text that a choice of types is judged on. It must be long enough to tell, and no part of the calibration set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import CompareOptions, ReadOptions
from lossbook.flows.pipelines.comparisons import Baseline, as_reference, compared
from lossbook.flows.pipelines.overlap import HEAD_TOKENS, checked_overlap, high_shares
from lossbook.flows.pipelines.quantization import checked_parts
from lossbook.flows.pipelines.quantization_job import SetMaker
from lossbook.flows.pipelines.scores import Evaluation, data_for
from lossbook.flows.pipelines.sets import NamedSet
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.models import GGUF
from lossbook.tasks.sources.locate import Source

MIN_WINDOWS = 4  # of each source. With fewer, even a large loss would not be clear.


@dataclass(frozen=True)
class Holdout:
    base: ModelFiles
    rows: SetMaker
    sources: Sequence[tuple[Source, ReadOptions]]
    options: CompareOptions
    reference: Evaluation  # the base as it is run, whatever the text

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        base: ModelFiles,
        rows: SetMaker,
        sources: Sequence[tuple[Source, ReadOptions]],
        options: CompareOptions,
    ) -> "Holdout":
        if not sources:
            raise InputError("--size proves its result on text that the set does not hold. Name some with --holdout.")
        if len({(source.digest, str(reading)) for source, reading in sources}) < len(sources):
            raise InputError("Two held-out sources have the same text, which would count twice. Give it once.")
        # The length is the set's, which is not built yet.
        reference = _reference(inputs, base, *sources[0], options, length=2)
        compared(replace(base, gguf_file=GGUF, accounted=True), reference, options)  # whether the engine can score one
        return cls(base, rows, sources, options, reference)

    def checked(self, run: Run) -> list[Baseline]:
        calibration, baselines = self.rows(run), []
        length = checked_parts(run, self.base, calibration).facts["length"]
        for source, reading in self.sources:
            reference = _reference(run.inputs, self.base, source, reading, self.options, length)
            _check(run, reference.data, calibration, length)
            baselines.append(Baseline(reference, {}))
        run.add(*calibration.entries)
        return baselines


def _reference(
    inputs: Inputs, base: ModelFiles, source: Source, reading: ReadOptions, options: CompareOptions, length: int
) -> Evaluation:
    own: CompareOptions = {**options, **reading, "length": length}
    return as_reference(base, data_for(inputs, base, source, own), own)


def _check(run: Run, data: EvalData, calibration: NamedSet, length: int) -> None:
    name, limit, windows = data.source.name, data.options.get("limit"), data.windows(run)
    if (count := windows.record.facts["windows"]) < MIN_WINDOWS:
        raise InputError(
            f"{name} is too short to judge by: it takes {MIN_WINDOWS} windows of {length:,} tokens, the length of the "
            f"set's rows, and has {count}. Give {'a higher --limit' if count == limit else 'more text'}."
        )
    *_, overlap = checked_overlap(
        run,
        calibration.rows,
        calibration.name,
        data.source,
        data.tokenizer,
        data.reading,
        vocabulary=windows.vocabulary,
        token_dtype=None,
        needed=limit and max(HEAD_TOKENS, limit * length),
    )
    facts = next(record.facts for record in run.records.values() if record.id == overlap.record_id)
    if shares := high_shares(facts, name):
        raise InputError(
            f"{name} is not held out: it overlaps the calibration set {calibration.name}, with {', '.join(shares)} of "
            "the 13-grams in common. Give --holdout other text."
        )
