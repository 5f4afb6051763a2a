"""The sums of a comparison."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.formats.tables import numbers, read_batches, table_rows, table_writer
from lossbook.tasks.scoring.quantiles import percentiles
from lossbook.tasks.scoring.sums import unit_moments

# One row for each document or window: the model's summed loss minus the reference's.
DIFFERENCES = pa.schema([("document", pa.int64()), ("tokens", pa.int64()), ("difference", pa.float64())])
# One row for each document or window that has tokens. It is small, so it outlives the table of tokens.
KL_SUMS = pa.schema(
    [(name, pa.int64()) for name in ("unit", "tokens", "same_top")]
    + [(name, pa.float64()) for name in ("kl_sum", "kl_max", "delta_p_sum", "delta_p_squares")]
)
SUMMED = ("tokens", "same_top", "kl_sum", "kl_squares", "delta_p_sum", "delta_p_squares")
PERCENTILES = (1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)


def put_differences(store: Store, score: Stored, reference_score: Stored) -> tuple[Stored, dict[str, Any]]:
    """Pairing cancels what is hard for both models, which is why the ratio's interval is far narrower than theirs."""
    totals: Counter[str] = Counter()
    ours, theirs = (table_rows(store, one, ["document", "tokens", "nll_sum"]) for one in (score, reference_score))
    with table_writer(store, "comparison", DIFFERENCES) as table:
        for unit, reference in zip(ours, theirs, strict=True):
            difference = unit["nll_sum"] - reference["nll_sum"]
            table.append(document=unit["document"], tokens=unit["tokens"], difference=difference)
            sums = {"tokens": unit["tokens"], "nll_sum": unit["nll_sum"], "reference_nll_sum": reference["nll_sum"]}
            totals.update(sums | unit_moments(unit["tokens"], difference))
        return table.finish(count=totals["tokens"], covering=[score.digest, reference_score.digest]), dict(totals)


def put_kl_sums(store: Store, token_kl: Stored) -> tuple[Stored, dict[str, Any]]:
    """The table of units, and the totals and quantiles of the whole."""
    facts: dict[str, Any] = Counter()
    with table_writer(store, "kl_sums", KL_SUMS) as table:
        for unit in _unit_sums(store, token_kl):
            table.append(**unit)
            facts.update({name: unit[name] for name in SUMMED})
            for name, value in (("kl", unit["kl_sum"]), ("same_top", unit["same_top"])):
                facts.update({f"{name}_nv": unit["tokens"] * value, f"{name}_vv": value * value})
        sums = table.finish(count=facts["tokens"], covering=token_kl.digest)
    for name in ("kl", "delta_p"):
        found = percentiles(partial(_column, store, token_kl, name), PERCENTILES)
        facts[f"{name}_percentiles"] = {f"{at:g}": value for at, value in zip(PERCENTILES, found, strict=True)}
    return sums, dict(facts)


def _unit_sums(store: Store, token_kl: Stored) -> Iterator[dict[str, Any]]:
    batches = read_batches(store, token_kl, ["document", "window_index", "kl", "same_top", "delta_p"])
    for _, parts in itertools.groupby(itertools.chain.from_iterable(map(_batch_sums, batches)), itemgetter("unit")):
        unit, *more = parts
        for part in more:  # it runs on into the next batch
            unit |= {name: unit[name] + part[name] for name in SUMMED} | {"kl_max": max(unit["kl_max"], part["kl_max"])}
        yield unit


def _batch_sums(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    units, starts, tokens = np.unique(
        numbers(pc.coalesce(batch["document"], batch["window_index"])), return_index=True, return_counts=True
    )
    kl, delta_p = (numbers(batch[name]).astype(np.float64) for name in ("kl", "delta_p"))
    terms = {"kl_sum": kl, "kl_squares": kl**2, "delta_p_sum": delta_p, "delta_p_squares": delta_p**2}
    terms["same_top"] = numbers(batch["same_top"]).astype(np.int64)
    sums = {name: np.add.reduceat(values, starts) for name, values in terms.items()}
    yield from pa.table(
        {"unit": units, "tokens": tokens, "kl_max": np.maximum.reduceat(kl, starts), **sums}
    ).to_pylist()


def _column(store: Store, table: Stored, name: str) -> Iterator[Any]:
    return (numbers(batch[name]) for batch in read_batches(store, table, [name]))
