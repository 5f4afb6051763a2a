"""The command `filter`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.options import Json, Model, OneSource, with_options
from lossbook.cli.outcomes import run_command
from lossbook.flows.options.groups import FilterOptions
from lossbook.store.formatting import number, visible

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome


@with_options(FilterOptions, without="stride token_dtype", main="keep length")
def command(
    model: Model,
    data: OneSource,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .jsonl, .json, .parquet, .csv or .tsv file to write.")],
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Rank rows by MODEL's perplexity divided by this model's.")
    ] = None,
    protocol: Annotated[
        str, typer.Option(metavar="NAME", help="How a row is scored: documents, rolling or responses.")
    ] = "documents",
    json: Json = False,
    **options: Any,
) -> None:
    """Keep the rows of a corpus that a model predicts best.

    You can also keep rows within bounds, or those that meet a condition.

    \b
    Example:
      lossbook filter my-domain-model --reference distilbert/distilgpt2 --data web.jsonl --keep 20 --out mine.jsonl
    """
    from lossbook.flows.pipelines.filter import filter_pipeline, selections_of

    def results(outcome: "Outcome") -> list[dict[str, Any]]:
        return [one | {"file": str(out)} for one in selections_of(outcome)]

    execute = partial(filter_pipeline, model, data, out, reference, protocol=protocol, **options)
    run_command(execute, partial(show_selections, typed=out), json=json, results=results)


def show_selections(outcome: "Outcome", typed: Path | None = None) -> None:
    from lossbook.flows.pipelines.filter import selections_of

    for one in selections_of(outcome):
        span = f", with perplexities from {number(one['lowest'])} to {number(one['highest'])}" if one["kept"] else ""
        span += f" and ratios up to {number(one['highest_ratio'])}" if one["highest_ratio"] else ""
        counts = f"{one['kept']:,} of {one['documents']:,} rows"
        print(f"Wrote {counts} to {visible(typed or one['file'])}{span}.{' (cached)' if one['cached'] else ''}")
