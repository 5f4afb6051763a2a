"""What is wrong in a run, and what earlier runs and the user have said of it.

Each failure has a key, which an acceptance settles: the digest of the weights, with the limit and the tokens that they
failed on, or with nothing more if they cannot be scored at all. So new weights, or another limit, are judged afresh.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lossbook.catalog.lookups import current_of_kind, earlier_errors, failed_gates
from lossbook.store.errors import LossbookError
from lossbook.store.folder import Store


@dataclass(frozen=True, kw_only=True)
class Problem:
    """An error, or a limit that was exceeded."""

    keys: tuple[str, ...]  # of the failures that it tells of
    text: str
    error: LossbookError | None = None
    slot: str | None = None  # of the result that is beyond a limit
    model: str | None = None  # as `lossbook accept` takes it, if that can settle this
    is_new: bool = True


def unusable_key(digest: str) -> str:
    """As catalog/views/6_unattended.sql spells it."""
    return f"unusable:{digest}"


def to_accept(name: str, digest: str) -> str:
    """A name that a shell or a chat service might read as something else gives way to the digest."""
    return name if re.fullmatch(r"[\w./][\w./-]*", name) else digest[:12]


def accept_command(model: str, flags: Sequence[str] = ()) -> str:
    return shlex.join(["lossbook", "accept", model, *flags, "--reason", "WHY"])


class Verdicts:
    """It asks the catalog only once something is wrong."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def reason(self, key: str) -> str | None:
        """Why this failure was accepted, if it was."""
        return self._reasons.get(key)

    def is_new(self, problem: Problem) -> bool:
        return not all(map(self.is_known, problem.keys)) if problem.model else problem.text not in self._errors

    def is_known(self, key: str) -> bool:
        return key in self._failed

    @property
    def has_unusable(self) -> bool:
        """Whether any model that cannot be scored was accepted."""
        return any(reason and key.startswith(unusable_key("")) for key, reason in self._reasons.items())

    @cached_property
    def gated(self) -> set[str]:
        """The slots of the gates that have limits on record."""
        return {slot for slot, body in current_of_kind(self._store, "gate").items() if body["limits"]}

    @cached_property
    def _reasons(self) -> dict[str, str | None]:
        return {body["key"]: body["reason"] for body in current_of_kind(self._store, "acceptance").values()}

    @cached_property
    def _failed(self) -> set[str]:
        return {row["key"] for row in failed_gates(self._store)}

    @cached_property
    def _errors(self) -> set[str]:
        return earlier_errors(self._store)
