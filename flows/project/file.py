"""The form of `lossbook.toml`."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from lossbook.catalog.metrics import uses_kl
from lossbook.flows.options.declare import checked, declared, pick
from lossbook.flows.options.groups import (
    GateOptions,
    LimitOptions,
    ProjectOptions,
    ReadOptions,
    ReferenceOptions,
    ScoreOptions,
    SelectOptions,
    SetOptions,
    StepOptions,
)
from lossbook.flows.options.quantizers import SCHEME, MakeOptions, SizeOptions
from lossbook.flows.options.sweeps import GridOptions
from lossbook.flows.pipelines.filter import check_rule
from lossbook.flows.pipelines.gates import check_limits
from lossbook.flows.pipelines.references import KEYWORDS
from lossbook.flows.quantities import parse_duration
from lossbook.store.errors import InputError, refuse_secrets, suggestion
from lossbook.tasks.sources.text_files import read_settings_text

FILE_NAME = "lossbook.toml"

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r}. {suggestion(key, cls.model_fields)}")
        return given

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are given."""
        return self.model_dump(exclude_unset=True)


def _table_of(*groups: type, **required: type) -> Any:
    """A table with the same keys as the command line has flags."""
    found = {name: kind for group in groups for name, (kind, option) in declared(group).items() if option.in_file}
    keys: dict[str, Any] = {name: (Names if kind == list[str] else kind, None) for name, kind in found.items()}
    keys |= {name: (kind, ...) for name, kind in required.items()}
    return create_model("Options", __base__=Table, **keys)


class Dataset(_table_of(ReadOptions)):  # type: ignore[misc]
    source: str
    transform: str | None = None
    arguments: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _uses_its_arguments(self) -> Self:
        if self.arguments is not None and self.transform is None:
            raise ValueError('arguments are for a transform. Add one, as in transform = "prep.py:clean"')
        return self


class Model(_table_of(StepOptions)):  # type: ignore[misc]
    path: str
    latest: Annotated[int, Field(ge=1)] | None = None  # of a glob
    exclude: Names = []  # noqa: RUF012 (pydantic copies it)
    base: str | None = None
    calibration: str | None = None
    tags: dict[str, str | int | float | bool] = {}  # noqa: RUF012 (pydantic copies it)


class Calibration(_table_of(SetOptions)):  # type: ignore[misc]
    recipe: str
    tokenizer: str


class Quantization(_table_of(MakeOptions, SizeOptions, **{"with": str})):  # type: ignore[misc]
    base: str
    scheme: Names = []  # noqa: RUF012 (pydantic copies it)
    size: int | str | None = None
    calibration: str | None = None
    out: str | None = None  # without one, the model is only in the store
    tags: dict[str, str | int | float | bool] = {}  # noqa: RUF012 (pydantic copies it)

    @property
    def options(self) -> dict[str, Any]:
        """With each scheme's own `out`, since any of them may be a link."""
        given: dict[str, Any] = super().options
        if self.out and self.scheme:
            given["out"] = {scheme: self.out.replace(SCHEME, scheme) for scheme in self.scheme}
        return given


class EvaluationTable(_table_of(ScoreOptions, GateOptions)):  # type: ignore[misc]
    data: Names
    models: Names | None = None  # all
    metrics: Names | None = None  # all that need no reference


class ComparisonTable(_table_of(ScoreOptions, ReferenceOptions, LimitOptions)):  # type: ignore[misc]
    reference: str
    data: Names
    models: Names | None = None  # all others
    metrics: Names | None = None  # all


class Sweep(_table_of(GridOptions, ScoreOptions, ReferenceOptions, LimitOptions, **{"with": str})):  # type: ignore[misc]
    base: str
    schemes: Names
    recipes: Names = ["none"]  # noqa: RUF012 (pydantic copies it)
    data: Names
    metrics: Names | None = None  # all


class Filter(_table_of(ScoreOptions, SelectOptions)):  # type: ignore[misc]
    model: str
    reference: str | None = None
    data: str
    out: str


class Report(Table):
    out: str = "report.html"

    @property
    def options(self) -> dict[str, Any]:
        return {"out": self.out}  # the default may be a link too


class Schedule(Table):
    cron: str | None = None
    interval: str | None = None
    timezone: str = "UTC"

    @model_validator(mode="after")
    def _is_one_schedule(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError('give either cron = "0 3 * * *" or interval = "6h"')
        if self.interval is not None and not parse_duration(self.interval, "interval"):
            raise ValueError("the interval must be above 0")
        try:
            ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"the timezone {self.timezone!r} is not known. Give one such as Europe/Paris") from None
        return self


class Machine(_table_of(ProjectOptions)):  # type: ignore[misc]
    pass


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class Project(Table):
    datasets: dict[str, Annotated[Dataset, _short_for("source")]] = {}
    models: dict[str, Annotated[Model, _short_for("path")]] = {}
    calibrations: dict[str, Calibration] = {}
    quantizations: dict[str, Quantization] = {}
    metrics: dict[str, str] = {}
    evaluations: list[EvaluationTable] = []
    comparisons: list[ComparisonTable] = []
    sweeps: list[Sweep] = []
    filters: list[Filter] = []
    report: Report | None = None
    schedules: dict[str, Schedule] = {}
    run: Machine | None = None

    @property
    def scorings(self) -> list[EvaluationTable | ComparisonTable]:
        return [*self.evaluations, *self.comparisons]

    def options_of(self, table: Any) -> dict[str, Any]:
        """Of an evaluation, a comparison or a sweep, with its metrics spelled out."""
        needs_no_reference = isinstance(table, EvaluationTable) and table.metrics is None
        names = self.metrics if table.metrics is None else table.metrics
        metrics = {
            name: self.metrics[name] for name in names if not (needs_no_reference and uses_kl(self.metrics[name]))
        }
        bounds = {side: table.options.get(side) for side in ("max", "min")}
        return {**table.options, "metrics": metrics or None, **checked(bounds, GateOptions)}

    def tables(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The kind of each table that is given, where it is in the file, and its keys."""
        for kind, given in self:
            if isinstance(given, list):
                found = {f"{kind}[{index}]": one for index, one in enumerate(given)}
            elif isinstance(given, dict):
                found = {f"{kind}.{name}": one for name, one in given.items()}
            else:
                found = {} if given is None else {kind: given}
            for label, one in found.items():
                yield kind, label, one.options if isinstance(one, Table) else {"value": one}


def read_project(path: Path, *, needs_work: bool = True) -> Project:
    if not path.is_file():
        raise InputError(f"There is no project file at {path}. Write a starter with `lossbook init`.")
    try:
        tables = tomllib.loads(read_settings_text(path))
        for name, table in tables.items():
            for one in table if isinstance(table, list) else [table]:
                named = {f"{name}.{key}": value for key, value in one.items()} if isinstance(one, dict) else {name: one}
                refuse_secrets(named, path.name)
        project = Project.model_validate(tables)
        if needs_work:
            _check(project)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path.name} is not TOML: {error}. Fix that line; mind curly quotes and odd spaces."
        ) from None
    except ValidationError as error:
        raise InputError(f"{path.name}: {_first_problem(error)}") from None
    except InputError as error:
        raise InputError(str(error) if path.name in str(error) else f"{path.name}: {error}") from None
    return project


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] == "value_error":
        return f"{f'in {key}, ' if key else ''}{problem['msg'].removeprefix('Value error, ')}"
    if problem["type"] == "list_type" and len(problem["loc"]) == 1:
        return f"{key} is a list of tables. Head each with [[{key}]]."
    expected = "a table" if problem["type"] in ("model_type", "dict_type") else problem["msg"].split(" be ", 1)[-1]
    return f"{key} is {str(problem['input'])[:60]!r}. It should be {expected}."


def _check(project: Project) -> None:
    """What the types cannot say: that names are defined, and that options have possible values."""
    for kind in ("evaluations", "comparisons", "sweeps"):
        for index, table in enumerate(getattr(project, kind)):
            key, models = f"{kind}[{index}]", getattr(table, "models", None)
            _defined(f"{key}.data", table.data, "datasets", project.datasets)
            _defined(f"{key}.models", models or [], "models", project.models | project.quantizations)
            _defined(f"{key}.metrics", table.metrics or [], "metrics", project.metrics)
            if [] in (table.data, models):
                raise InputError(f"{key} has an empty list of data or models. Name some, or remove the table.")
            try:
                checked(pick(table.options, ScoreOptions), ScoreOptions)
                checked(pick(table.options, ReferenceOptions), ReferenceOptions)
                check_limits(project.options_of(table))
            except InputError as error:
                raise InputError(f"in {key}, {error}") from None
    for index, comparison in enumerate(project.comparisons):
        _defined(f"comparisons[{index}].reference", [comparison.reference], "models", project.models | KEYWORDS)
        if comparison.reference not in project.models:  # a quantization is no checkpoint
            _defined(f"comparisons[{index}].models", comparison.models or [], "models", project.models)
    for index, one in enumerate(project.filters):
        _defined(f"filters[{index}].data", [one.data], "datasets", project.datasets)
        _defined(f"filters[{index}]", [one.model, one.reference or one.model], "models", project.models)
        try:
            checked(pick(one.options, ScoreOptions), ScoreOptions)
            check_rule(one.options, has_reference=bool(one.reference))
        except InputError as error:
            raise InputError(f"in filters[{index}], {error}") from None
    for name, table in project.quantizations.items():
        if name in project.models:
            raise InputError(f"{name} is in both [models] and [quantizations]. Keep the quantization: it is a model.")
        _defined(f"quantizations.{name}.holdout", table.holdout or [], "datasets", project.datasets)
        if table.base in project.quantizations:
            raise InputError(f"the base of quantizations.{name} is a quantization too. Name one of [models].")
    if not (project.scorings or project.sweeps or project.filters or project.calibrations or project.quantizations):
        raise InputError("there is nothing to do. Add [[evaluations]], [[comparisons]] or [calibrations.NAME].")
    if project.evaluations and not (project.models or project.quantizations):
        raise InputError('there are evaluations but no models. Add [models], as in base = "distilbert/distilgpt2".')


def _defined(key: str, names: list[str], table: str, defined: dict[str, Any]) -> None:
    for name in names:
        if name not in defined:
            hint = suggestion(name, defined) if defined else "Add it there."
            raise InputError(f"{key} names {name!r}, which is not in [{table}]. {hint}")
