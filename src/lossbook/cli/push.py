"""The command `push`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.options import Json, with_options
from lossbook.cli.output import as_json, complain, held
from lossbook.flows.options.transfers import PushOptions
from lossbook.store.formatting import size, visible

if TYPE_CHECKING:
    from lossbook.store.remote.transfer import Transfer

Url = Annotated[
    str | None,
    typer.Argument(
        metavar="URL",
        help="A folder, or a URL such as s3://team/lossbook. Default: LOSSBOOK_REMOTE, else the project file's.",
    ),
]


@with_options(PushOptions)
def command(url: Url = None, json: Json = False, **options: Any) -> None:
    """Upload results to a shared cache.

    That includes the text and tokens of your data, but no model weights unless you ask.

    \b
    Example:
      lossbook push s3://team/lossbook
    """
    from lossbook.flows.pipelines import remote
    from lossbook.flows.project.remote import with_project

    chosen, options = with_project(url, options)
    done = remote.push(chosen, **options)
    done.notes += [f"{done.left_out:,} files of model weights stay here. --weights uploads them."] * bool(done.left_out)
    what = f"{'Would push' if options['dry_run'] else 'Pushed'} {counts(done)} to {done.remote}."
    show(done, what, "Run the commands that made them again.", json=json)


def counts(done: "Transfer") -> str:
    return f"{held(done.runs, done.records, done.objects)} ({size(done.bytes)})"


def show(done: "Transfer", what: str, remedy: str, *, json: bool) -> None:
    print(as_json(asdict(done)) if json else visible(what), flush=True)
    for note in done.notes:
        complain(note, label="note")
    if done.damaged:
        complain(f"Left out {len(done.damaged):,} damaged or malformed files, such as {done.damaged[0]}. {remedy}")
        raise typer.Exit(1)
