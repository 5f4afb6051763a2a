"""What needs somebody: models that failed or are out of date, and warnings of models, sets and token files."""

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.labels import Row

# New weights under a name answer for the old ones, which stay out of date in the view `models`.
MODELS = """
    WITH registered AS (
        SELECT model, out_of_date, warnings, run_at FROM internal.registration_rows WHERE is_current
        QUALIFY run_at = max(run_at) OVER (PARTITION BY model)
    )
    FROM (
        SELECT model, 'failed' AS state, cause, run_at FROM failures
        UNION ALL SELECT model, 'out of date', out_of_date, run_at FROM registered WHERE out_of_date IS NOT NULL
        UNION ALL SELECT model, 'warning', unnest(warnings), run_at FROM registered
        UNION ALL SELECT 'calibration set ' || name, 'warning', unnest(warnings), run_at
        FROM internal.calibration_rows WHERE is_current
        UNION ALL SELECT 'token file ' || file, 'warning', unnest(warnings), run_at
        FROM internal.token_file_rows WHERE is_current
    )
    ORDER BY state, run_at DESC, model, cause
"""


def models(connection: Connection) -> list[Row]:
    return select(connection, MODELS)
