"""From a base and a calibration set to a quantized model, registered with both."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lossbook.catalog.lookups import vocabulary_table
from lossbook.flows.inputs import Inputs, name_entry
from lossbook.flows.options.declare import check_choice, listed, pick
from lossbook.flows.options.quantizers import MakeOptions, QuantizerOptions
from lossbook.flows.pipelines.registration import last_registration, registration
from lossbook.flows.pipelines.sets import NamedSet
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.run import Run
from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.models import files_beside, is_quantized, model_of
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.quantizers.setup import Asked, Calibration, Setup, Steps
from lossbook.tasks.quantizers.table import QUANTIZERS, quantizer_named
from lossbook.tasks.quantizers.tool import CalibrationUse
from lossbook.tasks.steps.comparisons import match_vocabularies
from lossbook.tasks.steps.sets import split_set

FOR_EVERY_TOOL = ("tool_options", "threads")
CHOSEN = "chosen"  # in place of a scheme, where each tensor has a type of its own


@dataclass(frozen=True)
class Quantized:
    record: Record  # of the step that made the weights
    model: ModelFiles
    entries: list[Entry]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """One base, tool and scheme, checked as far as can be without doing any work."""

    inputs: Inputs
    base: ModelFiles
    beside: Outside
    quantizer: str  # its name in the table
    setup: Setup
    how: ToolRun
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        base: ModelFiles,
        tool: str,
        scheme: str,
        options: QuantizerOptions,
        *,
        is_published: bool = False,
    ) -> "Quantization":
        check_choice("with", tool, tuple(QUANTIZERS))
        quantizer = quantizer_named(tool)
        given = pick(options, MakeOptions).items()
        own = {name: value for name, value in given if value and name not in FOR_EVERY_TOOL}
        if stray := [name for name in own if name not in quantizer.OWN_OPTIONS]:
            raise InputError(f"--{stray[0].replace('_', '-').removesuffix('s')} is not for {tool}. Drop it.")
        if base.adapter:
            raise InputError(f"{base.name} is an adapter. Merge it into its base, and quantize that.")
        if not scheme.strip():
            raise InputError("--scheme is empty. Name one, such as Q4_K_M.")
        settings: Any = options.get("tool_options") or {}
        asked = Asked(
            base=base,
            scheme=scheme.strip(),
            tool_options=settings,
            options=own,
            folder=inputs.base,
            is_published=is_published,
        )
        setup = quantizer.set_up(asked)
        inputs.notes.extend(setup.notes)
        beside = files_beside(base, inputs.base)
        read = (one for named in (beside, setup.tool, setup.converter, setup.imatrix) if named for one in named.hashed)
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
        if self.calibration_use == "needed" and not (calibrated or self.setup.imatrix):
            raise InputError(
                f"{self.setup.calibration_reason} needs a calibration set. "
                "Name a set or a recipe, as with --calibration."
            )

    def made(
        self,
        run: Run,
        calibration: NamedSet | None,
        name: str,
        tags: Mapping[str, str] | None = None,
        *,
        origin: str,
        location: str = "store",
    ) -> Quantized:
        self.check(calibrated=calibration is not None)
        run.asking(None)
        warnings = [f"its base is already quantized ({self.base.quantization}), so the errors add up."]
        warnings = warnings if is_quantized(self.base) else []
        if calibration and self.calibration_use == "ignored":
            warnings.append(f"the calibration set {calibration.name} was not used: {self.setup.calibration_reason}.")
            calibration = None
        if self.setup.imatrix and self.calibration_use == "ignored":
            unused = f"the importance matrix was not used: {self.setup.calibration_reason}."
            plain = replace(self, setup=replace(self.setup, imatrix=None), warnings=(*self.warnings, unused))
            return plain.made(run, None, name, tags, origin=origin, location=location)
        rows = self.rows_of(run, calibration)
        try:
            record, more = quantizer_named(self.quantizer).make(self.steps(run), self.setup, rows)
            model = model_of(run.cache.store, record, self.base, name, origin, location)
            if model.digest == self.base.digest:
                raise InputError(
                    f"{self.setup.tool.name} gave {self.base.name} back unchanged as {self.scheme}. "
                    "Check the scheme and the tool's settings."
                )
        except (InputError, ToolError) as error:
            run.unusable.name(name, origin, str(error))
            raise
        warnings = [f"{name}: {text}" for text in (*self.warnings, *warnings, *more, *record.facts["warnings"])]
        run.warn(*warnings)
        if self.setup.note_on_hit and run.is_hit(record):
            run.note(self.setup.note_on_hit)
        entries = self._entries(run, model, calibration, tags or {})
        kept = replace(entries[-1], body=entries[-1].body | {"warnings": warnings}, cached=run.is_hit(record))
        return Quantized(record, model, [*entries[:-1], kept])

    def rows_of(self, run: Run, calibration: NamedSet | None) -> Calibration | None:
        if calibration is None:
            return None
        if calibration.rows.file in run.cache.needed and not run.cache.store.has(calibration.rows):
            raise InputError(
                f"The set {calibration.name} is no longer in the store. Build it again with `lossbook calib`."
            )
        return Calibration(calibration.rows, checked_parts(run, self.base, calibration))

    def steps(self, run: Run) -> Steps:
        return Steps(
            one=run.step,
            each=run.steps,
            model_of=lambda record: model_of(
                run.cache.store, record, self.base, self.base.name, self.base.origin, "store"
            ),
            store=run.cache.store,
            base=self.base,
            beside=self.beside,
            how=self.how,
        )

    def _entries(
        self, run: Run, model: ModelFiles, calibration: NamedSet | None, tags: Mapping[str, str]
    ) -> list[Entry]:
        """The last is the registration. Bytes that were made in another way before keep the parents of that time."""
        earlier = last_registration(run, model)
        base = self.base if earlier.get("base_digest", self.base.digest) == self.base.digest else None
        named = calibration and (calibration.rows.digest, calibration.name)
        if named and earlier.get("calibration_digest", named[0]) != named[0]:
            run.note(
                f"{model.name} has the very bytes that the calibration set {earlier['calibration']} gave, "
                "and stays registered with that."
            )
            named = None
        ours = {"tool": self.quantizer, "tool_version": self.setup.tool.name, "scheme": self.scheme}
        if self.setup.chosen_types:
            ours["scheme"] = CHOSEN
        if settings := [*self.setup.tensor_types, *self.setup.options.items()]:
            ours["settings"] = " ".join(f"{key}={','.join(map(str, listed(value)))}" for key, value in settings)
        names = [name_entry(tool, tool.name) for tool in (self.setup.tool, self.setup.converter) if tool]
        if matrix := self.setup.imatrix:
            ours["imatrix"] = self.inputs.name_of(matrix.hashed[0].path)
            names.append(name_entry(matrix, ours["imatrix"]))
        known: dict[str, Any] = {"name": model.name, "base": base, "calibration": named, "tags": ours | dict(tags)}
        return [*names, *registration(run, model, corrects=True, **known)]


def checked_parts(run: Run, base: ModelFiles, calibration: NamedSet) -> Record:
    """The record whose pieces are the set's parts, if the base can read them."""
    name = calibration.name
    if base.tokenizer is None:
        raise InputError(
            f"{base.name} has no tokenizer files, so the set {name} cannot be checked against it. Add them."
        )
    ours = vocabulary_of(run, base.tokenizer)
    parts = run.step(split_set(calibration=calibration.rows))
    if base.context and parts.facts["length"] > base.context:
        raise InputError(
            f"The rows of {name} have {parts.facts['length']} tokens, and {base.name} reads {base.context}. "
            "Build the set with a shorter --length."
        )
    if (digest := parts.facts["vocabulary"]) != ours.digest:  # as for a GGUF file and the model that it came from
        in_this_run = (one for one in run.records.values() if one.step == "vocabulary")
        theirs = next((one.output for one in in_this_run if one.facts["digest"] == digest), None)
        theirs = theirs or vocabulary_table(run.cache.store, digest)
        call = theirs and match_vocabularies(reference=theirs, other=ours.table, padded=True)
        store = run.cache.store
        is_known = theirs and (store.has(theirs) or store.eviction(theirs.file) == "remote")
        if not (call and (run.has(call) or is_known)) or run.step(call).facts["differing"]:
            raise InputError(
                f"The set {name} was tokenized with another vocabulary than that of {base.name}. "
                f"Build it with --tokenizer {base.name}."
            )
    return parts
