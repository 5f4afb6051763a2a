"""Breakdowns and paired tests on made-up results: their cost in a large store, and how often their intervals hold.

python benchmarks/questions.py [large] [coverage]
"""

import argparse
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
from workbench import lossbook, megabytes, workbench

from lossbook.catalog.queries import connect

from made_up import Corpus, skewed

DOCUMENTS, TRIALS, TRIALS_IN_A_STORE = 1_000_000, 500, 25
KL = {"a": 0.06, "b": 0.05}  # and each model's loss is that much above the reference's


def filled(corpus: Corpus, rng: np.random.Generator, *, per_token: bool = False) -> list[str]:
    """The ids of two models, each compared with one reference."""
    nll = skewed(rng, corpus.tokens, 3)
    corpus.score("base", nll, per_token)
    ids = [corpus.score(model, nll + skewed(rng, corpus.tokens, mean), per_token) for model, mean in KL.items()]
    for model, mean in KL.items():
        corpus.compare("base", model, skewed(rng, corpus.tokens, mean))
    corpus.save()
    return ids


def large() -> None:
    rng = np.random.default_rng(0)
    metas = [{"domain": f"domain {n % 20}", "id": n, "url": f"https://example.org/{n}"} for n in range(DOCUMENTS)]
    store = "large"
    a, b = filled(Corpus(Path(store).absolute(), rng.integers(1, 20, DOCUMENTS), metas), rng, per_token=True)
    print(f"Three scores and two comparisons, each of {DOCUMENTS:,} documents of 10 tokens:")
    print(f"  building the catalog: {lossbook('sql', 'FROM runs', '--store', store).seconds:.1f} s")
    breakdowns = [f"FROM {macro}('domain')" for macro in ("perplexity_by", "comparisons_by")]
    breakdowns.append(f"{breakdowns[-1]} WHERE score_id = '{a}'")
    for query in ("FROM comparisons", *breakdowns, f"FROM paired('{a}', '{b}')"):
        runs = [lossbook("sql", query, "--store", store) for _ in range(3)]
        seconds, cpu = (statistics.median(getattr(run, name) for run in runs) for name in ("seconds", "cpu_seconds"))
        print(f"  {query}: {seconds:.1f} s ({cpu:.1f} of CPU), {megabytes(max(run.peak_bytes for run in runs))}")
    lossbook("report", "--out", "report.html", "--store", store)
    print(f"  the report: {Path('report.html').stat().st_size / 1e6:.2f} MB")


def trials(rng: np.random.Generator, folder: Path, units: int) -> list[tuple[float, ...]]:
    """Whether each kind of interval held. A trial is a corpus whose documents differ tenfold in length."""
    sizes = [np.ceil(rng.lognormal(3, 0.7, units)).astype(int) for _ in range(TRIALS_IN_A_STORE)]
    corpora = [Corpus(folder, tokens, name=str(trial)) for trial, tokens in enumerate(sizes)]
    with mock.patch("os.fsync"):
        pairs = [filled(corpus, rng) for corpus in corpora]
    query = """
        SELECT (SELECT $3 BETWEEN kl_low AND kl_high FROM comparisons WHERE score_id = $1),
            $4 BETWEEN loss_low AND loss_high, $4 BETWEEN kl_low AND kl_high
        FROM paired($1, $2)
    """
    with connect(corpora[0].store) as connection:
        return [connection.execute(query, [*pair, KL["a"], KL["a"] - KL["b"]]).fetchone() for pair in pairs]


def coverage() -> None:
    for units in (10, 100):
        rng, stores = np.random.default_rng(units), range(TRIALS // TRIALS_IN_A_STORE)
        held = np.mean([trials(rng, Path(f"{units}-{store}").absolute(), units) for store in stores], axis=(0, 1))
        print(f"{units} documents: KL {held[0]:.1%}, paired loss {held[1]:.1%}, paired KL {held[2]:.1%}")


def main() -> None:
    rows = {row.__name__: row for row in (large, coverage)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(rows))
    chosen = parser.parse_args().rows
    with workbench():
        for name in chosen:
            rows[name]()


if __name__ == "__main__":
    main()
