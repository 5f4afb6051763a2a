"""The command `verify`."""

from dataclasses import asdict

import typer

from lossbook.cli.options import Json, StoreFolder
from lossbook.cli.output import as_json, complain
from lossbook.store.folder import Store
from lossbook.store.formatting import visible


def command(store: StoreFolder = None, json: Json = False) -> None:
    """Check the store's files, and set aside any that are damaged.

    The exit status is 1 if there was damage.

    \b
    Example:
      lossbook verify
    """
    from lossbook.flows.pipelines import upkeep

    found = Store.find(store)
    verdict = upkeep.verify(found)
    if json:
        print(as_json(asdict(verdict)))
    else:
        for damage in verdict.damage:
            print(visible(f"{damage.file}: {damage.problem}"))
        print(f"Checked {verdict.checked:,} files: {len(verdict.damage) or 'none'} damaged or missing.")
    if verdict.damage:
        complain(
            f"Damaged files are now in {found.root / 'damaged'}. The next run rebuilds what it needs.", label="note"
        )
        raise typer.Exit(1)
