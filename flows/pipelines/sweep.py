"""`sweep`: schemes, recipes and seeds through a quantizer, and each result against the base."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, SourceSpec, text_of
from lossbook.flows.options.declare import checked, listed, pick
from lossbook.flows.options.groups import CalibOptions, Spec
from lossbook.flows.options.sweeps import SweepOptions, SweepSetOptions
from lossbook.flows.pipelines.comparisons import Baseline, as_reference, compared
from lossbook.flows.pipelines.eval import ScoreFile
from lossbook.flows.pipelines.gates import check_limits
from lossbook.flows.pipelines.quantization import Quantization
from lossbook.flows.pipelines.quantize import NO_CALIBRATION
from lossbook.flows.pipelines.scores import data_for, named_models
from lossbook.flows.pipelines.sets import SetBuild, read_recipe
from lossbook.flows.pipelines.sweep_cells import Cell, Scheme, SeededRecipe, in_sweep_flags
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.flows.side_by_side import side_by_side
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.tasks.calibration.recipe import DATA
from lossbook.tasks.calibration.recipe_file import RecipeFile
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.models import GGUF

SEEDS = 3  # by default, where there are recipes to rank


@pipeline("sweep", SweepOptions)
def sweep_pipeline(
    run: Run,
    options: SweepOptions,
    base: Spec,
    tool: str,
    schemes: Sequence[str],
    recipes: Sequence[Spec],
    data: Sequence[SourceSpec],
) -> Deliver:
    if stray := options.keys() & {"experiment", "step"}:
        raise InputError(f"{min(stray)} is for checkpoints, and a sweep makes none. Drop it.")
    inputs, output = run.inputs, ScoreFile(options)
    check_limits(options)
    (model,) = named_models(inputs, [base], listed(options.get("name")))
    texts = [data_for(inputs, model, source, options) for source in output.checked_sources(inputs, data)]
    Grid.of(inputs, model, tool, schemes, recipes, texts, options).sweep(run)
    return output.write


@dataclass(frozen=True)
class Grid:
    quantizations: list[Quantization]
    recipes: list[SeededRecipe]
    baselines: list[Baseline]
    options: SweepOptions

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        base: ModelFiles,
        tool: str,
        schemes: Sequence[str],
        specs: Sequence[Spec],
        data: Sequence[EvalData],
        options: SweepOptions,
    ) -> "Grid":
        """What can be refused without any work is refused here, so that a typo does not surface after hours."""
        if not schemes or not specs:
            raise InputError("A sweep needs a --scheme and a --recipe. The recipe none means no calibration.")
        found = (Quantization.of(inputs, base, tool, scheme, options) for scheme in schemes)
        quantizations = list({one.scheme: one for one in found}.values())
        recipes = _recipes(inputs, base, specs, options)
        baselines = [Baseline(as_reference(base, one, options), options, "out" in options) for one in data]
        if quantizations[0].writes == "gguf":  # whether the engine can score such a file
            compared(replace(base, gguf_file=GGUF, accounted=True), baselines[0].reference, options)
        return cls(quantizations, recipes, baselines, options)

    def sweep(self, run: Run) -> None:
        baselines = []
        for baseline in self.baselines:
            run.job(baseline.reference.label, partial(baseline.prepare, run), is_needed=True)
            baselines += [] if run.last_job_failed else [baseline]
        if not baselines:
            return
        in_use: set[Cell] = set()
        schemes = [Scheme(run, one, self.recipes, baselines, self.options, in_use) for one in self.quantizations]
        side_by_side(run, (chain for scheme in schemes for chain in scheme.chains()))
        for scheme in schemes:
            scheme.finish()


def _recipes(inputs: Inputs, base: ModelFiles, specs: Sequence[Spec], options: SweepOptions) -> list[SeededRecipe]:
    files = [None if text == NO_CALIBRATION else RecipeFile.find(text, inputs.base) for text in map(text_of, specs)]
    named = {(file.built_in or inputs.name_of(file.path)) if file else NO_CALIBRATION: file for file in files}
    given = {name.removeprefix("calibration_"): value for name, value in pick(options, SweepSetOptions).items()}
    count, recipes, reads_data = options.get("seeds") or (SEEDS if len(named) > 1 else 1), [], False
    for name, file in named.items():
        if file is None:
            recipes.append(SeededRecipe(name))
            continue
        parsed, tokenizer, sets = read_recipe(inputs, file, name), inputs.tokenizer_for(base, None), []
        takes_data = any(DATA in part.source for part in parsed.parts if part.packer != "random")
        own, reads_data = given if takes_data else given | {"data": None}, reads_data or takes_data
        for seed in range(parsed.seed, parsed.seed + count):  # the first is the set that `calib` builds
            seeded = checked(own | {"seed": seed, "name": f"{name} seed {seed}"}, CalibOptions)
            try:
                sets.append((seed, SetBuild.of(inputs, file.built_in or file.path, tokenizer, seeded)))
            except InputError as error:
                raise in_sweep_flags(error) from None
        origin = "built-in" if file.built_in else inputs.origin_of(file.path)
        recipes.append(SeededRecipe(name, origin, digest_of(sets[0][1].digests), tuple(sets)))
    if idle := [name for name in given if not (reads_data if name == "data" else any(files))]:
        raise InputError(f"None of the recipes takes --calibration-{idle[0]}. Drop it.")
    return recipes
