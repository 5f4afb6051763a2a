"""`filter`."""

from dataclasses import dataclass, field
from typing import Unpack

from lossbook.api.calls import InMemory, outcome_of
from lossbook.api.display import Displayed
from lossbook.api.scores import Model, Versions, models_of
from lossbook.flows.options.groups import Data, FilterOptions, Spec
from lossbook.flows.pipelines.filter import filter_pipeline, selections_of


@dataclass(frozen=True, kw_only=True)
class Selection(Displayed):
    """A file that `filter` wrote. It is a path too, so the other functions take it as data."""

    file: str  # its absolute path
    digest: str
    score_id: str
    reference_score_id: str | None
    documents: int
    kept: int
    unscored: int
    lowest: float | None  # of the perplexities that were kept
    highest: float | None
    highest_ratio: float | None
    cached: bool
    warnings: list[str] = field(default_factory=list, hash=False)

    _hidden = "digest"

    def __fspath__(self) -> str:
        return self.file


def filter(
    model: Model,
    data: Data,
    out: Spec,
    *,
    reference: "Model | None" = None,
    version: Versions = None,
    dataset: str | None = None,
    **options: Unpack[FilterOptions],
) -> Selection:
    """Write the rows that `keep`, `where` or the bounds choose. The options are those of `lossbook filter`."""
    with InMemory() as objects:
        first, *other = models_of(objects, [model] if reference is None else [model, reference], version)
        source = objects.data(data, dataset)
        outcome = outcome_of(filter_pipeline, first, source, out, *other, **objects.options(options))
    return Selection(**selections_of(outcome)[0])
