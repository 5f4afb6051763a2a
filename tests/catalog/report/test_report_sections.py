"""What the report ranks together, and how it bounds its work."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from report_stores import Book, losses
from typer.testing import CliRunner

from lossbook.catalog.queries import connect
from lossbook.catalog.report import comparisons, history, labels, leaderboards, passages, ranking, sizes
from lossbook.catalog.report.page import write_report
from lossbook.cli.report import command as report
from lossbook.store.errors import InputError
from lossbook.store.folder import Store


@pytest.fixture
def book(tmp_path):
    return Book(tmp_path)


def page_of(book):
    out = book.store.root.parent / "report.html"
    write_report(book.store, out)
    return out.read_text(encoding="utf-8")


def scores_of(book):
    with connect(book.store) as connection:
        return leaderboards.current_scores(connection)


def names(board):
    return [row["model"] for row in board.rows]


def test_unlike_settings_are_ranked_apart_and_tokenizers_meet_in_bits_per_byte(book):
    book.score("worse", losses(4))
    book.score("better", losses(3))
    book.score("better", losses(2), length=200)
    book.score("foreign", losses(3.5), vocabulary="unigram")
    book.score("elsewhere", losses(1), vocabulary="unigram", text="other", dataset="code")
    scores = scores_of(book)
    boards = leaderboards.by_setting(scores)
    assert sorted(map(names, boards)) == [["better"], ["better", "worse"], ["elsewhere"], ["foreign"]]
    assert names(boards[0]) == ["better", "worse"] and "Not comparable" in boards[0].caveats[0]
    (by_bytes,) = leaderboards.across_tokenizers(scores)
    assert names(by_bytes) == ["better", "foreign", "worse"]
    assert by_bytes.rows[0]["bits_per_byte"] == pytest.approx(3 / 4 / math.log(2))
    assert by_bytes.axis.low == 0 and not by_bytes.caveats


def test_tokenizers_at_their_own_lengths_and_on_other_bytes_are_ranked_with_caveats(book):
    book.score("short", losses(3))
    book.score("long", losses(2, windows=9), vocabulary="unigram", length=200)
    (board,) = leaderboards.across_tokenizers(scores_of(book))
    assert [(row["model"], row["bytes"]) for row in board.rows] == [("long", 3600), ("short", 3200)]
    assert "lengths differ" in board.caveats[0] and "same text" in board.caveats[1]


def test_a_row_that_its_name_does_not_identify_is_tagged(book):
    book.score("model", losses(3), dataset="copy of wiki")
    book.score("model", losses(3))
    book.score("model", losses(3), dtype="bfloat16")
    book.compare("base", losses(2), "tuned", losses(2.5), losses(0.2))
    book.score("tuned", losses(2.1))
    (board,) = leaderboards.by_setting(scores_of(book))
    twins = [(row["rank"], row["tags"]) for row in board.rows if row["model"] == "model"]
    assert sorted(twins) == [(3, ["bfloat16"]), (3, ["float32"])]
    with connect(book.store) as connection:
        (panel,) = comparisons.panels(connection)
    assert panel.rows[0]["tags"] == ["earlier result"]


def test_each_engine_has_its_own_front_of_kl_against_size(book, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_ROWS", 5)  # the smallest model is the furthest, and last in the comparisons
    models = {"large": (0.01, 9e9), "bloated": (0.3, 5e9), "small": (0.9, 4e8), "twin": (0.95, 4e8), "copy": (0, 2e10)}
    for name, (kl, size) in models.items():
        book.compare("base", losses(2), name, losses(2.1), losses(kl, spread=kl / 5), size=int(size))
    book.compare("base", losses(2), "bloated", losses(2.1), losses(0.4), size=5 * 10**9, engine="llama.cpp")
    book.compare("other base", losses(2.2), "large", losses(2.1), losses(0.001, spread=0), size=9 * 10**9)
    with connect(book.store) as connection:
        (plot,) = sizes.scatters(comparisons.panels(connection))
    fronts = [[(row["model"], row["engine"]) for row in front] for front in plot.fronts]
    ours = [(name, "transformers") for name in ("small", "bloated", "large", "copy")]
    assert fronts == [ours, [("bloated", "llama.cpp")]]
    assert plot.x.log and plot.x.low <= 4e8 and plot.x.high >= 2e10
    assert plot.y.log and plot.y.low <= plot.rows[2]["kl_low"] < 0.01 < plot.rows[2]["kl_high"]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1))
def test_the_front_is_what_nothing_beats(points):
    marked = sizes._marked([{"size_bytes": size, "kl_mean": kl} for size, kl in sorted(points)])
    beaten = [any(a <= size and b <= kl and (a, b) != (size, kl) for a, b in points) for size, kl in sorted(points)]
    assert [not row["unbeaten"] for row in marked] == beaten


def test_checkpoints_against_their_predecessors_share_a_table(book):
    for step in (1, 2, 3):
        book.compare(f"run/step-{step - 1}", losses(5 - step), f"run/step-{step}", losses(4 - step), losses(0.2))
    with connect(book.store) as connection:
        (panel,) = comparisons.panels(connection)
    assert [(row["step"], row["reference"]) for row in panel.rows] == [(n, f"run/step-{n - 1}") for n in (3, 2, 1)]
    assert "against <bdi>run/step-2</bdi>" in page_of(book)


def test_a_sweep_shows_each_seed_and_a_verdict_only_among_rivals(book):
    book.score("base", losses(2))
    book.sweep("base", "Q4", {"text": ("best", [0.0101, 0.0123]), "none": ("worse", [0.05])})
    book.sweep("base", "Q8", {"text": ("no clear difference", [0.0004])})
    book.fail("base Q4 text seed 2", "It is NaN.")
    section = page_of(book).split('id="sweeps"')[1].split("</section>")[0]
    assert re.findall(r"seed (\d): ([\d.]+)<", section) == [("0", "0.000400"), ("0", "0.0101"), ("1", "0.0123")]
    assert re.findall(r'class="outcome"><span.*?>(.*?)<', section) == ["nothing to rank", "best", "worse"]
    assert [">failure 1<" in row for row in re.findall(r'scope="row".*', section)] == [False, True, False]
    assert section.count('class="seed"') == 2 and "<bdi>base Q4 text seed 2: It is NaN.</bdi>" in section


def test_history_skips_repeats_and_breaks_its_line_where_the_text_changed(book):
    for mean, text in ((4, "old"), (3, "old"), (3, "old"), (2, "new")):
        book.score("latest", losses(mean), text=text)
    book.score("steady", losses(3))
    with connect(book.store) as connection:
        (trend,) = history.trends(connection)
    assert [math.log(row["perplexity"]) for row in trend.rows] == pytest.approx([4, 3, 2])
    page = page_of(book)
    assert page.count('class="path"') == 1 and "on other tokens" in page


def test_only_the_first_tokens_of_a_huge_score_are_searched_and_the_page_stays_small(book, monkeypatch):
    monkeypatch.setattr(passages, "MAX_TOKENS", 100_000)
    nll = np.ones(400_000)
    nll[48_000:48_048], nll[300_000:300_048] = 9, 20
    book.score("model", nll, per_token=True)
    page = page_of(book)
    assert "The first 100,000 of 400,000 tokens were searched" in page
    assert "positions 48000 to 48047 · mean loss 9.00" in page
    assert page.count("> hard<") == 48 and len(page) < 50_000


def test_passages_open_one_file_and_survive_its_absence_or_damage(book, monkeypatch):
    monkeypatch.setattr("lossbook.catalog.objects.set_damaged_aside", lambda *_: None)  # as if it came after the check

    def ruin(file):
        file.unlink()
        file.write_bytes(b"not parquet")

    book.score("sums only", losses(1))
    second, third = (book.score(name, losses(mean), per_token=True)["score_id"] for name, mean in (("b", 2), ("c", 3)))
    ruin(book.files[third])
    page = page_of(book)
    assert f'data-score="{second}"' in page and page.count('class="passage"') == 3
    assert "stands in for <bdi>sums only</bdi>" in page
    book.files[second].unlink()
    assert "could not be read" in page_of(book)
    book.files[third].unlink()
    page = page_of(book)
    assert "No per-token values are kept" in page and f"{math.e:.4f}" in page


def test_what_is_past_a_bound_is_counted_on_the_page(book, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_ROWS", 2)
    monkeypatch.setattr("lossbook.catalog.report.page.MAX_TABLES", 1)
    book.score("elsewhere", losses(3), text="other", dataset="code")
    for mean in (2, 3, 4):
        book.score(f"model {mean}", losses(mean))
    page = page_of(book)
    assert "has 2 of 3 rows" in page and "latest 1 of 2 settings" in page
    assert len(re.findall("data-setting", page)) == 1
    assert page == page_of(book)


def test_a_failed_report_leaves_the_old_one(book, monkeypatch):
    old = page_of(book)
    assert "no scores yet" in old
    book.score("model", losses(3))
    monkeypatch.setattr("pathlib.Path.write_bytes", _then_fail_on_html(type(book.store.root).write_bytes))
    with pytest.raises(OSError, match="full"):
        page_of(book)
    assert [path.read_text(encoding="utf-8") for path in book.store.root.parent.glob("*.html")] == [old]


def _then_fail_on_html(write):
    def failing(path, content):
        write(path, content)
        if path.suffix == ".html":
            raise OSError("The disk is full")

    return failing


def test_the_command_writes_its_file_and_refuses_a_wrong_name_or_a_missing_store(book, tmp_path):
    app = typer.Typer()
    app.command()(report)

    def run(out, store=book.store.root):
        return CliRunner().invoke(app, ["--out", str(tmp_path / out), "--store", str(store)]).exception

    assert run("new/report.html") is None and (tmp_path / "new/report.html").is_file()
    for error, remedy in ((run("notes.txt"), ".html"), (run("x.html", tmp_path / "nowhere"), "lossbook eval")):
        assert isinstance(error, InputError) and remedy in str(error)


def test_a_warning_is_marked_on_its_rows_and_written_out_once_as_text(book):
    for model, warnings in {"a": ["<b>cut</b>"], "b": [], "c": ["dropped", "<b>cut</b>"]}.items():
        book.score(model, losses(ord(model) / 30), warnings=warnings)
    page = page_of(book)
    cells = re.findall(r'<th scope="row".*?</th>', page, re.DOTALL)
    assert [re.findall(r">warning (\d)<", cell) for cell in cells] == [["1"], [], ["2", "1"]]
    assert re.findall(r"warning (\d)</span> <bdi>(.*?)<", page) == [("1", "&lt;b&gt;cut&lt;/b&gt;"), ("2", "dropped")]


@pytest.mark.parametrize(("kind", "title"), [("calibration", "calibration set"), ("token_file", "token file")])
def test_the_warning_of_a_set_or_a_token_file_has_a_row(book, kind, title):
    book._run(kind, "mix", {"name": "mix", "warnings": ["<b>short</b>"]}, {}, [], "bpe")
    assert re.search(rf"(?s)<bdi>{title} mix</bdi>.*&lt;b&gt;short", page_of(book))


def test_a_warning_that_names_each_model_counts_as_one_and_a_rare_one_outlives_the_cut(book, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_ROWS", 2)
    for index in range(5):
        book.score(f"m{index}", losses(2 + index), warnings=[f"m{index}: no BOS.", *["rare"] * (index == 3)])
    book.fail("m1", "It is cut short.")
    page = page_of(book)
    cells = re.findall(r'<th scope="row" class="model" title.*?</th>', page, re.DOTALL)
    marks = [re.findall(r">(m\d|warning \d|failure \d)<", cell) for cell in cells]
    assert marks == [["m0", "warning 2"], ["m1", "failure 1", "warning 2"], ["m3", "warning 2", "warning 3"]]
    assert re.findall(r'class="remark">.*?<bdi>(.*?)<', page) == [
        *("m1: It is cut short. Its figures here may be from before.", "m0: no BOS.", "rare"),
    ]


def test_every_table_names_its_engine_or_tags_each_row_with_its_own(book):
    options = {"engine_options": {"kv_cache": "q8_0"}}
    book.score("plain", losses(2), engine="llama.cpp")
    book.score("cached", losses(3), engine="llama.cpp", options=options)
    (board,) = leaderboards.by_setting(scores_of(book))
    assert board.conditions == "blocks, length 100, llama.cpp"
    assert [row["tags"] for row in board.rows] == [[], ["kv-cache q8_0"]]
    book.score("plain", losses(4))
    (board,) = leaderboards.by_setting(scores_of(book))
    assert board.conditions == "blocks, length 100" and board.rows[2]["tags"] == ["transformers", "float32"]


def test_the_store_of_the_first_release_has_a_report(tmp_path):
    store = Store(shutil.copytree(Path(__file__).parents[2] / "store/format-1", tmp_path / "store"))
    write_report(store, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    with connect(store) as connection:
        ((low, high),) = connection.execute("SELECT kl_low, kl_high FROM comparisons LIMIT 1").fetchall()
    assert low < high and labels.interval(low, high, 3) in page
