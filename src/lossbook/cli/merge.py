"""The command `merge`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lossbook.cli.options import Json, StoreFolder
from lossbook.cli.output import as_json, complain, held
from lossbook.store.folder import Store


def command(
    other: Annotated[Path, typer.Argument(metavar="STORE", help="The store to take results from. It is not changed.")],
    store: StoreFolder = None,
    json: Json = False,
) -> None:
    """Copy another store's results into this one.

    Use it to bring results home from a rented GPU machine, for example.

    \b
    Example:
      lossbook merge /mnt/rented/.lossbook
    """
    from lossbook.flows.pipelines import upkeep

    merged = upkeep.merge(Store.find(store), other)
    counts = held(merged.runs, merged.records, merged.objects)
    print(as_json(asdict(merged)) if json else f"Brought in {counts}.")
    if merged.damaged:
        complain(f"Left out {len(merged.damaged):,} damaged files, such as {merged.damaged[0]}. Copy {other} again.")
        raise typer.Exit(1)
