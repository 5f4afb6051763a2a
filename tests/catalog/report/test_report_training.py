"""Which results the report joins in a curve, and how it breaks their loss down."""

import math

import numpy as np
import pytest
from report_stores import WINDOW, Book, losses

from lossbook.catalog.queries import connect, select
from lossbook.catalog.report import breakdowns, leaderboards, training
from lossbook.catalog.report.page import write_report

METAS = [
    {"id": n, "kind": n % 2, "weight": n / 7, "same": "x", "about": {"source": [None, "code", "web", "web"][n % 4]}}
    for n in range(16)
]


@pytest.fixture
def book(tmp_path):
    return Book(tmp_path)


def cards(book):
    with connect(book.store) as connection:
        settings = training.settings(leaderboards.current_scores(connection))
        return [training.card(connection, curves) for curves in settings]


def train(book, steps=(0, 10), metas=METAS):
    rng = np.random.default_rng(steps)
    return [book.score(f"run/step-{step}", rng.exponential(3, 16 * WINDOW), metas=metas) for step in steps]


def test_a_curve_joins_only_results_that_differ_in_their_checkpoint(book):
    for step, how in enumerate([{}, {}, {"engine": "llama.cpp"}, {"dtype": "bfloat16"}, {"text": "v2"}, {"length": 9}]):
        book.score(f"run/checkpoint-{step}", losses(3 - step / 10), **how)
    book.score("other/checkpoint-6", losses(3))
    book.score("run/checkpoint-7", losses(3), dataset="copy")
    book.score("no step", losses(3))
    found = cards(book)
    steps = [sorted([row["step"] for row in curve.rows] for curve in card.chart.curves) for card in found]
    assert sorted(steps) == [[[0, 1], [2], [3], [6]], [[4]], [[5]], [[7]]]
    for card in found:
        assert "Score with --protocol documents" in card.notes[0]
        assert all(tick == int(tick) for tick in card.chart.x.ticks)
        for row in card.chart.curves[0].rows:
            assert row["nll_mean"] + row["margin"] == pytest.approx(math.log(row["ci_high"]))


def test_a_long_run_keeps_its_ends_and_its_best_and_a_spike_does_not_flatten_it(book, monkeypatch):
    monkeypatch.setattr(training, "MAX_ROWS", 11)
    for step in range(21):
        book.score(f"run/step-{step * 1000}", losses({0: 11, 7: 2.5}.get(step, 3)), warnings=["odd"] * (step == 9))
    ((curve,), x, y) = vars(cards(book)[0].chart).values()
    assert [row["step"] // 1000 for row in curve.rows] == sorted([*range(0, 21, 2), 7, 9]) and curve.total == 21
    assert y.low < 2.5 and 3 < y.high < 4 and x.ticks[20_000] == "20k"


def test_the_breakdown_is_that_of_perplexity_by_for_the_columns_with_few_values(book, monkeypatch):
    train(book)
    (card,) = cards(book)
    assert list(card.columns) == ["about.source", "kind"] and not card.notes
    drawn = {(row["value"], row["step"]): row for chart in card.columns["about.source"] for row in chart.curves[0].rows}
    with connect(book.store) as connection:
        expected = select(connection, "FROM perplexity_by('about.source')")
    assert len(drawn) == len(expected) == 6 and next(iter(drawn)) == ("web", 0)
    for row in expected:
        point = drawn[row["value"], row["step"]]
        ends = [math.exp(point["nll_mean"] + side * point["margin"]) for side in (-1, 1)]
        assert [*ends, point["share"]] == pytest.approx([row["ci_low"], row["ci_high"], row["documents"] / 16])
    monkeypatch.setattr(breakdowns, "select", None)  # an idle run reads no document again
    assert cards(book) == [card]


def test_what_a_breakdown_leaves_out_is_said(book, monkeypatch, tmp_path):
    monkeypatch.setattr(breakdowns, "MAX_VALUES", 2)
    train(book, [1], [{"about": {"source": "old"}}] * 16)
    assert "no column with a few values" in cards(book)[0].notes[0]
    *_, last = train(book, [2, 3, 4])
    book.sums[last["score_id"]].unlink()
    book.fail("run/step-5", "Its loss is NaN.")
    (card,) = cards(book)
    assert [[row["step"] for row in chart.curves[0].rows] for chart in card.columns["about.source"]] == [[2, 3]] * 2
    write_report(book.store, tmp_path / "report.html")
    section = (tmp_path / "report.html").read_text(encoding="utf-8").split('id="training"')[1].split("</section>")[0]
    for words in ("the 2 with the most tokens, of 3", "1 result on an earlier version", "1 result whose documents"):
        assert words in section
    assert ">failure 1<" in section.split("</summary>")[0] and "run/step-5: Its loss is NaN." in section


def test_a_file_that_cannot_be_read_costs_only_the_breakdown(book):
    for body in train(book, [5, 6]):
        book.sums[body["score_id"]].unlink()
        book.sums[body["score_id"]].write_bytes(b"not parquet")
    (card,) = cards(book)
    assert len(card.chart.curves[0].rows) == 2 and not card.columns and "lossbook verify" in card.notes[0]
