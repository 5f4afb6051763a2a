"""A project's [[evaluations]] and [[comparisons]], model by model, so that each loads once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lossbook.flows.options.declare import pick
from lossbook.flows.options.groups import CompareOptions
from lossbook.flows.pipelines.comparisons import Baseline, as_reference, compared
from lossbook.flows.pipelines.references import compare_checkpoints, keyword_of
from lossbook.flows.pipelines.scores import Evaluation
from lossbook.flows.project.scope import Scope
from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles

Model = Callable[[], ModelFiles]  # a quantization is asked for within the job that needs it, which can make it again


def score_models(scope: Scope) -> None:
    run, project = scope.run, scope.project
    keywords = [keyword_of(scope.inputs, table.reference, project.models) for table in project.comparisons]
    named = [table for table, keyword in zip(project.comparisons, keywords, strict=True) if not keyword]
    baselines = scope.each(_baseline, [(table, data) for table in named for data in table.data])

    tables: list[Any] = [*named, *project.evaluations]
    in_turn = [table.reference for table in named]
    in_turn += [key for table in tables for key in table.models or scope.models]
    for key in dict.fromkeys(in_turn):
        for name, model in scope.lazy_models(key):
            # Its comparisons come first: they score it too.
            for table, baseline in baselines:
                if name == baseline.reference.model.name:
                    run.job(baseline.reference.label, partial(baseline.prepare, run))
                elif key in (table.models or scope.models):
                    run.job(baseline.label(name), partial(_compare, scope, table, baseline, model))
            for table in project.evaluations:
                for data in table.data if key in (table.models or scope.models) else ():
                    run.job(f"{name} on {data}", partial(_evaluate, scope, table, model, data))

    for table, keyword in zip(project.comparisons, keywords, strict=True):
        for data in table.data if keyword else ():
            models, data_of = scope.given(scope.references(table)), partial(scope.eval_data, table, data=data)
            excluded = {origin for key in scope.references(table) for origin in scope.models[key].excluded}
            rest = scope.given([key for key in project.models if key not in scope.references(table)])
            others = [model for model in rest if model.training.is_given]  # as a base that stands for step 0
            compare_checkpoints(run, str(keyword), models, data_of, _options(scope, table), excluded, others)
    scope.each(_require_models, project.scorings)


def _options(scope: Scope, table: Any) -> CompareOptions:
    return pick({**scope.options, **scope.project.options_of(table)}, CompareOptions)


def _baseline(scope: Scope, asked: tuple[Any, str]) -> tuple[Any, Baseline] | None:
    table, data = asked
    references = scope.given([table.reference])
    if len(references) > 1:
        raise InputError(
            f"models.{table.reference} matches {len(references)} models, and a reference is one. Narrow it."
        )
    for failure in scope.models[table.reference].failed.values():  # to accept that spares no other model its limits
        raise failure
    if not references:  # it waits, and has said so
        return None
    reference = as_reference(references[0], scope.eval_data(table, references[0], data), _options(scope, table))
    return table, Baseline(reference, _options(scope, table))


def _compare(scope: Scope, table: Any, baseline: Baseline, model: Model) -> None:
    with scope.blaming(files := model()):
        evaluation = compared(files, baseline.reference, _options(scope, table))
    baseline.compare(scope.run, evaluation)


def _evaluate(scope: Scope, table: Any, model: Model, data: str) -> None:
    with scope.blaming(files := model()):
        if not (table.tokenizer or files.tokenizer):
            raise InputError(f"{files.name} has no tokenizer files. Add them, or give the evaluation a tokenizer.")
    Evaluation.of(files, scope.eval_data(table, files, data), scope.options).report(scope.run, _options(scope, table))


def _require_models(scope: Scope, table: Any) -> None:
    """A limit that no model was held to has not been met."""
    reference = getattr(table, "reference", None)
    reference = reference if reference in scope.models else None
    limits = " and ".join(name for name in table.options if name.startswith("max_") or name in ("max", "min"))
    keys = [key for key in table.models or scope.models if key != reference]
    if limits and not keys:
        raise InputError(f"There is no model but the reference {reference} to hold to {limits}. Name one.")
    for key in filter(None, [reference, *(keys if limits else ())]):
        if scope.models[key].is_empty and not scope.may_wait:
            lost = "there is no reference to compare with" if key == reference else f"{limits} cannot be checked"
            raise InputError(f"models.{key}: nothing matches {scope.spec(key)}, so {lost}. Correct the path.")
