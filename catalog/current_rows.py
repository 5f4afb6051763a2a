"""Deciding which entries are current, what they are called, and what must be said about them."""

import itertools
import json
from collections.abc import Iterable

import duckdb

from lossbook.catalog.experiments import name_experiments
from lossbook.catalog.places import Occurrence, Place, names_of, places_of
from lossbook.catalog.schema import script


def settle(connection: duckdb.DuckDBPyConnection) -> None:
    """Most names have only ever had one place or one content. Only the others come through Python."""
    rows = connection.execute(script("contested.sql")).fetchall()
    contests: list[tuple[str, list[Place]]] = [
        (namespace, places_of([Occurrence(*row[1:]) for row in group]))
        for (namespace, _), group in itertools.groupby(rows, lambda row: (row[0], row[2]))
    ]
    everywhere = [place for _, places in contests for place in places]
    _table(connection, "places", ((one.key, str(number)) for number, place in enumerate(everywhere) for one in place))
    connection.execute(script("trainings.sql"))
    current = {key for (key,) in connection.execute(script("current.sql")).fetchall()}
    names: list[tuple[int, str]] = []
    if split := [(namespace, places) for namespace, places in contests if len(places) > 1]:
        query = "SELECT namespace, list(DISTINCT name) FROM internal.mentions GROUP BY namespace"
        taken = {namespace: set(used) for namespace, used in connection.execute(query).fetchall()}
        for namespace, places in split:
            chosen = names_of(places, current, taken[namespace])
            taken[namespace].update(chosen)
            names += [(one.key, name) for place, name in zip(places, chosen, strict=True) for one in place]
    _table(connection, "names", names)
    connection.execute(script("names.sql"))
    name_experiments(connection)
    connection.execute(script("warnings.sql"))


def _table(connection: duckdb.DuckDBPyConnection, name: str, rows: Iterable[tuple[int, str]]) -> None:
    connection.execute(
        f"CREATE TEMP TABLE {name} AS SELECT pair[1]::UBIGINT AS occurrence, pair[2] AS value "
        """FROM (SELECT unnest(from_json(?, '[["VARCHAR"]]')) AS pair)""",
        [json.dumps(list(rows))],
    )
