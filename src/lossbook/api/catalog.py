"""`connect` and `sql`."""

import os
from typing import Any

import duckdb

from lossbook.api.display import Table
from lossbook.catalog import queries
from lossbook.flows.process_globals import restore_globals
from lossbook.store.folder import Store


@restore_globals()
def connect(store: str | os.PathLike[str] | None = None) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection to the catalog as it is now. It never blocks a run; connect again to see newer results."""
    return queries.connect_checked(Store.find(store))


@restore_globals()
def sql(query: str, store: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """The rows of one SELECT, as `lossbook sql` runs it. A notebook shows them as a table."""
    with queries.users_rows(Store.find(store), query) as (names, rows):
        return Table(dict(zip(names, row, strict=True)) for row in rows)
