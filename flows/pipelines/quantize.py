"""`quantize`: a base and a calibration set through a quantizer, and the results at `--out`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lossbook.catalog.lookups import calibration_named
from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, name_entry, text_of
from lossbook.flows.options.declare import checked, listed, pick
from lossbook.flows.options.groups import CalibOptions, ReadOptions, Spec
from lossbook.flows.options.quantizers import SCHEME, BuildOptions, QuantizeOptions, SizeOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.quantization_job import QuantizationJob, QuantizeRequest, SetMaker
from lossbook.flows.pipelines.sets import NamedSet, SetBuild
from lossbook.flows.pipelines.size_search import SizeSearch
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.store.hashing import file_digest, noting_files
from lossbook.store.keys import digest_of
from lossbook.tasks.calibration.recipe_file import BUILT_IN
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.llama_cpp.quantizer import prepare
from lossbook.tasks.steps.sets import import_set

NO_CALIBRATION = "none"


@pipeline("quantize", QuantizeOptions)
def quantize_pipeline(
    run: Run,
    options: QuantizeOptions,
    base: Spec,
    tool: str,
    scheme: str | Sequence[str] | None,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> Deliver:
    """It delivers a row of `models` for each model that was asked for. For a size, that has its `allocation` too."""
    if name is not None and not name.strip():
        raise InputError("--name is empty. Give the model a name, or drop the option.")
    inputs, schemes = run.inputs, listed(scheme)
    if schemes[1:] and name and SCHEME not in name:
        raise InputError(f"Each scheme needs a name of its own. Put {SCHEME} in --name.")
    model = inputs.model(base)
    rows = find_set(inputs, calibration, model, pick(options, BuildOptions))
    reading: ReadOptions = {"field": options.get("holdout_field")}
    holdouts = [(inputs.source(spec), reading) for spec in listed(options.get("holdout"))]
    request = QuantizeRequest(
        inputs=inputs,
        base=model,
        tool=tool,
        schemes=schemes,
        rows=rows,
        holdouts=holdouts,
        out=out,
        name=name,
        tags=tags or {},
        options=options,
    )
    Quantizing.of(request).start(run)
    return _models if schemes else _winner


def _models(outcome: Outcome) -> list[dict[str, Any]]:
    return [result.row for result in outcome.of_kind("registration")]


def _winner(outcome: Outcome) -> list[dict[str, Any]]:
    table = [result.row for result in outcome.of_kind("allocation")]
    written = {row["model_digest"] for row in table if row["written"]}
    return [row | {"allocation": table} for row in _models(outcome) if row["model_digest"] in written]


@dataclass(frozen=True)
class Quantizing:
    """All that one command, or one table of a project, makes."""

    models: Sequence[QuantizationJob | SizeSearch]
    matrix: "MatrixExport | None"

    @classmethod
    def of(cls, request: QuantizeRequest) -> "Quantizing":
        schemes, out, options = request.schemes, request.out, request.options
        if bool(schemes) == ("size" in options):
            raise InputError("Give either --scheme, such as Q4_K_M, or --size, such as 4.5GB.")
        if not schemes:
            search = SizeSearch.of(request)
            return cls([search], MatrixExport.of(search.job, options))

        if stray := list(pick(options, SizeOptions)):
            raise InputError(f"--{stray[0].replace('_', '-').removesuffix('s')} is for --size. Drop it.")
        if request.rows and options.get("imatrix"):
            raise InputError("--imatrix takes the place of --calibration. Give only one of them.")
        if schemes[1:] and out is not None and SCHEME not in text_of(out):
            raise InputError(f"Each scheme needs a path of its own. Put {SCHEME} in --out, as in model-{SCHEME}.gguf.")
        jobs: dict[str, QuantizationJob] = {}
        for scheme in schemes:
            job = request.job(scheme, is_published=out is not None)
            if job.quantization.scheme in jobs:
                raise InputError(f"The scheme {job.quantization.scheme} is given twice. Give it once.")
            jobs[job.quantization.scheme] = job
        models = list(jobs.values())
        return cls(models, MatrixExport.of(models[0], options))

    def start(self, run: Run) -> None:
        for model in self.models:
            model.start(run)
        if self.matrix:
            run.job(f"write {run.inputs.name_of(self.matrix.target)}", partial(self.matrix.write, run))


@dataclass(frozen=True)
class MatrixExport:
    job: QuantizationJob  # any of those that share the matrix
    target: Path

    @classmethod
    def of(cls, job: QuantizationJob, options: QuantizeOptions) -> "MatrixExport | None":
        if not (spec := options.get("imatrix_out")):
            return None
        if not (job.rows or options.get("imatrix")):
            raise InputError("Without a calibration set there is no matrix for --imatrix-out. Give --calibration.")
        check_target(target := job.quantization.inputs.output(spec), (".gguf",))
        return cls(job, target)

    def write(self, run: Run) -> None:
        quantization, calibration = self.job.quantization, self.job.rows(run) if self.job.rows else None
        steps = quantization.steps(run)
        importance = prepare(steps, quantization.setup, quantization.rows_of(run, calibration)).importance
        assert importance
        run.export(matrix := importance.for_others(steps), self.target)
        run.add(*calibration.entries if calibration else (), name_entry(matrix, run.inputs.name_of(self.target)))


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
