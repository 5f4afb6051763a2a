"""The report's gates, what it covers, and that it goes by bytes and not by names."""

import re
import shutil
from pathlib import Path

import pytest
from markupsafe import escape
from report_stores import Book, losses

import lossbook
from lossbook.catalog.report.page import write_report
from lossbook.catalog.report.selection import Selection
from lossbook.store.errors import InputError
from lossbook.store.runs import Entry

PROJECT = """
[datasets]
docs = "docs.jsonl"
[models]
run = {{ path = "run/*", {} }}
[metrics]
gain = "-nll"
never = "0"
[[evaluations]]
data = "docs"
protocol = "documents"
max_perplexity = 1e9
min = {{ gain = {} }}
[report]
"""


def section(page, name):
    return page.partition(f'<section id="{name}">')[2].partition("</section>")[0]


def models_in(text):
    return re.findall(r'<th scope="row" class="model"[^>]*><bdi>(.*?)<', text)


def page_of(book, **selection):
    write_report(book.store, out := book.store.root.parent / "report.html", Selection(**selection))
    return out.read_text(encoding="utf-8")


@pytest.mark.usefixtures("in_ci")
def test_a_projects_report_has_its_gates_first_its_whole_curve_and_nothing_else(project, cli):
    def run(models, least=-100, status=0):
        Path("lossbook.toml").write_text(PROJECT.format(models, least))
        cli("run", status=status)
        return Path("report.html").read_text(encoding="utf-8")

    lossbook.evaluate("alpha", "story.txt", name="stranger", max_perplexity=1)
    shutil.copytree("alpha", "run/checkpoint-1")
    shutil.copytree("beta", "run/checkpoint-2")
    run("latest = 2", least=0, status=3)
    cli("accept", "run/checkpoint-1", "--reason", "<b>known</b>")
    page = run("latest = 2", least=0, status=3)
    gates = section(page, "gates")
    assert re.findall(r'<td><span class="verdict \w+">(\w+)', gates) == ["failed", "accepted", "passed", "passed"]
    assert models_in(gates)[:2] == ["run/checkpoint-2", "run/checkpoint-1"] and "&lt;b&gt;known" in gates
    assert "stranger" not in page and "story.txt" not in page and "Needs attention" not in page
    ((value, low, high),) = (
        row.values() for row in lossbook.sql("SELECT value, low, high FROM metrics WHERE step = 2 AND metric = 'gain'")
    )
    assert f"{value:.3f} ({low:.3f} to {high:.3f}) at step 2".replace("-", "−") in section(page, "training")

    page = run("latest = 1")
    assert models_in(section(page, "training")) == ["run/checkpoint-2", "run/checkpoint-1"]
    assert set(models_in(section(page, "leaderboards") + section(page, "gates"))) == {"run/checkpoint-2"}
    assert "below the limit" not in page
    assert models_in(section(run("exclude = ['run/checkpoint-1']"), "training")) == ["run/checkpoint-2"]

    Path("run/checkpoint-2/model.safetensors").write_bytes(b"broken")
    gates = section(run("latest = 2", status=1), "gates")
    assert ">1 failed<" in gates and str(escape(lossbook.sql("FROM failures")[0]["cause"])) in gates
    run("exclude = ['run/checkpoint-2']")
    cli("report")
    page = Path("report.html").read_text(encoding="utf-8")
    (failure,) = lossbook.sql("FROM failures")
    assert "stranger" in page and str(escape(failure["cause"])) not in page


def test_only_keeps_the_results_that_are_named_and_their_references(tmp_path):
    book = Book(tmp_path)
    book.compare("base", losses(2), "q4", losses(2.1), losses(0.2))
    other = book.score("other", losses(3))
    book.fail("broken", "It is cut short.")
    page = page_of(book, only=["q*"])
    assert models_in(section(page, "leaderboards")) == ["base", "q4"] and "broken" not in page
    page = page_of(book, only=[other["score_id"][:6], "broken"])
    assert models_in(page) == ["broken", "other"]
    with pytest.raises(InputError, match="No result has"):
        page_of(book, only=["nothing"])


def test_the_same_bytes_are_one_row_and_one_point_and_have_their_quantizers_warnings_under_any_name(project, cli):
    names = ["run/checkpoint-1", "copies/checkpoint-1", "latest"]
    for name in names:
        shutil.copytree("alpha", name)
    first, *_ = lossbook.evaluate(names, "story.txt")
    book = Book(project)
    book.store = type(book.store)(project / ".lossbook")
    body = {"name": "made.gguf", "warnings": ["made.gguf: 180 tensors fell back."]}
    book._save([Entry(kind="registration", slot="made", digest=first.model_digest, body=body)])
    compared = lossbook.compare("latest", "beta", "story.txt")
    assert compared.warnings == ["latest: 180 tensors fell back."] and "180 tensors" in lossbook.model_card(compared)
    rows = lossbook.sql("SELECT model, warnings FROM perplexity WHERE model <> 'beta'")
    assert {row["model"]: row["warnings"] for row in rows} == {one: [f"{one}: 180 tensors fell back."] for one in names}
    page = page_of(book)
    board = section(page, "leaderboards")
    assert sorted(models_in(board)) == ["beta", "run/checkpoint-1"] and "2 models" in page
    assert "also <bdi>copies/checkpoint-1</bdi>, <bdi>latest</bdi>" in board and board.count('class="remark"') == 1
    assert len(models_in(section(page, "training"))) == 1


@pytest.mark.usefixtures("in_ci")
def test_a_tools_log_is_folded_with_its_lines_and_leaves_once_the_model_is_made(tmp_path):
    book = Book(tmp_path)
    book.score("base", losses(2))
    book.fail("q4.gguf", "The tool failed. Its log ends:\n    <first>\n    second")
    assert "<pre>    &lt;first&gt;\n    second\n</pre></details>" in section(page_of(book), "gates")
    for name in ("q4.gguf", "renamed.gguf"):
        book._save([Entry(kind="registration", slot="made", digest="made", body={"name": name})], command="quantize")
        assert "The tool failed" not in page_of(book)


def test_a_runs_errors_leave_with_the_next_run_of_its_command(tmp_path):
    book = Book(tmp_path)
    book._save([], status="failed", errors=["The source is empty."])
    assert "The source is empty." in page_of(book)
    book.score("model", losses(2))
    assert "The source is empty." not in page_of(book)
