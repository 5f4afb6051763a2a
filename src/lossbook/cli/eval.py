"""The command `eval`."""

from functools import partial
from typing import Any

from lossbook.cli.cards import Format, shown_as
from lossbook.cli.options import Data, Json, Models, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.result_tables import show_scores
from lossbook.flows.options.groups import EvalOptions


@with_options(EvalOptions, main="length limit protocol by device")
def command(models: Models, data: Data, format: Format = "table", json: Json = False, **options: Any) -> None:
    """Measure the perplexity of models on your data.

    \b
    Example:
      lossbook eval distilbert/distilgpt2 --data wikitext2 --length 1024
    """
    from lossbook.flows.pipelines.eval import eval_pipeline

    show = shown_as(format, show_scores, "score", ["eval", *models], {"data": data, **options}, EvalOptions, json=json)
    run_command(partial(eval_pipeline, models, data, **options), show, json=json)
