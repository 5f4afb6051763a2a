"""One quantized model, from its set to the file or folder at `--out`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lossbook.flows.inputs import Inputs, text_of
from lossbook.flows.options.groups import ReadOptions, Spec
from lossbook.flows.options.quantizers import SCHEME, QuantizeOptions
from lossbook.flows.pipelines.quantization import Quantization, Quantized
from lossbook.flows.pipelines.sets import NamedSet
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target, is_model_copy, require_room
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.paths import shown

# A set is asked for within the job that needs it, which can then make it again.
SetMaker = Callable[[Run], NamedSet]


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest:
    """What one command, or one table of a project, asks for."""

    inputs: Inputs
    base: ModelFiles
    tool: str
    schemes: Sequence[str]  # none, for a size
    rows: SetMaker | None
    holdouts: Sequence[tuple[Source, ReadOptions]]
    out: Spec | None
    name: str | None
    tags: Mapping[str, str]
    options: QuantizeOptions

    def job(self, scheme: str, *, is_published: bool) -> "QuantizationJob":
        quantization = Quantization.of(
            self.inputs, self.base, self.tool, scheme, self.options, is_published=is_published
        )
        out = None if self.out is None else text_of(self.out).replace(SCHEME, scheme)
        name = self.name and self.name.replace(SCHEME, scheme)
        return QuantizationJob.of(quantization, self.rows, out, name, self.tags)


@dataclass(frozen=True)
class QuantizationJob:
    """One model to make, with its set, its name, and where it goes."""

    quantization: Quantization
    rows: SetMaker | None
    target: Path | None
    name: str
    tags: Mapping[str, str]

    @classmethod
    def of(
        cls,
        quantization: Quantization,
        rows: SetMaker | None,
        out: Spec | None,
        name: str | None,
        tags: Mapping[str, str],
    ) -> "QuantizationJob":
        quantization.check(calibrated=rows is not None)
        target = None if out is None else _target(quantization, out)
        return cls(quantization, rows, target, name or quantization.inputs.name_of(target or Path()), tags)

    @property
    def label(self) -> str:
        return f"quantize {self.name}"

    def start(self, run: Run) -> None:
        run.job(self.label, partial(self.report, run))

    def made(self, run: Run) -> Quantized:
        quantization, target, calibration = self.quantization, self.target, self.rows(run) if self.rows else None
        origin = run.inputs.origin_of(target) if target else f"{quantization.base.origin} as {self.name}"
        location = shown(target, run.inputs.base) if target else "store"
        made = quantization.made(run, calibration, self.name, self.tags, origin=origin, location=location)
        return replace(made, entries=[*(calibration.entries if calibration else ()), *made.entries])

    def model(self, run: Run) -> ModelFiles:
        """For a job that may need the weights. Those that `gc` took are read at `out`, if they are still there.

        A tool need not give the same bytes twice, so making them again could put two models under one name.
        """
        made = self.made(run)
        model, store = made.model, run.cache.store
        if not self.target or all(map(store.has, made.record.pieces)):
            return model
        if not is_model_copy(model.stored, self.target, as_folder=self.target.is_dir()):
            return model
        copy = self.quantization.inputs.model(self.target)
        if _digests(copy) != _digests(model):
            return model  # the user has added a file that changes what loads
        tokenizer = copy.tokenizer and replace(copy.tokenizer, name=model.name)
        return replace(copy, name=model.name, tokenizer=tokenizer, training=model.training)

    def report(self, run: Run) -> Quantized:
        """Make it, write it, and register it."""
        if self.target and not self.target.exists():
            require_room(self.target, self.quantization.setup.least_bytes, self.target.name)
        made = self.made(run)
        if self.target:
            is_folder = self.target.suffix.lower() != ".gguf"
            if is_folder == (len(made.model.stored) == 1):
                wrote, remedy = ("a GGUF file", "in") if is_folder else ("a folder", "in something other than")
                raise InputError(f"The tool wrote {wrote}, which is kept. End --out {remedy} .gguf, and run again.")
            run.export_model(made.model.stored, self.target, as_folder=is_folder)
        run.add(*made.entries)
        return made


def _digests(model: ModelFiles) -> list[str]:
    return [files.digest for files in (model, model.tokenizer) if files]


def _target(quantization: Quantization, out: Spec) -> Path:
    inputs = quantization.inputs
    target = inputs.output(text_of(out))
    is_gguf = target.suffix.lower() == ".gguf"
    if is_gguf and quantization.writes == "folder":
        raise InputError(f"{quantization.quantizer} writes a folder, not a GGUF file. Give --out the name of a folder.")
    if is_gguf or quantization.writes == "gguf":
        check_target(target, (".gguf",))
        return target
    if any(path.resolve().is_relative_to(target.resolve()) for path in (*inputs.paths.files, inputs.store.root)):
        raise InputError(f"{shown(target, inputs.base)} holds an input or the store. Give --out another folder.")
    inputs.paths.folders.add(target)
    return target
