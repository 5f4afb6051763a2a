"""Files that were made for a size: the verdict against the stock mixes, and the chosen type of each tensor by layer."""

import re
from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.labels import Row
from lossbook.catalog.report.ranking import grouped

ALLOCATIONS = """
    FROM internal.allocation_rows WHERE is_current AND entry_id IN (FROM internal.shown)
    ORDER BY model, entry_id, dataset, size_bytes, scheme
"""
TENSORS = """
    FROM tensor_types WHERE model_digest = ? AND (predicted_kl IS NOT NULL OR type <> 'F32') ORDER BY tensor
"""
NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?")
SHADES = {"1": 0, "2": 1, "3": 2, "4": 3, "5": 4}  # by a type's bits. Wider ones are darkest.


@dataclass(frozen=True)
class Allocation:
    chosen: Row
    rivals: list[Row]  # each stock mix on each source
    parts: list[str]  # of a layer
    layers: dict[int, dict[str, Row]]  # the tensors, each with its `shade`
    others: dict[str, Row]


def allocations(connection: Connection) -> list[Allocation]:
    return [
        _allocation(connection, rows) for rows in grouped(select(connection, ALLOCATIONS), lambda row: row["entry_id"])
    ]


def _allocation(connection: Connection, rows: list[Row]) -> Allocation:
    chosen = next(row for row in rows if row["verdict"] is None)
    layers: dict[int, dict[str, Row]] = {}
    others: dict[str, Row] = {}
    for tensor in select(connection, TENSORS, [chosen["model_digest"]]):
        name, bits = NAME.fullmatch(tensor["tensor"]), re.search(r"\d+", tensor["type"])
        assert name and bits
        place = layers.setdefault(int(name[1]), {}) if name[1] else others
        place[name[2]] = tensor | {"shade": SHADES.get(bits[0], len(SHADES))}
    parts = sorted({part for layer in layers.values() for part in layer})
    return Allocation(chosen, [row for row in rows if row["verdict"]], parts, dict(sorted(layers.items())), others)
