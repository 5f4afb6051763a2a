"""The command `compare`."""

from functools import partial
from typing import Annotated, Any

import typer

from lossbook.cli.cards import Format, shown_as
from lossbook.cli.options import Data, Json, Models, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.result_tables import show_comparisons
from lossbook.flows.options.groups import CompareOptions


@with_options(CompareOptions, main="length limit max_kl engine device")
def command(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE", help="The model to measure against. For checkpoints, it may be `previous` or `best`."
        ),
    ],
    models: Models,
    data: Data,
    format: Format = "table",
    json: Json = False,
    **options: Any,
) -> None:
    """Measure how far models are from a reference model.

    You get the KL divergence, how often the top token is the same, and the change in perplexity.

    \b
    Example:
      lossbook compare HuggingFaceTB/SmolLM2-135M smol-q4_0.gguf --data wikitext2 --length 512 --max-kl 0.1
    """
    from lossbook.flows.pipelines.compare import compare_pipeline

    words, given = ["compare", reference, *models], {"data": data, **options}
    show = shown_as(format, show_comparisons, "comparison", words, given, CompareOptions, json=json)
    run_command(partial(compare_pipeline, reference, models, data, **options), show, json=json, kinds=("comparison",))
