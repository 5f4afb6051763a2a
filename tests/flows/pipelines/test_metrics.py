"""A user's metric is the mean of a SQL expression over the stored tokens."""

from pathlib import Path

import pytest

import lossbook
from lossbook.tasks.models import loaded

import tiny

DOCS = ("--data", "docs.jsonl", "--protocol", "documents")


@pytest.fixture
def no_model(monkeypatch):
    return lambda: monkeypatch.setattr(loaded, "engine", lambda *_, **__: pytest.fail("a model was loaded"))


@pytest.mark.parametrize(
    "protocol", [("blocks", "--length", 16), ("strided", "--length", 16, "--stride", 5), ("rolling", "--length", 7)]
)
@pytest.mark.usefixtures("in_ci")
def test_a_metric_has_the_views_values_and_the_losss_interval_and_loads_no_model(project, cli, no_model, protocol):
    command = ("eval", "alpha", "--data", "docs.jsonl", "--protocol", *protocol)
    cli(*command)
    no_model()
    late = "CASE WHEN context > 3 AND token <> '' THEN entropy + position END"
    metrics = ("--metric", "loss=nll", "--metric", "top_token=top_correct", "--metric", f"late={late}")
    done = cli.json(*command, *metrics)
    assert done["steps"]["computed"] == 3 and cli.json(*command, *metrics)["steps"]["computed"] == 0
    (row,) = done["results"]
    (found,) = cli.sql(
        "SELECT exp(value) AS perplexity, exp(low) AS ci_low, exp(high) AS ci_high FROM metrics WHERE metric = 'loss'"
    )
    assert found == pytest.approx({name: row[name] for name in found}, rel=1e-6)
    for name, expression in (("top_token", "top_correct::INT"), ("late", late)):
        (plain,) = cli.sql(f"SELECT avg({expression}) AS value, count({expression}) AS tokens FROM token_nll")
        assert {key: row["metrics"][name][key] for key in plain} == pytest.approx(plain)


@pytest.mark.usefixtures("in_ci")
def test_a_metric_takes_documents_columns_and_kl_follows_by_and_is_a_gate(project, cli):
    rows = [{"domain": "ab"[n % 2], "size": {"n": n}, "text": tiny.prose(9, n)} for n in range(8)]
    tiny.write_jsonl(project / "docs.jsonl", rows)
    metrics = ("--metric", "kl=kl", "--metric", "some=CASE WHEN domain = 'a' AND size.n - 1 > 0 THEN nll END")
    command = ("compare", "alpha", "beta", *DOCS, *metrics, "--by", "domain")
    (row,) = cli.json(*command)["results"]
    for one in (row, *row["breakdown"]):
        kl = one["metrics"]["kl"]
        assert [kl["value"], kl["high"]] == pytest.approx([one["kl_mean"], one["kl_high"]])
    query = f"SELECT avg(nll) AS value FROM token_nll WHERE score_id = '{row['score_id']}' AND document IN (2, 4, 6)"
    assert row["metrics"]["some"]["value"] == pytest.approx(cli.sql(query)[0]["value"])
    assert "| kl | some |" in cli(*command, "--format", "markdown").out
    assert "Metrics, with 95% intervals" in cli(*command).out

    ran = cli(*command, "--min", "kl=99", "--max", "some=99", status=3)
    assert "below the limit of 99" in ran.err and "where domain is 'b': its some has no tokens" in ran.err
    passed = cli.sql("SELECT metric, by_value FROM gates WHERE status = 'passed' ORDER BY ALL")
    assert passed == [{"metric": "some", "by_value": "a"}, {"metric": "some", "by_value": None}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--metric", "a=nll +"), "not one SQL expression"),
        (("--metric", "a=nll) FROM tokens; SELECT (1"), "not one SQL expression"),
        (("--metric", "a=domian = 'a'"), "its document's (domain)"),
        (("--metric", "a=kl"), "in a comparison also kl"),
        (("--metric", "a=token"), "has no mean"),
        (("--metric", "a=avg(nll)"), "cannot be computed"),
        (("--metric", "a=(SELECT count(*) FROM read_text('story.txt'))"), "read nothing else"),
        (("--metric", "a=nll", "--sums-only"), "Drop --sums-only"),
        (("--metric", "a=nll", "--max", "b=1"), "none of its metrics"),
        (("--metric", "a=nll", "--max", "a=nan"), "a number"),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_a_wrong_metric_is_refused_before_any_model_loads(project, cli, no_model, flags, message):
    no_model()
    assert message in cli.refuses("eval", "alpha", *DOCS, *flags)


def test_a_project_defines_metrics_once_and_they_outlive_the_per_token_values(project, cli, no_model):
    Path("lossbook.toml").write_text(
        """
        datasets.docs = "docs.jsonl"
        models = { a = "alpha", b = "beta" }
        metrics = { rare_token = "token_id > 100 OR token LIKE 'kl%'", agree = "same_top" }
        evaluations = [{ data = "docs", models = "a", protocol = "documents", min = { rare_token = 0.0 } }]
        comparisons = [{ reference = "a", data = "docs", metrics = "agree", max = { agree = 1 } }]
        """
    )
    found = lossbook.run()
    assert found.comparisons[0].metrics["agree"]["value"] == pytest.approx(found.comparisons[0].same_top)
    cli("gc", "--per-token", "--older-than", 0)
    no_model()
    assert cli.json("run")["steps"]["computed"] == 0
    assert cli.sql("SELECT model, metric, status FROM metrics JOIN gates USING (model, metric) ORDER BY ALL") == [
        {"model": "a", "metric": "rare_token", "status": "passed"},
        {"model": "b", "metric": "agree", "status": "passed"},
    ]


def test_a_csv_files_numbers_are_numbers_and_the_api_takes_mappings(project):
    Path("rows.csv").write_text("text,score\nthe cat sat on the mat,0.5\na dog ran far,10\n")
    options = {"protocol": "documents", "metrics": {"high": "score > 2"}}
    score = lossbook.evaluate("alpha", "rows.csv", min={"high": 0.9}, **options)
    assert 0 < score.metrics["high"]["value"] < 0.9 and not score.within_limits
