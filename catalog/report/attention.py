"""What needs somebody: models that failed or are out of date, and warnings of models, sets and token files."""

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.labels import Row

# New weights under a name answer for the old ones, which stay out of date in the view `models`.
TROUBLES = """
    WITH registered AS (
        SELECT entry_id, model, out_of_date, warnings, run_at FROM internal.registration_rows WHERE is_current
        QUALIFY run_at = max(run_at) OVER (PARTITION BY model)
    )
    SELECT DISTINCT model, state, cause, run_at FROM (
        SELECT unnest(entry_ids) AS entry_id, model, if(reason IS NULL, 'failed', 'accepted') AS state, cause, run_at
        FROM internal.failure_rows WHERE NOT is_outgrown
        UNION ALL SELECT entry_id, model, 'out of date', out_of_date, run_at
        FROM registered WHERE out_of_date IS NOT NULL
        UNION ALL SELECT entry_id, model, 'warning', unnest(warnings), run_at FROM registered
        UNION ALL SELECT entry_id, 'calibration set ' || name, 'warning', unnest(warnings), run_at
        FROM internal.calibration_rows WHERE is_current
        UNION ALL SELECT entry_id, 'token file ' || file, 'warning', unnest(warnings), run_at
        FROM internal.token_file_rows WHERE is_current
    )
    WHERE entry_id IN (FROM internal.shown)
    ORDER BY state, run_at DESC, model, cause
"""
UNSCORED = ("failed", "accepted")  # the states that the section on gates tells of


def troubles(connection: Connection) -> list[Row]:
    return select(connection, TROUBLES)
