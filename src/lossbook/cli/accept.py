"""The command `accept`."""

from typing import Annotated, Any

import typer

from lossbook.cli.options import with_options
from lossbook.cli.output import complain
from lossbook.flows.options.groups import RegisterOptions
from lossbook.store.formatting import visible

LEFT_OUT = "force dry_run reuse_across_versions dask workers quiet upload_weights"


@with_options(RegisterOptions, without=LEFT_OUT)
def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="Its path, its name in the view `gates`, or its digest.")
    ],
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Why the failures are expected. It is kept with them.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take the acceptance back.")] = False,
    **options: Any,
) -> None:
    """Accept a model's failures, so that later runs pass.

    New weights, data or limits are judged afresh.

    \b
    Example:
      lossbook accept run/checkpoint-400 --reason "diverged; restarted from 300"
    """
    from lossbook.flows.pipelines.accept import accept_pipeline
    from lossbook.flows.pipelines.gates import described
    from lossbook.flows.project.remote import with_projects_store

    outcome = accept_pipeline(model, reason, undo, **with_projects_store(options))
    for entry in outcome.entries:
        print(visible(f"{'Counts again' if undo else 'Accepted'}: {described(entry.body['failure'])}"))
    for note in outcome.notes:
        complain(note, label="note")
