"""Which entries a report is about. Its queries read them from the view `internal.shown`."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.store.remote.selection import named

OF_RUN = "SELECT entry_id FROM internal.runs JOIN internal.lists USING (list_id) WHERE run_id = ?"
# A failure has no record, but can be asked for as a result is.
CANDIDATES = """
    SELECT entry_id, kind, digest, if(kind = 'failure', slot, record_id) AS record_id, body FROM internal.entries
    WHERE is_current AND kind NOT IN ('gate', 'metric')
"""
# As in `push`, a result brings what it rests on: a sweep its models, and a comparison its reference's score.
RELATED = """
    WITH asked AS (FROM internal.entries WHERE entry_id IN (FROM internal.shown)),
    compared AS (
        FROM asked UNION ALL FROM internal.entries WHERE kind IN ('score', 'comparison') AND (
            (body ->> 'model_digest') IN (SELECT digest FROM asked WHERE kind = 'registration')
            OR score_id IN (SELECT unnest(body ->> '$.builds[*].score_id') FROM asked)
        )
    ), results AS (
        FROM compared UNION ALL
        FROM internal.entries WHERE kind = 'score' AND score_id IN (SELECT reference_score_id FROM compared)
    )
    SELECT entry_id FROM results UNION SELECT entry_id FROM internal.entries
    WHERE (kind IN ('gate', 'metric') AND (body ->> 'result') IN (SELECT slot FROM results))
        OR (kind = 'calibration' AND digest IN (SELECT body ->> 'calibration_digest' FROM asked))
"""
# With the rows' earlier results, their models' registrations, and what a name that now fails had before.
WIDENED = """
    WITH asked AS (FROM internal.entries WHERE entry_id IN (FROM internal.shown))
    SELECT entry_id FROM internal.entries
    WHERE row_id IN (SELECT row_id FROM asked) OR (slot, digest) IN (SELECT (slot, digest) FROM asked)
        OR (kind = 'registration' AND digest IN (SELECT body ->> 'model_digest' FROM asked))
        OR (kind IN ('score', 'comparison') AND origin IN (
            SELECT origin FROM asked WHERE kind = 'failure' AND origin NOT IN ('', 'memory')
        ))
"""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The whole store, unless it has the run of a project or some references."""

    run_id: str | None = None
    excluded: Collection[str] = ()  # the origins of checkpoints that the project's curves leave out
    only: Sequence[str] = ()


def choose(connection: Connection, selection: Selection) -> None:
    def show(rows: list[dict[str, int]]) -> None:
        ids = json.dumps([row["entry_id"] for row in rows])
        connection.execute(f"SET VARIABLE shown = '{ids}'::BIGINT[]")

    if selection.run_id:
        show(select(connection, OF_RUN, [selection.run_id]))
    elif selection.only:
        entries = select(connection, CANDIDATES)
        show([entry for reference in selection.only for entry in named(reference, entries)])
        show(select(connection, RELATED))
    else:
        return
    show(select(connection, WIDENED))
