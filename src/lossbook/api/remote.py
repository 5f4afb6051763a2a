"""`push` and `pull`."""

import logging
from typing import Unpack

from lossbook.flows.options.groups import Spec
from lossbook.flows.options.transfers import PullOptions, PushOptions
from lossbook.flows.pipelines import remote
from lossbook.flows.process_globals import restore_globals
from lossbook.flows.project.remote import with_project
from lossbook.store.formatting import visible
from lossbook.store.remote.transfer import Transfer

__all__ = ["Transfer", "pull", "push"]

log = logging.getLogger("lossbook")


@restore_globals()
def push(url: Spec | None = None, **options: Unpack[PushOptions]) -> Transfer:
    """Upload what the remote lacks, the corpus's text and tokens among it. The options are those of `lossbook push`."""
    chosen, given = with_project(url, dict(options))
    return _logged(remote.push(chosen, **given))


@restore_globals()
def pull(url: Spec | None = None, **options: Unpack[PullOptions]) -> Transfer:
    """Download what the store lacks. The options are those of `lossbook pull`."""
    chosen, given = with_project(url, dict(options))
    return _logged(remote.pull(chosen, **given))


def _logged(done: Transfer) -> Transfer:
    for note in (*done.notes, *(f"{file} is damaged or malformed, and was left out." for file in done.damaged[:10])):
        log.warning(visible(note))
    return done
