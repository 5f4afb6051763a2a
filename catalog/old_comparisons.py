"""The sums behind the intervals of KL and agreement, for comparisons whose records are older than those intervals."""

import glob
import json
from typing import Any

import duckdb

from lossbook.catalog.schema import quoted
from lossbook.store.folder import Store
from lossbook.store.memo import recall, remember

LACKING = """
    SELECT record_id, file FROM internal.objects JOIN internal.records USING (record_id)
    WHERE objects.kind = 'token_kl' AND step = 'summarize_comparison' AND NOT json_exists(facts, 'kl_vv')
"""
MOMENTS = """
    SELECT {'kl_nv': sum(n * kl), 'kl_vv': sum(kl * kl), 'same_top_nv': sum(n * top), 'same_top_vv': sum(top * top)}
    FROM (
        SELECT count(*) AS n, sum(kl::DOUBLE) AS kl, sum(same_top::DOUBLE) AS top
        FROM read_parquet(FILE, hive_partitioning = false) GROUP BY coalesce(document, window_index)
    )
"""


def add_kl_moments(connection: duckdb.DuckDBPyConnection, store: Store) -> None:
    """Each table of tokens is read once, so that no query and no later publish has to."""
    lacking = connection.execute(LACKING).fetchall()
    if found := {record: moments for record, file in lacking if (moments := _moments(connection, store, file))}:
        connection.execute(
            "UPDATE internal.records SET facts = json_merge_patch(facts, found.value) "
            "FROM json_each(?) found WHERE record_id = found.key",
            [json.dumps(found)],
        )


def _moments(connection: duckdb.DuckDBPyConnection, store: Store, file: str) -> Any:
    if not (store.root / file).exists():  # not even from the memo, or two machines would give two answers
        return None
    subject = ["kl moments", file]  # which is named after its bytes
    if (moments := recall(subject)) is None and not store.is_damaged(file):
        ((moments,),) = connection.execute(
            MOMENTS.replace("FILE", quoted(glob.escape(str(store.root / file))))
        ).fetchall()
        remember(subject, moments)
    return moments
