"""The references `previous` and `best`, which are found in each model's own experiment."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

from lossbook.flows.inputs import Inputs
from lossbook.flows.pipelines.checkpoints import Experiments, Known
from lossbook.flows.pipelines.scores import Evaluation
from lossbook.flows.runner import Job, Runner
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import IncompleteCheckpointError, ModelFiles

KEYWORDS = {spelling: word for word in ("previous", "best") for spelling in (word, f"checkpoint:{word}")}


def keyword_of(inputs: Inputs, reference: object, names: Collection[str] | None = None) -> str | None:
    """A model of that name goes first, as it always has: one of a project's `names`, or else a path."""
    if not isinstance(reference, str) or reference not in KEYWORDS:
        return None
    if os.path.lexists(inputs.path(reference)) if names is None else reference in names:
        inputs.notes.append(
            f"The reference is the model called {reference}. For the {reference} checkpoint of each model's "
            f"experiment, write checkpoint:{reference}."
        )
        return None
    return KEYWORDS[reference]


@dataclass(frozen=True)
class References:
    """On one source."""

    inputs: Inputs
    experiments: Experiments
    evaluation: Callable[[ModelFiles], Evaluation]  # of a model as a reference
    comparison: Callable[[Evaluation, ModelFiles], list[Job]]  # the reference's job, then the model's
    hand_out: bool = False

    def jobs(self, keyword: str, models: Sequence[ModelFiles]) -> Iterator[Job]:
        """A model that has no reference stops no other."""
        ranked: dict[int, list[Evaluation]] = {}
        for model in sorted(models, key=lambda one: self.experiments.place_of(one)[1] or 0):
            try:
                experiment, step = self.experiments.place_of(model)
                if experiment is None or (step is None and keyword == "previous"):
                    raise InputError(
                        f"{model.name} has no {'step' if experiment else 'experiment'}, and so no {keyword} "
                        "checkpoint. Give --experiment and --step, or name the reference."
                    )
                known = self.experiments.checkpoints(experiment, model)
                if keyword == "previous":
                    yield from self._previous(model, experiment, [one for one in known if one.step < (step or 0)])
                    continue
                if id(known) not in ranked:
                    ranked[id(known)] = self._rivals(known)
                    yield from (one.job(hand_out=self.hand_out) for one in ranked[id(known)])
                yield self._best(model, experiment, known, ranked[id(known)])
            except LossbookError as error:
                yield Job(label=model.name, work=partial(_fail, error))

    def _previous(self, model: ModelFiles, experiment: str, earlier: list[Known]) -> list[Job]:
        if not earlier:
            self.inputs.notes.append(f"{model.name} is the first checkpoint of {experiment}, and has no previous one.")
            alone = self.evaluation(model)  # its perplexity is still held to the limit
            return [replace(alone.job(hand_out=self.hand_out), breaches=self.comparison(alone, model)[-1].breaches)]
        last = [one for one in earlier if one.step == earlier[-1].step]
        found = {one.digest: one for one in map(self.experiments.weights, reversed(last)) if one}
        if len(found) > 1:
            raise InputError(
                f"{' and '.join(sorted(one.name for one in found.values()))} are both step {last[0].step} of "
                f"{experiment}, with different weights. Name the one to compare {model.name} with."
            )
        if not found:
            return [self._as_before(model, last[0], "previous")]
        return self.comparison(self.evaluation(*found.values()), model)

    def _rivals(self, known: list[Known]) -> list[Evaluation]:
        found: dict[str, Evaluation] = {}
        for one in known:
            try:
                if (model := self.experiments.weights(one)) and model.digest not in found:
                    found[model.digest] = self.evaluation(model)
            except IncompleteCheckpointError as error:
                self.inputs.notes.append(f"{error} Until then it cannot be the best checkpoint.")
        return list(found.values())

    def _best(self, model: ModelFiles, experiment: str, known: list[Known], rivals: list[Evaluation]) -> Job:
        """Which that is, the jobs of the `rivals` show. They have gone before."""
        if not rivals:
            raise InputError(f"No checkpoint of {experiment} has weights to compare {model.name} with. Name one.")
        first = self.comparison(rivals[0], model)[-1]

        def work(runner: Runner) -> list[Entry]:
            done = {entry.slot: entry for entry in runner.entries}
            scored = [(one, done[one.slot]) for one in rivals if one.slot in done]  # the others have failed
            if pending := [one for one, entry in scored if not entry.record_id]:  # so a plan looks no further
                return [*pending[0].job().work(runner), *first.work(runner)]
            settings = {entry.body["setting"] for _, entry in scored}
            if len(settings) != 1:
                raise InputError(
                    f"The checkpoints of {experiment} have no scores on the same tokens, so none is the best. "
                    "Give them one --tokenizer and --length, or name the reference."
                )
            facts = {record.id: record.facts for record in list(runner.records.values())}
            loss, best = min(
                ((facts[str(entry.record_id)]["nll_sum"], one) for one, entry in scored), key=itemgetter(0)
            )
            lost = {one.digest: one for one in known if one.digest not in {rival.model.digest for rival in rivals}}
            better = [
                (row["nll_sum"], one)
                for row in self.experiments.results
                if row["kind"] == "score" and row["given"]["setting"] in settings and row["nll_sum"] < loss
                if (one := lost.get(row["given"]["model_digest"])) and not one.is_in_folder
            ]
            if better:
                return self._as_before(model, min(better, key=itemgetter(0))[1], "best").work(runner)
            return self.comparison(best, model)[-1].work(runner)

        label = f"{model.name} against the best of {experiment} on {rivals[0].data.source.name}"
        return replace(first, label=label, work=work, slot=None, is_dependent=True)

    def _as_before(self, model: ModelFiles, gone: Known, keyword: str) -> Job:
        """Trainers delete old checkpoints. A comparison that was made in time still stands, and meets its limits."""
        ours = self.evaluation(model)
        asked = ours.names | ours.digests | {"reference_digest": gone.digest}
        for row in () if self.hand_out else self.experiments.results:
            if row["kind"] == "comparison" and not row["merged_from"] and asked.items() <= row["given"].items():
                parts = {name: row[name] for name in ("kind", "slot", "digest", "record_id")}
                entries = [Entry(**parts, cached=True, body=row["given"])]
                self.inputs.notes.append(f"{gone.name} is gone, so {model.name} keeps its earlier comparison with it.")
                breaches = self.comparison(ours, model)[-1].breaches
                return Job(label=model.name, work=partial(_repeat, entries), slot=row["slot"], breaches=breaches)
        raise InputError(
            f"The {keyword} checkpoint for {model.name} is {gone.name}, at step {gone.step}, and the weights that were "
            f"scored at {gone.origin} have been deleted or replaced. Put them back, name another reference, or hide "
            "its scores with `lossbook forget`."
        )


def _repeat(entries: list[Entry], runner: Runner) -> list[Entry]:
    return entries


def _fail(error: LossbookError, runner: Runner) -> list[Entry]:
    raise error
