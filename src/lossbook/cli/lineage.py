"""The command `lineage`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from lossbook.cli.options import Json, StoreFolder
from lossbook.cli.output import as_json
from lossbook.store.formatting import visible

if TYPE_CHECKING:
    from lossbook.catalog.lineage import Node

SHOWN_ROLES = ("base", "calibration", "reference", "reference_score")


def command(
    reference: Annotated[str, typer.Argument(metavar="REF", help="A score_id, a digest, a name or a path.")],
    store: StoreFolder = None,
    json: Json = False,
) -> None:
    """Show where a model, file or score came from.

    It also shows what was made from it.

    \b
    Example:
      lossbook lineage fb45e01abebf
    """
    from lossbook.flows.pipelines.lineage import lineage_for

    found = lineage_for(reference, store)
    if json:
        print(as_json(asdict(found)))
        return
    print(_label(found.made_from))
    for heading, root in (("Made from", found.made_from), ("Made into", found.made_into)):
        print(f"\n{heading}:", *(list(_lines(root, "")) or ["nothing that this store knows of"]), sep="\n")


def _lines(node: "Node", indent: str) -> Iterator[str]:
    for branch in node.branches:
        last = branch is node.branches[-1]
        yield f"{indent}{'└─' if last else '├─'} {_label(branch)}"
        yield from _lines(branch, indent + ("   " if last else "│  "))


def _label(node: "Node") -> str:
    which = node.digests[0][:12] if len(node.digests) == 1 else f"×{len(node.digests):,}"
    role = f"({node.role.replace('_', ' ')})" if node.role in SHOWN_ROLES and node.role != node.kind else None
    words = (node.kind, which, node.name, role, "(as above)" if node.repeated and not node.name else None)
    return visible("  ".join(word for word in words if word))
