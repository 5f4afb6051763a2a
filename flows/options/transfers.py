"""The options of `push` and `pull`."""

from collections.abc import Sequence
from typing import Annotated

from lossbook.flows.options.declare import Option
from lossbook.flows.options.groups import StoreOptions


class TransferOptions(StoreOptions, total=False):
    only: Annotated[
        str | Sequence[str] | None,
        Option("Only the results with this score id, model or name, and their lineage. Repeatable.", "REF"),
    ]
    dry_run: Annotated[bool, Option("Say how much would be copied, and copy nothing.")]
    quiet: Annotated[bool, Option("Show no progress.")]


class PushOptions(TransferOptions, total=False):
    weights: Annotated[bool, Option("Upload model weights too: quantized models, and references' output heads.")]
    force: Annotated[bool, Option("Upload also what seems to be there, to repair a damaged remote.")]


class PullOptions(TransferOptions, total=False):
    light: Annotated[bool, Option("Leave the large objects there: text, tokens, per-token values, states, weights.")]
