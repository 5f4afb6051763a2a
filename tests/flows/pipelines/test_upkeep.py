import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lossbook.store.folder import Store

EVAL = ("eval", "alpha", "--data", "docs.jsonl", "--protocol", "documents", "--shard-tokens", 100)
COMPARE = ("compare", "alpha", "beta", *EVAL[2:])


def garble(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    path.write_bytes(content)


@pytest.mark.usefixtures("in_ci")
def test_verify_names_damage_once_and_the_next_run_rebuilds_it(project, cli):
    (before,) = cli.json(*EVAL)["results"]
    assert "none damaged" in cli("verify").out
    changed, missing = sorted(project.glob(".lossbook/objects/losses/*/*"))[:2]
    (record,) = (path for path in project.glob(".lossbook/records/*/*/*") if '"step":"tokenize"' in path.read_text())
    garble(changed)
    garble(record)
    missing.unlink()
    named = {damage["file"] for damage in cli.json("verify", status=1)["damage"]}
    assert named == {path.relative_to(project / ".lossbook").as_posix() for path in (changed, missing, record)}
    assert len(list(project.glob(".lossbook/damaged/*"))) == 2
    cli("verify")
    again = cli.json(*EVAL)
    assert again["steps"]["computed"] >= 3
    assert again["results"][0]["perplexity"] == pytest.approx(before["perplexity"], rel=1e-6)
    cli("verify")


@pytest.mark.usefixtures("in_ci")
def test_gc_keeps_scores_and_lineage_and_nothing_is_rebuilt_until_it_is_needed(project, cli):
    cli(*COMPARE)
    views = ("perplexity", "comparisons", "document_nll", "lineage", "token_nll", "token_kl")

    def rows():
        return {view: cli.sql(f"FROM {view} ORDER BY ALL") for view in views}

    before = rows()
    assert cli.json("gc", "--older-than", "1d")["taken"] == []
    planned = cli.json("gc", "--max-size", "0", "--dry-run")
    assert "states" in {kind["kind"] for kind in planned["taken"]}
    assert cli.json("gc", "--older-than", "0")["freed_bytes"] == planned["freed_bytes"]
    assert rows() == before
    cli("gc", "--older-than", "0", "--per-token")
    assert rows() == before | {"token_nll": [], "token_kl": []}
    cli("verify")
    assert cli.json(*COMPARE)["steps"]["computed"] == 0
    cli(*EVAL, "--out", "needed.parquet")
    assert len(cli.sql("FROM token_nll")) == len(before["token_nll"]) / 2
    assert "as in 30d" in cli.refuses("gc", "--older-than", "soon")


@pytest.mark.usefixtures("in_ci")
def test_merge_brings_results_that_then_hit_and_can_be_repeated(project, cli):
    cli(*EVAL)
    cli("eval", "beta", *EVAL[2:], "--store", "rented")
    theirs = cli.sql("FROM token_nll ORDER BY ALL", "--store", "rented")
    assert cli.json("merge", "rented")["runs"] == 1
    assert cli.json("merge", "rented") == {"objects": 0, "records": 0, "runs": 0, "damaged": []}
    garble(next(project.glob("rented/objects/token_nll/*/*")))
    assert "damaged" in cli("merge", "rented", "--store", "third", status=1).err
    shutil.rmtree("rented")
    assert cli.sql(f"FROM token_nll WHERE score_id = '{theirs[0]['score_id']}' ORDER BY ALL") == theirs
    assert cli.json("eval", "beta", *EVAL[2:])["steps"]["computed"] == 0
    cli("verify")
    assert "not a store" in cli.refuses("merge", "alpha")


def test_forget_hides_a_score_and_brings_back_the_row_that_it_replaced(project, cli):
    (good,) = cli.json(*EVAL, "--name", "mine")["results"]
    (mistake,) = cli.json(*COMPARE, "--name", "mine")["results"]
    assert "mine on docs.jsonl" in cli("forget", mistake["score_id"][:6]).out
    assert cli.sql("SELECT score_id FROM perplexity WHERE model = 'mine'") == [{"score_id": good["score_id"]}]
    assert cli.sql("FROM comparisons") == []
    assert len(cli.sql("FROM perplexity_history")) == 3
    cli(*COMPARE, "--name", "mine")
    assert cli.sql("FROM comparisons") == [mistake]
    assert "no score's id" in cli.refuses("forget", "zzzzzz")


def test_a_full_disk_gives_a_clear_message_and_keeps_the_finished_shards(project, cli, monkeypatch):
    install, room = Store.install, iter(range(2))

    def filling(store, temporary, name):
        if "/losses/" in name and next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        install(store, temporary, name)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "install", filling)
        assert "The disk is full" in cli(*EVAL, status=1).err
    assert not list(project.glob(".lossbook/tmp/*"))
    cli("verify")
    steps = cli.json(*EVAL)["steps"]
    assert steps["cached"] == 4 + 2


def test_what_a_killed_filter_left_beside_its_output_is_cleared_by_the_next(project, cli):
    command = ["filter", "alpha", "--data", "docs.jsonl", "--max-percentile", "50", "--out", "out/kept.jsonl"]
    cli(*command[:-1], "first.jsonl")
    killed = """
import os, pathlib, runpy
replace = pathlib.Path.replace
pathlib.Path.replace = lambda self, to: os.kill(os.getpid(), 9) if to.name == "kept.jsonl" else replace(self, to)
runpy.run_module("lossbook", run_name="__main__")
"""
    assert subprocess.run([sys.executable, "-c", killed, *command], check=False).returncode == -9
    assert [path.name.startswith(".lossbook-") for path in Path("out").iterdir()] == [True]
    cli(*command)
    assert [path.name for path in Path("out").iterdir()] == ["kept.jsonl"]
