"""The step that ranks the recipes of a sweep."""

import itertools

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step


@step(version=1)
def rank_recipes(
    store: Store, *, divergences: list[Stored], seeds: list[int], calibrated: list[bool], absent: int
) -> Output:
    """`divergences` are comparisons on the same windows, recipe by recipe, and `seeds` says how many each has."""
    import numpy as np
    import pyarrow as pa

    from lossbook.tasks.formats.tables import put_table, table_rows
    from lossbook.tasks.scoring.verdicts import Builds, verdicts

    def column(comparison: Stored, name: str) -> "np.ndarray":
        return np.fromiter((unit[name] for unit in table_rows(store, comparison)), np.float64)

    tokens, comparisons, recipes = column(divergences[0], "tokens"), iter(divergences), []
    for count, is_calibrated in zip(seeds, calibrated, strict=True):
        sums = np.stack([column(one, "kl_sum") for one in itertools.islice(comparisons, count)])
        recipes.append(Builds(sums.sum(axis=1) / tokens.sum(), sums.mean(axis=0), is_calibrated))
    rows = verdicts(recipes, tokens, absent=absent)
    schema = pa.schema([(name, pa.string() if name == "verdict" else pa.float64()) for name in rows[0]])
    table = put_table(store, "ranking", schema, {name: [row[name] for row in rows] for name in rows[0]})
    return Output(table, facts={"recipes": rows, "units": len(tokens)})
