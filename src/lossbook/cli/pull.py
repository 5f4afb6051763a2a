"""The command `pull`."""

from typing import Any

from lossbook.cli.options import Json, with_options
from lossbook.cli.push import Url, counts, show
from lossbook.flows.options.transfers import PullOptions


@with_options(PullOptions)
def command(url: Url = None, json: Json = False, **options: Any) -> None:
    """Download results from a shared cache.

    \b
    Example:
      lossbook pull s3://team/lossbook --light
    """
    from lossbook.flows.pipelines import remote
    from lossbook.flows.project.remote import with_project

    chosen, options = with_project(url, options)
    done = remote.pull(chosen, **options)
    what = f"{'Would pull' if options['dry_run'] else 'Pulled'} {counts(done)} from {done.remote}."
    what += f" {done.left_out:,} large objects stay there." * bool(done.left_out)
    show(done, what, "Run `lossbook push --force` from a store that has them, or else delete them there.", json=json)
