"""Checking the parquet objects that views read. DuckDB opens them itself, and would take a flipped bit for a value."""

import functools
import logging
import re
from collections.abc import Collection

import duckdb

from lossbook.catalog.schema import view_statements
from lossbook.store.damage import damage_note, set_aside
from lossbook.store.errors import LossbookError
from lossbook.store.folder import Store
from lossbook.store.verify import damaged_of_kind, is_absent

log = logging.getLogger("lossbook")


def kinds_read_by(query: str | None) -> set[str]:
    """The kinds of object behind the views and macros that the query names. With no query, behind any."""
    words = set(re.findall(r"\w+", query.lower())) if query else set()
    return {kind for name, kinds in _kinds_by_view().items() if query is None or name in words for kind in kinds}


def set_damaged_aside(store: Store, kinds: Collection[str]) -> None:
    if damaged := [file for kind in sorted(kinds) for file in damaged_of_kind(store, kind)]:
        try:
            set_aside(store, damaged)
        except OSError as error:
            raise LossbookError(
                f"{store.root / damaged[0]} is damaged, and cannot be set aside ({error.strerror}). "
                "Run `lossbook verify` where the store can be written to."
            ) from None
        log.warning(damage_note(store, damaged))


def warn_of_losses(store: Store, connection: duckdb.DuckDBPyConnection, kinds: Collection[str]) -> None:
    """Every time, until they are back, since a sum over the rows that are left looks like any other."""
    query = """
        SELECT DISTINCT o.file, coalesce(body ->> 'name', (body ->> 'model') || ' on ' || (body ->> 'dataset'))
        FROM internal.entries e JOIN internal.objects o USING (record_id)
        WHERE e.is_current AND list_contains(?, o.kind) ORDER BY ALL
    """
    rows = connection.execute(query, [sorted(kinds)]).fetchall() if kinds else []
    _warn_of(
        [name for file, name in rows if is_absent(store, file)],
        "damaged or deleted. Run the command that made them again.",
    )
    _warn_of(
        [name for file, name in rows if store.eviction(file) == "remote"],
        "left in the remote. Fetch the per-token values with `lossbook pull URL`, or `lossbook pull URL --only MODEL`.",
    )


def _warn_of(names: list[str], cause: str) -> None:
    if names:
        first, *more = dict.fromkeys(names)
        others = f" and {len(more):,} more" if more else ""
        log.warning(f"The rows of {first!r}{others} are left out, because their file was {cause}")


@functools.cache
def _kinds_by_view() -> dict[str, set[str]]:
    """A view can only use those that were created before it."""
    found: dict[str, set[str]] = {}
    for statement in view_statements():
        if created := re.search(r"CREATE (?:OR REPLACE )?(?:VIEW|MACRO) (?:\w+\.)?(\w+)", statement):
            code = re.sub(r"--.*|'[^'\n]*'", "", statement)
            used = (found.get(word, ()) for word in re.findall(r"\w+", code))
            found[created[1]] = set(re.findall(r"\$objects\((\w+)\)", code)).union(*used)
    return found
