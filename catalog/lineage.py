"""The lineage as trees that a person can read: a thousand shards are one line."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from lossbook.catalog.lookups import MIN_PREFIX
from lossbook.catalog.queries import Connection, connect, select
from lossbook.store.errors import InputError
from lossbook.store.folder import Store

# These are shown one by one, by name. All others are steps on the way.
NAMED_KINDS = {"score", "comparison", "model", "source", "tokenizer", "calibration", "token_file", "decoded"}
NAMED_KINDS |= {"tool", "code", "importance_file"}
NAMES = """
    SELECT digest, kind, coalesce(asked.name, artifacts.name) AS name
    FROM artifacts LEFT JOIN (
        SELECT digest, arg_max((body ->> 'model') || coalesce(' against ' || (body ->> 'reference'), '')
            || ' on ' || (body ->> 'dataset') || ', ' || (body ->> 'protocol'), run_at) AS name
        FROM internal.entries WHERE kind IN ('score', 'comparison') GROUP BY digest
    ) asked USING (digest)
"""


@dataclass
class Node:
    kind: str
    digests: list[str]
    name: str | None = None
    role: str | None = None  # what it was to the node above
    repeated: bool = False  # its branches are shown at an earlier place
    branches: list["Node"] = field(default_factory=list)


@dataclass(frozen=True)
class Lineage:
    made_from: Node
    made_into: Node


def lineage_of(store: Store, reference: str, digests: list[str]) -> Lineage:
    """`reference` is a score id, a digest or a name; `digests` are what it may be, if it is a path."""
    with connect(store) as connection:
        connection.execute(f"CREATE TEMP TABLE edges AS FROM lineage; CREATE TEMP TABLE known AS {NAMES}")
        root = _find(connection, reference, digests)
        upwards, downwards = (Node(root["kind"], [root["digest"]], root["name"]) for _ in range(2))
        _add_parents(connection, upwards, set())
        _add_children(connection, downwards, set())
    return Lineage(upwards, downwards)


def _find(connection: Connection, reference: str, digests: list[str]) -> dict[str, Any]:
    by_digest = "list_contains($2, digest) OR (length($1) >= $3 AND starts_with(digest, lower($1)))"
    newest = (
        "SELECT digest, max(run_at) AS run_at, list(body ->> 'name') AS names FROM internal.entries GROUP BY digest"
    )
    query = f"""
        SELECT DISTINCT digest, kind, name, run_at, {by_digest} AS exact
        FROM known LEFT JOIN ({newest}) USING (digest)
        WHERE exact OR list_contains(names, $1)
        ORDER BY exact DESC, kind IN ('tokenizer', 'calibration'), run_at DESC NULLS LAST
    """
    found = select(connection, query, [reference, [*digests, ""], MIN_PREFIX])
    if not found:
        raise InputError(
            f"The store knows nothing called {reference!r}. Give a score_id, a digest, a path, or a name from the "
            "views `models`, `perplexity` or `calibrations`."
        )
    if not digests and len(reference) < 12 and len({row["digest"][:12] for row in found if row["exact"]}) > 1:
        raise InputError(f"Several digests start with {reference}. Give more of it.")
    return found[0]


def _neighbours(connection: Connection, digests: list[str], own: str, other: str) -> list[dict[str, Any]]:
    query = f"""
        SELECT {other} AS digest, any_value(known.kind) AS kind, any_value(name) AS name, min(role) AS role
        FROM edges JOIN known ON known.digest = {other}
        WHERE {own} IN (SELECT unnest(?)) GROUP BY ALL ORDER BY role, kind, name, digest
    """
    return select(connection, query, [digests])


def _add_parents(connection: Connection, node: Node, shown: set[str]) -> None:
    node.repeated = shown.issuperset(node.digests)
    if node.repeated:
        return
    shown.update(node.digests)

    def group(row: dict[str, Any]) -> tuple[str, str, str]:
        return row["role"], row["kind"], row["digest"] if row["kind"] in NAMED_KINDS else ""

    for (role, kind, named), rows in itertools.groupby(_neighbours(connection, node.digests, "child", "parent"), group):
        found = list(rows)
        node.branches.append(Node(kind, [row["digest"] for row in found], found[0]["name"] if named else None, role))
    # Results first, so that the long chain through their steps is read before what it repeats.
    node.branches.sort(
        key=lambda branch: (branch.kind in NAMED_KINDS, branch.kind in ("windows", "shard", "vocabulary"))
    )
    for branch in node.branches:
        _add_parents(connection, branch, shown)


def _add_children(connection: Connection, node: Node, shown: set[str]) -> None:
    """Only named things are shown, however many steps lie between."""
    shown.update(node.digests)
    waiting = node.digests
    while waiting:
        found = [row for row in _neighbours(connection, waiting, "parent", "child") if row["digest"] not in shown]
        shown.update(row["digest"] for row in found)
        waiting = [row["digest"] for row in found if row["kind"] not in NAMED_KINDS]
        node.branches += [
            Node(row["kind"], [row["digest"]], row["name"]) for row in found if row["kind"] in NAMED_KINDS
        ]
    for branch in node.branches:
        _add_children(connection, branch, shown)
