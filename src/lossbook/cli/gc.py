"""The command `gc`."""

from collections import Counter
from typing import Annotated

import typer

from lossbook.cli.options import Json, StoreFolder
from lossbook.cli.output import as_json, complain, print_table
from lossbook.flows.quantities import parse_size
from lossbook.store.folder import Store
from lossbook.store.formatting import size


def command(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete what no run has used for this long, such as 30d or 12h.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Delete the least recently used files until this much is left, such as 20GB."
        ),
    ] = None,
    per_token: Annotated[
        bool, typer.Option("--per-token", help="Delete per-token values too. Getting them back needs the model.")
    ] = False,
    weights: Annotated[
        bool,
        typer.Option(
            "--weights", help="Delete only quantized and converted models: all, unless you give an age or a size."
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be deleted, and delete nothing.")] = False,
    store: StoreFolder = None,
    json: Json = False,
) -> None:
    """Free disk space in the store.

    Scores, their lineage and registered calibration sets always stay. It is safe while other commands run.

    \b
    Example:
      lossbook gc --older-than 30d --dry-run
    """
    from lossbook.flows.pipelines import upkeep

    done = upkeep.collect(
        Store.find(store),
        older_than=older_than,
        max_size=max_size,
        per_token=per_token,
        weights=weights,
        dry_run=dry_run,
    )
    files, sizes = Counter(artifact.kind for artifact in done.taken), Counter[str]()
    for artifact in done.taken:
        sizes[artifact.kind] += artifact.size
    freed = sizes.total() + done.leftover_bytes
    if json:
        taken = [{"kind": kind, "files": files[kind], "bytes": total} for kind, total in sizes.most_common()]
        print(as_json({"dry_run": dry_run, "freed_bytes": freed, "kept_bytes": done.kept_bytes, "taken": taken}))
        return
    if files:
        rows = [(kind, f"{files[kind]:,}", size(total)) for kind, total in sizes.most_common()]
        print_table(["kind", "files", "size"], rows, right=["files", "size"])
    print(f"{'Would free' if dry_run else 'Freed'} {size(freed)}, leaving {size(done.kept_bytes)} of objects.")
    if older_than is None and max_size is None and not weights:
        complain(
            "Without --older-than, --max-size or --weights, gc removes only the leftovers of killed runs.",
            label="note",
        )
    elif max_size is not None and done.kept_bytes > parse_size(max_size):
        rest = "always stays, or is in use" if per_token else "always stays, or is per-token values (see --per-token)"
        rest = "is not weights, or is in use" if weights else rest
        complain(f"That is more than {max_size}: the rest {rest}.", label="note")
