"""Where a model stands in its training, as its trainer or the user says. None of it is keyed."""

from dataclasses import dataclass
from typing import Any

from lossbook.store.errors import LossbookError
from lossbook.store.hashing import noting_files
from lossbook.store.memo import remembered
from lossbook.tasks.models.places import Place

STATE = "trainer_state.json"
MAX_STEP = 2**63 - 1


@dataclass(frozen=True, kw_only=True)
class Training:
    """What it leaves out, the catalog takes from the model's name (catalog/experiments.py)."""

    step: int | None = None
    experiment: str | None = None
    folder: str | None = None  # the experiment's, for a model in memory
    is_given: bool = False
    is_unreadable: bool = False  # then the name is not trusted either

    @property
    def body(self) -> dict[str, Any]:
        """For an entry."""
        said = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        return {"training": said} if said else {}

    def notes(self, name: str) -> list[str]:
        unknown = f"The {STATE} of {name} has no global_step that can be read, so its step is unknown. Give --step."
        return [unknown] if self.is_unreadable and self.step is None else []


def training_of(place: Place) -> Training:
    if STATE not in place.files:
        return Training()
    try:
        with noting_files():  # apart from the model's, as the trainer may write it again while the model is scored
            digest = place.digest(STATE)
        step = remembered([STATE, digest], lambda: place.settings(STATE).get("global_step"))  # the log can be long
    except (LossbookError, OSError):
        step = None
    return Training(step=step) if type(step) is int and 0 <= step <= MAX_STEP else Training(is_unreadable=True)
