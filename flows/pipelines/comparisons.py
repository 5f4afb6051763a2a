"""How far a model is from a reference, on the reference's windows."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lossbook.flows.options.groups import CompareOptions, LimitOptions, ScoreOptions
from lossbook.flows.pipelines.gates import judge, totals_of
from lossbook.flows.pipelines.metrics import check_metrics, measured
from lossbook.flows.pipelines.overlap import overlap_entries
from lossbook.flows.pipelines.register import registered_calibration
from lossbook.flows.pipelines.scores import Evaluation
from lossbook.flows.pipelines.tokens import Vocabulary, vocabulary_of
from lossbook.flows.pipelines.windows import EvalData, Windows
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call
from lossbook.tasks.engines.options import ENGINE_OPTIONS, engine_options, options_for
from lossbook.tasks.engines.scorer import PLAIN, TRANSFORMERS
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engine_table import engine_for, engine_named
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import DTYPES
from lossbook.tasks.steps.comparison_sums import summarize_comparison
from lossbook.tasks.steps.comparisons import (
    diverge,
    diverge_live,
    match_vocabularies,
    reference_head,
    reference_states,
)


@dataclass(frozen=True)
class Compared:
    record: Record
    entry: Entry


@dataclass(frozen=True)
class Baseline:
    """A reference on one source, and the limits that models are held to against it."""

    reference: Evaluation
    limits: LimitOptions
    hand_out: bool = False
    keyword: str | None = None  # `previous` or `best`, if that is how the reference was chosen

    def __post_init__(self) -> None:
        if self.reference.data.options.get("sums_only"):
            raise InputError("A comparison needs each token's values for its quantiles. Drop --sums-only.")

    def label(self, model: str) -> str:
        return f"{model} against {self.reference.label}"

    def prepare(self, run: Run, models: Sequence[Evaluation] = ()) -> None:
        """The reference's own pass, so that it loads once. It is not begun if none of `models` can be compared."""
        run.asking(self.reference.slot, self.reference.digests)
        windows = self.reference.data.windows(run)
        check_metrics(run, self.limits, self.reference.data, windows, has_kl=True)
        refusals = [self._refusal(run, windows.vocabulary, model) for model in models]
        if refusals and all(refusals):
            raise InputError(str(refusals[0]))
        if not (engine_named(self.reference.engine.name).LOADS_QUICKLY and self.reference.is_scored(run, windows)):
            self._states(run, windows)  # else they wait for a model that needs them
        scored = self.reference.score(run, windows, hand_out=self.hand_out)
        run.add(*scored.inputs, scored.entry)

    def compare(self, run: Run, model: Evaluation) -> Compared:
        reference = self.reference
        names: dict[str, Any] = model.names | {"reference": reference.model.name, "reference_dtype": reference.dtype}
        names |= {} if reference.engine.name == TRANSFORMERS else {"reference_engine": reference.engine.name}
        if reference.engine_options != options_for(reference.engine.name, model.engine_options):
            names["options"] |= {"reference_engine_options": reference.engine_options}
        digests = model.digests | {"reference_digest": reference.model.digest}
        origins = model.origins | {"reference": reference.model.origin}
        run.asking(slot := digest_of(["comparison", names]), digests)
        run.note(*model.unused_notes if model.engine.name == reference.engine.name else ())

        windows = reference.data.windows(run)
        check_metrics(run, self.limits, reference.data, windows, has_kl=True)
        if refusal := self._refusal(run, windows.vocabulary, model):
            raise InputError(refusal)
        diverging = self._diverging(run, windows, model)
        theirs = reference.score(run, windows)
        with windows.naming_a_bad_one(run):
            divergences = run.steps(diverging)
        named, same_windows = self._as_eval_names_it(run, windows, model)
        ours = named.score(run, same_windows, hand_out=self.hand_out)
        record = run.step(
            summarize_comparison(
                score=ours.record.output,
                reference_score=theirs.record.output,
                windows=windows.record.output,
                shards=windows.record.pieces,
                divergences=[one.output for one in divergences],
                vocabulary=windows.vocabulary.table,
            )
        )
        run.need(*record.made if self.hand_out else ())

        if model.dtype != reference.dtype:
            run.warn(
                f"{model.model.name} ran in {model.dtype} and {reference.model.name} in {reference.dtype}, "
                "so the KL includes the difference between these dtypes."
            )
        ids = {"score_id": ours.record.facts["score_id"], "reference_score_id": theirs.record.facts["score_id"]}
        both = (text for one in (theirs, ours) for text in one.entry.body.get("warnings", ()))
        body = names | digests | ids | {"origins": origins, "setting": windows.setting} | run.warnings(*both)
        entry = Entry(
            kind="comparison",
            slot=slot,
            digest=record.output.digest,
            record_id=record.id,
            cached=run.is_hit(record, *divergences),
            body=body | model.model.training.body | ({"columns": windows.columns} if windows.columns else {}),
        )
        overlaps = _overlap(run, windows, model)
        run.add(*ours.inputs, ours.entry, entry, *overlaps)
        metrics = measured(run, self.limits, reference.data, windows, entry, ours.record, record)
        judge(run, self.limits, entry, totals_of(run, self.limits, ours.record, record), metrics, self.keyword)
        return Compared(record, entry)

    def _as_eval_names_it(self, run: Run, windows: Windows, model: Evaluation) -> tuple[Evaluation, Windows]:
        """A score on the reference's windows may stand for the model's own only if its tokenizer gives the same."""
        data, own = model.data, model.model.tokenizer
        if data.options.get("tokenizer") or own is None or own.digest == data.tokenizer.digest:
            return model, windows
        alone = replace(model, data=replace(data, tokenizer=own))
        with contextlib.suppress(InputError):  # it may have no chat template, say
            if (its_windows := alone.data.windows(run)).record.output.digest == windows.record.output.digest:
                return alone, its_windows
        run.warn(
            f"The tokenizer or chat template of {model.model.name} gives other tokens than the reference's. "
            "It was compared on the reference's; `lossbook eval` scores it on its own."
        )
        options: ScoreOptions = {**data.options, "tokenizer": data.tokenizer.name}
        return replace(model, data=replace(data, options=options)), windows

    def _vocabulary(self, run: Run, theirs: Vocabulary, model: Evaluation) -> Vocabulary:
        """A model without tokenizer files, or with --tokenizer, is taken to have the reference's vocabulary."""
        own = None if model.data.options.get("tokenizer") else model.model.tokenizer
        return vocabulary_of(run, own) if own and own.digest != model.data.tokenizer.digest else theirs

    def _refusal(self, run: Run, theirs: Vocabulary, model: Evaluation) -> str | None:
        ours = self._vocabulary(run, theirs, model)
        if ours is theirs or (ours.digest and ours.digest == theirs.digest):
            return None
        call = match_vocabularies(reference=theirs.table, other=ours.table, padded=bool(_unpadded_sizes(model)))
        differing = run.step(call).facts["differing"]
        if not differing:
            return None
        name, reference, data = model.model.name, self.reference.model.name, model.data.source.name
        return (
            f"{name} and {reference} have different vocabularies ({differing:,} ids differ), so they cannot be "
            f"compared token by token. Compare their bits per byte instead: "
            f"{shlex.join(['lossbook', 'eval', reference, name, '--data', data, '--protocol', 'rolling'])}"
        )

    def _states(self, run: Run, windows: Windows) -> tuple[Record | None, list[Record]]:
        """No head and no states for a reference that has to run beside each model."""
        head = run.step(reference_head(**self.reference.engine_arguments))
        if not head.facts["usable"]:
            name, plain = self.reference.model.name, PLAIN in self.reference.engine.settings
            why = "keeps no hidden states on the plain path" if plain else "has a head that failed the engine's check"
            run.note(f"{name} {why}, so it is in memory beside each model.")
            return None, []
        call = reference_states(shards=windows.record.pieces, trim=windows.trim, **self.reference.engine_arguments)
        with windows.naming_a_bad_one(run):
            return head, run.steps(call)

    def _diverging(self, run: Run, windows: Windows, model: Evaluation) -> Call:
        theirs = windows.vocabulary
        sizes = (theirs.size, self._vocabulary(run, theirs, model).size, *_unpadded_sizes(model))
        reference, shared = self.reference, min(sizes)
        common: dict[str, Any] = model.engine_arguments | {
            "shards": windows.record.pieces,
            "reference": reference.model,
        }
        common |= {"shared": shared, "trim": windows.trim}
        live = diverge_live(reference_dtype=reference.dtype, reference_engine=reference.engine, **common)
        if engine_named(reference.engine.name).LOADS_QUICKLY:  # else `prepare` has made the states anyway
            run.look_up(live)
        if run.has(live.split()[0]):  # both give the same, so what was computed beside the reference stands
            return live
        head, states = self._states(run, windows)
        return diverge(states=[record.output for record in states], head=head.output, **common) if head else live


def _unpadded_sizes(model: Evaluation) -> list[int]:
    """Of the vocabularies in a comparison that a GGUF file pads: how many ids are in use."""
    own = None if model.data.options.get("tokenizer") else model.model.tokenizer
    return [tokenizer.unpadded for tokenizer in (model.data.tokenizer, own) if tokenizer and tokenizer.unpadded]


def _overlap(run: Run, windows: Windows, model: Evaluation) -> list[Entry]:
    """Warn if the set that the model is registered with shares text with what it is judged on."""
    found, data = registered_calibration(run, model.model), model.data
    if found is None:
        return []
    vocab, width = windows.vocabulary, data.options.get("token_dtype")
    return overlap_entries(run, *found, data.source, data.tokenizer, data.reading, vocabulary=vocab, token_dtype=width)


def as_reference(
    model: ModelFiles, data: EvalData, options: CompareOptions, others: Sequence[ModelFiles] = ()
) -> Evaluation:
    """Models in memory run as they are, so where the `others` have some, the reference takes their dtype."""
    asked: object = options.get("reference_dtype") or data.options.get("dtype")
    fixed = {one.checkpoint_dtype for one in others if one.digest in loaded.in_memory}
    if not asked and model.digest not in loaded.in_memory and len(fixed) == 1 and fixed <= set(DTYPES):
        (asked,) = fixed
    if not asked and model.digest not in loaded.in_memory:
        asked = engine_named(data.options.get("engine") or TRANSFORMERS).DTYPE  # as the other side will have
    engine, given = (
        options.get("reference_engine") or data.options.get("engine"),
        options.get("reference_engine_options"),
    )
    name, shared = engine_for(model, engine), engine_options(data.options.get("engine_options") or {})
    if (chosen := options.get("reference_engine")) and chosen != name:
        raise InputError(
            f"{chosen} scores only {engine_named(chosen).TAKES}, and {model.name} is none. Drop --reference-engine."
        )
    if engine_named(name).DTYPE and options.get("reference_dtype"):
        raise InputError(f"{model.name} runs under {name}, in the types of its file. Drop --reference-dtype.")
    if stray := [key for key in engine_options(given or {}) if ENGINE_OPTIONS[key].engine != name]:
        raise InputError(f"{model.name} runs under {name}, which has no option {stray[0]}. Drop it for the reference.")
    own = options_for(name, shared) if given is None else given
    alone = replace(data, options={**data.options, "engine": name, "engine_options": own})
    return replace(Evaluation.of(model, alone, options, str(asked) if asked else None), data=data)


def compared(model: ModelFiles, reference: Evaluation, options: CompareOptions) -> Evaluation:
    """In the reference's dtype if it can be: two dtypes differ by more KL than a good quantization does."""
    length = reference.data.options["length"] or 0
    if model.context and length > model.context:
        raise InputError(f"The length {length} is above the context of {model.name}, {model.context}. Give --length.")
    apart = options.get("reference_dtype") or model.digest in loaded.in_memory or reference.dtype not in DTYPES
    is_fixed = engine_named(reference.engine.name).DTYPE
    return Evaluation.of(model, reference.data, options, None if apart or is_fixed else reference.dtype)
