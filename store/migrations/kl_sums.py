"""The first comparisons have only a table of tokens. Intervals and breakdowns need the sums of each unit."""

from dataclasses import replace

from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.records import Record

COLUMNS = ["document", "window_index", "kl", "same_top", "delta_p"]
# Of each sum: its name, the type of its terms, and how the parts of a unit combine.
SUMS = {
    "tokens": ("int64", "sum"),
    "same_top": ("int64", "sum"),
    "kl_sum": ("float64", "sum"),
    "kl_max": ("float64", "max"),
    "delta_p_sum": ("float64", "sum"),
    "delta_p_squares": ("float64", "sum"),
}


def with_kl_sums(store: Store, record: Record) -> Record | None:
    """None if its table of tokens is not here."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def summed(table: pa.Table) -> pa.Table:
        found = table.group_by("unit", use_threads=False).aggregate([(name, how) for name, (_, how) in SUMS.items()])
        return pa.table({"unit": found["unit"]} | {name: found[f"{name}_{how}"] for name, (_, how) in SUMS.items()})

    (tokens,) = record.pieces
    if not store.has(tokens) or store.is_damaged(tokens.file):
        return None
    parts = []
    for batch in pq.ParquetFile(store.root / tokens.file).iter_batches(columns=COLUMNS):
        kl, delta_p = batch["kl"], batch["delta_p"].cast("float64")
        terms = [pa.repeat(1, len(batch)), batch["same_top"], kl, kl, delta_p, pc.multiply(delta_p, delta_p)]
        columns = {name: term.cast(kind) for (name, (kind, _)), term in zip(SUMS.items(), terms, strict=True)}
        parts.append(summed(pa.table({"unit": pc.coalesce(batch["document"], batch["window_index"])} | columns)))
    units = summed(pa.concat_tables(parts))
    n, kl, top = (units[name].to_numpy().astype(np.float64) for name in ("tokens", "kl_sum", "same_top"))
    moments = {"kl_nv": n @ kl, "kl_vv": kl @ kl, "same_top_nv": n @ top, "same_top_vv": top @ top}
    with store.temporary(".parquet") as temporary:
        pq.write_table(units, temporary)
        sums = store.put(temporary, "kl_sums", digest=digest_of(["kl_sums", tokens.digest]), count=int(n.sum()))
    return replace(record, pieces=[tokens, sums], facts=record.facts | {key: float(v) for key, v in moments.items()})
