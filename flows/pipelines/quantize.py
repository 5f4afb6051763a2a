"""`quantize`: a base and a calibration set through a quantizer, and the result at `--out`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lossbook.catalog.lookups import calibration_named
from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, text_of
from lossbook.flows.options.declare import checked, pick
from lossbook.flows.options.groups import CalibOptions, Spec
from lossbook.flows.options.quantizers import BuildOptions, QuantizeOptions
from lossbook.flows.pipelines.quantization import Quantization, Quantized
from lossbook.flows.pipelines.sets import NamedSet, SetBuild
from lossbook.flows.run import Run
from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target, is_model_copy, require_room
from lossbook.store.hashing import file_digest, noting_files
from lossbook.store.keys import digest_of
from lossbook.tasks.calibration.recipe_file import BUILT_IN
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.paths import shown
from lossbook.tasks.steps.sets import import_set

NO_CALIBRATION = "none"
# A set is asked for within the job that needs it, which can then make it again.
SetMaker = Callable[[Run], NamedSet]


@pipeline("quantize", QuantizeOptions)
def quantize_pipeline(
    run: Run,
    options: QuantizeOptions,
    base: Spec,
    tool: str,
    scheme: str,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    if name is not None and not name.strip():
        raise InputError("--name is empty. Give the model a name, or drop the option.")
    inputs = run.inputs
    quantization = Quantization.of(inputs, inputs.model(base), tool, scheme, options)
    rows = find_set(inputs, calibration, quantization.base, pick(options, BuildOptions))
    job = QuantizationJob.of(quantization, rows, out, name, tags or {})
    run.job(job.label, partial(job.report, run))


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

    def report(self, run: Run) -> None:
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


def find_set(inputs: Inputs, spec: Spec | None, base: ModelFiles, options: BuildOptions) -> SetMaker | None:
    """A recipe, which is built with the base's tokenizer; or a set, by its file, an export of it, or its name."""
    text = NO_CALIBRATION if spec is None else text_of(spec)
    path, given = inputs.path(text), [name for name, value in options.items() if value is not False]
    is_recipe = text in BUILT_IN or path.suffix == ".toml"
    if given and not is_recipe:
        raise InputError(f"--{given[0].replace('_', '-')} is for a recipe, and --calibration names none. Drop it.")
    if text == NO_CALIBRATION:
        return None
    with noting_files() as hashed:
        digest = file_digest(path) if path.is_file() and not is_recipe else None
    inputs.paths.files.update(file.path for file in hashed)
    # A set without a file or a name is called after its recipe.
    found = None if given or path.suffix == ".toml" else calibration_named(inputs.store, digest or text, own=is_recipe)
    if found and (inputs.store.has(found[0]) or not (is_recipe or found[0].digest == digest)):
        return lambda _: NamedSet(*found)
    if is_recipe:
        tokenizer = inputs.tokenizer_for(base, None)
        return SetBuild.of(inputs, text, tokenizer, checked(options, CalibOptions)).build
    if digest and path.suffix.lower() == ".safetensors":
        call = import_set(file=Outside(kind="set_file", digest=digest_of(["set", digest]), hashed=tuple(hashed)))
        return lambda run: NamedSet(run.step(call).output, found[1] if found else inputs.name_of(path))
    if digest:
        raise InputError(
            f"{text} is not a calibration set. To calibrate on its text: --calibration concat --data {text}"
        )
    raise InputError(
        f"{text} is neither a file, a set in the view `calibrations`, nor a recipe: {', '.join(BUILT_IN)}."
    )
