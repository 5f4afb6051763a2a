"""From a model and its windows to a score, and to the entries that name it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lossbook.flows.inputs import Inputs, model_entries, name_entry
from lossbook.flows.options.groups import LoadOptions, Spec, StepOptions, TraceOptions
from lossbook.flows.pipelines.columns import check_column
from lossbook.flows.pipelines.gates import judge, totals_of
from lossbook.flows.pipelines.metrics import check_metrics, measured
from lossbook.flows.pipelines.windows import EvalData, Windows
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call
from lossbook.tasks.engines.options import ENGINE_OPTIONS, Value, engine_options, options_for
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE, TRANSFORMERS, EngineSpec
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engine_table import engine_for, engine_named
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement
from lossbook.tasks.models.training import MAX_STEP
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.steps.scores import score, summarize


@dataclass(frozen=True)
class Scored:
    record: Record
    entry: Entry
    inputs: list[Entry]  # those that name its model, data and tokenizer


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One model on one source."""

    model: ModelFiles
    dtype: str
    placement: Placement
    data: EvalData
    engine: EngineSpec = DEFAULT_ENGINE
    engine_options: dict[str, Value] = field(default_factory=dict)  # those that were given and can move its result
    unused: tuple[str, ...] = ()  # flags that were given, and are for the other engine

    @classmethod
    def of(cls, model: ModelFiles, data: EvalData, options: LoadOptions, dtype: str | None = None) -> "Evaluation":
        """`dtype` goes before that of the data's options."""
        asked, given = data.options.get("engine"), engine_options(data.options.get("engine_options") or {})
        if stray := [key for key in given if ENGINE_OPTIONS[key].engine not in (asked, TRANSFORMERS)]:
            other = ENGINE_OPTIONS[stray[0]].engine
            raise InputError(f"The engine option {stray[0]} is for {other}. Add --engine {other}, or drop it.")
        name = engine_for(model, asked)
        unused = [f"--engine-option {key}" for key in given if ENGINE_OPTIONS[key].engine != name]
        flags = {**options, **data.options, "shared_dtype": dtype}
        setup = engine_named(name).set_up(model, placement_of(options), options_for(name, given), flags)
        return cls(
            model=setup.model,
            dtype=setup.dtype,
            placement=setup.placement,
            data=data,
            engine=setup.spec,
            engine_options=setup.options,
            unused=(*unused, *setup.unused, *([f"--engine {asked}"] if asked not in (None, name) else [])),
        )

    @property
    def unused_notes(self) -> list[str]:
        why = "" if self.model.gguf_file else ", as it is not a GGUF file"
        text = f"{self.model.name} is scored by {self.engine.name}{why}. No effect on it: {', '.join(self.unused)}."
        return [text] if self.unused else []

    @property
    def engine_arguments(self) -> dict[str, Any]:
        """The arguments of every step that runs the model."""
        return {"model": self.model, "dtype": self.dtype, "placement": self.placement, "engine": self.engine}

    @property
    def names(self) -> dict[str, Any]:
        """What tells one row of `perplexity` from another. A model in memory has no place, but may have a step."""
        return (self.model.training.body if self.model.digest in loaded.in_memory else {}) | {
            "model": self.model.name,
            "dataset": self.data.source.name,
            "protocol": self.data.options["protocol"],
            "length": self.data.options["length"],
            "options": self.data.variations | ({"engine_options": self.engine_options} if self.engine_options else {}),
            "dtype": self.dtype,
            **({} if self.engine.name == TRANSFORMERS else {"engine": self.engine.name}),
        }

    @property
    def digests(self) -> dict[str, str]:
        return {
            "model_digest": self.model.digest,
            "tokenizer_digest": self.data.tokenizer.digest,
            "dataset_digest": self.data.source.digest,
        }

    @property
    def origins(self) -> dict[str, str]:
        """Where the things that `names` has came from. Rows from different places never replace each other."""
        tokenizer = {"tokenizer": self.data.tokenizer.origin} if self.data.options.get("tokenizer") else {}
        return {"model": self.model.origin, "dataset": self.data.source.origin, **tokenizer}

    @property
    def slot(self) -> str:
        return digest_of(["score", self.names])

    @property
    def label(self) -> str:
        return f"{self.model.name} on {self.data.source.name}"

    def report(self, run: Run, limits: Mapping[str, Any], *, hand_out: bool = False) -> Scored:
        """Score the model, and name the result. With `hand_out`, the per-token values must be there afterwards."""
        run.asking(self.slot, self.digests)
        run.note(*self.unused_notes)
        windows = self.data.windows(run)
        check_metrics(run, limits, self.data, windows, has_kl=False)
        scored = self.score(run, windows, hand_out=hand_out)
        run.add(*scored.inputs, scored.entry)
        metrics = measured(run, limits, self.data, windows, scored.entry, scored.record)
        judge(run, limits, scored.entry, totals_of(run, limits, scored.record), metrics)
        return scored

    def is_scored(self, run: Run, windows: Windows) -> bool:
        call = score(shards=windows.record.pieces, trim=windows.trim, per_token=True, **self.engine_arguments)
        run.look_up(call)
        return all(map(run.has, call.split()))

    def score(self, run: Run, windows: Windows, *, hand_out: bool = False) -> Scored:
        """Score the shards that are missing, and sum them up."""
        per_token = not self.data.options.get("sums_only")
        with windows.naming_a_bad_one(run):
            losses = self._losses(run, windows.record.pieces, windows.trim)
        summarized = partial(self._summary, windows, [record.output for record in losses])
        if not per_token:
            run.look_up(summarized(per_token=True), summarized(per_token=False))
        summary = run.step(summarized(per_token=per_token or run.has(summarized(per_token=True))))
        run.need(*(summary.made if per_token else [summary.output]) if hand_out else ())
        # Not by `warn`, which in a comparison would make them the other model's warnings too.
        own = [f"{self.model.name}: {note}" for record in losses for note in record.details.get("notes", ())]
        run.note(*dict.fromkeys(own))
        if losses[0].details.get("head") == "own logits":
            run.note(f"{self.model.name}: the tiled head failed its check, so its own logits were used.")
        given = (*self.model.notes, *self.data.tokenizer.notes, *self.data.source.notes)
        if engine_named(self.engine.name).HAS_TOKENIZER:
            from lossbook.flows.pipelines.tokenizer_check import tokenizer_warnings

            own += tokenizer_warnings(run, self.model, self.data, windows)
        own += self.model.training.notes(self.model.name)
        body = self.names | self.digests | self.model.training.body | run.warnings(*own, *given)
        body |= {
            "score_id": summary.facts["score_id"],
            "origins": self.origins,
            "setting": windows.setting,
            "device": losses[-1].details.get("device"),
            "seconds": round(sum(record.seconds for record in losses), 3),
        }
        body |= {"columns": windows.columns} if windows.columns else {}
        entry = Entry(
            kind="score",
            slot=self.slot,
            digest=summary.output.digest,
            record_id=summary.id,
            cached=run.is_hit(summary, *losses),
            body=body,
        )
        inputs = [name_entry(named, named.name) for named in self.data.inputs]
        return Scored(summary, entry, [*model_entries(self.model), *inputs])

    def _summary(self, windows: Windows, losses: list[Stored], per_token: bool) -> Call:
        return summarize(
            model=replace(self.model, stored=()),  # only its digest is needed
            windows=windows.record.output,
            shards=windows.record.pieces,
            losses=losses,
            documents=windows.documents,
            vocabulary=windows.vocabulary.table,
            dtype=self.dtype,
            trim=windows.trim,
            per_token=per_token,
            engine=self.engine,
        )

    def _losses(self, run: Run, shards: list[Stored], trim: int | None) -> list[Record]:
        scoring = partial(score, trim=trim, **self.engine_arguments)
        if not self.data.options.get("sums_only"):
            return run.steps(scoring(shards=shards, per_token=True))
        # A shard whose per-token values are cached has its sums among them.
        run.look_up(*(either := [scoring(shards=shards, per_token=per_token) for per_token in (False, True)]))
        lean, full = (call.split() for call in either)
        is_full = [not run.has(one) and run.has(other) for one, other in zip(lean, full, strict=True)]
        found = {}
        for per_token in sorted(set(is_full), reverse=True):
            some = [shard for shard, flag in zip(shards, is_full, strict=True) if flag == per_token]
            found[per_token] = iter(run.steps(scoring(shards=some, per_token=per_token)))
        return [next(found[flag]) for flag in is_full]


def placement_of(options: LoadOptions) -> Placement:
    return Placement.of(str(options.get("device") or "auto"), options.get("batch_tokens"), options.get("max_memory"))


def data_for(inputs: Inputs, model: ModelFiles, source: Source, options: TraceOptions) -> EvalData:
    tokenizer = inputs.tokenizer_for(model, options.get("tokenizer"))
    inputs.notes += tokenizer.notes
    data = EvalData.resolve(source, tokenizer, options, model=model.name, context=model.context)
    is_default_length = not options.get("length") and data.options["protocol"] != "rows"
    if is_default_length and model.declared_context not in (None, model.context):
        # Scaled RoPE allows longer windows, but the default stays within the context that the config declares.
        data = EvalData.resolve(source, tokenizer, options, model=model.name, context=model.declared_context)
    check_column(data, options)
    return data


def named_models(inputs: Inputs, specs: Sequence[Spec | ModelFiles], names: Sequence[str]) -> list[ModelFiles]:
    if not specs:
        raise InputError("No model was given. Name a Hub id, a folder or a .gguf file.")
    if names and len(names) != len(specs):
        raise InputError(f"There are {len(specs)} models and {len(names)} names. Give one --name for each, in order.")
    if len(set(names)) < len(names) or not all(name.strip() for name in names):
        raise InputError("Each --name must be different, and not empty, or one row would replace another.")
    models = [inputs.model(spec) for spec in specs]
    return [replace(model, name=name) for model, name in zip(models, names, strict=True)] if names else models


def at_step(models: list[ModelFiles], options: StepOptions) -> list[ModelFiles]:
    """The models with the experiment and the step that were given."""
    experiment, step = options.get("experiment"), options.get("step")
    if step is not None and len(models) > 1:
        raise InputError(f"There are {len(models)} models and one step. Score each by itself, or drop the step.")
    if step is not None and not 0 <= step <= MAX_STEP:
        raise InputError(f"The step is {step}. Give a whole number from 0 to {MAX_STEP}.")
    if experiment is not None and not (isinstance(experiment, str) and experiment.strip() and experiment.isprintable()):
        raise InputError(f"The experiment is {experiment!r}. Give a name, as one line of text.")
    given: dict[str, Any] = {"experiment": experiment} if experiment else {}
    given |= {} if step is None else {"step": step}
    return [replace(one, training=replace(one.training, **given, is_given=True)) if given else one for one in models]
