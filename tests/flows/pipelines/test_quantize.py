"""`quantize`, with a small script as the tool."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import lossbook
from lossbook.store.folder import Store
from lossbook.store.weights import WEIGHTS
from lossbook.tasks.models.engines import transformers

in_ci = pytest.mark.usefixtures("in_ci")

# It cuts each weight to bfloat16, and lets the set change the last one.
TOOL = """import shutil, sys
base, out, *more = sys.argv[1:]
shutil.copytree(base, out)
data = bytearray(open(out + "/model.safetensors", "rb").read())
start = 8 + int.from_bytes(data[:8], "little")
data[start::4] = data[start + 1 :: 4] = bytes(len(data[start::4]))
data[-4] = sum(open(more[0], "rb").read()) % 255 + 1 if more else 0
open(out + "/model.safetensors", "wb").write(data)
open("calls", "a").write("x")
"""
PYTHON = [sys.executable, "-S"]
ROWS = ["--data", "story.txt", "--length", 16, "--rows", 4]
COMPARE = """
[datasets]
story = "story.txt"
[models]
alpha = "alpha"
[calibrations.rows]
recipe = "concat"
tokenizer = "alpha"
data = "story"
length = 16
rows = 4
[quantizations.q]
base = "alpha"
with = "command"
scheme = "coarse"
calibration = "rows"
command = {command}
[[comparisons]]
reference = "alpha"
data = "story"
length = 16
limit = {limit}
[run]
device = "cpu"
"""


@pytest.fixture
def quantize(project, cli):
    Path("tool.py").write_text(TOOL)

    def run(*more, words="tool.py {base} {out}", base="alpha", out="q", how=cli.json, **options):
        command = ["--with", "command", "--command", f"{' '.join(PYTHON)} {words}"]
        return how("quantize", base, *command, "--scheme", "coarse", "--out", out, *more, **options)

    return run


def calls():
    return len(Path("calls").read_text())


def write_project(limit=2):
    command = json.dumps([*PYTHON, "tool.py", "{base}", "{out}", "{calibration}"])
    Path("lossbook.toml").write_text(COMPARE.format(command=command, limit=limit))


def leftovers():
    return [*Path(".lossbook/tmp").iterdir(), *Path().glob(".*.partial")]


@pytest.mark.usefixtures("in_ci")
def test_the_key_has_the_bytes_of_base_and_script_and_no_paths(quantize, cli):
    assert quantize("--dry-run")["steps"]["computed"] == 1 and not Path("q").exists()
    (row,) = quantize("--tag", "by=me")["results"]
    assert (row["model"], row["base"], row["tags"]["scheme"], row["tags"]["by"]) == ("q", "alpha", "coarse", "me")
    assert row["model_digest"] == cli.json("register", "q")["results"][0]["model_digest"]
    shutil.copytree("alpha", "copy")
    quantize("--threads", 3, base="copy", words=f"{Path('tool.py').absolute()} {{base}} {{out}}", out="r")
    assert calls() == 1 and Path("r/model.safetensors").read_bytes() == Path("q/model.safetensors").read_bytes()
    for count, file in enumerate(("tool.py", "alpha/tokenizer_config.json", "alpha/generation_config.json"), 2):
        Path(file).write_text(Path(file).read_text() + "\n")
        quantize()
        assert calls() == count
    quantize("--force")
    assert calls() == 5 and not leftovers()


def test_editing_the_output_cannot_damage_the_store_and_others_files_are_kept(quantize, cli):
    quantize()
    weights = Path("q/model.safetensors")
    sound = weights.read_bytes()
    with weights.open("r+b") as file:
        file.write(b"spoiled")
    Path("q/README.md").write_text("mine")
    cli("verify")
    quantize()
    assert calls() == 1 and weights.read_bytes() == sound and Path("q/README.md").read_text() == "mine"
    assert "holds other files" in quantize(out="beta", how=cli.refuses)
    assert "holds an input" in quantize(base="q", how=cli.refuses)
    assert "is a file" in quantize(out="story.txt", how=cli.refuses)
    assert "wrote a folder, which is kept" in quantize(out="q.gguf", how=cli.refuses)
    assert calls() == 1


@in_ci
def test_a_set_is_found_by_recipe_name_file_and_export_and_from_another_store(quantize, cli):
    words = "tool.py {base} {out} {calibration}"
    assert "needs a calibration set" in quantize(words=words, how=cli.refuses)
    cli("calib", "concat", "--tokenizer", "alpha", *ROWS, "--out", "set.safetensors", "--for", "imatrix", "--name", "s")
    for spec in (["s"], ["set.safetensors"], ["set.imatrix.txt"], ["concat", *ROWS]):
        assert quantize("--calibration", *spec, words=words)["results"][0]["calibration"] in ("s", "concat")
    assert calls() == 1
    quantize("--calibration", "set.safetensors", "--store", "other", words=words)
    compared = cli("compare", "alpha", "q", "--data", "story.txt", "--length", 16, "--limit", 2, "--store", "other")
    assert "set.safetensors overlaps story.txt" in compared.err
    assert "--calibration concat --data story.txt" in quantize("--calibration", "story.txt", how=cli.refuses)
    assert "--rows is for a recipe" in quantize("--calibration", "s", "--rows", 2, how=cli.refuses)
    assert "was not used" in quantize("--calibration", "s")["results"][0]["warnings"][0]


@in_ci
def test_a_set_that_the_base_cannot_read_is_refused(quantize, cli):
    import tiny

    tiny.make_tokenizer(seed=5, size=300).save_pretrained("other")
    cli("calib", "concat", "--tokenizer", "other", *ROWS, "--name", "foreign")
    words = "tool.py {base} {out} {calibration_text}"
    assert "another vocabulary" in quantize("--calibration", "foreign", words=words, how=cli.refuses)
    assert "shorter --length" in quantize(
        "--calibration", "concat", "--data", "story.txt", "--rows", 2, "--length", 65, words=words, how=cli.refuses
    )


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("os.mkdir(out); print(*range(99), sep='\\n'); sys.exit('no luck')", "status 1. Nothing was kept"),
        ("os.mkdir(out); print('98\\nno luck', flush=True); os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("print('98\\nno luck')", "wrote no model"),
        ("open(out, 'w').write('GGUF but not quite'); print('98\\nno luck')", "not a GGUF file"),
        ("print('98\\nno luck'); sys.exit('No space left on device')", "The disk is full"),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_a_tool_that_fails_gives_the_end_of_its_log_and_leaves_nothing(quantize, cli, script, said):
    Path("tool.py").write_text(f"import os, sys; out = sys.argv[2]; {script}")
    ran = quantize(how=cli, status=1)
    assert said in ran.err and "98\n    no luck" in ran.err and "\n    3\n" not in ran.err
    assert not Path("q").exists() and not leftovers() and not list(Store.find().objects(WEIGHTS))


def test_wrong_usage_is_refused_before_any_work(quantize, cli, monkeypatch):
    assert "no {out}" in quantize(words="tool.py {base}", how=cli.refuses)
    assert "placeholder {bsae}" in quantize(words="tool.py {bsae} {out}", how=cli.refuses)
    assert "--tensor-type is not for command" in quantize("--tensor-type", "a=b", how=cli.refuses)
    rest = ["--scheme", "Q4_0", "--out", "q.gguf"]
    assert "not a program" in cli.refuses("quantize", "alpha", "--with", "command", "--command", "nothing {out}", *rest)
    assert "'llama.cpp'?" in cli.refuses("quantize", "alpha", "--with", "llamacpp", *rest)
    monkeypatch.setenv("PATH", "")
    assert "llama-quantize is not on the PATH" in cli.refuses("quantize", "alpha", "--with", "llama.cpp", *rest)
    assert not Path(".lossbook").exists()


def test_too_little_disk_for_the_copy_leaves_nothing_and_keeps_the_result(quantize, cli, monkeypatch):
    def fill(source, copy):
        copy.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("lossbook.store.exports.clone", fill)
        assert "is too full for it" in quantize(how=cli, status=1).err
    assert not Path("q").exists() and not leftovers()
    assert lossbook.quantize(
        "alpha", "command", "coarse", out="q", command=[*PYTHON, "tool.py", "{base}", "{out}"]
    ).cached


def test_what_a_tool_links_is_copied(quantize):
    Path("tool.py").write_text(
        "import os, shutil, sys\nbase, out = sys.argv[1:]\nshutil.copytree(base, out, copy_function=os.link)\n"
        "os.remove(out + '/model.safetensors')\n"
        "os.symlink(os.path.abspath('beta/model.safetensors'), out + '/model.safetensors')"
    )
    quantize()
    store = Store.find()
    assert {(store.root / file).lstat().st_nlink for file in store.objects(WEIGHTS)} == {1}
    assert not any((store.root / file).is_symlink() for file in store.objects(WEIGHTS))
    assert Path("alpha/config.json").stat().st_mode & 0o200 and Path("beta/model.safetensors").exists()


def test_a_tool_that_changes_nothing_is_a_failure_until_the_model_is_made(quantize, cli):
    Path("same.py").write_text("import shutil, sys; shutil.copytree(*sys.argv[1:])")
    assert "gave alpha back unchanged" in quantize(words="same.py {base} {out}", how=cli.refuses)
    assert cli.sql("SELECT model FROM failures") == [{"model": "q"}]
    assert "--force" not in quantize(how=cli).err and not cli.sql("FROM failures")
    assert "anything else that it reads, give --force" in quantize(how=cli).err


def test_gc_clears_the_work_folder_of_a_killed_run_and_leaves_a_live_one(quantize, cli):
    from lossbook.store.weights import work_folder

    store = Store.find().create()
    (dead := store.root / "tmp" / "dead.work").mkdir()
    (dead / "half.gguf").write_bytes(bytes(1000))
    with work_folder(store) as live:
        assert cli.json("gc")["freed_bytes"] == 1000
        assert live.exists() and not dead.exists()


@pytest.mark.usefixtures("in_ci")
def test_a_project_quantizes_only_with_the_flag_and_scores_outlive_the_weights(quantize, cli):
    write_project()
    assert "lossbook trust" in cli.refuses("run") and not Path("calls").exists()
    first = cli.json("run", "--allow-commands")
    (row,) = cli.sql("SELECT model, kl_mean, warnings FROM comparisons")
    assert row["model"] == "q" and 0 < row["kl_mean"] < 0.01 and "overlaps" in row["warnings"][0]
    assert {one["kind"] for one in cli.json("gc", "--weights")["taken"]} == {WEIGHTS}
    assert not any(Path(".lossbook/derived/models").iterdir())
    again = cli.json("run", "--allow-commands")
    assert again["steps"]["computed"] == 0 and again["results"] == first["results"] and calls() == 1
    write_project(limit=3)
    cli("run", "--allow-commands")
    assert calls() == 2
    store = Store.find()
    weights = next(store.root / file for file in store.objects(WEIGHTS) if file.endswith(".safetensors"))
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\x7f")
    write_project(limit=4)
    assert "damaged file was set aside" in cli("run", "--allow-commands").err and calls() == 3
    assert max(row["kl_mean"] for row in cli.sql("SELECT kl_mean FROM comparisons")) < 0.01
    cli("verify")


@pytest.mark.parametrize("out", ["kept", "deleted", "not asked for"])
@pytest.mark.usefixtures("in_ci")
def test_a_tool_that_varies_in_its_last_bits_gives_one_set_of_weights_under_one_name(quantize, cli, out):
    Path("tool.py").write_text(TOOL.replace("data[-4] = ", 'data[-4] = len(open("calls").read()) + 1  # '))
    Path("calls").touch()
    write_project()
    file = Path("lossbook.toml")
    if out != "not asked for":
        file.write_text(file.read_text().replace('with = "command"', 'with = "command"\nout = "made"'))
    cli("run", "--allow-commands")
    cli("gc", "--weights")
    if out == "deleted":
        shutil.rmtree("made")
    file.write_text(file.read_text() + '[[comparisons]]\nreference = "alpha"\ndata = "story"\nlength = 8\nlimit = 2\n')
    cli("run", "--allow-commands")
    compared = cli.sql("SELECT model_digest FROM comparisons WHERE model = 'q'")
    (registered,) = cli.sql("SELECT model_digest FROM models WHERE model = 'q' AND base = 'alpha'")[-1:]
    assert compared == [registered] * 2 and calls() == (1 if out == "kept" else 2)
    assert cli.json("run", "--allow-commands")["steps"]["computed"] == 0
    if out != "not asked for":
        assert cli.json("register", "made")["results"][0]["model_digest"] == registered["model_digest"]


@in_ci
def test_a_projects_limit_holds_for_its_quantization_and_a_failed_tool_runs_once(quantize, cli):
    write_project(limit="2\nmax_kl = 0.0")
    assert "limit exceeded: q against alpha" in cli("run", "--allow-commands", status=3).err
    Path("tool.py").write_text("open('calls', 'a').write('x'); raise SystemExit('no luck')")
    assert cli("run", "--allow-commands", status=1).err.count("no luck") == 1 and calls() == 2


def test_a_copy_shares_its_blocks_where_the_file_system_can(tmp_path, monkeypatch):
    from lossbook.store.exports import FICLONE, clone

    asked = []
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("fcntl.ioctl", lambda copy, request, source: asked.append(request))
    monkeypatch.delattr("shutil.copyfile")
    (tmp_path / "weights").write_bytes(b"1")
    clone(tmp_path / "weights", tmp_path / "copy")
    assert asked == [FICLONE]


def test_a_record_cannot_name_a_file_outside_its_models_folder(tmp_path):
    from lossbook.store.weights import folder_of

    for name in ("../x", "/x"):
        with pytest.raises(lossbook.LossbookError, match="outside"):
            folder_of(Store(tmp_path), ((name, None),))


@in_ci
def test_a_set_that_gc_took_is_built_again_from_a_recipe_and_else_asked_for(quantize, cli):
    words = "tool.py {base} {out} {calibration}"
    cli("calib", "concat", "--tokenizer", "alpha", *ROWS, "--name", "s")
    cli("gc", "--older-than", 0)
    assert "Build it again" in quantize("--calibration", "s", words=words, how=cli.refuses)
    quantize("--calibration", "concat", *ROWS, words=words)
    assert calls() == 1


@pytest.mark.slow
def test_workers_quantize_and_load_the_model_from_the_store(quantize, cli, as_flow):
    write_project()
    cli("run", "--allow-commands", "--workers", 1)
    cli("gc", "--weights")
    write_project(limit=3)
    cli("run", "--allow-commands", "--workers", 1)
    assert calls() == 2 and all(0 < row["kl_mean"] < 0.01 for row in cli.sql("SELECT kl_mean FROM comparisons"))


def test_a_project_loads_each_model_once_for_all_its_datasets(quantize, cli, monkeypatch):
    write_project()
    text = (
        Path("lossbook.toml")
        .read_text()
        .replace('data = "story"\nlength = 16\nlimit', 'data = ["story", "docs"]\nlength = 16\nlimit')
    )
    text = text.replace("[models]", 'docs = "docs.jsonl"\n[models]')
    Path("lossbook.toml").write_text(text + '[[evaluations]]\ndata = ["story", "docs"]\nlength = 8\nlimit = 2\n')
    loads, load = [], transformers.load
    monkeypatch.setattr(transformers, "load", lambda model, *more: loads.append(model.name) or load(model, *more))
    cli("run", "--allow-commands")
    assert loads == ["alpha", "q"]
