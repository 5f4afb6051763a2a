"""Sweeps: a table for each scheme, in which the recipes show every seed."""

from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.axes import Axis, fitted
from lossbook.catalog.report.labels import Row, engine
from lossbook.catalog.report.ranking import grouped

SWEEPS = """
    SELECT *, concat_ws(' ', base, scheme, recipe, 'seed ') AS kin FROM sweeps SEMI JOIN (
        FROM internal.sweep_rows WHERE entry_id IN (FROM internal.shown)
    ) USING (base, tool, scheme, recipe, dataset, builds)
    ORDER BY base, tool, dataset, setting, engine, kl_mean, scheme, recipe
"""
SHARED = ("base", "tool", "quantizer_options", "dataset", "setting", "reference_score_id")


@dataclass(frozen=True)
class Scheme:
    rows: list[Row]  # its recipes, the least KL first
    axis: Axis


def sweeps(connection: Connection) -> list[list[Scheme]]:
    groups = grouped(select(connection, SWEEPS), lambda row: (engine(row), *(str(row[name]) for name in SHARED)))
    return [[_scheme(rows) for rows in grouped(group, lambda row: row["scheme"])] for group in groups]


def _scheme(rows: list[Row]) -> Scheme:
    bounds = (row[end] or None for row in rows for end in ("kl_low", "kl_high"))
    return Scheme(rows, fitted((build["kl"] for row in rows for build in row["builds"]), bounds))
