"""`LossbookCallback`. Only this module of the API imports transformers."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from lossbook.api.calls import InMemory
from lossbook.flows.options.declare import check_least, checked
from lossbook.flows.options.groups import CallbackOptions, Data, StepOptions
from lossbook.flows.outcome import log
from lossbook.flows.pipelines.training import training_pipeline
from lossbook.store.errors import InputError
from lossbook.store.formatting import visible
from lossbook.tasks.models.in_memory import refuse_sharded

Figures = dict[str, float]
LOGGED = ("perplexity", "ci_low", "ci_high", "bits_per_byte")
MAX_BUFFER = 1 << 16  # elements; larger ones are masks and quantized weights, which no forward pass changes


class LossbookCallback(TrainerCallback):
    """Scores a Trainer's model at each evaluation, and logs `eval_lossbook_loss`, `eval_lossbook_perplexity` and more.

    `data` may be a dict of several, whose keys go into those names. `every` also scores each N steps. The options are
    those of `evaluate`; `tokenizer` is the Trainer's unless given, and `experiment` the name of its `output_dir`.
    """

    def __init__(
        self,
        data: "Data | Mapping[str, Data]",
        *,
        experiment: str | None = None,
        every: int | None = None,
        dataset: str | None = None,
        **options: Unpack[CallbackOptions],
    ) -> None:
        check_least("every", every, 1)
        if refused := {"dry_run", "dask", "workers"} & checked(options, CallbackOptions).keys():
            raise InputError(f"{min(refused)} has no meaning for a model in training. Drop it.")
        self._metrics = list(checked(options, CallbackOptions).get("metrics") or ())
        if taken := {"loss", *LOGGED}.intersection(self._metrics):
            raise InputError(f"The callback logs {min(taken)} by itself. Give that metric another name.")
        if dataset is not None and isinstance(data, Mapping):
            raise InputError("dataset is one name, and there are several datasets. Drop it.")
        self._dataset = dataset
        self._data = {f"{key}_": one for key, one in data.items()} if isinstance(data, Mapping) else {"": data}
        self._options, self._experiment, self._every = options, experiment, every
        self._is_training = False
        self._last: tuple[int, Figures] | None = None
        self._trial: Path | None = None  # its folder within `output_dir`, in a hyperparameter search
        self._told: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Read and tokenize the data, so that a wrong option or row costs no training."""
        self._is_training, self._last = True, None
        _refuse_split(args, parts["model"])
        self._refuse_greater_is_better(args)
        self._trial = _trial_folder(args) if state.is_hyper_param_search else None
        _from_first_process(state, lambda: self._score(args, state.global_step, parts, prepare_only=True))

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        is_last = control.should_training_stop and args.eval_strategy == "no"  # so that the summary stays the last log
        if is_last or (self._every and state.global_step % self._every == 0):
            self._figures(args, state, control, parts)

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = parts["metrics"]
        # Ours go first: a notebook's progress table takes the last name that ends in _loss for the Trainer's own.
        merged = self._figures(args, state, control, parts) | metrics
        metrics.clear()
        metrics.update(merged)

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.eval_strategy == "no":
            self._figures(args, state, control, parts)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.on_save(args, state, control, **parts)
        self._is_training = False

    def _refuse_greater_is_better(self, args: Any) -> None:
        """The Trainer assumes it for any name that does not end in `loss`."""
        ours = {f"lossbook_{key}{name}" for key in self._data for name in ("loss", *LOGGED)}
        if args.greater_is_better and (args.metric_for_best_model or "").removeprefix("eval_") in ours:
            raise InputError(
                f"A lower {args.metric_for_best_model} is better, but the Trainer would keep the checkpoint with the "
                "highest. Give TrainingArguments greater_is_better=False."
            )

    def _figures(self, args: Any, state: Any, control: Any, parts: dict[str, Any]) -> Figures:
        step = state.global_step
        if self._is_training and self._last and self._last[0] == step:  # as with several eval datasets
            return self._last[1]
        if not self._is_training and args.load_best_model_at_end and state.best_model_checkpoint:
            step = state.best_global_step  # its weights have been put back
        _refuse_split(args, parts["model"])

        def score() -> Figures:
            with _evaluation_weights(parts.get("optimizer")):
                return self._score(args, step, parts)

        figures = _from_first_process(state, score)
        self._last = step, figures
        logs = figures | ({} if state.epoch is None else {"epoch": state.epoch})
        state.log_history.append(logs | {"step": state.global_step})
        # TensorBoard, W&B and the like come before us and listen only to `on_log`, so they have already sent the
        # Trainer's figures. `Trainer.log` would cancel this step's own line.
        if handler := _caller(CallbackHandler):
            handler.call_event("on_log", args, state, control, logs=logs)
        return figures

    def _score(self, args: Any, step: int, parts: dict[str, Any], *, prepare_only: bool = False) -> Figures:
        figures: Figures = {}
        for key, data in self._data.items():
            try:
                found = self._score_on(data, args, step, parts, prepare_only)
            except Exception as error:
                if prepare_only or not self._is_training:
                    raise
                # The run is worth more than one point. NaN is never the best model, and a missing figure would end it.
                log.error(visible(f"Step {step} was not scored, and training goes on. {error}"))
                found = dict.fromkeys(("loss", "perplexity", *self._metrics), math.nan)
            figures |= {f"eval_lossbook_{key}{name}": value for name, value in found.items()}
        return figures

    def _score_on(self, data: Data, args: Any, step: int, parts: dict[str, Any], prepare_only: bool) -> Figures:
        tokenizer = self._options.get("tokenizer") or parts.get("processing_class")
        if tokenizer is None:
            raise InputError("The Trainer has no processing_class. Give LossbookCallback a tokenizer.")
        folder, experiment = Path(args.output_dir), self._experiment
        if self._trial:
            folder, experiment = folder / self._trial, experiment and f"{experiment}/{self._trial}"
        with InMemory() as objects, _borrowed(parts["model"]):
            options = objects.options({**self._options, "tokenizer": getattr(tokenizer, "tokenizer", tokenizer)})
            model, at = objects.model(parts["model"], None), StepOptions(experiment=experiment, step=step)
            source = objects.data(data, self._dataset)
            outcome = training_pipeline(model, source, folder, at, prepare_only, **options)
        replace(outcome, notes=[note for note in outcome.notes if note not in self._told]).or_raise()
        self._told.update(outcome.notes)
        if prepare_only:
            return {}
        row = outcome.of_kind("score")[0].row
        figures = {name: row[name] for name in LOGGED if row[name] is not None}
        metrics = {
            name: math.nan if one["value"] is None else one["value"] for name, one in row.get("metrics", {}).items()
        }
        return {"loss": row["nll_sum"] / row["tokens"]} | figures | metrics


def _refuse_split(args: Any, model: torch.nn.Module) -> None:
    """In every process, before any waits for another."""
    refuse_sharded(model)
    if getattr(getattr(args, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        raise InputError("With tensor or context parallelism no process can score alone. Score the saved checkpoints.")


def _from_first_process(state: Any, work: Callable[[], Figures]) -> Figures:
    """All get the same figures or the same error, so they choose the same best model, and none is left waiting."""
    found: list[Any] = [{}, None]
    error = None
    try:
        found[0] = work() if state.is_world_process_zero else {}
    except Exception as caught:
        error, found[1] = caught, str(caught)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(found)
    if found[1] is not None:
        raise error or InputError(found[1])
    return dict(found[0])


@contextlib.contextmanager
def _borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Without the Trainer's autocast, as a saved checkpoint is scored. What a forward pass changes is put back.

    Dynamic RoPE replaces its frequencies, and a quantizer's observers write into their buffers.
    """
    modules = [(one, dict(vars(one)), dict(one._buffers)) for one in model.modules()]
    buffers = [(one, one.clone()) for one in model.buffers() if one.numel() <= MAX_BUFFER and not one.is_meta]
    for module, attributes, _ in modules:
        if "_original_forward" in attributes:  # accelerate's
            module.forward = attributes["_original_forward"]
    try:
        yield
    finally:
        for module, attributes, own in modules:
            vars(module).update(attributes)
            module._buffers.update(own)
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


@contextlib.contextmanager
def _evaluation_weights(optimizer: Any) -> Iterator[None]:
    """A schedule-free optimizer trains at one point and is evaluated at another, as the Trainer does it."""
    while hasattr(optimizer, "optimizer"):  # accelerate's and DeepSpeed's wrappers
        optimizer = optimizer.optimizer
    if not callable(getattr(optimizer, "eval", None)):
        yield
        return
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    copies = [(weight, weight.detach().to("cpu", copy=True)) for weight in weights]
    optimizer.eval()
    try:
        yield
    finally:
        if not all(torch.equal(weight.cpu(), before) for weight, before in copies):
            optimizer.train()
            for weight, before in copies:  # the way there and back rounds
                weight.detach().copy_(before)


def _trial_folder(args: Any) -> Path:
    """Where the Trainer saves this trial's checkpoints, such as `run-3`."""
    trainer = _caller(Trainer)
    return Path(trainer._get_output_dir(trainer._trial)).relative_to(args.output_dir)


def _caller(kind: type) -> Any:
    """The object of this kind that is calling us. A callback is given neither its Trainer nor the other callbacks."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
