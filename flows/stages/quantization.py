"""From a base and a calibration set to a quantized model, registered with both."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lossbook.flows.runtime.inputs import Inputs, name_entry
from lossbook.flows.runtime.options import check_choice
from lossbook.flows.runtime.planner import PENDING
from lossbook.flows.runtime.quantizer_options import QUANTIZERS, QuantizerOptions
from lossbook.flows.runtime.runner import Runner
from lossbook.flows.stages.importance import checked_parts, importance_of
from lossbook.flows.stages.registration import last_registration, registration
from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.models.training import Training
from lossbook.tasks.quantizers import command, llama_cpp, llm_compressor
from lossbook.tasks.quantizers.models import GGUF, files_beside, least_bytes, model_of
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.quantizers.tool import CalibrationUse, Pairs, Tool, checked_options, find_python
from lossbook.tasks.steps.calibration import export_set
from lossbook.tasks.steps.quantization import compress, convert_to_gguf, quantize_by_command, quantize_gguf

NamedSet = tuple[Stored, str]
OWN_OPTIONS = {
    "llama.cpp": ("tool_dir", "converter", "python", "tensor_types"),
    "llm-compressor": ("python",),
    "command": ("command",),
}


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
    quantizer: str
    tool: Tool
    scheme: str
    calibration_use: CalibrationUse
    options: dict[str, Any]
    how: ToolRun
    converter: Tool | None = None
    tensor_types: Pairs = ()

    @classmethod
    def of(cls, inputs: Inputs, base: ModelFiles, tool: str, scheme: str, options: QuantizerOptions) -> "Quantization":
        check_choice("with", tool, QUANTIZERS)
        for name in {name for names in OWN_OPTIONS.values() for name in names} - set(OWN_OPTIONS[tool]):
            if options.get(name):
                raise InputError(f"--{name.replace('_', '-').removesuffix('s')} is not for {tool}. Drop it.")
        if base.adapter:
            raise InputError(f"{base.name} is an adapter. Merge it into its base, and quantize that.")
        if not scheme.strip():
            raise InputError("--scheme is empty. Name one, such as Q4_K_M.")
        settings: Any = options.get("tool_options") or {}
        find = {"llama.cpp": _llama_cpp, "llm-compressor": _llm_compressor, "command": _command}[tool]
        found = find(inputs, base, scheme.strip(), settings, options)
        beside = files_beside(base, inputs.base)
        read = (one for named in (beside, found["tool"], found.get("converter")) if named for one in named.hashed)
        inputs.paths.files.update(file.path for file in read)
        how = ToolRun(threads=options.get("threads"), quiet=bool(options.get("quiet")))
        return cls(inputs=inputs, base=base, beside=beside, quantizer=tool, how=how, **found)

    @property
    def least_bytes(self) -> int:
        return 0 if self.quantizer == "command" else least_bytes(self.base, self.scheme)

    def check(self, *, calibrated: bool) -> None:
        if self.calibration_use == "needed" and not calibrated:
            what = "The command" if self.quantizer == "command" else self.scheme
            what += " with these tensor types" * bool(self.tensor_types)
            raise InputError(f"{what} needs a calibration set. Name a set or a recipe, as with --calibration.")

    def stand_in(self, name: str, origin: str | None = None) -> ModelFiles:
        """For a plan, and for a job that must be named before the model is made."""
        return replace(
            self.base,
            digest=PENDING.digest,
            name=name,
            origin=origin or f"{self.base.origin} as {name}",
            gguf_file=GGUF if self.quantizer == "llama.cpp" else self.base.gguf_file,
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
        warnings = warnings if _is_quantized(self.base) else []
        if calibration and self.calibration_use == "ignored":
            what = (
                "the command has no placeholder for one" if self.quantizer == "command" else f"{self.scheme} takes none"
            )
            warnings.append(f"the calibration set {calibration[1]} was not used: {what}.")
            calibration = None
        if calibration and calibration[0].file in runner.cache.needed and not runner.cache.store.has(calibration[0]):
            raise InputError(
                f"The set {calibration[1]} is no longer in the store. Build it again with `lossbook calib`."
            )
        parts = checked_parts(runner, self.base, *calibration) if calibration else None
        try:
            if self.quantizer == "llama.cpp":
                record, more = self._gguf(runner, parts)
            else:
                record, more = self._folder(runner, calibration[0] if calibration else None), []
            model = self._model(runner, record, name, origin, location)
            if model.digest == self.base.digest:
                raise InputError(
                    f"{self.tool.name} gave {self.base.name} back unchanged as {self.scheme}. "
                    "Check the scheme and the tool's settings."
                )
        except (InputError, ToolError) as error:
            self.failed(runner, name, origin, error)
            raise
        warnings = [f"{name}: {text}" for text in (*warnings, *more, *(record.facts["warnings"] or ()))]
        runner.note(*warnings)
        entries = self._entries(runner, model, calibration, tags or {})
        kept = replace(entries[-1], body=entries[-1].body | {"warnings": warnings}, cached=runner.is_hit(record))
        return Quantized(record, model, [*entries[:-1], kept], warnings)

    def failed(self, runner: Runner, name: str, origin: str | None, error: Exception) -> None:
        """Put the model in the view `failures`."""
        runner.unusable.name(name, self.stand_in(name, origin).origin, str(error))

    def _gguf(self, runner: Runner, parts: Record | None) -> tuple[Record, list[str]]:
        def source() -> ModelFiles:
            if not self.converter:
                return self.base
            record = runner(convert_to_gguf(base=self.base, beside=self.beside, tool=self.converter, how=self.how))
            return self._model(runner, record, self.base.name, self.base.origin, "store")

        options, base = dict(self.options), source()
        head = options.pop("process-output", False)
        matrix, warnings = importance_of(runner, parts, self.base, base, self.tool, head, self.how)
        common: dict[str, Any] = {"tool": self.tool, "scheme": self.scheme, "options": options, "how": self.how}
        return runner(quantize_gguf(base=base, importance=matrix, tensor_types=self.tensor_types, **common)), warnings

    def _folder(self, runner: Runner, rows: Stored | None) -> Record:
        common: dict[str, Any] = {"tool": self.tool, "scheme": self.scheme, "options": self.options, "how": self.how}
        common |= {"base": self.base, "beside": self.beside}
        if self.quantizer == "llm-compressor":
            return runner(compress(calibration=rows, **common))
        forms, files = [form for form in command.SET_FORMS if form in command.placeholders(self.tool.arguments)], []
        for form, suffix in map(command.SET_FORMS.__getitem__, forms):
            assert rows and self.base.tokenizer
            call = export_set(calibration=rows, form=form or "", suffix=suffix, tokenizer=self.base.tokenizer)
            files.append(runner(call).output if form else rows)
        common |= {name: _linkable(common[name]) for name in ("base", "beside", "tool")}
        record = runner(quantize_by_command(calibration=files, forms=forms, **common))
        if not record.pending and runner.is_hit(record):
            runner.notes.append(
                f"An earlier result of {self.tool.name} was used. The key has its arguments, what they name and what "
                "Python scripts import; after a change to anything else that it reads, give --force."
            )
        return record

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
        ours = {"tool": self.quantizer, "tool_version": self.tool.name, "scheme": self.scheme}
        if settings := [*self.tensor_types, *self.options.items()]:
            ours["settings"] = " ".join(f"{key}={value}" for key, value in settings)
        known: dict[str, Any] = {"name": model.name, "base": base, "calibration": named, "tags": ours | dict(tags)}
        names = [name_entry(tool, tool.name) for tool in (self.tool, self.converter) if tool]
        return [*names, *registration(runner, self.inputs, model, corrects=True, **known)]


def drop_weights(runner: Runner, made: Quantized) -> None:
    """As `gc --weights` would. Its scores stay, and it is made again if another is asked for."""
    runner.drop(*made.record.pieces)


def _linkable(given: Outside) -> Outside:
    return replace(given, hashed=tuple(replace(file, may_be_linked=True) for file in given.hashed))


def _is_quantized(model: ModelFiles) -> bool:
    return model.quantization not in (None, *(f"gguf {kind}" for kind in llama_cpp.FLOATS))


def _llama_cpp(
    inputs: Inputs, base: ModelFiles, scheme: str, given: Mapping[str, str], options: QuantizerOptions
) -> dict[str, Any]:
    tool = llama_cpp.find_tool(options.get("tool_dir"), inputs.base)
    scheme = llama_cpp.checked_scheme(tool, scheme)
    settings = {key: value for key, value in checked_options("llama.cpp", given, llama_cpp.OPTIONS).items() if value}
    types = llama_cpp.ordered_types(scheme, options.get("tensor_types") or {}, settings)
    found = {"tool": tool, "scheme": scheme, "options": settings, "tensor_types": types}
    if not base.gguf_file:
        if not options.get("converter"):
            raise InputError(
                f"{base.name} is not a GGUF file, and llama.cpp's packages lack its converter. Get llama.cpp's source, "
                f"and give --converter its {llama_cpp.CONVERTER}."
            )
        python = find_python(options.get("python"), inputs.base)
        found["converter"] = llama_cpp.find_converter(options["converter"], python, inputs.base)
    elif _is_quantized(base) and not settings.get("allow-requantize"):
        raise InputError(
            f"{base.name} is already quantized ({base.quantization}). Start from the original weights, "
            "or give --tool-option allow-requantize=true."
        )
    elif idle := [f"--{name}" for name in ("converter", "python") if options.get(name)]:
        inputs.notes.append(f"{base.name} is a GGUF file already, so {' and '.join(idle)} had no effect.")
    return found | {"calibration_use": llama_cpp.calibration_use(scheme, types, settings)}


def _llm_compressor(
    inputs: Inputs, base: ModelFiles, scheme: str, given: Mapping[str, str], options: QuantizerOptions
) -> dict[str, Any]:
    if base.quantization:
        raise InputError(
            f"{base.name} is {base.quantization}. Give llm-compressor the original model's folder or Hub id."
        )
    if not base.tokenizer:
        raise InputError(f"{base.name} has no tokenizer files, which llm-compressor needs. Add them.")
    tool = llm_compressor.find_tool(find_python(options.get("python"), inputs.base))
    scheme, use = llm_compressor.checked_scheme(tool, scheme)
    method = scheme.partition("-")[0]
    settings = checked_options(method, given, llm_compressor.OPTIONS[method])
    return {"tool": tool, "scheme": scheme, "options": settings, "calibration_use": use}


def _command(
    inputs: Inputs, base: ModelFiles, scheme: str, given: Mapping[str, str], options: QuantizerOptions
) -> dict[str, Any]:
    arguments = [str(word) for word in options.get("command") or ()]
    tool = command.find_tool(arguments, given, inputs.base)
    use = "needed" if set(command.placeholders(arguments)) & set(command.SET_FORMS) else "ignored"
    return {"tool": tool, "scheme": scheme, "options": dict(given), "calibration_use": use}
