"""`quantize --size` and files that are fit to publish, with the real llama.cpp and its converter, on a tiny model."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM

import lossbook
from lossbook.flows.pipelines import size_search
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.engines.transformers import weight_rows
from lossbook.tasks.quantizers.llama_cpp import candidates, mixes
from lossbook.tasks.quantizers.llama_cpp.header import relabel

import tiny

CARD = """---
license: apache-2.0
base_model: [some-org/Parent-1B, /home/somebody/checkpoints/other]
tags: [tiny, test]
language: en
---
"""
RECIPE = 'length = 32\n[[part]]\nsource = "one.txt"\nrows = 6\n[[part]]\nsource = "two.txt"\nrows = 2\n'
BASE = "Tiny-1M-Instruct"


@pytest.fixture(scope="module")
def measured(tmp_path_factory, tools):
    """A folder whose store has the conversion, the matrix and the sensitivities, which take most of the time."""
    folder = tmp_path_factory.mktemp("size")
    tiny.make_convertible_model(folder / BASE)
    (folder / BASE / "README.md").write_text(CARD)
    (folder / "mix.toml").write_text(RECIPE)
    for seed, name in enumerate(("one", "two", "held", "more")):
        (folder / f"{name}.txt").write_text(tiny.made_up_words(seed))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LOSSBOOK_BACKEND", "direct")
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tools / "python"), os.getenv("PYTHONPATH")])))
        places = {"tool_dir": tools / "programs", "converter": tools / "llama.cpp", "store": ".lossbook"}
        asked = {"size": "Q4_K_M", "calibration": "mix.toml", "holdout": ["held.txt", "more.txt"], "out": "best.gguf"}
        return folder, lossbook.quantize(BASE, "llama.cpp", threads=1, device="cpu", **places, **asked)


@pytest.fixture
def quantize(measured, tmp_path, monkeypatch, programs, converter, cli):
    monkeypatch.chdir(shutil.copytree(measured[0], tmp_path / "copy", symlinks=True))

    def run(*more, base=BASE, out="q.gguf", calibration="mix.toml", how=cli.json):
        tool = ["--with", "llama.cpp", "--tool-dir", programs, "--converter", converter, "--threads", 1]
        return how("quantize", base, *tool, "--device", "cpu", "--calibration", calibration, "--out", out, *more)

    return run


@pytest.fixture
def sized(quantize):
    return lambda size, *more, **how: quantize("--size", size, "--holdout", "held.txt", *more, **how)


def steps():
    return Counter(record.step for record in all_records(Store.find()))


def types(path):
    return {one.name: one.tensor_type.name for one in gguf.GGUFReader(path).tensors}


def metadata(path, start=""):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if key.startswith(start)}


def test_the_chosen_mix_beats_the_stock_one_in_no_more_bytes(measured, quantize, cli):
    made = measured[1]
    overall = {row["scheme"]: row for row in made.allocation if row["dataset"] is None}
    assert overall["chosen"]["written"] and overall["Q4_K_M"]["verdict"] == "better"
    assert made.model_digest == overall["chosen"]["model_digest"] and made.tags["scheme"] == "chosen"

    (stock,) = quantize("--scheme", "Q4_K_M")["results"]
    assert stock["model_digest"] == overall["Q4_K_M"]["model_digest"]
    assert Path("best.gguf").stat().st_size <= Path("q.gguf").stat().st_size == overall["chosen"]["budget_bytes"]

    ours, theirs = cli.json("compare", BASE, "best.gguf", "q.gguf", "--data", "held.txt", "--length", 32)["results"]
    (row,) = (row for row in made.allocation if (row["dataset"], row["scheme"]) == ("held.txt", "Q4_K_M"))
    assert row["ratio"] == pytest.approx(ours["kl_mean"] / theirs["kl_mean"])

    rows = cli.sql(f"FROM tensor_types WHERE model_digest = '{made.model_digest}'")
    assert {row["tensor"]: row["type"] for row in rows} == types("best.gguf")
    assert sum(row["predicted_kl"] or 0 for row in rows) == pytest.approx(overall["chosen"]["kl_mean"], rel=0.3)


def test_the_lineage_of_the_chosen_file_has_its_base_and_its_set_and_not_the_held_out_text(quantize, cli):
    parents = cli("lineage", "best.gguf").out.partition("Made into")[0]
    assert all(name in parents for name in (BASE, "mix.toml", "one.txt", "two.txt")) and "held.txt" not in parents, (
        parents
    )


def test_after_an_interruption_no_finished_step_is_done_again(sized, cli, monkeypatch):
    real, made = size_search.programs.quantize, []

    def interrupted_once(tool, files, scheme, matrix, types, *more):
        made.append((scheme, types))
        if len(made) == 2:
            raise KeyboardInterrupt
        return real(tool, files, scheme, matrix, types, *more)

    monkeypatch.setattr(size_search.programs, "quantize", interrupted_once)
    sized("Q6_K", "--limit", 4, how=partial(cli, status=130))
    assert not Path("q.gguf").exists()
    (row,) = sized("Q6_K", "--limit", 4)["results"]
    assert made.count(made[0]) == 1 and made.count(made[1]) == 2 and steps()["measure_sensitivity"] == 1
    assert row["size_bytes"] == Path("q.gguf").stat().st_size


def test_experts_get_types_of_their_own(sized, cli, monkeypatch):
    monkeypatch.setattr(candidates, "OF_256", ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"))
    monkeypatch.setattr(mixes, "NOT_STOCK", re.compile("(?!Q4_K_M).*"))
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "max_position_embeddings": 64}
    config = MixtralConfig(vocab_size=len(tiny.PIECES), **tiny.WIDE, **shape)
    torch.manual_seed(0)
    MixtralForCausalLM(config).save_pretrained(shutil.copytree(BASE, "experts"))
    (row,) = sized("Q4_K_M", base="experts")["results"]
    chosen = next(one for one in row["allocation"] if one["scheme"] == "chosen")
    rows = cli.sql(f"FROM tensor_types WHERE model_digest = '{chosen['model_digest']}' AND predicted_kl > 0")
    assert {f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up", "down")} <= {one["tensor"] for one in rows}
    assert row["size_bytes"] == Path("q.gguf").stat().st_size <= chosen["budget_bytes"]


def test_another_budget_measures_nothing_again_and_holds_the_users_types(sized, cli):
    before = steps()
    held = ["--tensor-type", "attn_v=Q8_0", "--tool-option", "token-embedding-type=Q5_K"]
    plan = sized("300kB", *held, "--dry-run")["jobs"]
    assert [job["state"] for job in (plan[0], plan[1], plan[-1])] == ["cached", "due", "waiting"]
    assert steps() == before and not Path("q.gguf").exists()

    said = sized("300kB", *held, how=cli).out
    assert "within 300,000 bytes" in said and "The chosen mix is" in said
    assert 290_000 < Path("q.gguf").stat().st_size <= 300_000
    assert [types("q.gguf")[f"{name}.weight"] for name in ("blk.0.attn_v", "token_embd")] == ["Q8_0", "Q5_K"]
    assert not {"convert_to_gguf", "measure_importance", "measure_sensitivity"} & set(steps() - before)
    assert sized("300kB", *held)["steps"]["computed"] == 0


def test_a_budget_that_nothing_fits_gives_the_smallest_size_which_then_fits_to_the_byte(sized, cli):
    least = int(sized(1000, "--dtype", "bfloat16", how=cli.refuses).split()[-1].rstrip("."))
    assert steps()["measure_sensitivity"] == 1  # in that dtype, they would have been measured again
    assert "Nothing fits" in sized(least - 1, how=cli.refuses) and not Path("q.gguf").exists()
    (row,) = sized(least)["results"]
    assert Path("q.gguf").stat().st_size == least and "No stock mix fits" in row["allocation"][0]["reason"]


def test_a_choice_that_loses_on_held_out_text_is_not_handed_over(sized, monkeypatch):
    plan_for = size_search.plan_for

    def misled(*arguments):
        plan = plan_for(*arguments)
        return size_search.replace(plan, chosen=dict.fromkeys(plan.chosen, "Q2_K"))

    monkeypatch.setattr(size_search, "plan_for", misled)
    (row,) = sized("Q4_K_M")["results"]
    assert "clearly worse than Q4_K_M on held.txt, so the stock mix Q4_K_M" in row["allocation"][0]["reason"]
    assert row["tags"]["scheme"] == "Q4_K_M" and "Q2_K" not in types("q.gguf").values()


def test_a_tensor_that_matches_no_weight_keeps_its_stock_type_and_is_named(sized, cli, monkeypatch):
    monkeypatch.setattr(candidates, "OF_256", ("Q4_K", "Q5_K", "Q6_K"))
    find_rows = weight_rows.find_rows
    monkeypatch.setattr(
        weight_rows,
        "find_rows",
        lambda model, wanted: find_rows(model, {k: wanted[k] for k in wanted if "_v" not in k}),
    )
    sized("Q4_K_M", "--dtype", "bfloat16", "--limit", 4)  # in another dtype, so that it is measured again
    joined = "allocations a JOIN models USING (model_digest) JOIN tensor_types USING (model_digest)"
    found = cli.sql(f"FROM {joined} WHERE a.model = 'q.gguf' AND tensor = 'blk.0.attn_v.weight'")
    rows = {row["scheme"]: row for row in found}
    assert rows["chosen"]["type"] == rows["Q4_K_M"]["type"] and rows["chosen"]["predicted_kl"] is None
    assert "keep the types of Q4_K_M" in rows["chosen"]["warnings"][0] and "attn_v" in rows["chosen"]["warnings"][0]


@pytest.mark.parametrize(
    ("verdicts", "written", "said"),
    [
        ([["better", "no clear difference", "better"], ["better"] * 3], 0, "clearly better than B and A"),
        ([["better", "worse", "better"], ["better"] * 3], 2, "clearly worse than A on code"),
        ([["better"] * 3, ["better", "better", "no clear difference"]], 2, "not clearly better than B"),
    ],
)
def test_the_strongest_stock_mix_is_written_unless_the_choice_beats_each(verdicts, written, said):
    figures = [[{"verdict": one, "kl_mean": -index} for one in own] for index, own in enumerate([[], *verdicts])]
    index, reason = size_search.decision(["chosen", "A", "B"], ["wiki", "code"], figures)
    assert index == written and said in reason


def test_a_type_that_the_tool_did_not_honour_is_not_handed_over(sized, cli, monkeypatch):
    monkeypatch.setattr(size_search.programs, "exactly", lambda _: "norm")
    assert "and should be" in sized("Q3_K_M", how=partial(cli, status=1)).err and not Path("q.gguf").exists()


def test_the_verdict_is_that_of_the_engine_that_was_asked_for(sized, cli, monkeypatch):
    monkeypatch.setattr(size_search, "ARCHITECTURES", {})
    assert "Add --engine llama.cpp" in sized("Q4_K_M", how=cli.refuses)
    (row,) = sized("Q4_K_M", "--engine", "llama.cpp", "--limit", 4)["results"]
    found = cli.sql("SELECT kl_mean FROM comparisons WHERE model = 'q.gguf chosen' AND engine = 'llama.cpp'")
    assert [one["kl_mean"] for one in found] == pytest.approx([row["allocation"][0]["kl_mean"]])


def test_what_cannot_be_judged_is_refused_before_any_work(quantize, sized, cli):
    Path("short.txt").write_text(tiny.made_up_words(9, 20))
    Path("seen.txt").write_text(tiny.made_up_words(9) + tiny.made_up_words(0, 40))
    for expected, arguments in {
        "too short to judge by": ["--holdout", "short.txt"],
        "seen.txt is not held out": ["--holdout", "seen.txt"],
        "would count twice": ["--holdout", "./held.txt"],
        "either --scheme": ["--scheme", "Q4_0"],
        "does not go with --size": ["--tool-option", "pure=true"],
    }.items():
        assert expected in sized("Q4_K_M", *arguments, "--store", "fresh", how=cli.refuses)
    assert "convert_to_gguf" not in {record.step for record in all_records(Store.find("fresh"))}
    assert "original transformers model" in sized("1GB", base="best.gguf", how=cli.refuses)
    assert "--calibration" in sized("1GB", calibration="none", how=cli.refuses)
    assert "--size is '4 apples'" in sized("4 apples", how=cli.refuses)
    assert "with --holdout" in quantize("--size", "1GB", how=cli.refuses)
    assert "is for --size" in quantize("--scheme", "Q4_0", "--holdout", "held.txt", how=cli.refuses)


def test_a_file_says_what_the_converter_says_by_hand_and_holds_no_path(quantize, converter, cli):
    subprocess.run([sys.executable, converter, BASE, "--outfile", "hand.gguf"], check=True, capture_output=True)
    ours, by_hand = metadata("best.gguf", "general."), metadata("hand.gguf", "general.")
    differing = {key for key in {*ours, *by_hand} if ours.get(key) != by_hand.get(key)}
    assert {key for key in differing if "base_model.1." not in key} == {"general.file_type"}
    assert (ours["general.name"], ours["general.license"]) == ("Tiny 1M Instruct", "apache-2.0")
    assert metadata("best.gguf")["quantize.imatrix.chunks_count"] == 8
    content = Path("best.gguf").read_bytes().lower()
    assert b"somebody" not in content and b"pytest" not in content

    before = steps()
    Path(BASE).rename("Other-Name")
    quantize("--scheme", "Q4_K_M", base="Other-Name")
    assert steps() - before == {"label_gguf": 1} and metadata("q.gguf")["general.name"] == "Other Name"


def test_a_ladder_is_one_command_and_its_matrix_can_be_handed_on(quantize, cli):
    ladder = ["--scheme", "Q8_0", "--scheme", "Q3_K_M"]
    assert "Put {scheme} in --out" in quantize(*ladder, how=cli.refuses)
    rows = quantize(*ladder, "--imatrix-out", "matrix.gguf", out="m-{scheme}.gguf")["results"]
    assert [row["model"] for row in rows] == ["m-Q8_0.gguf", "m-Q3_K_M.gguf"]
    assert [metadata("matrix.gguf")[f"imatrix.chunk_{key}"] for key in ("count", "size")] == [8, 32]

    (row,) = quantize("--scheme", "Q3_K_M", "--imatrix", "matrix.gguf", calibration="none")["results"]
    assert row["model_digest"] == rows[1]["model_digest"] and row["tags"]["imatrix"] == "matrix.gguf"
    relabel(Path("matrix.gguf"), Path("theirs.gguf"), {"imatrix.datasets": ["/home/somebody/text.txt"]})
    quantize("--scheme", "Q4_0", "--imatrix", "theirs.gguf", calibration="none")
    assert "theirs.gguf" in cli("lineage", "q.gguf").out and b"somebody" not in Path("q.gguf").read_bytes()

    Path("deeper.gguf").write_bytes(Path("matrix.gguf").read_bytes().replace(b"blk.0.", b"blk.7."))
    wrong = {"not a whole importance matrix": "one.txt", "no importance matrix at": "x", "another model": "deeper.gguf"}
    for expected, file in wrong.items():
        assert expected in quantize("--scheme", "Q4_0", "--imatrix", file, calibration="none", how=cli.refuses)


def test_a_project_has_sizes_and_ladders(quantize, programs, converter, cli):
    tool = f'base = "base"\nwith = "llama.cpp"\ntool_dir = "{programs}"\nconverter = "{converter}"\n'
    tool += 'calibration = "mix.toml"\nthreads = 1\n'
    Path("lossbook.toml").write_text(
        f'[datasets]\nheld = "held.txt"\n[models]\nbase = "{BASE}"\n[run]\ndevice = "cpu"\n'
        f'[quantizations.best]\n{tool}size = "Q4_K_M"\nholdout = "held"\nout = "p.gguf"\n'
        f'[quantizations.ladder]\n{tool}scheme = ["Q4_K_M", "Q8_0"]\nout = "ladder/{{scheme}}.gguf"\n'
        '[[comparisons]]\nreference = "base"\ndata = "held"\nlength = 32\n[report]\n'
    )
    Path("ladder").mkdir()
    Path("ladder/Q8_0.gguf").symlink_to("../../outside.gguf")
    assert "outside.gguf" in cli.refuses("run")
    Path("ladder/Q8_0.gguf").unlink()
    assert "waiting" in cli("run", "--allow-commands", "--dry-run").out
    cli("run", "--allow-commands")
    compared = {row["model"] for row in cli.sql("FROM comparisons WHERE dataset = 'held'")}
    assert {"best", "ladder/Q4_K_M", "ladder/Q8_0"} <= compared
    assert Path("p.gguf").read_bytes() == Path("best.gguf").read_bytes()
    assert cli.json("run", "--allow-commands")["steps"]["computed"] == 0
    page = Path("report.html").read_text()
    assert "The chosen mix is clearly better" in page and f">{types('p.gguf')['blk.0.attn_v.weight']}</span>" in page


def test_the_card_is_one_table_that_says_how_each_file_was_made_and_shows_no_path(quantize, cli):
    quantize("--scheme", "Q8_0")
    here = Path.cwd()
    outside = shutil.copy("more.txt", here.parent / "far away.txt")
    data = ["--data", here / "held.txt", "--data", outside, "--length", 32]
    card = cli("compare", here / BASE, here / "best.gguf", "q.gguf", *data, "--format", "markdown").out
    heading, _, reference, best, plain = (line.split(" | ") for line in card.splitlines() if line.startswith("|"))
    assert heading[1:4] == ["Scheme", "Calibration", "Size"] and heading[-1] == "Warnings |"
    assert [name for name in heading if "KL" in name] == ["held.txt: KL (nats)", "far away.txt: KL (nats)"]
    assert [row[1:3] for row in (reference, best, plain)] == [["-", "-"], ["chosen", "mix.toml"], ["Q8_0", "-"]]
    assert "was not used" in card and "kernels: best.gguf, q.gguf" in card and here.parent.name not in card


def test_the_public_flow_takes_a_size(quantize, programs, converter, as_flow):
    from lossbook.flows import local_server, quantize_flow

    options = {"tool_dir": str(programs), "converter": str(converter), "calibration": "mix.toml", "device": "cpu"}
    options |= {"size": 400_000, "holdout": "held.txt", "limit": 4}
    with local_server():
        (row,) = quantize_flow(BASE, "llama.cpp", None, "q.gguf", options)["results"]
    assert row["size_bytes"] == Path("q.gguf").stat().st_size <= row["allocation"][0]["budget_bytes"] == 400_000
