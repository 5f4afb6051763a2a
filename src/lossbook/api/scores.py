"""`evaluate` and `compare`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, overload

from lossbook.api.calls import InMemory, outcome_of, typed
from lossbook.api.display import Displayed, Table
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import CompareOptions, Data, EvalOptions, Spec
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.compare import compare_pipeline
from lossbook.flows.pipelines.eval import eval_pipeline
from lossbook.store.errors import InputError

if TYPE_CHECKING:
    import torch

Model: TypeAlias = "Spec | torch.nn.Module"
Models: TypeAlias = "list[Any] | tuple[Model, ...]"
Versions: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class Score(Displayed):
    """A row of the view `perplexity`."""

    score_id: str
    model: str
    model_digest: str
    dataset: str
    dataset_digest: str
    protocol: str
    length: int
    options: dict[str, Any]
    dtype: str
    setting: str
    tokens: int
    nll_sum: float
    perplexity: float
    ci_low: float | None
    ci_high: float | None
    token_stderr: float | None
    bits_per_byte: float | None
    word_perplexity: float | None
    loss: float
    cached: bool
    warnings: list[str] = field(default_factory=list, hash=False)
    columns: dict[str, Any] | None = field(default=None, hash=False)
    origin: str | None = None
    experiment: str | None = None
    step: int | None = None
    engine: str = "transformers"
    within_limits: bool = True  # or beyond them, and accepted
    by: str | None = None
    breakdown: list[dict[str, Any]] = field(default_factory=list, hash=False)  # the figures for each value of `by`
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # each with value, low, high, tokens

    _hidden = "model_digest dataset_digest nll_sum token_stderr origin"


@dataclass(frozen=True, kw_only=True)
class Comparison(Displayed):
    """A row of the view `comparisons`."""

    score_id: str
    reference_score_id: str
    model: str
    reference: str
    dataset: str
    setting: str
    tokens: int
    kl_mean: float
    kl_median: float
    kl_p90: float
    kl_p99: float
    kl_max: float
    same_top: float
    delta_p_mean: float
    delta_p_rms: float
    loss: float
    perplexity: float
    reference_perplexity: float
    ratio: float
    ratio_low: float | None
    ratio_high: float | None
    verdict: str
    within_limits: bool  # or beyond them, and accepted
    cached: bool
    warnings: list[str] = field(default_factory=list, hash=False)
    columns: dict[str, Any] | None = field(default=None, hash=False)
    origin: str | None = None
    experiment: str | None = None
    step: int | None = None
    engine: str = "transformers"
    reference_engine: str = "transformers"
    kl_low: float | None = None
    kl_high: float | None = None
    same_top_low: float | None = None
    same_top_high: float | None = None
    overlap: float | None = None
    by: str | None = None
    breakdown: list[dict[str, Any]] = field(default_factory=list, hash=False)  # the figures for each value of `by`
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # each with value, low, high, tokens

    _hidden = "reference_score_id kl_median kl_p90 same_top_low same_top_high delta_p_mean origin"


@overload
def evaluate(
    model: Model, data: Data, *, version: Versions = None, dataset: str | None = None, **options: Unpack[EvalOptions]
) -> Score: ...
@overload
def evaluate(
    model: Models, data: Data, *, version: Versions = None, dataset: str | None = None, **options: Unpack[EvalOptions]
) -> list[Score]: ...
def evaluate(
    model: "Model | Models",
    data: Data,
    *,
    version: Versions = None,
    dataset: str | None = None,
    **options: Unpack[EvalOptions],
) -> Score | list[Score]:
    """Score a model on a source; or each of a list of models, giving a list.

    The options are those of `lossbook eval`, with underscores: `protocol="documents"`, `length=512`, `store=...`.
    `name` is one name, or a list. A model in memory needs `tokenizer`, and is cached only with `version`: a string
    that you change whenever its hooks or code change, or a list of those. `dataset` names data in memory.
    """
    with InMemory() as objects:
        outcome = outcome_of(
            eval_pipeline,
            models_of(objects, listed(model), version),
            [objects.data(data, dataset)],
            **objects.options(options),
        )
    scores = scores_of(outcome)
    return scores if isinstance(model, list | tuple) else scores[0]


@overload
def compare(  # type: ignore[overload-overlap]
    reference: Literal["previous", "checkpoint:previous"],
    model: Model,
    data: Data,
    *,
    version: Versions = None,
    dataset: str | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison | None: ...
@overload
def compare(
    reference: Model,
    model: Model,
    data: Data,
    *,
    version: Versions = None,
    dataset: str | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison: ...
@overload
def compare(
    reference: Model,
    model: Models,
    data: Data,
    *,
    version: Versions = None,
    dataset: str | None = None,
    **options: Unpack[CompareOptions],
) -> list[Comparison]: ...
def compare(
    reference: Model,
    model: "Model | Models",
    data: Data,
    *,
    version: Versions = None,
    dataset: str | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison | list[Comparison] | None:
    """Compare a model with a reference, token by token; or each of a list of models, giving a list.

    The options are those of `evaluate`, with `max_kl` and `max_increase`, which set `within_limits`. The
    reference may be "previous" or "best". The first checkpoint has no previous one, and so no result.
    """
    with InMemory() as objects:
        first, *models = models_of(objects, [reference, *listed(model)], version)
        outcome = outcome_of(compare_pipeline, first, models, [objects.data(data, dataset)], **objects.options(options))
    found = comparisons_of(outcome)
    return found if isinstance(model, list | tuple) else next(iter(found), None)


def scores_of(outcome: Outcome) -> list[Score]:
    results = outcome.of_kind("score")
    return Table(typed(Score, one, within_limits=one.entry.slot not in outcome.breaches) for one in results)


def comparisons_of(outcome: Outcome) -> list[Comparison]:
    results = outcome.of_kind("comparison")
    return Table(typed(Comparison, one, within_limits=one.entry.slot not in outcome.breaches) for one in results)


def models_of(objects: InMemory, models: Sequence[Model], version: Versions) -> list[Any]:
    versions = listed(version) or [None]
    if len(versions) not in (1, len(models)):
        raise InputError(f"There are {len(models)} models and {len(versions)} versions. Give one, or one for each.")
    return [objects.model(model, version) for model, version in zip(models, itertools.cycle(versions))]
