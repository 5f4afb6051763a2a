"""`compare`: how far each model is from a reference, on the reference's windows."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import (
    CompareOptions,
    LimitOptions,
    ScoreOptions,
    Spec,
    checked,
    listed,
)
from lossbook.flows.pipelines.checkpoints import Experiments
from lossbook.flows.pipelines.eval import ScoreFile
from lossbook.flows.pipelines.gates import check_column, check_limits, gated
from lossbook.flows.pipelines.overlap import overlap_entries
from lossbook.flows.pipelines.references import References, keyword_of
from lossbook.flows.pipelines.register import registered_calibration
from lossbook.flows.pipelines.scores import Evaluation, at_step, data_for, named_models
from lossbook.flows.pipelines.tokens import Vocabulary, vocabulary_of
from lossbook.flows.pipelines.windows import EvalData, Windows
from lossbook.flows.request import Request
from lossbook.flows.runner import Job, Runner, possible
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.engines.options import ENGINE_OPTIONS, engine_options, options_for
from lossbook.tasks.engines.scorer import LLAMA_CPP, PLAIN
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engine_spec import engine_for
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import DTYPES
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.steps.comparison_sums import summarize_comparison
from lossbook.tasks.steps.comparisons import (
    diverge,
    diverge_live,
    match_vocabularies,
    reference_head,
    reference_states,
)


@dataclass(frozen=True)
class Comparison:
    """Some models against one reference. Its jobs load each model once, the reference first."""

    reference: Evaluation
    models: Sequence[Evaluation]
    limits: LimitOptions
    hand_out: bool = False

    def __post_init__(self) -> None:
        if self.reference.data.options.get("sums_only"):
            raise InputError("A comparison needs each token's values for its quantiles. Drop --sums-only.")

    def reference_job(self) -> Job:
        def work(runner: Runner) -> list[Entry]:
            def states(shards: list[Stored], vocabulary: Vocabulary, trim: int | None) -> None:
                # Before the reference's pass, which would be wasted if no model could be compared with it.
                refusals = [self._refusal(runner, vocabulary, model) for model in self.models]
                if refusals and all(refusals):
                    raise InputError(str(refusals[0]))
                self._states(runner, shards, trim)

            windows = self.reference.data.windows(runner, states)
            with windows.naming_a_bad_one(runner), self.reference.summing(runner, windows):
                states(windows.record.pieces, windows.vocabulary, windows.trim)
            return self.reference.score(runner, windows, hand_out=self.hand_out)[1]

        return replace(self.reference.job(), work=work)

    def job(self, model: Evaluation) -> Job:
        reference = self.reference
        names: dict[str, Any] = model.names | {"reference": reference.model.name, "reference_dtype": reference.dtype}
        names |= {"reference_engine": LLAMA_CPP} if reference.engine.name == LLAMA_CPP else {}
        if reference.engine_options != options_for(reference.engine.name, model.engine_options):
            names["options"] |= {"reference_engine_options": reference.engine_options}
        digests = model.digests | {"reference_digest": reference.model.digest}
        origins = model.origins | {"reference": reference.model.origin}
        slot = digest_of(["comparison", names])

        def work(runner: Runner) -> list[Entry]:
            runner.notes += model.unused_notes if model.engine.name == reference.engine.name else ()
            windows = reference.data.windows(runner)
            if refusal := self._refusal(runner, windows.vocabulary, model):
                raise InputError(refusal)
            with windows.naming_a_bad_one(runner):
                head, states = self._states(runner, windows.record.pieces, windows.trim)
            theirs, their_entries = reference.score(runner, windows)
            divergences = self._divergences(runner, windows, model, head, states)
            named, same_windows = self._as_eval_names_it(runner, windows, model)
            ours, entries = named.score(runner, same_windows, hand_out=self.hand_out)
            record = runner(
                summarize_comparison(
                    score=ours.output,
                    reference_score=theirs.output,
                    windows=windows.record.output,
                    shards=windows.record.pieces,
                    divergences=[one.output for one in divergences],
                    vocabulary=windows.vocabulary.table,
                )
            )
            runner.need(*record.made if self.hand_out else ())
            if model.dtype != reference.dtype:
                runner.note(
                    f"{model.model.name} ran in {model.dtype} and {reference.model.name} in {reference.dtype}, "
                    "so the KL includes the difference between these dtypes."
                )
            ids = {"score_id": ours.facts["score_id"], "reference_score_id": theirs.facts["score_id"]}
            both = (text for one in (*their_entries, *entries) for text in one.body.get("warnings", ()))
            body = names | digests | ids | {"origins": origins, "setting": windows.setting} | runner.warnings(*both)
            entry = Entry(
                kind="comparison",
                slot=slot,
                digest=record.output.digest,
                record_id=record.id,
                cached=runner.is_hit(record, *divergences),
                body=body | model.model.training.body | ({"columns": windows.columns} if windows.columns else {}),
            )
            return [*entries, entry, *_overlap(runner, windows, model)]

        label = f"{model.model.name} against {reference.model.name} on {reference.data.source.name}"
        return gated(Job(label=label, work=work, slot=slot, inputs=digests), reference.data, self.limits)

    def _as_eval_names_it(self, runner: Runner, windows: Windows, model: Evaluation) -> tuple[Evaluation, Windows]:
        """A score on the reference's windows may stand for the model's own only if its tokenizer gives the same."""
        data, own = model.data, model.model.tokenizer
        if data.options.get("tokenizer") or own is None or own.digest == data.tokenizer.digest:
            return model, windows
        alone = replace(model, data=replace(data, tokenizer=own))
        with contextlib.suppress(InputError):  # it may have no chat template, say
            if (its_windows := alone.data.windows(runner)).record.output.digest == windows.record.output.digest:
                return alone, its_windows
        runner.note(
            f"The tokenizer or chat template of {model.model.name} gives other tokens than the reference's. "
            "It was compared on the reference's; `lossbook eval` scores it on its own."
        )
        options: ScoreOptions = {**data.options, "tokenizer": data.tokenizer.name}
        return replace(model, data=replace(data, options=options)), windows

    def _vocabulary(self, runner: Runner, theirs: Vocabulary, model: Evaluation) -> Vocabulary:
        """A model without tokenizer files, or with --tokenizer, is taken to have the reference's vocabulary."""
        own = None if model.data.options.get("tokenizer") else model.model.tokenizer
        return vocabulary_of(runner, own) if own and own.digest != model.data.tokenizer.digest else theirs

    def _refusal(self, runner: Runner, theirs: Vocabulary, model: Evaluation) -> str | None:
        ours = self._vocabulary(runner, theirs, model)
        if ours is theirs or (ours.digest and ours.digest == theirs.digest):
            return None
        call = match_vocabularies(reference=theirs.table, other=ours.table, padded=bool(_unpadded_sizes(model)))
        differing = runner(call).facts["differing"]
        if not differing:
            return None
        name, reference, data = model.model.name, self.reference.model.name, model.data.source.name
        return (
            f"{name} and {reference} have different vocabularies ({differing:,} ids differ), so they cannot be "
            f"compared token by token. Compare their bits per byte instead: "
            f"{shlex.join(['lossbook', 'eval', reference, name, '--data', data, '--protocol', 'rolling'])}"
        )

    def _states(self, runner: Runner, shards: list[Stored], trim: int | None) -> tuple[Record | None, list[Record]]:
        """No head and no states for a reference that has to run beside each model."""
        if self.reference.engine.name == LLAMA_CPP:  # known without loading it
            return None, []
        head = runner(reference_head(**self.reference.how))
        if True not in possible(head, "usable"):
            name, plain = self.reference.model.name, PLAIN in self.reference.engine.settings
            why = "keeps no hidden states on the plain path" if plain else "has a head that failed the engine's check"
            runner.notes.append(f"{name} {why}, so it is in memory beside each model.")
            return head, []
        return head, runner.each(reference_states(shards=shards, trim=trim, **self.reference.how))

    def _divergences(
        self, runner: Runner, windows: Windows, model: Evaluation, head: Record | None, states: list[Record]
    ) -> list[Record]:
        theirs = windows.vocabulary
        sizes = (theirs.size, self._vocabulary(runner, theirs, model).size, *_unpadded_sizes(model))
        reference, shared = self.reference, min(sizes)
        common: dict[str, Any] = model.how | {"shards": windows.record.pieces, "reference": reference.model}
        common |= {"shared": shared, "trim": windows.trim}
        for usable in possible(head, "usable") if head else [False]:
            if head and usable:
                call = diverge(states=[record.output for record in states], head=head.output, **common)
            else:
                call = diverge_live(reference_dtype=reference.dtype, reference_engine=reference.engine, **common)
            with windows.naming_a_bad_one(runner), model.summing(runner, windows):
                records = runner.each(call)
        return records


def _unpadded_sizes(model: Evaluation) -> list[int]:
    """Of the vocabularies in a comparison that a GGUF file pads: how many ids are in use."""
    own = None if model.data.options.get("tokenizer") else model.model.tokenizer
    return [tokenizer.unpadded for tokenizer in (model.data.tokenizer, own) if tokenizer and tokenizer.unpadded]


def _overlap(runner: Runner, windows: Windows, model: Evaluation) -> list[Entry]:
    """Warn if the set that the model is registered with shares text with what it is judged on."""
    found, data = registered_calibration(runner, model.model), model.data
    if found is None:
        return []
    vocab, width = windows.vocabulary, data.options.get("token_dtype")
    return overlap_entries(
        runner, *found, data.source, data.tokenizer, data.reading, vocabulary=vocab, token_dtype=width
    )


def as_reference(
    model: ModelFiles, data: EvalData, options: CompareOptions, others: Sequence[ModelFiles] = ()
) -> Evaluation:
    """Models in memory run as they are, so where the `others` have some, the reference takes their dtype."""
    asked = options.get("reference_dtype") or data.options.get("dtype")
    fixed = {one.checkpoint_dtype for one in others if one.digest in loaded.in_memory}
    if not asked and model.digest not in loaded.in_memory and len(fixed) == 1 and fixed <= set(DTYPES):
        (asked,) = fixed
    if not asked and model.digest not in loaded.in_memory and data.options.get("engine") == LLAMA_CPP:
        asked = "float32"  # as llama.cpp's activations are
    engine, given = (
        options.get("reference_engine") or data.options.get("engine"),
        options.get("reference_engine_options"),
    )
    name, shared = engine_for(model, engine), engine_options(data.options.get("engine_options") or {})
    if options.get("reference_engine") not in (None, name):
        raise InputError(f"llama.cpp scores only GGUF files, and {model.name} is none. Drop --reference-engine.")
    if name == LLAMA_CPP and options.get("reference_dtype"):
        raise InputError(f"{model.name} runs under llama.cpp, in the types of its file. Drop --reference-dtype.")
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
    apart = apart or reference.engine.name == LLAMA_CPP
    return Evaluation.of(model, reference.data, options, None if apart else reference.dtype)


def checkpoint_jobs(
    inputs: Inputs,
    keyword: str,
    models: Sequence[ModelFiles],
    data_of: Callable[[ModelFiles], EvalData],
    options: CompareOptions,
) -> list[Job]:
    """Each model against the `previous` or the `best` checkpoint of its experiment, on one source."""

    def evaluation(model: ModelFiles) -> Evaluation:
        check_column(data := data_of(model), options)
        return as_reference(model, data, options, models)

    def comparison(reference: Evaluation, model: ModelFiles) -> list[Job]:
        pair = Comparison(reference, [compared(model, reference, options)], options, "out" in options)
        return [pair.reference_job(), pair.job(*pair.models)]

    references = References(inputs, Experiments(inputs, models), evaluation, comparison, "out" in options)
    return list(references.jobs(keyword, models))


def compare_request(
    reference: Spec | ModelFiles, models: Sequence[Spec | ModelFiles], data: Sequence[Spec | Source], **given: Any
) -> Request:
    options = checked(given, CompareOptions)
    names, output = listed(options.get("name")), ScoreFile(options)
    check_limits(options)

    def jobs(inputs: Inputs) -> Iterator[Job]:
        sources = output.checked_sources(inputs, data)
        if keyword := keyword_of(inputs, reference):
            rest = at_step(named_models(inputs, models, names), options)
            for source in sources:
                data_of = partial(data_for, inputs, source=source, options=options)
                yield from checkpoint_jobs(inputs, keyword, rest, data_of, options)
            return
        # Names are for the models; with one more than those, the first is the reference's.
        own_name, others = (names[:1], names[1:]) if len(names) == len(models) + 1 else ([], names)
        (first,) = named_models(inputs, [reference], own_name)
        rest = at_step(named_models(inputs, models, others), options)
        if any(one.name == first.name and one.digest != first.digest for one in rest):
            raise InputError(f"The reference is called {first.name} too. Give --name another name.")
        comparisons = []
        for source in sources:
            base = as_reference(first, data_for(inputs, first, source, options), options, rest)
            comparisons.append(
                Comparison(base, [compared(one, base, options) for one in rest], options, "out" in options)
            )
        # Model by model, so that each loads once for all the sources.
        yield from (comparison.reference_job() for comparison in comparisons)
        yield from (
            comparison.job(comparison.models[index]) for index in range(len(rest)) for comparison in comparisons
        )

    arguments = {"reference": reference, "models": models, "data": data}
    return Request(command="compare", options=options, arguments=arguments, jobs=jobs, deliver=output.write)
