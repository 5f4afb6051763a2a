"""From a base and a calibration set to a quantized model, registered with both."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lossbook.catalog.lookups import vocabulary_table
from lossbook.flows.inputs import Inputs, name_entry
from lossbook.flows.options.groups import check_choice, pick
from lossbook.flows.options.quantizers import QuantizerOptions
from lossbook.flows.pipelines.registration import last_registration, registration
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.planner import PENDING
from lossbook.flows.runner import Runner
from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.models.training import Training
from lossbook.tasks.quantizers.models import GGUF, files_beside, is_quantized, model_of
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.quantizers.setup import Asked, Calibration, Setup, Steps
from lossbook.tasks.quantizers.table import QUANTIZERS, quantizer_named
from lossbook.tasks.quantizers.tool import CalibrationUse
from lossbook.tasks.steps.comparisons import match_vocabularies
from lossbook.tasks.steps.sets import split_set

NamedSet = tuple[Stored, str]
FOR_EVERY_TOOL = ("tool_options", "threads")


@dataclass(frozen=True)
class Quantized:
    record: Record  # of the step that made the weights
    model: ModelFiles  # in a plan, a stand-in
    entries: list[Entry]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """One base, tool and scheme, checked as far as can be without doing any work."""

    inputs: Inputs
    base: ModelFiles
    beside: Outside
    quantizer: str  # its name in the table
    setup: Setup
    how: ToolRun

    @classmethod
    def of(cls, inputs: Inputs, base: ModelFiles, tool: str, scheme: str, options: QuantizerOptions) -> "Quantization":
        check_choice("with", tool, tuple(QUANTIZERS))
        quantizer = quantizer_named(tool)
        given = pick(options, QuantizerOptions).items()
        own = {name: value for name, value in given if value and name not in FOR_EVERY_TOOL}
        if stray := [name for name in own if name not in quantizer.OWN_OPTIONS]:
            raise InputError(f"--{stray[0].replace('_', '-').removesuffix('s')} is not for {tool}. Drop it.")
        if base.adapter:
            raise InputError(f"{base.name} is an adapter. Merge it into its base, and quantize that.")
        if not scheme.strip():
            raise InputError("--scheme is empty. Name one, such as Q4_K_M.")
        settings: Any = options.get("tool_options") or {}
        asked = Asked(base=base, scheme=scheme.strip(), tool_options=settings, options=own, folder=inputs.base)
        setup = quantizer.set_up(asked)
        inputs.notes.extend(setup.notes)
        beside = files_beside(base, inputs.base)
        read = (one for named in (beside, setup.tool, setup.converter) if named for one in named.hashed)
        inputs.paths.files.update(file.path for file in read)
        how = ToolRun(threads=options.get("threads"), quiet=bool(options.get("quiet")))
        return cls(inputs=inputs, base=base, beside=beside, quantizer=tool, setup=setup, how=how)

    @property
    def scheme(self) -> str:
        return self.setup.scheme

    @property
    def calibration_use(self) -> CalibrationUse:
        return self.setup.calibration_use

    @property
    def writes(self) -> str:
        return quantizer_named(self.quantizer).WRITES

    def check(self, *, calibrated: bool) -> None:
        if self.calibration_use == "needed" and not calibrated:
            raise InputError(
                f"{self.setup.calibration_reason} needs a calibration set. "
                "Name a set or a recipe, as with --calibration."
            )

    def stand_in(self, name: str, origin: str | None = None) -> ModelFiles:
        """For a plan, and for a job that must be named before the model is made."""
        return replace(
            self.base,
            digest=PENDING.digest,
            name=name,
            origin=origin or f"{self.base.origin} as {name}",
            gguf_file=GGUF if self.writes == "gguf" else self.base.gguf_file,
            stored=(("", PENDING),),
            accounted=True,
            training=Training(),
        )

    def made(
        self,
        runner: Runner,
        calibration: NamedSet | None,
        name: str,
        tags: Mapping[str, str] | None = None,
        *,
        origin: str | None = None,
        location: str = "store",
    ) -> Quantized:
        self.check(calibrated=calibration is not None)
        warnings = [f"its base is already quantized ({self.base.quantization}), so the errors add up."]
        warnings = warnings if is_quantized(self.base) else []
        if calibration and self.calibration_use == "ignored":
            warnings.append(f"the calibration set {calibration[1]} was not used: {self.setup.calibration_reason}.")
            calibration = None
        if calibration and calibration[0].file in runner.cache.needed and not runner.cache.store.has(calibration[0]):
            raise InputError(
                f"The set {calibration[1]} is no longer in the store. Build it again with `lossbook calib`."
            )
        rows = Calibration(calibration[0], checked_parts(runner, self.base, *calibration)) if calibration else None
        try:
            record, more = quantizer_named(self.quantizer).make(self._steps(runner), self.setup, rows)
            model = self._model(runner, record, name, origin, location)
            if model.digest == self.base.digest:
                raise InputError(
                    f"{self.setup.tool.name} gave {self.base.name} back unchanged as {self.scheme}. "
                    "Check the scheme and the tool's settings."
                )
        except (InputError, ToolError) as error:
            self.failed(runner, name, origin, error)
            raise
        warnings = [f"{name}: {text}" for text in (*warnings, *more, *(record.facts["warnings"] or ()))]
        runner.note(*warnings)
        if self.setup.note_on_hit and not record.pending and runner.is_hit(record):
            runner.notes.append(self.setup.note_on_hit)
        entries = self._entries(runner, model, calibration, tags or {})
        kept = replace(entries[-1], body=entries[-1].body | {"warnings": warnings}, cached=runner.is_hit(record))
        return Quantized(record, model, [*entries[:-1], kept], warnings)

    def failed(self, runner: Runner, name: str, origin: str | None, error: Exception) -> None:
        """Put the model in the view `failures`."""
        runner.unusable.name(name, self.stand_in(name, origin).origin, str(error))

    def _steps(self, runner: Runner) -> Steps:
        return Steps(
            one=runner,
            each=runner.each,
            model_of=lambda record: self._model(runner, record, self.base.name, self.base.origin, "store"),
            store=runner.cache.store,
            base=self.base,
            beside=self.beside,
            how=self.how,
        )

    def _model(self, runner: Runner, record: Record, name: str, origin: str | None, location: str) -> ModelFiles:
        named = self.stand_in(name, origin)
        return (
            named if record.pending else model_of(runner.cache.store, record, self.base, name, named.origin, location)
        )

    def _entries(
        self, runner: Runner, model: ModelFiles, calibration: NamedSet | None, tags: Mapping[str, str]
    ) -> list[Entry]:
        """The last is the registration. Bytes that were made in another way before keep the parents of that time."""
        earlier = last_registration(runner, model)
        base = self.base if earlier.get("base_digest", self.base.digest) == self.base.digest else None
        named = calibration and (calibration[0].digest, calibration[1])
        if named and earlier.get("calibration_digest", named[0]) != named[0]:
            runner.notes.append(
                f"{model.name} has the very bytes that the calibration set {earlier['calibration']} gave, "
                "and stays registered with that."
            )
            named = None
        ours = {"tool": self.quantizer, "tool_version": self.setup.tool.name, "scheme": self.scheme}
        if settings := [*self.setup.tensor_types, *self.setup.options.items()]:
            ours["settings"] = " ".join(f"{key}={value}" for key, value in settings)
        known: dict[str, Any] = {"name": model.name, "base": base, "calibration": named, "tags": ours | dict(tags)}
        names = [name_entry(tool, tool.name) for tool in (self.setup.tool, self.setup.converter) if tool]
        return [*names, *registration(runner, self.inputs, model, corrects=True, **known)]


def drop_weights(runner: Runner, made: Quantized) -> None:
    """As `gc --weights` would. Its scores stay, and it is made again if another is asked for."""
    runner.drop(*made.record.pieces)


def checked_parts(runner: Runner, base: ModelFiles, calibration: Stored, name: str) -> Record:
    """The record whose pieces are the set's parts, if the base can read them."""
    if base.tokenizer is None:
        raise InputError(
            f"{base.name} has no tokenizer files, so the set {name} cannot be checked against it. Add them."
        )
    ours = vocabulary_of(runner, base.tokenizer)
    parts = runner(split_set(calibration=calibration))
    if parts.pending:
        return parts
    if base.context and parts.facts["length"] > base.context:
        raise InputError(
            f"The rows of {name} have {parts.facts['length']} tokens, and {base.name} reads {base.context}. "
            "Build the set with a shorter --length."
        )
    if (digest := parts.facts["vocabulary"]) != ours.digest:  # as for a GGUF file and the model that it came from
        in_this_run = (one for one in list(runner.records.values()) if one.step == "vocabulary")
        theirs = next((one.output for one in in_this_run if one.facts["digest"] == digest), None)
        theirs = theirs or vocabulary_table(runner.cache.store, digest)
        call = theirs and match_vocabularies(reference=theirs, other=ours.table, padded=True)
        store = runner.cache.store
        is_known = theirs and (store.has(theirs) or store.let_go(theirs.file) == "remote")
        if not (call and (runner.has(call) or is_known)) or runner(call).facts["differing"]:
            raise InputError(
                f"The set {name} was tokenized with another vocabulary than that of {base.name}. "
                f"Build it with --tokenizer {base.name}."
            )
    return parts
