"""The command `report`."""

from pathlib import Path
from typing import Annotated

import typer

from lossbook.cli.options import StoreFolder
from lossbook.cli.output import complain


def command(
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The .html file to write.")] = Path("report.html"),
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="REF",
            help="Show only the results with this score id, model or name, which may be a glob. Repeatable.",
        ),
    ] = None,
    store: StoreFolder = None,
) -> None:
    """Write the results as one HTML page.

    The page needs no network. It quotes the scored text, so read it before you share it.

    \b
    Examples:
      lossbook report --out report.html
      lossbook report --only 'run/*' --out run.html
    """
    from lossbook.catalog.report.page import write_report
    from lossbook.catalog.report.selection import Selection
    from lossbook.flows.project.report import check_report_path
    from lossbook.store.exports import check_target
    from lossbook.store.folder import Store

    target = out.expanduser()
    check_target(target, (".html", ".htm"))
    found = Store.find(store)
    check_report_path(found, target)
    write_report(found, target, Selection(only=only or ()))
    complain(f"Wrote {target}.", label=None)
