"""A project's [quantizations]: leave to run its programs, and jobs on models that have yet to be made."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lossbook.flows.jobs.quantize import Order
from lossbook.flows.runtime.quantizer_options import PROGRAM_OPTIONS
from lossbook.flows.runtime.runner import Job, Runner
from lossbook.store.errors import InputError
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles


def check_leave(table: Mapping[str, Any], *, allowed: bool) -> None:
    """Call it before anything is looked for: even asking a program for its version runs it."""
    if not allowed and (named := [key for key in PROGRAM_OPTIONS if table.get(key)]):
        raise InputError(
            f"its {named[0]} names a program, which a project file may not run by itself. "
            "Read it, and give --allow-commands if you trust it."
        )


def once_made(order: Order, job_for: Callable[[ModelFiles], Job]) -> Job:
    """The job that `job_for` gives for the model, which it can make again if `gc` took weights that it needs."""

    def work(runner: Runner) -> list[Entry]:
        real = job_for(order.made(runner).model)
        # The row may depend on what the tool wrote, and a limit is looked up by its row.
        object.__setattr__(job, "slot", real.slot)
        return real.work(runner)

    planned = job_for(order.stand_in)
    job = replace(planned, work=work, inputs={key: one for key, one in planned.inputs.items() if key != "model_digest"})
    return job
