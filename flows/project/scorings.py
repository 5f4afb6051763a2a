"""A project's [[evaluations]], [[comparisons]] and [[filters]]."""

from functools import partial
from typing import Any

from lossbook.flows.options.groups import CompareOptions, FilterOptions, pick
from lossbook.flows.pipelines.compare import Comparison, as_reference, checkpoint_jobs, compared
from lossbook.flows.pipelines.filter import filter_job
from lossbook.flows.pipelines.gates import gated
from lossbook.flows.pipelines.scores import Evaluation
from lossbook.flows.project.quantizations import once_made
from lossbook.flows.project.scope import Scope
from lossbook.flows.runner import Job
from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.models.locate import ModelFiles


def evaluation_jobs(scope: Scope, table: Any, model: ModelFiles, data: str) -> list[Job]:
    if not (table.tokenizer or model.tokenizer):
        error = InputError(f"{model.name} has no tokenizer files. Add them, or give the evaluation a tokenizer.")
        scope.fail(error, model.name, model=(model.name, model.origin))
        return []

    def job_for(one: ModelFiles) -> Job:
        evaluation = Evaluation.of(one, scope.eval_data(table, one, data), scope.options)
        return gated(evaluation.job(), evaluation.data, table.options)

    return [once_made(scope, model, job_for)]


def comparison_jobs(scope: Scope, table: Any, data: str) -> list[Job]:
    """The reference's job comes first."""
    references = scope.chosen([table.reference])
    if len(references) > 1:
        raise InputError(
            f"models.{table.reference} matches {len(references)} models, and a reference is one. Narrow it."
        )
    if not references:  # it has failed or waits, and has said so
        return []
    options = pick({**scope.options, **table.options}, CompareOptions)
    reference, others = as_reference(references[0], scope.eval_data(table, references[0], data), options), []
    for model in scope.chosen(table.models):
        try:
            others += [compared(model, reference, options)] if model.name != reference.model.name else []
        except LossbookError as error:
            scope.fail(error, model.name, model=(model.name, model.origin))
    comparison = Comparison(reference, others, table.options)

    def job_for(model: ModelFiles) -> Job:
        return comparison.job(compared(model, reference, options))

    return [comparison.reference_job(), *(once_made(scope, one.model, job_for) for one in others)]


def keyword_jobs(scope: Scope, table: Any, keyword: str, data: str) -> list[Job]:
    """Of a comparison with the `previous` or the `best` checkpoint."""
    options, models = pick({**scope.options, **table.options}, CompareOptions), scope.chosen(scope.references(table))
    return checkpoint_jobs(scope.inputs, keyword, models, partial(scope.eval_data, table, data=data), options)


def filter_jobs(scope: Scope, table: Any) -> list[Job]:
    keys = [table.model, *filter(None, [table.reference])]
    for key in keys:
        if len(ready := scope.models[key].ready) > 1 or (scope.models[key].is_empty and not scope.may_wait):
            raise InputError(f"models.{key} matches {len(ready)} models, and {table.out} is chosen by one. Correct it.")
    if len(models := scope.chosen(keys)) < len(keys):  # one has failed or waits, and has said so
        return []
    source, options = scope.scoring(table, table.data)
    return [filter_job(scope.inputs, models, source, table.out, pick({**scope.options, **options}, FilterOptions))]


def require_models(scope: Scope, table: Any) -> list[Job]:
    """A limit that no model was held to has not been met."""
    reference = getattr(table, "reference", None)
    reference = reference if reference in scope.models else None
    limits = " and ".join(name for name in table.options if name.startswith("max_"))
    keys = [key for key in table.models or scope.models if key != reference]
    if limits and not keys:
        raise InputError(f"There is no model but the reference {reference} to hold to {limits}. Name one.")
    for key in filter(None, [reference, *(keys if limits else ())]):
        if scope.models[key].is_empty and not scope.may_wait:
            lost = "there is no reference to compare with" if key == reference else f"{limits} cannot be checked"
            raise InputError(f"models.{key}: nothing matches {scope.spec(key)}, so {lost}. Correct the path.")
    return []
