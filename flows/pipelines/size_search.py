"""`quantize --size`: make the chosen mix and its stock rivals, compare them on held-out text, and write the winner."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from lossbook.flows.options.declare import pick
from lossbook.flows.options.groups import CompareOptions, LoadOptions
from lossbook.flows.options.quantizers import SCHEME, QuantizeOptions, SizeOptions
from lossbook.flows.pipelines.comparisons import Baseline, compared
from lossbook.flows.pipelines.holdout import Holdout
from lossbook.flows.pipelines.quantization import CHOSEN, Quantized
from lossbook.flows.pipelines.quantization_job import QuantizationJob, QuantizeRequest
from lossbook.flows.pipelines.registration import last_registration
from lossbook.flows.pipelines.size_plan import SizePlan, plan_for
from lossbook.flows.quantities import parse_size
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.engines.scorer import TRANSFORMERS
from lossbook.tasks.engines.transformers.gguf.architectures import ARCHITECTURES
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.llama_cpp import programs
from lossbook.tasks.quantizers.llama_cpp.mixes import NOT_STOCK, Types
from lossbook.tasks.quantizers.llama_cpp.quantizer import prepare
from lossbook.tasks.quantizers.llama_cpp.size_steps import judge_types
from lossbook.tasks.quantizers.models import is_quantized
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.quantizers.tensors import listed_names

T = TypeVar("T")
TOOL, ANY_SCHEME = "llama.cpp", "Q4_K_M"
CLASHING = ("pure", *programs.FILTERS)  # with these, the tool would not make what was measured


@dataclass(eq=False)
class _Candidate:
    scheme: str
    job: QuantizationJob  # that would hand it over
    types: Types
    budget: int
    model: ModelFiles | None = None
    divergences: list[Stored] = field(default_factory=list)  # on each source


@dataclass(eq=False)
class SizeSearch:
    job: QuantizationJob  # whatever the scheme turns out to be
    size: int | str  # bytes, or a scheme
    holdout: Holdout
    options: QuantizeOptions
    _labels: list[str] = field(default_factory=list)  # of its jobs so far
    _winner: QuantizationJob | None = None

    @classmethod
    def of(cls, request: QuantizeRequest) -> "SizeSearch":
        base, options = request.base, request.options
        if request.tool != TOOL:
            raise InputError(f"--size chooses the types of a GGUF file. Give --with {TOOL}, or a --scheme.")
        if base.gguf_file or is_quantized(base):
            kind = "a GGUF file" if base.gguf_file else "quantized"
            raise InputError(
                f"--size needs gradients, and {base.name} gives none, as it is {kind}. "
                "Give the original transformers model, as a folder or a Hub id, with --converter."
            )
        if request.rows is None:
            raise InputError("--size measures the model on a calibration set. Name one, as with --calibration.")
        if SCHEME in f"{request.out} {request.name}":
            raise InputError(f"--size writes one file, whose scheme is not known beforehand. Drop {SCHEME}.")
        job = request.job(ANY_SCHEME, is_published=True)
        setup = job.quantization.setup
        if clashing := [option for option in CLASHING if option in setup.options]:
            raise InputError(f"--tool-option {clashing[0]} does not go with --size. Drop it.")
        size = str(options["size"]).strip()
        if re.match(r"[a-zA-Z]", size):
            size = programs.checked_scheme(setup.tool, size)
            if NOT_STOCK.fullmatch(size):
                raise InputError(f"{size} is not a mix for any model. Give --size in bytes, as in 4.5GB.")
        asked = size if size[:1].isalpha() else parse_size(size, "--size")
        scoring = pick({**pick(options, SizeOptions), **pick(options, LoadOptions)}, CompareOptions)  # not the recipe's
        holdout = Holdout.of(request.inputs, base, request.rows, request.holdouts, scoring)
        return cls(job, asked, holdout, options)

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def _engine(self) -> str:
        return self.options.get("engine") or TRANSFORMERS

    def model(self, run: Run) -> ModelFiles:
        run.wait_for(self._labels)
        if self._winner is None:
            raise InputError(f"{self.name} could not be made, so it is not scored.")
        return self._winner.model(run)

    def start(self, run: Run) -> None:
        """After a failure nothing more is begun: a verdict without one of its rivals would be no verdict."""
        has_failed = False

        def job(label: str, work: Callable[[], T]) -> T | None:
            nonlocal has_failed
            if has_failed:
                return None
            result, has_failed = run.job(label, work, is_needed=True), run.last_job_failed
            self._labels.append(label)
            return result

        baselines = job(f"check the held-out text of {self.name}", partial(self.holdout.checked, run)) or []
        plan = job(f"choose the types of {self.name}", partial(self._plan, run))
        candidates = self._candidates(plan) if plan else []
        for baseline in baselines:
            job(baseline.reference.label, partial(baseline.prepare, run))
        for candidate in candidates:
            job(f"quantize {self._name(candidate)}", partial(self._register, run, candidate))
            for baseline in baselines:
                job(baseline.label(self._name(candidate)), partial(self._compare, run, candidate, baseline))
        job(self.job.label, partial(self._hand_over, run, candidates, plan))

    def _plan(self, run: Run) -> SizePlan:
        run.wait_for(self._labels)
        quantization = self.job.quantization
        converted = prepare(quantization.steps(run), replace(quantization.setup, imatrix=None), None).gguf
        if self._engine == TRANSFORMERS and converted.architecture not in ARCHITECTURES:  # before the hours of work
            raise InputError(
                f"{converted.name} becomes a GGUF file of the architecture {converted.architecture}, which "
                "transformers cannot score. Add --engine llama.cpp."
            )
        return plan_for(run, quantization, self.holdout.rows(run), self.holdout.reference, self.size)

    def _candidates(self, plan: SizePlan) -> list[_Candidate]:
        """The chosen mix comes first."""
        general = self.job.quantization

        def stock(scheme: str) -> QuantizationJob:
            use = programs.calibration_use(scheme, general.setup.tensor_types, general.setup.options)
            matrix = None if use == "ignored" else general.setup.imatrix
            setup = replace(general.setup, scheme=scheme, calibration_use=use, imatrix=matrix, least_bytes=0)
            rows = None if use == "ignored" or matrix else self.job.rows
            return replace(self.job, quantization=replace(general, setup=setup), rows=rows)

        patterns = tuple((programs.exactly(tensor), kind) for tensor, kind in plan.chosen.items())
        setup = replace(general.setup, scheme=plan.scheme, chosen_types=patterns, least_bytes=0)
        unmatched = (
            f"{len(plan.unmatched)} of its tensors keep the types of {plan.scheme}, since they match no weight of the "
            f"base that the set reaches: {listed_names(plan.unmatched)}."
        )
        ours = replace(general, setup=setup, warnings=(unmatched,) if plan.unmatched else ())
        types = {**plan.stock[plan.scheme], **plan.chosen}
        return [
            _Candidate(CHOSEN, replace(self.job, quantization=ours), types, plan.budget),
            *(_Candidate(scheme, stock(scheme), plan.stock[scheme], plan.budget) for scheme in plan.rivals),
        ]

    def _name(self, candidate: _Candidate) -> str:
        return f"{self.name} {candidate.scheme}"

    def _made(self, run: Run, candidate: _Candidate) -> Quantized:
        return replace(candidate.job, target=None, name=self._name(candidate)).made(run)

    def _register(self, run: Run, candidate: _Candidate) -> None:
        made = self._made(run, candidate)
        _check(made, candidate.types, candidate.budget)
        candidate.model = made.model
        # The same bytes may be a file of the user's, which keeps its name.
        earlier = last_registration(run, made.model)
        run.add(*[replace(made.entries[-1], body=earlier)] if earlier else made.entries)

    def _compare(self, run: Run, candidate: _Candidate, baseline: Baseline) -> None:
        model = compared(self._made(run, candidate).model, baseline.reference, self.holdout.options)
        candidate.divergences.append(baseline.compare(run, model).record.pieces[-1])

    def _hand_over(self, run: Run, candidates: list[_Candidate], plan: SizePlan | None) -> None:
        run.wait_for(self._labels)
        assert plan
        sources = [source.name for source, _ in self.holdout.sources]
        divergences = [one for candidate in candidates for one in candidate.divergences]
        record = run.step(judge_types(divergences=divergences, sources=len(sources)))
        index, reason = decision([one.scheme for one in candidates], sources, record.facts["figures"])
        self._winner = candidates[index].job
        made = self._winner.report(run)

        def described(candidate: _Candidate) -> dict[str, Any]:
            assert candidate.model
            known = ((name, plan.sensitivities.get(name, {}).get(kind)) for name, kind in candidate.types.items())
            return {
                "scheme": candidate.scheme,
                "digest": candidate.model.digest,
                "size": candidate.model.size,
                "predicted_kl": {name: kl for name, kl in known if kl is not None},
            }

        body = {"name": self.name, "budget": plan.budget, "datasets": sources, "written": index, "reason": reason}
        body |= {"engine": self._engine, "candidates": list(map(described, candidates))}
        slot, cached = digest_of(["allocation", self.name, made.model.origin]), run.is_hit(record)
        run.add(
            Entry(
                kind="allocation", slot=slot, digest=record.output.digest, record_id=record.id, cached=cached, body=body
            )
        )


def decision(schemes: Sequence[str], sources: Sequence[str], figures: list[list[dict[str, Any]]]) -> tuple[int, str]:
    """Which model to write, and why. `figures` hold the first against each, on each source and then on all."""
    if len(schemes) == 1:
        return 0, "No stock mix fits, so there was none to compare the chosen mix with."
    rivals = sorted(range(1, len(schemes)), key=lambda index: figures[index][-1]["kl_mean"])
    instead = f"so the stock mix {schemes[rivals[0]]} was written."
    for index in rivals:
        if worse := [name for name, one in zip(sources, figures[index], strict=False) if one["verdict"] == "worse"]:
            return rivals[0], f"The chosen mix is clearly worse than {schemes[index]} on {', '.join(worse)}, {instead}"
    for index in rivals:
        if figures[index][-1]["verdict"] != "better":
            return rivals[0], f"The chosen mix is not clearly better than {schemes[index]} overall, {instead}"
    beaten = " and ".join(schemes[index] for index in rivals)
    return 0, f"The chosen mix is clearly better than {beaten} overall, and not clearly worse on any source."


def _check(made: Quantized, planned: Types, budget: int) -> None:
    """The tool does not always do as it is told, and does not say so."""
    name = made.model.name
    for tensor in made.record.facts["tensors"]:
        if tensor["type"] != planned[tensor["name"]]:
            raise ToolError(
                f"In {name}, {tensor['name']} is {tensor['type']} and should be {planned[tensor['name']]}, so nothing "
                "was written. Use another build of llama.cpp."
            )
    if made.model.size > budget:
        raise ToolError(
            f"{name} has {made.model.size:,} bytes, which is over {budget:,}, so nothing was written. "
            "Use another build of llama.cpp."
        )
