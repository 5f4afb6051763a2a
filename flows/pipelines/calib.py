"""`calib`: one calibration set."""

from dataclasses import replace
from functools import partial

from lossbook.flows.execute import pipeline
from lossbook.flows.options.declare import listed, pick
from lossbook.flows.options.groups import CalibOptions, ReadOptions, Spec
from lossbook.flows.pipelines.sets import SetBuild
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.store.exports import HeldObject
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.options import Reading


@pipeline("calib", CalibOptions)
def calib_pipeline(
    run: Run, options: CalibOptions, recipe: Spec, tokenizer: Spec | TokenizerFiles, hand_out: bool = False
) -> Deliver | None:
    """With `hand_out`, the set's bytes are delivered in memory, since `gc` may take its file after the run."""
    reading = replace(Reading(**pick(options, ReadOptions)), field=options.get("overlap_field"))
    others = [(run.inputs.source(spec), reading) for spec in listed(options.get("overlap"))]
    build = SetBuild.of(run.inputs, recipe, tokenizer, options, others)
    made = run.job(build.name, partial(build.report, run, hand_out=hand_out))
    return (lambda outcome: HeldObject.of(outcome.store, made.rows, copy=build.target)) if made and hand_out else None
