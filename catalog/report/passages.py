"""The worst passages of a few results. This is the only part of the report that reads per-token files."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import duckdb

from lossbook.catalog.queries import Connection, decoded_rows
from lossbook.catalog.report.comparisons import Panel
from lossbook.catalog.report.labels import Row
from lossbook.catalog.report.leaderboards import Board
from lossbook.catalog.report.spans import Span, Token, spans

MAX_EXHIBITS = 6  # of loss, and again of KL
MAX_TRIES = 5  # models of one table, in search of one whose per-token values `gc` has left
MAX_TOKENS = 2_000_000  # searched in one result
PASSAGES = 3
PASSAGE_TOKENS = 48
MARGIN = 3  # the further tokens that a character at a passage's edge may need
LOSS_STEPS = (1.0, 2.0, 4.0, 7.0, 10.0)  # the same everywhere, so that a shade of loss always means the same

# Each filters on the result's ids, so DuckDB opens that result's file and no other.
SOURCES = {
    "loss": "SELECT *, nll AS value FROM token_nll WHERE score_id = $score_id",
    "KL": "SELECT *, kl AS value FROM token_kl WHERE score_id = $score_id AND reference_score_id = $reference_score_id",
}
# By sum, not mean: otherwise the worst passages would all be documents of one or two tokens.
WORST = """
    WITH stretches AS (
        SELECT window_index, any_value(document) AS document, min(position) AS first, max(position) AS last,
            sum(value) AS total, count(*) AS tokens
        FROM ({source}) WHERE window_index < $windows GROUP BY window_index, position // $size
    )
    SELECT *, (SELECT sum(tokens) FROM stretches) AS searched FROM stretches
    QUALIFY row_number() OVER (PARTITION BY window_index ORDER BY total DESC, first) = 1
    ORDER BY total DESC, window_index LIMIT $passages
"""
TOKENS = """
    SELECT position, coalesce(token, '') AS text, value FROM ({source})
    WHERE window_index = $window AND position BETWEEN $first AND $last ORDER BY position
"""


@dataclass(frozen=True)
class Passage:
    place: Row  # a row of WORST
    spans: list[Span]


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """One result's worst passages, or the reason why it has none."""

    measure: str  # a key of SOURCES
    row: Row
    passages: tuple[Passage, ...] = ()
    steps: tuple[float, ...] = LOSS_STEPS  # the values at which the shade deepens
    damaged: bool = False
    instead_of: str | None = None  # the model that would be shown if it had per-token values

    def shade(self, value: float) -> int:
        return bisect.bisect_right(self.steps, value)


def exhibits(connection: Connection, boards: list[Board], panels: list[Panel]) -> Iterator[Exhibit]:
    """Where the model furthest from each reference strays most, and what each setting's best model finds hardest."""
    furthest = [sorted(panel.rows, key=lambda row: -row["kl_mean"]) for panel in panels]
    differing = [[row for row in rows if row["verdict"] != "identical"] for rows in furthest]
    for rows in [rows for rows in differing if rows][:MAX_EXHIBITS]:
        yield _first_with_tokens(connection, "KL", rows)
    for board in boards[:MAX_EXHIBITS]:
        yield _first_with_tokens(connection, "loss", board.rows)


def _first_with_tokens(connection: Connection, measure: str, rows: list[Row]) -> Exhibit:
    # Asked about a score that never had a file, the view would open other scores' files.
    candidates = [row for row in rows if measure == "KL" or row["is_per_token"]]
    for row in candidates[:MAX_TRIES]:
        try:
            found = tuple(_passages(connection, SOURCES[measure], row))
        except duckdb.Error:  # the rest of the report stands without this file
            return Exhibit(measure=measure, row=row, damaged=True)
        if found:
            wanted = None if row is rows[0] else rows[0]["model"]
            exhibit = Exhibit(measure=measure, row=row, passages=found, instead_of=wanted)
            return replace(exhibit, steps=_kl_steps(found)) if measure == "KL" else exhibit
    return Exhibit(measure=measure, row=rows[0])


def _passages(connection: Connection, source: str, row: Row) -> Iterator[Passage]:
    ids = {name: row[name] for name in ("score_id", "reference_score_id") if name in row}

    def ask(query: str, **values: int) -> list[Row]:
        cursor = connection.execute(query.format(source=source), ids | values)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, found, strict=True)) for found in decoded_rows(cursor)]

    (counted,) = ask("SELECT max(window_index) + 1 AS windows FROM ({source})")
    if counted["windows"] is None:
        return
    windows = math.ceil(counted["windows"] * min(1, MAX_TOKENS / row["tokens"]))
    for place in ask(WORST, windows=windows, size=PASSAGE_TOKENS, passages=PASSAGES):
        first, last = place["first"], place["last"]
        tokens = ask(TOKENS, window=place["window_index"], first=first - MARGIN, last=last + MARGIN)
        joined = spans(Token(**token) for token in tokens)
        yield Passage(place, [span for span in joined if any(first <= one.position <= last for one in span.tokens)])


def _kl_steps(passages: tuple[Passage, ...]) -> tuple[float, ...]:
    """KL differs by decades between an 8-bit and a 2-bit model, so its shades follow the values at hand."""
    largest = max(span.value for passage in passages for span in passage.spans)
    ladder = [float(f"{factor}e{power}") for power in range(-10, 2) for factor in (1, 3)]
    end = max(len(LOSS_STEPS), bisect.bisect_right(ladder, largest))
    return tuple(ladder[end - len(LOSS_STEPS) : end])
