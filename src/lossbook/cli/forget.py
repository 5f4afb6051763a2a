"""The command `forget`."""

from typing import TYPE_CHECKING, Annotated

import typer

from lossbook.cli.options import StoreFolder
from lossbook.flows.terminal import visible

if TYPE_CHECKING:
    pass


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
    from lossbook.flows.session import execute

    body = execute(upkeep.forget_request(score_id, store)).entries[0].body
    print(visible(f"Forgot {body['score_id']}: {'; '.join(body['names'])}."))
