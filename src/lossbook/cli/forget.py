"""The command `forget`."""

from typing import Annotated

import typer

from lossbook.cli.options import StoreFolder
from lossbook.store.formatting import visible


def command(
    score_id: Annotated[
        str, typer.Argument(metavar="SCORE_ID", help="As `eval` prints it, or from the view `perplexity`.")
    ],
    store: StoreFolder = None,
) -> None:
    """Hide a score that was a mistake.

    It leaves the views `perplexity` and `comparisons`, but stays in the history. Asking for it again brings it back.

    \b
    Example:
      lossbook forget fb45e01abebf
    """
    from lossbook.flows.pipelines import upkeep

    body = upkeep.forget_pipeline(score_id, store=store).entries[0].body
    print(visible(f"Forgot {body['score_id']}: {'; '.join(body['names'])}."))
