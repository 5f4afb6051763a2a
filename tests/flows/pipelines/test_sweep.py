"""`sweep`, with a small script as the tool."""

import json
import shlex
import shutil
import statistics
import sys
from pathlib import Path

import pytest

import lossbook
from lossbook.store.folder import Store
from lossbook.store.weights import WEIGHTS

import tiny

# It scales every weight: by more for the scheme `coarse` and for a set of two rows, and a little by the set's bytes.
TOOL = """import array, os, shutil, sys, zlib
base, out, scheme, *rows = sys.argv[1:]
rows = open(rows[0], "rb").read() if rows else b""
open("calls", "a").write(scheme + "\\n")
if os.path.exists("broken") and open("broken").read() in (scheme, str(len(open("calls").readlines()))):
    sys.exit("out of luck")
shutil.copytree(base, out)
data = open(out + "/model.safetensors", "rb").read()
start = 8 + int.from_bytes(data[:8], "little")
scale = 1 + (0.1 if scheme == "coarse" else 0.02) * (3 if b"[2,16]" in rows else 1) * (1 + zlib.crc32(rows) % 997 / 1e5)
weights = array.array("f", (scale * one for one in array.array("f", data[start:])))
open(out + "/model.safetensors", "wb").write(data[:start] + weights.tobytes())
"""
WORDS = [sys.executable, "-S", "tool.py", "{base}", "{out}", "{scheme}", "{calibration}"]
RECIPE = 'length = 16\nrows = {rows}\n[[part]]\nname = "text"\nsource = "{source}"\npacker = "{packer}"\n'
SHORT = ["--length", 16, "--limit", 12]


def write_recipe(name, rows=4, packer="sampled", source="other.txt"):
    Path(name).write_text(RECIPE.format(rows=rows, packer=packer, source=source))


@pytest.fixture
def sweep(project, cli):
    Path("tool.py").write_text(TOOL)
    Path("other.txt").write_text(tiny.prose(300, 7))
    write_recipe("good.toml")
    write_recipe("poor.toml", rows=2)

    def run(*more, recipes=("good.toml", "poor.toml"), schemes=("fine",), words=WORDS, how=cli.json, **options):
        grid = [word for one in recipes for word in ("--recipe", one)]
        grid += [word for one in schemes for word in ("--scheme", one)]
        tool = ["--with", "command", "--command", " ".join(words)]
        return how("sweep", "alpha", *tool, *grid, "--data", "story.txt", *SHORT, *more, **options)

    return run


def calls():
    return len(Path("calls").read_text().splitlines())


def verdicts(rows):
    return {(row["scheme"], row["recipe"]): (row["seeds"], row["verdict"]) for row in rows}


@pytest.mark.usefixtures("in_ci")
def test_a_sweep_ranks_the_recipes_of_each_scheme_and_a_second_run_computes_nothing(sweep, cli):
    assert not sweep("--dry-run")["results"] and not Path("calls").exists()
    rows = sweep()["results"]
    assert verdicts(rows) == {("fine", "good.toml"): (3, "best"), ("fine", "poor.toml"): (3, "worse")}
    assert sorted(rows, key=lambda row: row["recipe"]) == cli.sql("FROM sweeps ORDER BY recipe")
    query = "SELECT kl_mean FROM comparisons JOIN models USING (model) WHERE calibration LIKE 'poor.toml seed _'"
    each = [row["kl_mean"] for row in cli.sql(query)]
    assert (rows[1]["kl_mean"], rows[1]["kl_sd"]) == pytest.approx((statistics.mean(each), statistics.stdev(each)))
    assert rows[1]["kl_low"] < rows[1]["kl_mean"] < rows[1]["kl_high"]
    again = sweep()
    assert (again["steps"]["computed"], again["results"], calls()) == (0, rows, 6)
    assert "best" in sweep(how=cli).out

    # The first seed is the set that `calib` builds, and one seed names no winner.
    assert cli.json("calib", "good.toml", "--tokenizer", "alpha")["steps"]["computed"] == 0
    rows = sweep("--seeds", 1)["results"]
    assert set(verdicts(rows).values()) == {(1, "no clear difference")} and calls() == 6
    assert "--seeds 3" in rows[0]["warnings"][0] and rows[0]["kl_sd"] is None
    assert sweep("--seeds", 1, how=cli).out.count("too few seeds") == 2

    # The view has one row for each recipe, and a verdict does not outlive the sweep that it was made in.
    sweep()
    sweep("--seeds", 3, recipes=["poor.toml"])
    good, poor = cli.sql("FROM sweeps ORDER BY recipe")
    assert (good["verdict"], poor["verdict"]) == ("no clear difference",) * 2
    assert "left the recipe good.toml out" in good["warnings"][-1]
    cli("forget", poor["builds"][1]["score_id"])
    assert cli.sql("SELECT recipe FROM sweeps") == [{"recipe": "good.toml"}]

    # Last, because a card's command has `python` without its folder, which makes rows of its own in the view.
    card = sweep("--format", "markdown", how=cli).out
    assert "| fine | poor.toml | 3 |" in card and "| alpha fine poor.toml seed 2 |" in card
    assert cli(*shlex.split(card.split("```sh\n")[1].split("\n")[0])[1:]).out == card


def test_a_recipe_that_no_seed_changes_counts_as_one_seed(sweep):
    write_recipe("poor.toml", rows=2, packer="blocks")
    rows = sweep("--seeds", 2)["results"]
    assert [(row["seeds"], row["verdict"]) for row in rows] == [(2, "no clear difference"), (1, "no clear difference")]
    assert [row["too_few_seeds"] for row in rows] == [True, True]
    assert "only 1 different set" in rows[1]["warnings"][0] and calls() == 3


@pytest.mark.usefixtures("in_ci")
def test_a_failed_cell_stops_no_other_and_is_all_that_the_next_run_computes(sweep, cli):
    Path("broken").write_text("2")
    rows = sweep("--seeds", 2, "--max-kl", 9, status=1)["results"]
    (failed,) = cli.sql("FROM failures")
    assert failed["model"] == "alpha fine good.toml seed 1" and "out of luck" in failed["cause"]
    assert [row["seeds"] for row in rows] == [1, 2] and "1 of the 2 seeds of good.toml failed" in rows[0]["warnings"][0]
    assert [row["seeds"] for row in sweep("--seeds", 2)["results"]] == [2, 2] and calls() == 5
    assert not cli.sql("FROM failures")


@pytest.mark.usefixtures("in_ci")
def test_no_recipe_is_the_best_while_another_has_failed_but_one_that_cannot_exist_is_no_rival(sweep, cli):
    write_recipe("long.toml", rows=9999, packer="blocks")
    ran = sweep("--json", recipes=["good.toml", "poor.toml", "none"], how=cli, status=2)
    assert "cannot take the recipe none" in ran.err and json.loads(ran.out)["results"][0]["verdict"] == "best"
    row, _ = sweep(recipes=["good.toml", "poor.toml", "long.toml"], status=2)["results"]
    assert row["verdict"] == "no clear difference" and "no result for long.toml" in row["warnings"][0]


@pytest.mark.usefixtures("in_ci")
def test_dropped_weights_keep_their_scores_and_are_made_again_for_a_new_one(sweep):
    options = {"recipes": ["good.toml"], "schemes": ["fine", "coarse"]}
    rows = sweep("--drop-weights", **options)["results"]
    assert rows[0]["kl_mean"] < rows[1]["kl_mean"] and not list(Store.find().objects(WEIGHTS))
    assert sweep("--drop-weights", **options)["steps"]["computed"] == 0
    more = sweep("--drop-weights", "--data", "docs.jsonl", **options)["results"]
    assert [row for row in more if row["dataset"] == "story.txt"] == rows and len(more) == 4
    assert calls() == 4 and not list(Store.find().objects(WEIGHTS))


def test_a_scheme_that_takes_no_calibration_is_made_once(sweep):
    rows = sweep(words=WORDS[:-1], recipes=["none", "good.toml"])["results"]
    assert calls() == 1 and rows[0]["kl_mean"] == rows[1]["kl_mean"]
    assert {row["verdict"] for row in rows} == {"no clear difference"} and "no calibration" in rows[1]["warnings"][0]


@pytest.mark.usefixtures("in_ci")
def test_a_limit_holds_for_every_model_and_an_overlap_reaches_the_row(sweep, cli):
    write_recipe("good.toml", source="story.txt")
    (row,) = sweep("--max-kl", 0, recipes=["good.toml"], status=3)["results"]
    assert any("overlaps story.txt" in text for text in row["warnings"])
    given = {"command": WORDS, "length": 16, "limit": 12}
    for limit, within in ((0, False), (9, True)):
        (found,) = lossbook.sweep("alpha", "command", "fine", "good.toml", "story.txt", max_kl=limit, **given)
        assert (found.within_limits, found.cached, found.kl_mean) == (within, True, row["kl_mean"])


def test_two_workers_make_models_side_by_side_with_the_results_of_one(in_ci, sweep, cli):
    def brief(found):
        return [(row["recipe"], row["seeds"], row["verdict"], row["kl_mean"]) for row in found["results"]]

    more = ("--seeds", 2, "--data", "docs.jsonl")
    alone = sweep("--store", "alone", *more)
    Path("calls").unlink()
    # No call ends until two have begun. All but those of the scheme `coarse` then succeed.
    meeting = (
        "while len(open('calls').readlines()) < 2 and time.time() < end: time.sleep(0.05)\nassert time.time() < end\n"
    )
    Path("tool.py").write_text(
        "import time; end = time.time() + 60\n" + TOOL.replace("if os.path", f"{meeting}if os.path")
    )
    Path("broken").write_text("coarse")
    both = sweep("--workers", 2, *more, "--drop-weights", schemes=("fine", "coarse"), status=1)
    assert brief(both) == [pytest.approx(row) for row in brief(alone)]
    assert calls() == 8 and len(cli.sql("FROM failures")) == 4
    assert not list(Store.find().objects(WEIGHTS))


def test_a_project_sweeps_on_dask_and_the_command_then_finds_it_cached(in_ci, sweep, cli, as_flow):
    table = f"""base = "alpha"\nwith = "command"\ncommand = {json.dumps(WORDS)}\nschemes = "fine"\nrecipes = "good.toml"
    data = "story"\nlength = 16\nlimit = 12\nmax_kl = 0"""
    Path("lossbook.toml").write_text(f'[datasets]\nstory = "story.txt"\n[[sweeps]]\n{table}')
    assert "lossbook trust" in cli.refuses("run") and not Path("calls").exists()
    ran = lossbook.run(allow_commands=True, workers=1)
    assert not ran.failures and [(one.dataset, one.within_limits) for one in ran.sweeps] == [("story", False)]
    again = sweep(recipes=["good.toml"])
    assert again["steps"]["computed"] == 0 and again["results"][0]["kl_mean"] == ran.sweeps[0].kl_mean


@pytest.mark.parametrize(
    ("more", "recipe", "message"),
    [
        ([], "missing.toml", "missing.toml"),
        ([], "concat", "as in --calibration-data"),
        (["--calibration-data", "other.txt"], "good.toml", "None of the recipes takes --calibration-data"),
        (["--seeds", 0], "good.toml", "at least 1"),
        (["--data", "absent.txt"], "good.toml", "absent.txt"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_work(sweep, cli, more, recipe, message):
    assert message in sweep(*more, recipes=[recipe], how=cli.refuses) and not Path("calls").exists()


@pytest.mark.usefixtures("in_ci")
def test_a_sweep_is_a_hit_through_a_remote_that_has_no_weights(sweep, cli):
    first = sweep("--seeds", 2, "--remote", "team", "--upload", recipes=["good.toml"])
    made = calls()
    assert not list(Store(Path("team")).objects(WEIGHTS))
    assert "was registered" not in sweep("--seeds", 2, "--dry-run", recipes=["good.toml"], schemes=["new"], how=cli).err
    shutil.rmtree("team/objects/model")  # as when `gc` ran before the push
    again = sweep("--seeds", 2, "--remote", "team", "--store", "new", recipes=["good.toml"])
    assert (again["steps"]["computed"], calls()) == (0, made)
    assert again["results"][0]["kl_mean"] == first["results"][0]["kl_mean"]
    cli("pull", "team", "--light", "--only", "alpha*", "--store", "laptop")
    for query in ("SELECT recipe, kl_mean FROM sweeps", "SELECT model, kl_low, overlap FROM comparisons ORDER BY ALL"):
        assert cli.sql(query, "--store", "laptop") == cli.sql(query)


@pytest.mark.usefixtures("in_ci")
def test_the_public_flows_of_sweep_quantize_and_filter_do_what_their_commands_do(sweep, as_flow, cli):
    from lossbook.flows import filter_flow, local_server, quantize_flow, sweep_flow

    tool, short = {"command": WORDS}, {"length": 16, "limit": 12}
    with local_server():
        swept = sweep_flow("alpha", "command", "fine", "good.toml", "story.txt", tool | short | {"seeds": 1})
        made = quantize_flow("alpha", "command", "coarse", "coarse", {"command": WORDS[:-1]})
        kept = filter_flow("alpha", "docs.jsonl", "kept.jsonl", {"keep": 100, "limit": 2})
    again = sweep("--seeds", 1, recipes=["good.toml"])
    assert (again["steps"]["computed"], again["results"]) == (0, swept["results"])
    assert made["results"] and Path("coarse/model.safetensors").is_file()
    assert cli.sql("SELECT tags ->> 'scheme' AS scheme FROM models WHERE model = 'coarse'") == [{"scheme": "coarse"}]
    assert kept["results"] and len(Path("kept.jsonl").read_text().splitlines()) == 2
