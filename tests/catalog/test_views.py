"""What the views say of themselves, and of results that were stored by earlier formats."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest

import lossbook
from lossbook.catalog.meanings import documented, meanings
from lossbook.catalog.queries import select
from lossbook.catalog.schema import view_statements

ROOT = Path(__file__).parents[2]
COMMENTS = """
    SELECT view_name AS view, NULL AS column, comment FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal
    UNION ALL SELECT table_name, column_name, comment FROM duckdb_columns() WHERE schema_name = 'main' AND NOT internal
"""


@pytest.fixture
def stored(tmp_path):
    return lambda number: shutil.copytree(ROOT / "tests" / "store" / f"format-{number}", tmp_path / "store")


def test_every_view_and_column_has_its_meaning_as_a_comment(stored, cli):
    with lossbook.connect(stored(2)) as connection:
        comments = select(connection, COMMENTS)
    assert [row for row in comments if not row["comment"]] == [], "Add them to catalog/meanings.toml."
    listed = json.loads(cli("sql", "--format", "json").out)
    assert {tuple(row.values()) for row in listed if "(" not in row["view"]} == {
        tuple(row.values()) for row in comments
    }


def test_no_view_uses_a_function_that_older_clients_lack():
    assert [text for text in view_statements() if re.search(r"\b(if|json_each|json_tree)\(", text)] == []


def test_the_docs_have_the_same_meanings():
    page = (ROOT / "docs" / "views.md").read_text()
    assert page == documented(page), "Run: python -m lossbook.catalog.meanings docs/views.md"


def test_sql_without_a_query_lists_the_views_and_needs_no_store(project, cli):
    out = cli("sql").out
    assert all(f"{view}: " in out for view, _, _ in meanings())
    assert "scored_at" in out and not (project / ".lossbook").exists()


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.usefixtures("in_ci")
def test_stored_results_have_a_loss_a_time_a_history_and_their_text(stored, number):
    with lossbook.connect(stored(number)) as connection:
        for view in ("perplexity", "comparisons"):
            rows, history = select(connection, f"FROM {view}"), select(connection, f"FROM {view}_history")
            assert {row["score_id"] for row in rows} <= {row["score_id"] for row in history}
            assert all(row["loss"] == pytest.approx(math.log(row["perplexity"])) for row in rows)
            assert all(row["scored_at"] <= row["run_at"] for row in history)
        query = "SELECT text FROM perplexity JOIN document_nll USING (score_id)"
        texts = select(connection, f"{query} LEFT JOIN document_text USING (dataset_digest, document)")
        assert texts and None not in [row["text"] for row in texts]
        assert len(texts) == len(select(connection, "FROM perplexity JOIN document_nll USING (score_id)"))


@pytest.mark.usefixtures("in_ci")
def test_document_text_has_each_document_once_for_each_way_of_reading_it(project, monkeypatch):
    monkeypatch.setattr("lossbook.tasks.tokenization.chunks.CHUNK_CHARACTERS", 100)
    rows = [{"text": f"the cat sat {number % 20}", "title": f"a dog ran {number}"} for number in range(60)]
    (project / "many.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for options in ({"limit": 3}, {}, {"field": "text"}, {"field": "title"}):
        lossbook.evaluate("alpha", "many.jsonl", protocol="documents", **options)
    assert lossbook.sql("SELECT count(*) AS n FROM artifacts WHERE kind = 'text'")[0]["n"] > 4
    for column in ("text", "title"):
        query = f"SELECT document, text FROM document_text WHERE (columns ->> '$.text[0]') = '{column}' ORDER BY 1"
        assert lossbook.sql(query) == [{"document": number, "text": row[column]} for number, row in enumerate(rows)]


@pytest.mark.usefixtures("in_ci")
def test_paired_takes_names_and_has_a_row_for_each_setting_that_they_share(project):
    lossbook.evaluate("alpha", "story.txt", length=8)
    pairs = [lossbook.evaluate(["alpha", "beta"], "story.txt", length=length) for length in (16, 32)]
    by_id = [row for a, b in pairs for row in lossbook.sql(f"FROM paired('{a.score_id}', '{b.score_id}')")]
    assert lossbook.sql("FROM paired('alpha', 'beta')") == sorted(by_id, key=lambda row: row["setting"])
    assert [row["loss_difference"] for row in by_id] == pytest.approx([a.loss - b.loss for a, b in pairs])
    assert lossbook.sql(f"FROM paired('alpha', '{pairs[0][1].score_id}')") == by_id[:1]
