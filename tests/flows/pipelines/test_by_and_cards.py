"""`--by`, its gates, and `--format markdown`, from the command line, a project and Python."""

import json
import math
import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from pytest import approx

import lossbook
from lossbook.api.markdown import table_lines
from lossbook.tasks.models import loaded

import tiny

DOCUMENTS = ("--data", "docs.jsonl", "--protocol", "documents")
NAMES = [
    "a|b",
    "`c`",
    "<b>d</b> &amp;",
    "[e](f) ![g](h)",
    "*i* _j_ ~~k~~",
    "l\\|m\\",
    "http://n.example www.o.example",
    "q4_0",
]


def rendered(markdown):
    """The text of each cell or line, which must hold no markup, and each block of code."""
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    return texts, [token.content for token in tokens if token.type == "fence"]


def test_a_gate_holds_for_every_value_and_names_the_one_that_fails(project, cli):
    command = ("compare", "alpha", "beta", *DOCUMENTS, "--by", "domain")
    (row,) = cli.json(*command)["results"]
    in_sql = cli.sql("FROM comparisons_by('domain')")
    assert [group["value"] for group in row["breakdown"]] == ["a", "b"]
    assert all(
        group == approx({name: one[name] for name in group})
        for group, one in zip(row["breakdown"], in_sql, strict=True)
    )
    flags, worst = [], []
    for flag, column in (("--max-kl", "kl_mean"), ("--max-increase", "ratio"), ("--max-perplexity", "perplexity")):
        worst.append(max(row["breakdown"], key=lambda group: group[column]))
        limit = (row[column] + worst[-1][column]) / 2
        flags += [flag, 100 * (limit - 1) if column == "ratio" else limit]
    cli(*command[:-2], *flags)
    ran = cli(*command, *flags, status=3)
    assert re.findall("limit exceeded: beta .* where domain is '(.)'", ran.err) == sorted(one["value"] for one in worst)
    assert "By domain" in ran.out and "0 steps computed" in ran.err
    found = lossbook.compare("alpha", "beta", "docs.jsonl", protocol="documents", by="domain", max_kl=flags[1])
    assert (found.within_limits, found.kl_low, len(found.breakdown)) == (False, approx(row["kl_low"]), 2)
    Path("lossbook.toml").write_text(
        'datasets.d = "docs.jsonl"\nmodels.beta = "beta"\n'
        f'[[evaluations]]\ndata = "d"\nprotocol = "documents"\nby = "domain"\nmax_perplexity = {flags[-1]}'
    )
    run = lossbook.run()
    assert [f"where domain is '{worst[-1]['value']}'" in text for text in run.limits_exceeded] == [True]
    assert not run.scores[0].within_limits


def test_missing_values_are_a_group_and_one_without_tokens_cannot_pass(project, cli):
    rows = [{"text": "the cat sat"}, {"text": "", "about": {"kind": "x"}}, {"text": "a dog ran", "about": {"kind": 7}}]
    tiny.write_jsonl(project / "docs.jsonl", rows)
    ran = cli(
        "eval", "alpha", *DOCUMENTS, "--by", "about.kind", "--sums-only", "--max-perplexity", 1e30, "--json", status=3
    )
    groups = json.loads(ran.out)["results"][0]["breakdown"]
    assert [(group["value"], group["tokens"] > 0) for group in groups] == [("7", True), ("x", False), (None, True)]
    assert ran.err.count("limit exceeded") == 1 and "is 'x': its perplexity has no tokens" in ran.err


def test_a_question_that_the_store_cannot_answer_gets_the_remedy(project, cli, caplog):
    lossbook.evaluate("alpha", "story.txt", sums_only=True)
    assert lossbook.sql("FROM token_nll") == [] and "without --sums-only" in caplog.text
    assert "--protocol documents" in cli.refuses("sql", "FROM perplexity_by('domain')")
    (row,) = lossbook.evaluate("alpha", "docs.jsonl", protocol="rolling", by="domain", sums_only=True).breakdown[:1]
    words = sum(len(json.loads(line)["text"].split()) for line in Path("docs.jsonl").read_text().splitlines()[::2])
    assert math.log(row["word_perplexity"]) == approx(row["nll_sum"] / words)
    lossbook.sql("SELECT value, perplexity FROM perplexity_by('domain') WHERE score_id = 'abcd'")
    assert "no figures for 'alpha on story.txt" in caplog.text and "'abcd' is no score's whole id" in caplog.text
    assert "single quotes" in cli.refuses("sql", 'FROM perplexity_by("domain")')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((*DOCUMENTS, "--by", "Domain"), "Did you mean 'domain'?"),
        ((*DOCUMENTS, "--by", "late", "--limit", 1), "within --limit 1"),
        ((*DOCUMENTS, "--by", "text"), "Choose from: domain"),
        (("--data", "story.txt", "--protocol", "rolling", "--by", "domain"), "no other column"),
        (("--data", "docs.jsonl", "--by", "domain"), "Use --protocol documents"),
        ((*DOCUMENTS, "--max-perplexity", "nan"), "1 or more"),
        ((*DOCUMENTS, "--format", "markdown", "--json"), "Drop it"),
    ],
)
def test_bad_options_are_refused_before_a_model_loads(project, cli, monkeypatch, options, message):
    monkeypatch.setattr(loaded, "engine", lambda *_, **__: pytest.fail("a model was loaded"))
    assert message in cli.refuses("eval", "alpha", *options)
    assert message in cli.refuses("compare", "alpha", "beta", *options)


@pytest.mark.usefixtures("in_ci")
def test_a_card_keeps_names_as_text_and_its_command_reproduces_it(project, cli):
    name = "it's $HOME |`` ```<i>[x](y)*\n# z\x1b"
    Path("beta").rename("-b eta")
    options = ("--name", name, "--by", "domain", "--eos", "--max-kl", 99, "--format", "markdown")
    card = cli("compare", *DOCUMENTS, *options, "--", "alpha", "-b eta").out
    texts, (command,) = rendered(card)
    (row,) = cli.sql("FROM comparisons c JOIN models USING (model_digest)")
    cells = texts[texts.index(name.replace("\n", r"\n").replace("\x1b", r"\x1b")) :][:7]
    numbers = [[float(one) for one in re.findall(r"-?[\d.]+", cell.replace(",", ""))] for cell in cells[1:]]
    assert numbers[:2] == [approx([row["size_bytes"] / 1000], 1e-2), approx([row["bits_per_weight"]], 1e-2)]
    assert numbers[4][1] < numbers[4][0] == approx(row["perplexity"], 1e-4)
    assert numbers[2] == approx([row["kl_mean"], row["kl_low"], row["kl_high"]], 1e-2)
    assert numbers[3] == approx([100 * row[f"same_top{end}"] for end in ("", "_low", "_high")], abs=0.06)
    assert {"alpha (reference)", "Protocol: documents, length 64, eos", "Engine: transformers, float32"} <= set(texts)
    assert "\x1b" not in card
    pasted = subprocess.run(
        ["sh", "-c", 'lossbook() { printf "%s\\0" "$@"; }\n' + command], capture_output=True, check=True
    )
    first, *rest = pasted.stdout.decode().split("\0")[:-1]
    again = cli(first, "--store", "fresh", *rest).out
    assert rendered(again)[0] == texts
    found = lossbook.compare("alpha", "-b eta", "docs.jsonl", protocol="documents", eos=True, name=name, by="domain")
    assert card.startswith(lossbook.model_card(found))
    assert rendered(cli("sql", 'SELECT model AS "a|b", 1 FROM comparisons', "--format", "markdown").out)[0] == [
        "a|b",
        "1",
        cells[0],
        "1",
    ]


def test_markup_in_a_cell_stays_text_and_a_plain_name_stays_plain():
    table = "\n".join(table_lines(NAMES, [NAMES]))
    assert rendered(table)[0] == NAMES * 2 and "| q4_0 |" in table and "://" not in table.replace("\\://", "")
