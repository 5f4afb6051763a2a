"""The command `demo`."""

from functools import partial
from typing import TYPE_CHECKING, Any

from lossbook.cli.options import Json, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.result_tables import show_scores
from lossbook.cli.sql import print_query
from lossbook.flows.options.groups import ProjectOptions

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome


@with_options(ProjectOptions, without="allow_pickle trust_remote_code max_memory dask workers", main="device")
def command(json: Json = False, **options: Any) -> None:
    """Score two small models, to try lossbook out.

    The text is Python's own docs and source. It ends with a SQL query on the results.

    \b
    Example:
      lossbook demo
    """
    from lossbook.flows.pipelines.demo import QUERY, demo

    def show(outcome: "Outcome") -> None:
        show_scores(outcome)
        print(f'\nEvery result is in the catalog, down to the token. For example:\n\n$ lossbook sql "{QUERY}"\n')
        print_query(outcome.store, QUERY, "table")

    run_command(partial(demo, **options), show, json=json)
