"""The checkpoints of a model's experiment: those that were given, those in its folder, and those scored here before.

What was pulled or merged from another store does not count: a colleague's `run/checkpoint-10` is of their own run.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from pathlib import Path

from lossbook.catalog.experiments import checkpoint_of
from lossbook.catalog.lookups import checkpoint_results, losses_ever
from lossbook.flows.inputs import Inputs
from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.places import open_place
from lossbook.tasks.models.training import training_of


@dataclass(frozen=True)
class Known:
    """A checkpoint whose weights have not been looked at, unless it was given."""

    name: str
    origin: str
    step: int
    digest: str | None = None  # as it was scored
    is_in_folder: bool = False  # then whatever weights it has now are those of its step
    given: ModelFiles | None = None


class Experiments:
    def __init__(self, inputs: Inputs, models: Sequence[ModelFiles]) -> None:
        self._inputs, self.results = inputs, checkpoint_results(inputs.store)
        self._scores = [row for row in self.results if row["kind"] == "score"]
        self._names = {  # by folder, as the catalog has them
            home: row["experiment"]
            for row in self._scores
            if (home := checkpoint_of(row["given"]["model"], row["origin"], row["given"].get("training", {})).home)
        }
        self._given = [(model, *self.place_of(model)) for model in models]
        self._found: dict[tuple[str, bool], list[Known]] = {}

    def place_of(self, model: ModelFiles) -> tuple[str | None, int | None]:
        """Its experiment and step. An experiment that is new, and whose name is taken, goes by its folder."""
        own = model.origin, model.digest, model.name
        for row in () if model.training.is_given else self._scores:
            if (row["origin"], row["given"]["model_digest"], row["given"]["model"]) == own:  # it may have been given
                return row["experiment"], row["step"]
        found = checkpoint_of(model.name, model.origin, asdict(model.training))
        if found.home and found.home not in self._names:
            self._names[found.home] = found.home if found.experiment in self._names.values() else found.experiment
        return self._names[found.home] if found.home else found.label, found.step

    def checkpoints(self, experiment: str, like: ModelFiles) -> list[Known]:
        """By step. From a folder it takes GGUF files if `like` is one, and else folders."""
        if (key := (experiment, like.origin.endswith(".gguf"))) not in self._found:
            found = {
                (row["origin"], row["step"]): Known(body["model"], row["origin"], row["step"], body["model_digest"])
                for row in self._scores
                if row["experiment"] == experiment and (body := row["given"])
            }
            for one in self._in_folder(*key):
                found[one.origin, one.step] = replace(found.get((one.origin, one.step), one), is_in_folder=True)
            given = [
                Known(model.name, model.origin, step, given=model)
                for model, its, step in self._given
                if its == experiment and step is not None
            ]
            places = {(one.origin, one.step) for one in given}
            others = [one for place, one in found.items() if place not in places]
            self._found[key] = sorted([*given, *others], key=lambda one: one.step)
        return self._found[key]

    def weights(self, known: Known) -> ModelFiles | None:
        """None if those that were scored are no longer there."""
        if known.given:
            return known.given
        inputs = self._inputs
        for spec in (known.origin, str(inputs.store.root.parent / known.name)):  # the project may have moved
            with contextlib.suppress(*() if known.is_in_folder else [InputError]):
                if not (spec.startswith("hf:") or inputs.path(spec).exists()):
                    continue
                model = replace(inputs.model(spec), name=known.name)
                if known.digest in (None, model.digest):
                    return model
                if known.is_in_folder:
                    inputs.notes.append(f"{known.name} has other weights than when it was last scored. They are used.")
                    return model
        return None

    def unbeaten(self, lost: list[Known], peers: set[str], setting: str, dataset: str, loss: float) -> Known | None:
        """Of the checkpoints whose weights are gone, one that may be better than those whose best has this `loss`.

        One that has no score on these tokens is judged on those that it last had, against the `peers` scored there.
        """
        scores = losses_ever(self._inputs.store, sorted(peers)) if lost else []
        found = []
        for one in lost:
            own = [row for row in scores if row["model_digest"] == one.digest]
            if same := [row["nll_sum"] for row in own if row["setting"] == setting]:
                found += [(same[-1], one)] if same[-1] < loss else []
                continue
            last = {row["dataset"]: row for row in own}
            for row in [last[dataset]] if dataset in last else last.values():
                if not any(
                    other["setting"] == row["setting"] and other["nll_sum"] < row["nll_sum"] for other in scores
                ):
                    found.append((math.inf, one))
        return min(found, key=itemgetter(0))[1] if found else None

    def _in_folder(self, experiment: str, is_gguf: bool) -> Iterator[Known]:
        homes = [Path(home) for home, name in self._names.items() if name == experiment and home.startswith("/")]
        for path in sorted(path for home in homes for path in home.glob("*.gguf" if is_gguf else "*/")):
            with contextlib.suppress(LossbookError), open_place(str(path), self._inputs.base) as place:
                name, training = self._inputs.name_of(path), training_of(place)
                self._inputs.notes += training.notes(name)
                if (step := checkpoint_of(name, str(path), asdict(training)).step) is not None:
                    yield Known(name, str(path), step, is_in_folder=True)
