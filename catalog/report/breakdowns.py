"""Loss by the values of a source column. It reads every document's sums, so each file's answer is remembered."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.labels import Row
from lossbook.catalog.report.ranking import grouped
from lossbook.catalog.schema import schema_digest
from lossbook.store.memo import recall, remember

MAX_VALUES = 12  # drawn
MAX_DISTINCT = 50  # in a column whose name does not suggest a domain
SAMPLED = 5000  # documents
DOMAIN = re.compile(r"domain|source|subset|set_name|categor|topic|lang|task", re.IGNORECASE)

# From all over the file, since a corpus is often sorted by its domain.
SAMPLE = "SELECT meta FROM document_nll WHERE score_id = ? AND tokens > 0 ORDER BY hash(document) LIMIT ?"
SUMS = """
    SELECT score_id, value, sum(u.tokens) / sum(sum(u.tokens)) OVER one AS share, count(*) OVER one AS total,
        unnest(internal.mean(u.tokens, u.nll_sum))
    FROM internal.units_by(?, ?) u WHERE u.tokens > 0 GROUP BY score_id, value WINDOW one AS (PARTITION BY score_id)
    QUALIFY row_number() OVER (PARTITION BY score_id ORDER BY sum(u.tokens) DESC, value) <= ?
"""


def columns(connection: Connection, scores: list[Row]) -> list[str] | None:
    """Those with few values, the likeliest domain first. The scores are of one source. None if their sums are gone."""
    for row in scores:
        subject = ["columns for a breakdown", SAMPLE, row["sums_file"]]
        if (known := recall(subject)) is not None:
            return list(known)
        if sample := select(connection, SAMPLE, [row["score_id"], SAMPLED]):
            remember(subject, found := _fit([dict(_leaves(one["meta"] or {})) for one in sample]))
            return found
    return None


def by_value(connection: Connection, scores: list[Row], column: str) -> dict[str, list[Row]]:
    """For each score_id, its MAX_VALUES values with the most tokens. One whose sums are gone is left out."""
    subjects = {row["score_id"]: [SUMS, schema_digest(), MAX_VALUES, row["sums_file"], column] for row in scores}
    found = {score_id: sums for score_id, subject in subjects.items() if (sums := recall(subject))}
    if missing := sorted(subjects.keys() - found.keys()):
        for sums in grouped(select(connection, SUMS, [missing, column, MAX_VALUES]), lambda row: row["score_id"]):
            found[sums[0]["score_id"]] = sums
            remember(subjects[sums[0]["score_id"]], sums)
    return found


def _leaves(meta: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in meta.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _fit(documents: list[dict[str, Any]]) -> list[str]:
    labels = defaultdict(list)
    for document in documents:
        for name, value in document.items():
            if isinstance(value, str | int):
                labels[name].append(value)
    counts = {name: len(set(values)) + (len(values) < len(documents)) for name, values in labels.items()}
    half = len(documents) / 2  # with more values than that, it names documents and not groups
    fit = [
        name
        for name, count in counts.items()
        if 1 < count <= (max(half, MAX_VALUES) if DOMAIN.search(name) else min(half, MAX_DISTINCT))
    ]
    return sorted(fit, key=lambda name: (counts[name] > MAX_DISTINCT, not DOMAIN.search(name), name != "domain", name))
