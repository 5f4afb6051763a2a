"""`LossbookCallback`, under a real Trainer."""

import copy
import json
import math
import os
import random
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed

import lossbook
from lossbook.api import callback

import tiny

TEXTS = [tiny.prose(20, seed) for seed in range(4)]
CURVE = "SELECT experiment, step, perplexity FROM perplexity ORDER BY ALL"


class Witness(TrainerCallback):
    """Notes all that the next step could depend on."""

    def __init__(self):
        self.seen, self.logs = [], []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        modules = [(one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()]
        gradients = [None if one.grad is None else one.grad.tolist() for one in model.parameters()]
        self.seen.append([generators, modules, gradients, model.config.use_cache, "forward" in vars(model)])

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


def trained(*callbacks, lora=False, optimizer=None, **settings):
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained("alpha", attention_dropout=0.3)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4, 300, (8, 16)).tolist()]
    usual = {"output_dir": "run", "max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 2}
    usual |= {"learning_rate": 0.01, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    trainer = Trainer(
        model,
        TrainingArguments(**usual | settings),
        train_dataset=rows,
        eval_dataset={"a": rows[:2], "b": rows[2:4]} if "eval_strategy" in settings else None,
        processing_class=AutoTokenizer.from_pretrained("alpha", pad_token="</s>"),
        callbacks=[witness := Witness(), *callbacks],
        optimizers=(optimizer and optimizer(model.parameters()), None),
    )
    trainer.train()
    return trainer, witness


def figures_of(logs):
    return [one["eval_lossbook_perplexity"] for one in logs if "eval_lossbook_perplexity" in one]


def losses_of(trainer):
    return [(one["step"], key, one[key]) for one in trainer.state.log_history for key in one if key.endswith("loss")]


@pytest.mark.parametrize(
    ("settings", "every"),
    [
        ({"eval_strategy": "steps", "eval_steps": 2, "bf16": True, "save_strategy": "steps", "save_steps": 2}, None),
        ({"gradient_checkpointing": True, "lora": True}, 2),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_training_is_the_same_to_the_bit_and_the_figures_are_logged(project, request, settings, every):
    if every:
        request.getfixturevalue("in_ci")
    plain, expected = trained(**settings)
    trainer, witness = trained(lossbook.LossbookCallback(TEXTS, length=16, every=every), **settings)
    assert witness.seen == expected.seen
    assert [one for one in losses_of(trainer) if "lossbook" not in one[1]] == losses_of(plain)
    assert all(map(torch.equal, trainer.model.state_dict().values(), plain.model.state_dict().values()))
    curve = lossbook.connect().execute(CURVE).fetchall()
    assert [row[:2] for row in curve] == [("run", 2), ("run", 3)]
    assert figures_of(witness.logs) == figures_of(trainer.state.log_history) == [row[2] for row in curve]
    assert "train_loss" in trainer.state.log_history[-1]
    if "bf16" in settings:
        saved = lossbook.evaluate("run/checkpoint-2", TEXTS, length=16)
        assert (saved.experiment, saved.perplexity) == ("run", pytest.approx(curve[0][2], rel=1e-5))


def test_it_chooses_the_best_model_and_a_fault_costs_one_point(project, in_ci, monkeypatch, caplog):
    real = callback.training_pipeline

    def failing(model, source, folder, at, *more, **options):
        if at["step"] == 3:
            raise RuntimeError("out of memory")
        return real(model, source, folder, at, *more, **options)

    monkeypatch.setattr(callback, "training_pipeline", failing)
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    settings |= {"metric_for_best_model": "lossbook_wiki_loss", "load_best_model_at_end": True}
    trainer, _ = trained(lossbook.LossbookCallback({"wiki": "story.txt"}, experiment="mine"), **settings)
    assert math.isnan(losses_of(trainer)[-3][2]) and "Step 3 was not scored" in caplog.text
    assert trainer.evaluate(trainer.eval_dataset["a"])["eval_lossbook_wiki_loss"] == trainer.state.best_metric
    assert lossbook.connect().execute(CURVE).fetchall() == [
        ("mine", 2, pytest.approx(math.exp(trainer.state.best_metric)))
    ]


def test_a_users_metric_is_logged_and_stored_at_each_step(project):
    _, witness = trained(lossbook.LossbookCallback(TEXTS, length=16, every=2, metrics={"easy": "nll < 5.7"}))
    stored = lossbook.connect().execute("SELECT value FROM metrics WHERE metric = 'easy' ORDER BY step").fetchall()
    logged = [(one["eval_lossbook_easy"],) for one in witness.logs if "eval_lossbook_easy" in one]
    assert len(logged) == 2 and logged == stored


@pytest.mark.parametrize(
    ("metric", "settings"),
    [("lossbook_perplexity", {}), ("eval_lossbook_bits_per_byte", {}), ("lossbook_loss", {"greater_is_better": True})],
)
def test_a_metric_that_would_keep_the_worst_checkpoint_stops_training_before_its_first_step(project, metric, settings):
    witness = Witness()
    with pytest.raises(lossbook.InputError, match="greater_is_better=False"):
        trained(lossbook.LossbookCallback(TEXTS, length=16), witness, metric_for_best_model=metric, **settings)
    assert witness.seen == []


class ScheduleFree(torch.optim.SGD):
    """Its weights for evaluation are other ones, and the way back to those for training rounds."""

    is_training = True

    def __init__(self, weights):
        super().__init__(weights, lr=0.01)

    def switch(self, is_training):
        if self.is_training != is_training:
            self.is_training = is_training
            for weight in self.param_groups[0]["params"]:
                weight.detach().mul_(1 / 0.7 if is_training else 0.7)

    def train(self):
        self.switch(True)

    def eval(self):
        self.switch(False)


def test_a_schedule_free_optimizer_is_scored_at_the_trainers_weights_and_trains_as_without(project):
    settings = {"optimizer": ScheduleFree, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    _, expected = trained(**settings)
    trainer, witness = trained(lossbook.LossbookCallback(TEXTS, length=16, every=1), **settings)
    assert witness.seen == expected.seen and not trainer.optimizer.optimizer.is_training
    evaluated = lossbook.evaluate(trainer.model, TEXTS, tokenizer=trainer.processing_class, length=16)
    assert figures_of(witness.logs)[-1] == pytest.approx(evaluated.perplexity, rel=1e-6)


@pytest.mark.parametrize("experiment", [None, "search"])
@pytest.mark.usefixtures("in_ci")
def test_each_trial_of_a_search_has_its_own_rows(project, monkeypatch, experiment):
    monkeypatch.setattr("transformers.integrations.hp_params", lambda trial: {})  # it asks for optuna
    monkeypatch.setattr(Trainer, "_hp_search_setup", lambda self, trial: setattr(self, "_trial", trial))
    monkeypatch.setattr(Trainer, "_report_to_hp_search", lambda *_: None)
    trainer, _ = trained(max_steps=1)
    trainer.add_callback(lossbook.LossbookCallback(TEXTS, length=16, experiment=experiment))
    trainer.hp_search_backend = "optuna"
    for number in range(2):
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train(trial=SimpleNamespace(number=number))
    curve = lossbook.connect().execute(CURVE).fetchall()
    assert [row[:2] for row in curve] == [(f"{'search/' if experiment else ''}run-{number}", 1) for number in range(2)]
    assert curve[0][2] != curve[1][2]


def test_bad_options_and_sharded_weights_fail_before_the_first_step(project):
    with pytest.raises(lossbook.InputError, match="no option 'lenght'"):
        lossbook.LossbookCallback(TEXTS, lenght=8)
    witness = Witness()
    with pytest.raises(lossbook.InputError, match="too few to score one window"):
        trained(lossbook.LossbookCallback(["a cat"]), witness)
    assert witness.seen == []
    model = AutoModelForCausalLM.from_pretrained("alpha")
    for mark in ("ds_id", "_fsdp_flattened", "device_mesh"):
        setattr((sharded := copy.deepcopy(model)).lm_head.weight, mark, 0)
        with pytest.raises(lossbook.InputError, match="sharded"):
            lossbook.LossbookCallback(TEXTS).on_train_begin(None, None, None, model=sharded)


def test_what_a_forward_pass_changes_is_put_back():
    observer = torch.nn.BatchNorm1d(2)
    observer.longest = 8
    with callback._borrowed(observer):
        observer(torch.randn(4, 2))
        observer.longest, observer.running_var = 9, torch.zeros(2)
    assert (observer.longest, observer.running_mean.tolist(), observer.running_var.tolist()) == (8, [0, 0], [1, 1])


def test_of_two_processes_one_writes_and_both_get_the_figures(project, in_ci):
    shared = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    shared |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    ranks = [subprocess.Popen([sys.executable, __file__], env=shared | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first["same"]
    assert lossbook.connect().execute(CURVE).fetchall() == [("run", 3, *first["figures"])]
    assert lossbook.connect().execute("SELECT count(*) FROM runs").fetchall() == [(2,)]  # the data, then the step


if __name__ == "__main__":
    meeting, rank = Path("meeting").absolute().as_uri(), int(os.environ["RANK"])  # a TCP store listens everywhere
    torch.distributed.init_process_group("gloo", meeting, timedelta(minutes=5), world_size=2, rank=rank)
    without, _ = trained(ddp_backend="gloo")
    scored, _ = trained(lossbook.LossbookCallback(TEXTS, length=16), ddp_backend="gloo")
    same = all(map(torch.equal, scored.model.parameters(), without.model.parameters()))
    found = {"figures": figures_of(scored.state.log_history), "same": same}
    Path(f"rank-{rank}.json").write_text(json.dumps(found))
