"""KL's interval, the breakdowns and `paired`, on results with known values."""

import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
from pytest import approx

from lossbook.catalog.queries import connect, select
from lossbook.flows.pipelines.upkeep import collect
from lossbook.store.folder import Store
from lossbook.tasks.scoring.protocols import PROTOCOLS

from made_up import Corpus, skewed

T = {5: 2.57058184, 17: 2.10981558}  # Student's, by degrees of freedom
ODD = ["two words", "a \"b'", "a.b", "Upper", "tokens", "document", "a/b~0", "$", "0", "域"]
VALUES = ["code", "'; --", None]
TOKENS = np.array([0, *range(1, 300, 60), *range(7, 4900, 400)])[[*range(19), 0, 0]]
TOKENS[0], TOKENS[-3] = 5000, 0  # longer than a batch of tokens; the last three are empty


def interval(n, v):
    n, v = n[n > 0], v[n > 0]
    mean = v.sum() / n.sum()
    margin = T[len(n) - 1] * np.sqrt(np.square(v - mean * n).sum() * len(n) / (len(n) - 1)) / n.sum()
    return np.array([mean, mean - margin, mean + margin])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("made") / "store"
    metas = [{"domain": VALUES[n % 3]} if n != 2 else {} for n in range(len(TOKENS))]
    more = [{"nested": {"x": n % 2 == 0}, "any": [1, 1.5, [1], {"k": ""}, ""][n % 5]} for n in range(len(TOKENS))]
    corpus = Corpus(
        folder, TOKENS, [meta | one | {name: name for name in ODD} for meta, one in zip(metas, more, strict=True)]
    )
    corpus.nll = {"base": skewed(rng, TOKENS, 3)}
    corpus.kl = {"a": skewed(rng, TOKENS, 0.3), "b": skewed(rng, TOKENS, 0.05)}
    corpus.nll |= {model: corpus.nll["base"] + kl for model, kl in corpus.kl.items()}
    corpus.ids = {model: corpus.score(model, nll) for model, nll in corpus.nll.items()}
    for model, kl in corpus.kl.items():
        corpus.compare("base", model, kl)
    corpus.save()
    for name, tokens in (("bare", [5, 9]), ("spaced", [0, 5, 0, 9])):
        other = Corpus(folder, tokens, name=name)
        corpus.ids[name] = other.score("a", np.arange(14.0))
        other.save()
    corpus.sums = lambda values: np.bincount(corpus.document, values, len(TOKENS))
    with connect(corpus.store) as connection:
        corpus.ask = lambda query, *parameters: select(connection, query, parameters)
        yield corpus


def figures(row, names):
    return [row[name] for name in names.split()]


def test_kl_and_agreement_have_intervals_in_old_and_new_records_whole_and_by_value(made):
    rows = made.ask("SELECT *, 'all' AS value FROM comparisons") + made.ask("FROM comparisons_by('domain')")
    assert [row["value"] for row in rows] == ["all"] * 2 + ["'; --", "code", None] * 2
    for row in rows:
        chosen = slice(None) if row["value"] == "all" else slice(VALUES.index(row["value"]), None, 3)
        n, kl, nll = TOKENS[chosen], made.kl[row["model"]], made.nll[row["model"]]
        expected = interval(n, made.sums(kl)[chosen])
        assert figures(row, "kl_mean kl_low kl_high") == approx(expected.clip(0), 1e-4)
        agreement = interval(n, made.sums(kl < 0.1)[chosen]).clip(0, 1)
        assert figures(row, "same_top same_top_low same_top_high") == approx(agreement, 1e-4)
        assert figures(row, "ratio ratio_low ratio_high") == approx(np.exp(expected), 1e-4)
        assert row["perplexity"] == approx(np.exp(made.sums(nll)[chosen].sum() / n.sum()))
        assert row["reference_perplexity"] == approx(row["perplexity"] / row["ratio"])
        assert row["delta_p_rms"] == approx(np.sqrt(made.sums(kl**2 / 4)[chosen].sum() / n.sum()))
        own = kl[np.isin(made.document, np.arange(len(TOKENS))[chosen])]
        assert figures(row, "kl_median kl_p90 kl_p99 kl_max") == approx(np.quantile(own, [0.5, 0.9, 0.99, 1]), 1e-5)


def test_groups_add_up_to_the_whole_and_a_dataset_without_the_column_says_so(made):
    rows = made.ask("FROM perplexity_by('domain')")
    for whole in made.ask("FROM perplexity"):
        parts = [row for row in rows if row["score_id"] == whole["score_id"]]
        assert [sum(row[name] for row in parts) for name in ("tokens", "nll_sum")] == approx(
            figures(whole, "tokens nll_sum")
        )
    for row in rows:
        if row["dataset"] == "corpus":
            chosen = slice(VALUES.index(row["value"]), None, 3)
            expected = np.exp(interval(TOKENS[chosen], made.sums(made.nll[row["model"]])[chosen]))
            assert figures(row, "perplexity ci_low ci_high") == approx(expected, 1e-4)
            assert figures(row, "documents problem") == [7, None]
        else:
            assert row["value"] is None and f"{row['dataset']} has no column 'domain'" in row["problem"]


def test_any_column_name_and_any_type_of_value_will_do(made):
    def values(column):
        return {row["value"] for row in made.ask("FROM perplexity_by(?) WHERE dataset = 'corpus'", column)}

    assert [values(name) for name in ODD] == [{name} for name in ODD]
    assert values("nested.x") == {"true", "false"}
    assert values("any") == {"1", "1.5", "[1]", '{"k":""}', ""}


@pytest.mark.parametrize("macro", ["perplexity_by", "comparisons_by"])
def test_a_wrong_column_is_refused_with_the_right_ones(made, macro):
    with pytest.raises(duckdb.Error, match=r"has a column 'Domain'\. Choose from: .*, domain, "):
        made.ask(f"SELECT count(*) FROM {macro}('Domain')")


def test_paired_tests_loss_and_kl_either_way_round(made):
    expected = interval(TOKENS, made.sums(made.kl["a"]) - made.sums(made.kl["b"]))
    for first, second, sign, verdict in (("a", "b", 1, "worse"), ("b", "a", -1, "better")):
        (row,) = made.ask("FROM paired(?, ?)", made.ids[first][:6].upper(), made.ids[second])
        for names in ("loss_low loss_difference loss_high", "kl_low kl_difference kl_high"):
            assert figures(row, names) == approx(sorted(sign * expected), 1e-4)
        assert figures(row, "model other_model reference units verdict kl_verdict") == [
            first,
            second,
            "base",
            18,
            verdict,
            verdict,
        ]
    (row,) = made.ask("FROM paired(?, ?)", made.ids["bare"], made.ids["spaced"])  # they differ in empty documents
    assert figures(row, "verdict units kl_difference kl_verdict") == ["identical", 2, None, None]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("bare", "not scored on the same tokens"),
        ("zz", "'zz' is no score's id"),
        ("", "single out"),
        (None, "NULL is no"),
    ],
)
def test_paired_refuses_what_it_cannot_pair(made, other, message):
    with pytest.raises(duckdb.Error, match=message):
        made.ask("SELECT count(*) FROM paired(?, ?)", made.ids["a"], made.ids.get(other, other))


def test_after_gc_a_comparison_keeps_its_kl_and_without_its_sums_says_what_it_lacks(made, tmp_path):
    store = Store(shutil.copytree(made.store.root, tmp_path / "store"))
    collect(store, older_than="0", max_size=None, per_token=True, dry_run=False)
    (sums,) = made.ask(
        "SELECT file FROM internal.entries e JOIN internal.objects o USING (record_id) "
        "WHERE o.kind = 'kl_sums' AND e.score_id = ?",
        made.ids["a"],
    )
    (store.root / sums["file"]).unlink()
    with connect(store) as connection:
        rows = select(connection, "FROM comparisons_by('domain')")
        (pair,) = select(connection, "FROM paired(?, ?)", [made.ids["a"], made.ids["b"]])
    before = made.ask("FROM comparisons_by('domain')")
    assert [row["kl_low"] for row in rows] == [None] * 3 + [approx(row["kl_low"]) for row in before[3:]]
    assert all("--force" in row["problem"] for row in [pair, *rows[:3]])
    assert figures(pair, "verdict kl_verdict") == ["worse", None]


def test_the_first_releases_store_answers_and_its_stream_says_why_not(tmp_path):
    with connect(Store(shutil.copytree(Path(__file__).parents[1] / "store/format-1", tmp_path / "s"))) as connection:
        query = "SELECT count(*) AS n, sum(kl) AS v FROM token_kl GROUP BY document"
        n, v = np.array(connection.execute(query).fetchall()).T
        (row,) = select(connection, "FROM comparisons")
        margin = 4.30265273 * np.sqrt(np.square(v - row["kl_mean"] * n).sum() * 3 / 2) / n.sum()
        assert figures(row, "kl_low kl_high overlap") == approx([row["kl_mean"] - margin, row["kl_mean"] + margin, 0])
        (stream,) = select(connection, "FROM perplexity_by('n') WHERE protocol = 'blocks'")
        assert stream["perplexity"] is None and "--protocol documents" in stream["problem"]
        query = "SELECT name FROM unnest(?) t(name) WHERE internal.is_stream(name)"
        streams = [row["name"] for row in select(connection, query, [list(PROTOCOLS)])]
    assert streams == [name for name, protocol in PROTOCOLS.items() if protocol.reads == "stream"]


def test_the_interval_of_kl_holds_in_about_95_of_100_trials(tmp_path):
    rng, trials, units = np.random.default_rng(1), 400, 60
    tokens = np.ceil(rng.lognormal(1.5, 0.7, trials * units)).astype(int)
    corpus = Corpus(tmp_path / "store", tokens, [{"trial": n // units} for n in range(len(tokens))])
    for model in ("base", "a"):
        corpus.score(model, skewed(rng, tokens, 3))
    corpus.compare("base", "a", skewed(rng, tokens, 0.05))
    query = "SELECT avg((0.05 BETWEEN kl_low AND kl_high)::INT), avg((1 BETWEEN ratio_low AND ratio_high)::INT)"
    with connect(corpus.save()) as connection:
        assert connection.execute(f"{query} FROM comparisons_by('trial')").fetchone() == approx((0.95, 0.95), abs=0.035)
