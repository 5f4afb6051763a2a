"""`compare`: each model against a reference, or against the `previous` or the `best` checkpoint of its experiment."""

from collections.abc import Sequence
from functools import partial

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import SourceSpec
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import CompareOptions, Spec
from lossbook.flows.pipelines.comparisons import Baseline, as_reference, compared
from lossbook.flows.pipelines.eval import ScoreFile
from lossbook.flows.pipelines.gates import check_limits
from lossbook.flows.pipelines.references import compare_checkpoints, keyword_of
from lossbook.flows.pipelines.scores import at_step, data_for, named_models
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles


@pipeline("compare", CompareOptions)
def compare_pipeline(
    run: Run,
    options: CompareOptions,
    reference: Spec | ModelFiles,
    models: Sequence[Spec | ModelFiles],
    data: Sequence[SourceSpec],
) -> Deliver:
    inputs, names, output = run.inputs, listed(options.get("name")), ScoreFile(options)
    check_limits(options)
    sources = output.checked_sources(inputs, data)
    if keyword := keyword_of(inputs, reference):
        checkpoints = at_step(named_models(inputs, models, names), options)
        run.begin()
        for source in sources:
            data_of = partial(data_for, inputs, source=source, options=options)
            compare_checkpoints(run, keyword, checkpoints, data_of, options)
        return output.write

    # Names are for the models; with one more than those, the first is the reference's.
    own_name, other_names = (names[:1], names[1:]) if len(names) == len(models) + 1 else ([], names)
    (first,) = named_models(inputs, [reference], own_name)
    rest = at_step(named_models(inputs, models, other_names), options)
    if any(one.name == first.name and one.digest != first.digest for one in rest):
        raise InputError(f"The reference is called {first.name} too. Give --name another name.")
    references = [as_reference(first, data_for(inputs, first, source, options), options, rest) for source in sources]
    baselines = [Baseline(one, options, "out" in options) for one in references]
    by_source = [[compared(model, one, options) for model in rest] for one in references]

    for baseline, evaluations in zip(baselines, by_source, strict=True):
        run.job(baseline.reference.label, partial(baseline.prepare, run, evaluations))
    for of_one_model in zip(*by_source, strict=True):  # so that each loads once for all the sources
        for baseline, evaluation in zip(baselines, of_one_model, strict=True):
            run.job(baseline.label(evaluation.model.name), partial(baseline.compare, run, evaluation))
    return output.write
