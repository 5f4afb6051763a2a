"""The cells of a sweep for one scheme, and the verdict on its recipes.

Each model is made, compared and perhaps dropped before the next is begun. A job whose input failed does nothing, since
that failure has been told of.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lossbook.flows.options.groups import pick
from lossbook.flows.options.sweeps import SweepOptions, SweepSetOptions
from lossbook.flows.pipelines.compare import Comparison, compared
from lossbook.flows.pipelines.quantization import NamedSet, Quantization, Quantized, drop_weights
from lossbook.flows.pipelines.quantize import NO_CALIBRATION, SetMaker, set_of
from lossbook.flows.planner import PENDING
from lossbook.flows.runner import Job, Runner
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.steps.sweeps import rank_recipes

SHAPING_OPTIONS = ("command", "tensor_types", "tool_options")  # the quantizer's options that are not about its place
FROM_COMPARISON = (
    *("dataset", "dataset_digest", "tokenizer_digest", "protocol", "length", "options", "dtype", "engine"),
    *("reference_engine", "reference_dtype", "setting", "reference_score_id"),
)
ROW = (  # what tells one row of `sweeps` from another
    *("base", "tool", "scheme", "quantizer_options", "recipe", "dataset", "protocol", "length", "options", "dtype"),
    *("engine", "reference_engine", "reference_dtype"),
)


@dataclass(frozen=True)
class SeededRecipe:
    name: str
    origin: str = "built-in"
    digest: str = ""
    sets: tuple[tuple[int, Job], ...] = ()  # by seed


def in_sweep_flags(error: InputError) -> InputError:
    """Here --data and --length are the evaluation's."""
    return InputError(re.sub(r"--(data|rows|length|samples|field)\b", r"--calibration-\1", str(error)))


@dataclass(eq=False)
class _Cell:
    """One model. It remembers what its jobs last found, for the jobs after them."""

    recipe: SeededRecipe
    seed: int | None
    rows: SetMaker | None
    name: str
    origin: str
    made: Quantized | None = None
    calibration: NamedSet | None = None
    is_repeat: bool = False  # its seed gave the set of an earlier one
    results: dict[str, Entry] = field(default_factory=dict)  # comparisons, by dataset


class Scheme:
    """The jobs of one scheme. Its recipes are ranked against each other, since other schemes have other sizes."""

    def __init__(
        self,
        quantization: Quantization,
        recipes: list[SeededRecipe],
        comparisons: list[Comparison],
        options: SweepOptions,
    ) -> None:
        self._quantization, self._recipes, self._comparisons = quantization, recipes, comparisons
        self._options, self._base = options, quantization.base
        shaping = {**pick(options, SweepSetOptions), **{name: options.get(name) for name in SHAPING_OPTIONS}}
        self._settings = json.loads(json.dumps({name: one for name, one in shaping.items() if one}, default=str))
        self._is_blind = quantization.calibration_use == "ignored"
        self._cells = [
            self._cell(recipe, seed, job)
            for recipe in ([SeededRecipe(NO_CALIBRATION)] if self._is_blind else recipes)
            for seed, job in recipe.sets or [(None, None)]
        ]

    def _cell(self, recipe: SeededRecipe, seed: int | None, job: Job | None) -> _Cell:
        tool, scheme = self._quantization.quantizer, self._quantization.scheme
        name = f"{self._base.name} {scheme}" + (f" {job.label}" if job else "")
        place = digest_of([tool, scheme, self._settings, recipe.origin, recipe.name, seed])[:8]
        return _Cell(recipe, seed, set_of(job) if job else None, name, f"{self._base.origin}/{place}")

    def jobs(self) -> Iterator[Job]:
        for cell in self._cells:
            yield Job(label=f"quantize {cell.name}", work=partial(self._quantize, cell))
            yield from (self._comparison_job(cell, comparison) for comparison in self._comparisons)
            if self._options.get("drop_weights"):
                yield Job(label=f"drop {cell.name}", work=partial(self._drop, cell), is_dependent=True)
        for comparison in self._comparisons:
            label = f"verdict on {self._quantization.scheme} for {comparison.reference.data.source.name}"
            yield Job(label=label, work=partial(self._rank, comparison), is_dependent=True)

    def _made(self, cell: _Cell, runner: Runner) -> Quantized | None:
        entries: list[Entry] = []
        if cell.rows:
            try:
                cell.calibration, entries = cell.rows(runner)
            except InputError as error:
                raise in_sweep_flags(error) from None
            earlier = [one for one in self._cells[: self._cells.index(cell)] if one.recipe is cell.recipe]
            sets = {one.calibration[0].digest for one in earlier if one.calibration} - {PENDING.digest}
            cell.is_repeat = cell.calibration[0].digest in sets
        elif self._quantization.calibration_use == "needed":
            raise InputError(f"{self._quantization.scheme} needs a calibration set, so it cannot take the recipe none.")
        if cell.is_repeat:
            return None
        made = self._quantization.made(runner, cell.calibration, cell.name, origin=cell.origin)
        return replace(made, entries=[*entries, *made.entries])

    def _quantize(self, cell: _Cell, runner: Runner) -> list[Entry]:
        cell.made, cell.calibration, cell.results = None, None, {}
        if any(_has_reference(runner, comparison) for comparison in self._comparisons):
            try:
                cell.made = self._made(cell, runner)
            except (InputError, ToolError) as error:
                self._quantization.failed(runner, cell.name, cell.origin, error)
                runner.notes.append(f"{cell.name} could not be made.")  # its error may be that of many, and names none
                raise
        return cell.made.entries if cell.made else []

    def _comparison_job(self, cell: _Cell, comparison: Comparison) -> Job:
        def job_for(model: ModelFiles) -> Job:
            return comparison.job(compared(model, comparison.reference, self._options))

        def work(runner: Runner) -> list[Entry]:
            # Asking for the model again is a hit, unless its weights are gone and a score needs them.
            if not (cell.made and _has_reference(runner, comparison) and (made := self._made(cell, runner))):
                return []
            cell.made, job = made, job_for(made.model)
            entries = job.work(runner)
            cell.results[comparison.reference.data.source.name] = next(one for one in entries if one.slot == job.slot)
            return entries

        planned = job_for(self._quantization.stand_in(cell.name))
        return replace(planned, work=work, slot=None, is_dependent=True)

    def _drop(self, cell: _Cell, runner: Runner) -> list[Entry]:
        if cell.made and not cell.made.record.pending:
            drop_weights(runner, cell.made)
        return []

    def _rank(self, comparison: Comparison, runner: Runner) -> list[Entry]:
        dataset, records = comparison.reference.data.source.name, {one.id: one for one in runner.records.values()}
        asked = {
            recipe: [one for one in self._cells if (self._is_blind or one.recipe is recipe) and not one.is_repeat]
            for recipe in self._recipes
            if recipe.sets or self._quantization.calibration_use != "needed"  # what cannot exist is no rival
        }
        scored = {recipe: [one for one in cells if dataset in one.results] for recipe, cells in asked.items()}
        ranked = {recipe: cells for recipe, cells in scored.items() if cells}
        if not ranked:
            return []
        found = {cell: records.get(cell.results[dataset].record_id or "") for cell in itertools.chain(*ranked.values())}
        every = [found[cell] for cells in ranked.values() for cell in cells]
        record = runner(
            rank_recipes(
                divergences=[one.pieces[-1] if one else PENDING for one in every],
                seeds=[len(cells) for cells in ranked.values()],
                calibrated=[cells[0].seed is not None for cells in ranked.values()],
                absent=len(asked) - len(ranked),
            )
        )
        if record.pending:
            return []
        scheme, shared = self._quantization.scheme, []
        if absent := [recipe.name for recipe in asked if recipe not in ranked]:
            shared.append(f"{scheme} has no result for {', '.join(absent)} on {dataset}, so no recipe is called best.")
        if record.facts["units"] < 2:
            shared.append(f"{dataset} gives one window or document, which is too little text for a verdict.")
        entries = []
        for index, (recipe, cells) in enumerate(ranked.items()):
            results = [cell.results[dataset] for cell in cells]
            body = self._body(recipe, results[0], [_build(cell, dataset, found[cell]) for cell in cells])
            body |= {"index": index, "rivals": [one.name for one in ranked if one is not recipe]}
            body |= runner.warnings(*shared, *self._cautions(recipe, len(asked[recipe]), len(cells)))
            slot = digest_of(["sweep", [body[name] for name in ROW]])
            cached = runner.is_hit(record) and all(one.cached for one in results)
            entries.append(
                Entry(
                    kind="sweep", slot=slot, digest=record.output.digest, record_id=record.id, cached=cached, body=body
                )
            )
        return entries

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


def _has_reference(runner: Runner, comparison: Comparison) -> bool:
    slot = comparison.reference.slot
    return any(entry.slot == slot for entry in runner.entries)


def _build(cell: _Cell, dataset: str, record: Record | None) -> dict[str, Any]:
    assert cell.made and record
    facts, model = record.facts, cell.made.model
    return {
        "seed": cell.seed,
        "model": cell.name,
        "calibration": cell.calibration and cell.calibration[1],
        "score_id": cell.results[dataset].body["score_id"],
        "kl": facts["kl_sum"] / facts["tokens"],
        "nll": facts["nll_sum"] / facts["tokens"],
        "size": model.size,
        "bits_per_weight": model.bits_per_weight or (8 * model.size / model.parameters if model.parameters else None),
    }
