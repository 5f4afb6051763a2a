"""The paths that a project file names, all of them, whether or not this run gets to use them."""

from pathlib import Path

from lossbook.flows.outputs import Paths
from lossbook.flows.project.file import Project
from lossbook.tasks.calibration.recipe_file import BUILT_IN
from lossbook.tasks.sources.paths import absolute


def add_paths(paths: Paths, project: Project, file: Path) -> None:
    """The inputs and the report. A calibration's job adds its own outputs."""
    add_inputs(paths, project, file)
    paths.outputs.extend(filter(None, [report_of(project, file)]))


def add_inputs(paths: Paths, project: Project, file: Path) -> None:
    """`paths` must start from the file's folder."""
    sets, models = project.calibrations.values(), project.models.values()
    sources = {name for table in sets for name in (table.data, *(table.overlap or ())) if name}
    paths.sources.update(sources - project.datasets.keys(), (table.source for table in project.datasets.values()))
    tokenizers = [
        table.options.get("tokenizer") for table in [*sets, *project.scorings, *project.filters, *project.sweeps]
    ]
    bases = [table.base for group in (models, project.quantizations.values(), project.sweeps) for table in group]
    named = {name for name in (*tokenizers, *bases) if name}
    paths.models.update(named - project.models.keys(), (table.path for table in models))
    specs = {table.recipe for table in sets}.union(*(table.recipes for table in project.sweeps))
    recipes = {absolute(spec, file.parent) for spec in specs if spec not in BUILT_IN}
    used = {table.calibration for table in models if table.calibration} - project.calibrations.keys()
    # A model may well name the export that it was quantized with.
    made = {spec for table in sets for spec in (table.out, *(table.exports or {}).values()) if spec}
    outside = {absolute(spec, file.parent) for spec in used} - {absolute(spec, file.parent) for spec in made}
    matrices = {absolute(table.imatrix, file.parent) for table in project.quantizations.values() if table.imatrix}
    paths.files.update({file}, recipes, outside, matrices)


def report_of(project: Project, file: Path) -> Path | None:
    return absolute(project.report.out, file.parent) if project.report else None
