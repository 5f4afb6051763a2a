"""Jobs of many chunks, shards and tasks: a fault anywhere reaches the user, and what was finished is kept."""

import pytest

from lossbook.flows.backends import direct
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

pytestmark = pytest.mark.usefixtures("long_text")
DATA = ("--data", "long.jsonl", "--length", 32, "--shard-tokens", 64)


@pytest.fixture
def long_text(project, monkeypatch):
    """A dozen chunks, and a few dozen shards."""
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(direct, "ITEMS_PER_TASK", 8)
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


def steps(store=None):
    return [record.step for record in all_records(Store.find(store))]


def test_the_token_table_is_written_once_and_has_every_token(cli, monkeypatch):
    written = before_each(monkeypatch, losses, "put_losses", lambda _: None)
    added = before_each(monkeypatch, sums.TokenTable, "add", lambda _: None)
    (row,) = cli.json("eval", "alpha", *DATA)["results"]
    assert len(added) == len(written) > 5
    (table,) = cli.sql("SELECT count(*) AS tokens, sum(nll) AS nll_sum FROM token_nll")
    assert table == pytest.approx({"tokens": row["tokens"], "nll_sum": row["nll_sum"]})


@pytest.mark.parametrize(
    ("owner", "name", "missing"),
    [
        (tokens, "_written", "cut_windows"),
        (shards.ShardWriter, "add", "cut_windows"),
        (losses, "put_losses", "summarize"),
        (sums.TokenTable, "add", "summarize"),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_a_fault_in_any_step_reaches_the_user_and_the_scored_shards_are_kept(cli, monkeypatch, owner, name, missing):
    def fail(number):
        if number > 2:
            raise InputError("It broke.")

    with monkeypatch.context() as patch:
        before_each(patch, owner, name, fail)
        assert "It broke." in cli.refuses("eval", "alpha", *DATA)
    assert missing not in steps() and (missing == "cut_windows" or steps().count("score") >= 2)
    assert not list(Store.find().root.glob("tmp/*"))
    kept, written = steps().count("score"), before_each(monkeypatch, losses, "put_losses", lambda _: None)
    cli("eval", "alpha", *DATA)
    assert len(written) == steps().count("score") - kept


@pytest.mark.usefixtures("in_ci")
def test_a_shard_that_is_damaged_under_the_summary_is_made_again(cli, monkeypatch):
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
@pytest.mark.usefixtures("in_ci")
def test_a_model_that_fails_on_the_first_shards_is_tried_once(cli, monkeypatch, kind):
    def fail(_):
        raise kind("It broke.")

    tries = before_each(monkeypatch, Engine, "score", fail)
    assert "It broke." in cli.refuses("eval", "alpha", *DATA) and len(tries) == 1
    assert ("failed in an earlier run" in cli.refuses("eval", "alpha", *DATA)) == (kind is UnusableModelError)


@pytest.mark.usefixtures("in_ci")
def test_a_references_head_is_loaded_once_for_all_the_tasks(cli, monkeypatch):
    passes = before_each(monkeypatch, Engine, "compare", lambda _: None)
    loads = before_each(monkeypatch, head_file, "load_head", lambda _: None)
    cli("compare", "alpha", "beta", *DATA)
    assert len(passes) > 1 and len(loads) == 1


@pytest.mark.usefixtures("in_ci")
def test_a_head_is_loaded_again_once_its_checkpoint_was_touched(cli, project, monkeypatch):
    before_each(monkeypatch, Engine, "compare", lambda at: at == 1 and (project / "alpha/model.safetensors").touch())
    loads = before_each(monkeypatch, head_file, "load_head", lambda _: None)
    cli("compare", "alpha", "beta", *DATA)
    assert len(loads) == 2


@pytest.mark.usefixtures("in_ci")
def test_states_that_a_later_task_finds_damaged_are_made_again(cli, monkeypatch):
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
