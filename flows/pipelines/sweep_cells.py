"""The cells of a sweep for one scheme, and the verdict on its recipes.

Each model is made, compared and perhaps dropped before the next is begun, on each worker.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lossbook.flows.options.declare import pick
from lossbook.flows.options.sweeps import SweepOptions, SweepSetOptions
from lossbook.flows.pipelines.comparisons import Baseline, Compared, compared
from lossbook.flows.pipelines.quantization import Quantization, Quantized
from lossbook.flows.pipelines.quantize import NO_CALIBRATION
from lossbook.flows.pipelines.sets import NamedSet, SetBuild
from lossbook.flows.run import Run
from lossbook.flows.side_by_side import Job
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.steps.sweeps import rank_recipes

WEIGHT_SUFFIXES, LARGE_BYTES = (".gguf", ".safetensors"), 64 << 20
SHAPING_OPTIONS = ("command", "tensor_types", "tool_options")  # the quantizer's options that are not about its place
FROM_COMPARISON = (
    *("dataset", "dataset_digest", "tokenizer_digest", "protocol", "length", "options", "dtype", "engine"),
    *("reference_engine", "reference_dtype", "setting", "reference_score_id"),
)
ROW = (  # what tells one row of `sweeps` from another
    *("base", "tool", "scheme", "quantizer_options", "recipe", "dataset", "protocol", "length", "options", "dtype"),
    *("engine", "reference_engine", "reference_dtype"),
)


@dataclass(frozen=True, eq=False)
class SeededRecipe:
    name: str
    origin: str = "built-in"
    digest: str = ""
    sets: tuple[tuple[int, SetBuild], ...] = ()  # by seed


def in_sweep_flags(error: InputError) -> InputError:
    """Here --data and --length are the evaluation's."""
    return InputError(f"{error} In a sweep, a set's options start with --calibration-, as in --calibration-data.")


@dataclass(eq=False)
class Cell:
    """One model, and what its jobs found."""

    recipe: SeededRecipe
    seed: int | None
    build: SetBuild | None
    name: str
    origin: str
    made: Quantized | None = None
    calibration: NamedSet | None = None
    is_repeat: bool = False  # its seed gave the set of an earlier one
    results: dict[str, Compared] = field(default_factory=dict)  # by dataset

    @property
    def files(self) -> list[Stored]:
        return self.made.record.pieces if self.made else []


class Scheme:
    """The jobs of one scheme. Its recipes are ranked against each other, since other schemes have other sizes."""

    def __init__(
        self,
        run: Run,
        quantization: Quantization,
        recipes: list[SeededRecipe],
        baselines: list[Baseline],
        options: SweepOptions,
        in_use: set[Cell],
    ) -> None:
        """`in_use` is shared with the other schemes, and has the cells whose jobs have begun and not ended."""
        self._run, self._quantization, self._recipes, self._baselines = run, quantization, recipes, baselines
        self._options, self._base, self._in_use = options, quantization.base, in_use
        shaping = {**pick(options, SweepSetOptions), **{name: options.get(name) for name in SHAPING_OPTIONS}}
        self._settings = json.loads(json.dumps({name: one for name, one in shaping.items() if one}, default=str))
        self._is_blind = quantization.calibration_use == "ignored"
        self._cells = [
            self._cell(recipe, seed, build)
            for recipe in ([SeededRecipe(NO_CALIBRATION)] if self._is_blind else recipes)
            for seed, build in recipe.sets or [(None, None)]
        ]

    def _cell(self, recipe: SeededRecipe, seed: int | None, build: SetBuild | None) -> Cell:
        tool, scheme = self._quantization.quantizer, self._quantization.scheme
        name = f"{self._base.name} {scheme}" + (f" {build.name}" if build else "")
        place = digest_of([tool, scheme, self._settings, recipe.origin, recipe.name, seed])[:8]
        return Cell(recipe, seed, build, name, f"{self._base.origin}/{place}")

    def chains(self) -> Iterator[Iterator[Job]]:
        return map(self._jobs, self._cells)

    def finish(self) -> None:
        self._drop([one for cell in self._cells for one in cell.files])
        labels = [baseline.label(cell.name) for cell in self._cells for baseline in self._baselines]
        for baseline in self._baselines:
            dataset = baseline.reference.data.source.name
            label = f"verdict on {self._quantization.scheme} for {dataset}"
            self._run.job(label, partial(self._rank, dataset, labels))

    def _jobs(self, cell: Cell) -> Iterator[Job]:
        self._in_use.add(cell)
        yield f"quantize {cell.name}", partial(self._quantize, cell)
        for baseline in () if self._run.last_job_failed or cell.is_repeat else self._baselines:
            yield baseline.label(cell.name), partial(self._compare, cell, baseline)
        self._in_use.remove(cell)
        # Models share their small files, which a model that another worker is making may count on.
        self._drop([one for one in cell.files if one.file.endswith(WEIGHT_SUFFIXES) or one.size > LARGE_BYTES])

    def _drop(self, files: list[Stored]) -> None:
        """A model's scores stay, and it is made again if another is asked for."""
        if files and self._options.get("drop_weights"):
            needed = {one.file for cell in self._in_use for one in cell.files}
            self._run.drop(*(one for one in files if one.file not in needed))

    def _made(self, cell: Cell) -> Quantized | None:
        """Asking again is a hit, unless its weights are gone and a score needs them."""
        if cell.build:
            try:
                cell.calibration = cell.build.build(self._run)
            except InputError as error:
                raise in_sweep_flags(error) from None
            earlier = [one for one in self._cells[: self._cells.index(cell)] if one.recipe is cell.recipe]
            sets = {one.calibration.rows.digest for one in earlier if one.calibration}
            cell.is_repeat = cell.calibration.rows.digest in sets
        elif self._quantization.calibration_use == "needed":
            raise InputError(f"{self._quantization.scheme} needs a calibration set, so it cannot take the recipe none.")
        if not cell.is_repeat:
            cell.made = self._quantization.made(self._run, cell.calibration, cell.name, origin=cell.origin)
        return cell.made

    def _quantize(self, cell: Cell) -> None:
        try:
            if made := self._made(cell):
                self._run.add(*(cell.calibration.entries if cell.calibration else ()), *made.entries)
        except (InputError, ToolError) as error:
            self._run.unusable.name(cell.name, cell.origin, str(error))
            self._run.note(f"{cell.name} could not be made.")  # its error may be that of many, and names none
            raise

    def _compare(self, cell: Cell, baseline: Baseline) -> None:
        if made := self._made(cell):
            model = compared(made.model, baseline.reference, self._options)
            cell.results[model.data.source.name] = baseline.compare(self._run, model)

    def _rank(self, dataset: str, labels: list[str]) -> None:
        run = self._run
        run.wait_for(labels)
        asked = {
            recipe: [one for one in self._cells if (self._is_blind or one.recipe is recipe) and not one.is_repeat]
            for recipe in self._recipes
            if recipe.sets or self._quantization.calibration_use != "needed"  # what cannot exist is no rival
        }
        scored = {recipe: [one for one in cells if dataset in one.results] for recipe, cells in asked.items()}
        ranked = {recipe: cells for recipe, cells in scored.items() if cells}
        if not ranked:
            return
        record = run.step(
            rank_recipes(
                divergences=[cell.results[dataset].record.pieces[-1] for cells in ranked.values() for cell in cells],
                seeds=[len(cells) for cells in ranked.values()],
                calibrated=[cells[0].seed is not None for cells in ranked.values()],
                absent=len(asked) - len(ranked),
            )
        )
        scheme, shared = self._quantization.scheme, []
        if absent := [recipe.name for recipe in asked if recipe not in ranked]:
            shared.append(f"{scheme} has no result for {', '.join(absent)} on {dataset}, so no recipe is called best.")
        if record.facts["units"] < 2:
            shared.append(f"{dataset} gives one window or document, which is too little text for a verdict.")
        for index, (recipe, cells) in enumerate(ranked.items()):
            results = [cell.results[dataset].entry for cell in cells]
            body = self._body(recipe, results[0], [_build(cell, dataset) for cell in cells])
            body |= {"index": index, "rivals": [one.name for one in ranked if one is not recipe]}
            body |= run.warnings(*shared, *self._cautions(recipe, len(asked[recipe]), len(cells)))
            slot = digest_of(["sweep", [body[name] for name in ROW]])
            cached = run.is_hit(record) and all(one.cached for one in results)
            run.add(
                Entry(
                    kind="sweep", slot=slot, digest=record.output.digest, record_id=record.id, cached=cached, body=body
                )
            )

    def _body(self, recipe: SeededRecipe, result: Entry, builds: list[dict[str, Any]]) -> dict[str, Any]:
        origins = {
            key: result.body["origins"][key] for key in ("dataset", "tokenizer") if key in result.body["origins"]
        }
        return {name: result.body.get(name) for name in FROM_COMPARISON} | {
            "base": self._base.name,
            "base_digest": self._base.digest,
            "tool": self._quantization.quantizer,
            "scheme": self._quantization.scheme,
            "quantizer_options": self._settings,
            "recipe": recipe.name,
            "recipe_digest": recipe.digest,
            "origins": origins | {"base": self._base.origin, "recipe": recipe.origin},
            "builds": builds,
        }

    def _cautions(self, recipe: SeededRecipe, distinct: int, scored: int) -> Iterator[str]:
        scheme, asked = self._quantization.scheme, len(recipe.sets)
        if self._is_blind:
            yield from [f"{scheme} takes no calibration, so its recipes all stand for one model."] * bool(asked)
        elif scored < distinct:
            yield f"{distinct - scored} of the {distinct} seeds of {recipe.name} failed for {scheme}, and are left out."
        elif distinct < asked:
            yield (
                f"{asked} seeds of {recipe.name} give only {distinct} different set{'s' * (distinct > 1)}"
                f"{', so it gets no verdict' * (distinct == 1)}. For a seed to matter, a part needs shuffle = true "
                "or the packer sampled, and no seed of its own."
            )
        elif asked == 1 and len(self._recipes) > 1:
            yield "One seed cannot tell a better recipe from a luckier draw, so none is named. Give --seeds 3."


def _build(cell: Cell, dataset: str) -> dict[str, Any]:
    assert cell.made
    facts, model = cell.results[dataset].record.facts, cell.made.model
    return {
        "seed": cell.seed,
        "model": cell.name,
        "calibration": cell.calibration and cell.calibration.name,
        "score_id": cell.results[dataset].entry.body["score_id"],
        "kl": facts["kl_sum"] / facts["tokens"],
        "nll": facts["nll_sum"] / facts["tokens"],
        "size": model.size,
        "bits_per_weight": model.bits_per_weight or (8 * model.size / model.parameters if model.parameters else None),
    }
