"""The command `forget`."""

from typing import Annotated

import typer

from lossbook.cli.options import StoreFolder
from lossbook.store.formatting import visible


def command(
    score_id: Annotated[str, typer.Argument(metavar="SCORE_ID", help="From the view `perplexity`.")],
    store: StoreFolder = None,
) -> None:
    """Hide a mistaken score from `perplexity` and `comparisons`. It stays in the history, and is back if asked for.

    \b
    Example:
      lossbook forget fb45e01abebf
    """
    from lossbook.flows.pipelines import upkeep

    body = upkeep.forget_pipeline(score_id, store=store).entries[0].body
    print(visible(f"Forgot {body['score_id']}: {'; '.join(body['names'])}."))
