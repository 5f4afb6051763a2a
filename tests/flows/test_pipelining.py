"""Tokenizing, cutting and summing go on beside the scoring, and change nothing but the time."""

import contextlib
import threading

import pytest

from lossbook.flows import flow_runner
from lossbook.flows.backends import tasks
from lossbook.flows.runner import Runner
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.engines.scorer import UnusableModelError
from lossbook.tasks.engines.transformers import head_file
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.scoring import losses, shards, sums
from lossbook.tasks.steps import tokens
from lossbook.tasks.tokenization import chunks

import tiny

pytestmark = pytest.mark.usefixtures("long_text", "without_prefect")
DATA = ("--data", "long.jsonl", "--length", 32, "--shard-tokens", 64)
GROUP = 4


@pytest.fixture
def long_text(project, monkeypatch):
    """A dozen chunks, and a few dozen shards."""
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(flow_runner, "ITEMS_PER_TASK", GROUP)
    tiny.write_jsonl(project / "long.jsonl", [{"text": tiny.prose(20, seed)} for seed in range(50)])


def before_each(monkeypatch, owner, name, hook):
    """Call `hook` with the number of the call, from 1, before each call of a function."""
    function, calls = getattr(owner, name), []

    def hooked(*given, **named):
        calls.append(None)
        hook(len(calls))
        return function(*given, **named)

    monkeypatch.setattr(owner, name, hooked)
    return calls


def wait_at(at, event, error=None):
    def hook(number):
        if number == at:
            assert event.wait(60)
            if error:
                raise error

    return hook


def set_at(at, event):
    return lambda number: number == at and event.set()


def steps(store=None):
    return [record.step for record in all_records(Store.find(store))]


@pytest.mark.parametrize("command", [("eval", "alpha"), ("compare", "alpha", "beta")])
def test_scoring_starts_before_tokenizing_ends_and_gives_the_records_of_a_run_in_turn(cli, monkeypatch, command):
    with monkeypatch.context() as patch:
        scored = threading.Event()
        tokenized = before_each(patch, tokens, "_written", wait_at(8, scored))
        before_each(patch, losses, "put_losses", set_at(GROUP, scored))
        cut = before_each(patch, shards.ShardWriter, "__init__", lambda _: None)
        overlapped = cli.json(*command, *DATA)
        assert len(tokenized) > 8 and len(cut) == 1
    monkeypatch.setattr(flow_runner.FlowRunner, "alongside", Runner.alongside)
    monkeypatch.setattr(flow_runner.FlowRunner, "feeding", lambda *_: contextlib.nullcontext())
    in_turn = cli.json(*command, *DATA, "--store", "in-turn")
    assert overlapped["steps"] == in_turn["steps"]
    assert overlapped["results"][0]["score_id"] == in_turn["results"][0]["score_id"]
    assert overlapped["results"][0]["perplexity"] == pytest.approx(in_turn["results"][0]["perplexity"], rel=1e-6)
    assert sorted(steps()) == sorted(steps("in-turn"))
    assert cli.json(*command, *DATA)["steps"]["computed"] == 0


def test_the_token_table_is_written_once_and_while_the_model_scores(cli, monkeypatch):
    monkeypatch.setattr(flow_runner.FlowRunner, "alongside", Runner.alongside)
    summed = threading.Event()
    written = before_each(monkeypatch, losses, "put_losses", wait_at(5, summed))
    added = before_each(monkeypatch, sums.TokenTable, "add", set_at(4, summed))
    (row,) = cli.json("eval", "alpha", *DATA)["results"]
    assert len(added) == len(written) > 5
    (table,) = cli.sql("SELECT count(*) AS tokens, sum(nll) AS nll_sum FROM token_nll")
    assert table == pytest.approx({"tokens": row["tokens"], "nll_sum": row["nll_sum"]})


def test_a_fault_in_tokenizing_reaches_the_user_and_the_scored_shards_are_kept(cli, monkeypatch):
    with monkeypatch.context() as patch:
        scored = threading.Event()
        before_each(patch, tokens, "_written", wait_at(8, scored, InputError("Chunk 8 is bad.")))
        before_each(patch, losses, "put_losses", set_at(GROUP, scored))
        assert "Chunk 8 is bad." in cli.refuses("eval", "alpha", *DATA)
    kept = steps().count("score")
    assert kept >= GROUP and "cut_windows" not in steps() and not list(Store.find().root.glob("tmp/*"))
    written = before_each(monkeypatch, losses, "put_losses", lambda _: None)
    cli("eval", "alpha", *DATA)
    assert len(written) == steps().count("score") - kept


@pytest.mark.parametrize(
    ("owner", "name", "missing"),
    [
        (shards.ShardWriter, "add", "cut_windows"),
        (losses, "put_losses", "summarize"),
        (sums.TokenTable, "add", "summarize"),
    ],
)
def test_a_fault_in_any_other_thread_reaches_the_user(cli, monkeypatch, owner, name, missing):
    def fail(number):
        if number > 2:
            raise InputError("It broke.")

    with monkeypatch.context() as patch:
        before_each(patch, owner, name, fail)
        assert "It broke." in cli.refuses("eval", "alpha", *DATA)
    assert missing not in steps() and (missing == "cut_windows" or steps().count("score") >= 2)
    assert not list(Store.find().root.glob("tmp/*"))


def test_a_shard_that_is_damaged_under_the_early_summary_is_made_again(cli, monkeypatch):
    monkeypatch.setattr(flow_runner.FlowRunner, "alongside", Runner.alongside)
    expected = cli.json("eval", "alpha", *DATA, "--store", "sound")["results"][0]

    def damage(number):
        if number == 3:
            store = Store.find()
            first = min((one for one in all_records(store) if one.step == "score"), key=lambda one: one.created_at)
            (path := store.root / first.output.file).chmod(0o644)
            path.write_bytes(path.read_bytes()[::-1])

    before_each(monkeypatch, sums.TokenTable, "add", damage)
    done = cli.json("eval", "alpha", *DATA)
    assert done["results"][0]["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-6)
    assert not any(map(Store.find().is_damaged, Store.find().objects()))


@pytest.mark.parametrize("kind", [UnusableModelError, InputError])
def test_a_model_that_fails_on_the_first_shards_is_tried_once(cli, monkeypatch, kind):
    failed = threading.Event()

    def fail(_):
        failed.set()
        raise kind("It broke.")

    before_each(monkeypatch, tokens, "_written", wait_at(8, failed))
    tries = before_each(monkeypatch, Engine, "score", fail)
    assert "It broke." in cli.refuses("eval", "alpha", *DATA) and len(tries) == 1
    assert ("failed in an earlier run" in cli.refuses("eval", "alpha", *DATA)) == (kind is UnusableModelError)


@pytest.fixture
def many_tasks(monkeypatch, as_flow):
    monkeypatch.setattr(tasks, "ITEMS_PER_TASK", 8)


def test_a_waiting_task_checks_its_states_and_takes_over_the_head(cli, monkeypatch, many_tasks):
    checked, path, ahead = set(), Store.path, threading.Event()

    def noted(store, artifact):
        checked.update([artifact] if artifact.kind == "states" else [])
        set_at(8, ahead)(len(checked))
        return path(store, artifact)

    monkeypatch.setattr(Store, "path", noted)
    passes = before_each(monkeypatch, Engine, "compare", wait_at(1, ahead))  # before the first task has read any
    loads = before_each(monkeypatch, head_file, "load_head", lambda _: None)
    cli("compare", "alpha", "beta", *DATA)
    assert len(passes) > 1 and len(loads) == 1


def test_a_head_is_loaded_again_once_its_checkpoint_was_touched(cli, project, monkeypatch, many_tasks):
    before_each(monkeypatch, Engine, "compare", lambda at: at == 1 and (project / "alpha/model.safetensors").touch())
    loads = before_each(monkeypatch, head_file, "load_head", lambda _: None)
    cli("compare", "alpha", "beta", *DATA)
    assert len(loads) == 2


def test_states_that_a_waiting_task_finds_damaged_are_made_again(cli, monkeypatch, many_tasks):
    expected = cli.json("compare", "alpha", "beta", *DATA, "--store", "sound")["results"][0]
    cli("compare", "alpha", "alpha", *DATA)
    last = max(
        (one for one in all_records(Store.find()) if one.output.kind == "states"), key=lambda one: one.created_at
    )
    (path := Store.find().root / last.output.file).chmod(0o644)
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    (row,) = cli.json("compare", "alpha", "beta", *DATA)["results"]
    assert row["kl_mean"] == pytest.approx(expected["kl_mean"], rel=1e-6)
    assert not Store.find().is_damaged(last.output.file)
