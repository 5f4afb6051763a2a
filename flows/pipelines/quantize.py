"""`quantize`: a base and a calibration set through a quantizer, and the result at `--out`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lossbook.catalog.lookups import calibration_named
from lossbook.flows.inputs import Inputs, text_of
from lossbook.flows.options.groups import CalibOptions, Spec, checked, pick
from lossbook.flows.options.quantizers import BuildOptions, QuantizeOptions
from lossbook.flows.pipelines.calib import calibration_job
from lossbook.flows.pipelines.quantization import NamedSet, Quantization, Quantized
from lossbook.flows.planner import PENDING
from lossbook.flows.request import Request
from lossbook.flows.runner import Job, Runner
from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target, is_model_copy, require_room
from lossbook.store.hashing import file_digest, noting_files
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.calibration.recipe_file import BUILT_IN
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.paths import shown
from lossbook.tasks.steps.sets import import_set

NO_CALIBRATION = "none"
SetMaker = Callable[[Runner], tuple[NamedSet, list[Entry]]]


def quantize_request(
    base: Spec,
    tool: str,
    scheme: str,
    *,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **given: Any,
) -> Request:
    options = checked(given, QuantizeOptions)
    if name is not None and not name.strip():
        raise InputError("--name is empty. Give the model a name, or drop the option.")

    def jobs(inputs: Inputs) -> Iterator[Job]:
        quantization = Quantization.of(inputs, inputs.model(base), tool, scheme, options)
        rows = find_set(inputs, calibration, quantization.base, pick(options, BuildOptions))
        yield Order.of(quantization, rows, out, name, tags or {}).job()

    arguments = {"base": base, "tool": tool, "scheme": scheme, "calibration": calibration, "out": out}
    arguments |= {"name": name, "tags": tags}
    return Request(command="quantize", options=options, arguments=arguments, jobs=jobs)


@dataclass(frozen=True)
class Order:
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
    ) -> "Order":
        quantization.check(calibrated=rows is not None)
        target = None if out is None else _target(quantization, out)
        return cls(quantization, rows, target, name or quantization.inputs.name_of(target or Path()), tags)

    @property
    def stand_in(self) -> ModelFiles:
        return self.quantization.stand_in(
            self.name, self.quantization.inputs.origin_of(self.target) if self.target else None
        )

    def made(self, runner: Runner) -> Quantized:
        calibration, entries = self.rows(runner) if self.rows else (None, [])
        location = shown(self.target, self.quantization.inputs.base) if self.target else "store"
        made = self.quantization.made(
            runner, calibration, self.name, self.tags, origin=self.stand_in.origin, location=location
        )
        return replace(made, entries=[*entries, *made.entries])

    def model(self, runner: Runner) -> ModelFiles:
        """For a job that may need the weights. Those that `gc` took are read at `out`, if they are still there.

        A tool need not give the same bytes twice, so making them again could put two models under one name.
        """
        made = self.made(runner)
        model, store = made.model, runner.cache.store
        if made.record.pending or not self.target or all(map(store.has, made.record.pieces)):
            return model
        if not is_model_copy(model.stored, self.target, as_folder=self.target.is_dir()):
            return model
        copy = self.quantization.inputs.model(self.target)
        if _digests(copy) != _digests(model):
            return model  # the user has added a file that changes what loads
        tokenizer = copy.tokenizer and replace(copy.tokenizer, name=model.name)
        return replace(copy, name=model.name, tokenizer=tokenizer, training=model.training)

    def job(self) -> Job:
        def work(runner: Runner) -> list[Entry]:
            if self.target and not self.target.exists():
                require_room(self.target, self.quantization.setup.least_bytes, self.target.name)
            made = self.made(runner)
            if self.target:
                is_folder = self.target.suffix.lower() != ".gguf"
                if is_folder == (len(made.model.stored) == 1) and not made.record.pending:
                    wrote, remedy = ("a GGUF file", "in") if is_folder else ("a folder", "in something other than")
                    raise InputError(f"The tool wrote {wrote}, which is kept. End --out {remedy} .gguf, and run again.")
                runner.export_model(made.model.stored, self.target, as_folder=is_folder)
            return made.entries

        return Job(label=f"quantize {self.name}", work=work)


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
    found = None if given or path.suffix == ".toml" else calibration_named(inputs.store, digest or text)
    if found and (inputs.store.has(found[0]) or not (is_recipe or found[0].digest == digest)):
        return lambda _: (found, [])
    if is_recipe:
        tokenizer = inputs.tokenizer_for(base, None)
        return set_of(calibration_job(inputs, text, tokenizer, checked(options, CalibOptions), []))
    if digest and path.suffix.lower() == ".safetensors":
        call = import_set(file=Outside(kind="set_file", digest=digest_of(["set", digest]), hashed=tuple(hashed)))
        return lambda runner: ((runner(call).output, found[1] if found else inputs.name_of(path)), [])
    if digest:
        raise InputError(
            f"{text} is not a calibration set. To calibrate on its text: --calibration concat --data {text}"
        )
    raise InputError(
        f"{text} is neither a file, a set in the view `calibrations`, nor a recipe: {', '.join(BUILT_IN)}."
    )


def set_of(job: Job) -> SetMaker:
    """The set of a `calibration_job`. It is asked for within the job that needs it, which can then make it again."""

    def make(runner: Runner) -> tuple[NamedSet, list[Entry]]:
        entries = job.work(runner)
        entry = next(one for one in entries if one.kind == "calibration")
        made = (record.output for record in list(runner.records.values()) if record.id == entry.record_id)
        return (next(made, PENDING), entry.body["name"]), entries

    return make
