"""Choosing documents by their figures."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.formats.tables import numbers, read_table

Figures = dict[str, NDArray[Any]]  # each has a value for every document, NaN where there was nothing to score
SUMS = ["tokens", "nll_sum", "bytes"]


def document_figures(store: Store, *sums: Stored) -> Figures:
    """From the sums of a model, and of its reference if it has one."""
    tables = [read_table(store, one, SUMS) for one in sums]
    return _figures(*({name: numbers(table[name]) for name in SUMS} for table in tables))


def unscored_figures(documents: int, models: int) -> Figures:
    """The same columns, before anything is scored."""
    zeros = np.zeros(documents, np.int64)
    return _figures(*[{"tokens": zeros, "nll_sum": zeros.astype(float), "bytes": zeros}] * models)


def _figures(sums: Figures, reference: Figures | None = None) -> Figures:
    """`ratio` counts both losses per token of the model, so it holds across tokenizers that cover the same text."""
    tokens, size = (np.where(sums[name], sums[name], np.nan) for name in ("tokens", "bytes"))
    found = sums | {"document": np.arange(len(tokens))}
    found |= {"perplexity": np.exp(found["nll_sum"] / tokens), "bits_per_byte": found["nll_sum"] / size / math.log(2)}
    if reference:
        theirs = _figures(reference)
        found |= {f"reference_{name}": theirs[name] for name in ("tokens", "nll_sum", "perplexity", "bits_per_byte")}
        found["ratio"] = np.exp((found["nll_sum"] - theirs["nll_sum"]) / np.where(theirs["tokens"], tokens, np.nan))
    return found


def ranking(figures: Figures) -> NDArray[Any]:
    return figures.get("ratio", figures["perplexity"])


def select(figures: Figures, rule: Mapping[str, Any], meets: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
    """The documents within the rule's bounds that `meets` marks; with `keep`, that share of them, rounded up.

    One with nothing to score is never chosen, and counts in no share.
    """
    perplexity, ranks = figures["perplexity"], ranking(figures)
    low, high = np.nanpercentile(perplexity, [rule.get("min_percentile", 0), rule.get("max_percentile", 100)])
    low, high = max(low, rule.get("min_perplexity", 0)), min(high, rule.get("max_perplexity", np.inf))
    chosen: NDArray[np.bool_] = (low <= perplexity) & (perplexity <= high) & ~np.isnan(ranks)
    if meets is not None:
        chosen &= meets
    if "keep" in rule:
        among = np.flatnonzero(chosen)
        count = math.ceil(Fraction(str(rule["keep"])) * len(among) / 100)  # in floats, 7% of 100 is above 7
        chosen[among[np.argsort(ranks[among], kind="stable")[count:]]] = False
    return chosen
