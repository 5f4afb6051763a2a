"""The references `previous` and `best`, which are found in each model's own experiment."""

import itertools
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import CompareOptions
from lossbook.flows.pipelines.checkpoints import Experiments, Known
from lossbook.flows.pipelines.comparisons import Baseline, as_reference, compared
from lossbook.flows.pipelines.gates import judge_again
from lossbook.flows.pipelines.metrics import without_kl
from lossbook.flows.pipelines.scores import Evaluation, Scored
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Run
from lossbook.flows.unusable import files_digest
from lossbook.flows.verdicts import unusable_key
from lossbook.store.errors import InputError
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import IncompleteCheckpointError, ModelFiles

Rivals = list[tuple[Evaluation, Scored | None]]  # one that failed has no score

KEYWORDS = {spelling: word for word in ("previous", "best") for spelling in (word, f"checkpoint:{word}")}


def keyword_of(inputs: Inputs, reference: object, names: Collection[str] | None = None) -> str | None:
    """A model of that name goes first: one of a project's `names`, or else a path."""
    if not isinstance(reference, str) or reference not in KEYWORDS:
        return None
    if os.path.lexists(inputs.path(reference)) if names is None else reference in names:
        inputs.notes.append(
            f"The reference is the model called {reference}. For the {reference} checkpoint of each model's "
            f"experiment, write checkpoint:{reference}."
        )
        return None
    return KEYWORDS[reference]


def compare_checkpoints(
    run: Run,
    keyword: str,
    models: Sequence[ModelFiles],
    data_of: Callable[[ModelFiles], EvalData],
    options: CompareOptions,
    excluded: Collection[str] = (),
    others: Sequence[ModelFiles] = (),
) -> None:
    """On one source. A model that has no reference stops no other.

    Checkpoints at the `excluded` origins are no references. The `others` may be, though they are not compared.
    """
    experiments = Experiments(run.inputs, [*models, *others])
    references = _References(run, models, experiments, data_of, options, excluded)
    for model in sorted(models, key=lambda one: experiments.place_of(one)[1] or 0):
        with run.tolerating():
            experiment, step = experiments.place_of(model)
            if experiment is None or (step is None and keyword == "previous"):
                raise InputError(
                    f"{model.name} has no {'step' if experiment else 'experiment'}, and so no {keyword} "
                    "checkpoint. Give --experiment and --step, or name the reference."
                )
            known = experiments.checkpoints(experiment, model)
            if keyword == "previous":
                references.previous(model, experiment, [one for one in known if one.step < (step or 0)])
            else:
                references.best(model, experiment, known)


class _References:
    def __init__(
        self,
        run: Run,
        models: Sequence[ModelFiles],
        experiments: Experiments,
        data_of: Callable[[ModelFiles], EvalData],
        options: CompareOptions,
        excluded: Collection[str],
    ) -> None:
        self._run, self._models, self._data_of, self._options = run, models, data_of, options
        self._hand_out, self._excluded = "out" in options, excluded
        self._experiments = experiments
        self._rivals: dict[int, Rivals] = {}  # for each list of checkpoints

    def previous(self, model: ModelFiles, experiment: str, earlier: list[Known]) -> None:
        run = self._run
        while earlier and self._is_written_off(earlier[-1]):
            earlier = earlier[:-1]
        if not earlier:
            run.note(f"{model.name} is the first checkpoint of {experiment}, and has no previous one.")
            alone = self._evaluation(model)  # its perplexity is still held to the limit
            run.job(alone.label, partial(alone.report, run, without_kl(self._options), hand_out=self._hand_out))
            return
        last = [one for one in earlier if one.step == earlier[-1].step]
        found = {one.digest: one for one in map(self._experiments.weights, reversed(last)) if one}
        if len(found) > 1:
            raise InputError(
                f"{' and '.join(sorted(one.name for one in found.values()))} are both step {last[0].step} of "
                f"{experiment}, with different weights. Name the one to compare {model.name} with."
            )
        if not found:
            run.job(model.name, partial(self._as_before, model, last[0], "previous"))
            return
        baseline = Baseline(self._evaluation(*found.values()), self._options, self._hand_out, "previous")
        ours = compared(model, baseline.reference, self._options)
        run.job(baseline.reference.label, partial(baseline.prepare, run, [ours]))
        run.job(baseline.label(model.name), partial(baseline.compare, run, ours))

    def best(self, model: ModelFiles, experiment: str, known: list[Known]) -> None:
        if id(known) not in self._rivals:
            self._rivals[id(known)] = self._score_all(known)
        if not (rivals := self._rivals[id(known)]):
            raise InputError(f"No checkpoint of {experiment} has weights to compare {model.name} with. Name one.")
        label = f"{model.name} against the best of {experiment} on {rivals[0][0].data.source.name}"
        self._run.job(label, partial(self._against_best, model, experiment, known, rivals))

    def _is_written_off(self, known: Known) -> bool:
        """Whether the project excludes it, or it cannot be scored and that was accepted."""
        if known.origin in self._excluded:
            return True
        if not self._run.verdicts.has_unusable:
            return False
        try:
            digest = weights.digest if (weights := self._experiments.weights(known)) else ""
        except InputError:
            digest = files_digest(Path(known.origin))
        return bool(self._run.verdicts.reason(unusable_key(digest)))

    def _evaluation(self, model: ModelFiles) -> Evaluation:
        return as_reference(model, self._data_of(model), self._options, self._models)

    def _score_all(self, known: list[Known]) -> Rivals:
        run, found = self._run, dict[str, Evaluation]()
        for one in itertools.filterfalse(self._is_written_off, known):
            try:
                if (model := self._experiments.weights(one)) and model.digest not in found:
                    found[model.digest] = self._evaluation(model)
            except IncompleteCheckpointError as error:
                run.note(f"{error} Until then it cannot be the best checkpoint.")
        return [
            (one, run.job(one.label, partial(one.report, run, {}, hand_out=self._hand_out))) for one in found.values()
        ]

    def _against_best(self, model: ModelFiles, experiment: str, known: list[Known], rivals: Rivals) -> None:
        run, scored = self._run, [(one, score) for one, score in rivals if score]
        run.wait_for([one.label for one, score in rivals if not score])
        settings = {score.entry.body["setting"] for _, score in scored}
        if len(settings) != 1:
            raise InputError(
                f"The checkpoints of {experiment} have no scores on the same tokens, so none is the best. "
                "Give them one --tokenizer and --length, or name the reference."
            )
        loss, best = min(((score.record.facts["nll_sum"], one) for one, score in scored), key=itemgetter(0))
        present = {one.model.digest for one, _ in rivals}
        lost = [one for one in known if one.digest and one.digest not in present and not one.is_in_folder]
        lost = [one for one in lost if one.origin not in self._excluded]
        peers = present | {one.digest for one in known if one.digest}
        if gone := self._experiments.unbeaten(lost, peers, settings.pop(), best.data.source.name, loss):
            self._as_before(model, gone, "best")
        else:
            Baseline(best, self._options, self._hand_out, "best").compare(run, compared(model, best, self._options))

    def _as_before(self, model: ModelFiles, gone: Known, keyword: str) -> None:
        """Trainers delete old checkpoints. A comparison that was made in time still stands, and meets its limits."""
        ours = self._evaluation(model)
        asked = ours.names | ours.digests | {"reference_digest": gone.digest}
        for row in () if self._hand_out else self._experiments.results:
            if row["kind"] == "comparison" and asked.items() <= row["given"].items():
                parts = {name: row[name] for name in ("kind", "slot", "digest", "record_id")}
                self._run.note(f"{gone.name} is gone, so {model.name} keeps its earlier comparison with it.")
                self._run.add(entry := Entry(**parts, cached=True, body=row["given"]))
                judge_again(self._run, self._options, entry, keyword)
                return
        raise InputError(
            f"The {keyword} checkpoint for {model.name} is {gone.name}, at step {gone.step}, and the weights that were "
            f"scored at {gone.origin} have been deleted or replaced. Put them back, name another reference, or hide "
            "its scores with `lossbook forget`."
        )
