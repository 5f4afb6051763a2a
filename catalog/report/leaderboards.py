"""Leaderboards: by perplexity within a setting, and by bits per byte across tokenizers."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.axes import Axis, drawable, for_table, linear
from lossbook.catalog.report.labels import Row, conditions
from lossbook.catalog.report.ranking import MAX_TABLES, common_conditions, cut, grouped, ranked

# `vocabulary` tells tokenizers apart by their tokens. `tokenizer_digest` also changes when one is merely saved again.
SCORES = """
    WITH vocabularies AS (
        SELECT e.score_id, min(i.digest) AS vocabulary
        FROM internal.entries e JOIN internal.inputs i USING (record_id)
        WHERE e.kind = 'score' AND i.role = 'vocabulary' GROUP BY ALL
    )
    SELECT s.*, v.vocabulary, m.size_bytes, m.quantization, s.nll_sum / s.tokens AS nll_mean,
        internal.margin(r.facts, nll_mean) AS margin, internal.is_stream(s.protocol) AS is_stream, f.file AS sums_file,
        score_id IN (SELECT score_id FROM internal.score_files WHERE kind = 'token_nll') AS is_per_token,
        entry_id IN (FROM internal.shown) AS is_shown
    FROM internal.score_rows s LEFT JOIN models m USING (model_digest) LEFT JOIN vocabularies v USING (score_id)
    LEFT JOIN (FROM internal.score_files WHERE kind = 'score') f USING (score_id)
    JOIN (SELECT entry_id, facts FROM internal.entries JOIN internal.records USING (record_id)) r USING (entry_id)
    WHERE s.is_current AND s.tokens > 0
    ORDER BY s.run_at DESC, s.model, s.entry_id
"""
PER_TOKENIZER = ("length", "stride", "tokenizer")  # options whose values follow the model unless they are given


@dataclass(frozen=True, kw_only=True)
class Board:
    dataset: str
    conditions: str
    setting: str | None  # None across tokenizers
    rows: list[Row]  # best first
    total: int  # rows before the cut
    axis: Axis
    caveats: tuple[str, ...] = ()


def current_scores(connection: Connection) -> list[Row]:
    """The rows of `perplexity` with their models' sizes, the one last asked for first. Also those not shown."""
    return select(connection, SCORES)


def by_setting(scores: list[Row]) -> list[Board]:
    """The latest settings come first, and among those the fullest, each beside the others on its dataset."""
    settings = grouped(scores, lambda row: row["setting"])
    latest = sorted(settings[:MAX_TABLES], key=len, reverse=True)
    datasets = [group[0]["dataset"] for group in latest]
    latest.sort(key=lambda group: datasets.index(group[0]["dataset"]))
    headings = Counter(_heading(group) for group in latest)
    ordered = latest + settings[MAX_TABLES:]
    return [_perplexity_board(group, has_twin=headings[_heading(group)] > 1) for group in ordered]


def across_tokenizers(scores: list[Row]) -> list[Board]:
    measured = (row for row in scores if row["bits_per_byte"] is not None)
    texts = grouped(measured, lambda row: (row["dataset_digest"], conditions(row, without=PER_TOKENIZER)))
    return [_byte_board(group) for text in sorted(texts, key=len, reverse=True) for group in _rivals(text)]


def _heading(scores: list[Row]) -> tuple[str, str]:
    return scores[0]["dataset"], conditions(scores[0])


def _perplexity_board(scores: list[Row], *, has_twin: bool) -> Board:
    ranking = ranked(scores, "nll_mean")  # which stays finite where perplexity overflows
    rows, first = cut(ranking), scores[0]
    caveats = []
    if has_twin:
        caveats.append("Not comparable with other tables under this heading: the tokenizer or the text differs.")
    if any(row["ci_low"] is None for row in rows):
        caveats.append("An interval needs at least two windows or documents.")
    if others := sorted({row["dataset"] for row in scores} - {first["dataset"]}):
        caveats.append(f"The same tokens were also scored as {', '.join(others[:3])}{'…' if others[3:] else '.'}")
    return Board(
        dataset=first["dataset"],
        conditions=common_conditions(scores),
        setting=first["setting"],
        rows=rows,
        total=len(ranking),
        axis=for_table(rows, "perplexity", "ci_low", "ci_high"),
        caveats=tuple(caveats),
    )


def _window(row: Row) -> tuple[int, int | None]:
    return row["length"], row["options"].get("stride")


def _rivals(scores: list[Row]) -> Iterator[list[Row]]:
    """Unlike windows are ranked together only if each tokenizer has just one, as when models take their defaults."""
    families = grouped(scores, lambda row: row["vocabulary"])
    one_each = all(len({_window(row) for row in family}) == 1 for family in families)
    for group in [scores] if one_each else grouped(scores, _window):
        if len({row["setting"] for row in group}) > 1:
            yield group


def _byte_board(scores: list[Row]) -> Board:
    ranking = [row | {"bytes": _bytes(row)} for row in ranked(scores, "bits_per_byte")]
    rows, first = cut(ranking), scores[0]
    same_window = len({_window(row) for row in scores}) == 1
    caveats = []
    if not same_window:
        caveats.append("The window lengths differ, and a longer window helps. Give --length to make them equal.")
    if max(row["bytes"] for row in rows) > 1.01 * min(row["bytes"] for row in rows):
        caveats.append(
            "The models did not score quite the same text: see the bytes. With --protocol rolling they score all of it."
        )
    return Board(
        dataset=first["dataset"],
        conditions=common_conditions(scores, without=("tokenizer",) if same_window else PER_TOKENIZER),
        setting=None,
        rows=rows,
        total=len(ranking),
        axis=linear(0, max(drawable(row["bits_per_byte"] for row in rows), default=1)),
        caveats=tuple(caveats),
    )


def _bytes(row: Row) -> int:
    return round(row["nll_sum"] / row["bits_per_byte"] / math.log(2)) if row["bits_per_byte"] else 0
