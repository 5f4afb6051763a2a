"""`--engine llama.cpp` through the commands. Those with the fixture `ggufs` run the real binding."""

import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossbook
from lossbook.flows.options.declare import checked
from lossbook.flows.options.groups import EvalOptions
from lossbook.flows.pipelines.comparisons import Baseline
from lossbook.flows.pipelines.scores import Evaluation
from lossbook.store import steps
from lossbook.tasks.engines.llama_cpp.engine import LlamaEngine
from lossbook.tasks.engines.llama_cpp.process import Process
from lossbook.tasks.models.engines import llama_cpp as llama_engine
from lossbook.tasks.models.locate import locate_model

import gguf_models
import tiny
from gguf_models import write_gguf

LLAMA = {"engine": "llama.cpp", "limit": 3}
ARGS = ("--data", "story.txt", "--limit", 3, "--engine", "llama.cpp")


def convert(name, path=None, **how):
    model, tokenizer = (kind.from_pretrained(name) for kind in (AutoModelForCausalLM, AutoTokenizer))
    return write_gguf(path or f"{name}.gguf", model, tokenizer=tokenizer, **how)


@pytest.fixture
def ggufs(compiled, project):
    steps.library_version.cache_clear()  # an earlier test may have found the binding absent
    for name in ("alpha", "beta"):
        convert(name)


def test_every_protocol_gives_what_transformers_gives_in_a_row_of_its_own(ggufs, project, cli):
    tiny.write_jsonl(project / "pairs.jsonl", [{"prompt": tiny.prose(5, n), "completion": " a cat"} for n in range(3)])
    lossbook.tokenize("story.txt", tokenizer="alpha.gguf", out="rows.safetensors", length=16)
    sources = {
        "responses": "pairs.jsonl",
        "rows": "rows.safetensors",
        "documents": "docs.jsonl",
        "rolling": "docs.jsonl",
    }
    with lossbook.Session() as session:
        for protocol in ("blocks", "strided", "llamacpp", *sources):
            given = {"data": sources.get(protocol, "story.txt"), "protocol": protocol, "limit": 3}
            theirs, ours = (session.evaluate("alpha.gguf", engine=name, **given) for name in (None, "llama.cpp"))
            assert (ours.engine, theirs.engine, ours.setting) == ("llama.cpp", "transformers", theirs.setting)
            assert ours.perplexity == pytest.approx(theirs.perplexity, rel=5e-3) and ours.nll_sum != theirs.nll_sum
            assert ours.warnings == theirs.warnings
    counts = "SELECT engine, count(DISTINCT score_id) AS scores, count(*) FROM perplexity"
    ours, theirs = cli.sql(f"{counts} JOIN token_nll USING (score_id) GROUP BY ALL ORDER BY ALL")
    assert ours == theirs | {"engine": "llama.cpp"} and ours["scores"] == 7


def test_comparisons_with_either_engine_on_either_side(ggufs, cli):
    expected = lossbook.compare("alpha", "beta", "story.txt", limit=3)
    for pair, engines in {
        ("alpha", "beta.gguf"): ("transformers", "llama.cpp"),
        ("alpha.gguf", "beta"): ("llama.cpp", "transformers"),
        ("alpha.gguf", "beta.gguf"): ("llama.cpp", "llama.cpp"),
    }.items():
        found = lossbook.compare(*pair, "story.txt", **LLAMA)
        assert (found.reference_engine, found.engine) == engines and not found.warnings
        assert found.kl_mean == pytest.approx(expected.kl_mean, rel=5e-3)
    same = ("compare", "alpha.gguf", "alpha.gguf", *ARGS)
    assert "identical" in cli(*same).out
    assert "transformers)" in cli(*same, "--reference-engine", "transformers").out
    shown = cli(*same, "--engine-option", "flash_attention=false", "--reference-engine-option", "kv_type=f16").out
    assert "flash_attention False; against" in shown and "llama.cpp, default options)" in shown
    assert len(cli.sql("FROM comparisons WHERE model = reference")) == 3


def test_a_reference_runs_once_and_what_ran_beside_it_still_hits(ggufs, cli, monkeypatch):
    def made(store):
        return {row["step"] for row in cli.sql("SELECT DISTINCT step FROM artifacts", "--store", store)}

    command = ("compare", "alpha.gguf", "beta.gguf", *ARGS, "--store")
    with monkeypatch.context() as patch:
        patch.setattr(Baseline, "_states", lambda *_: (None, []))
        live = cli.json(*command, "live")["results"][-1]
    assert cli.json(*command, "live")["steps"]["computed"] == 0
    assert cli.json(*command, "once")["results"][-1]["kl_mean"] == pytest.approx(live["kl_mean"], rel=1e-4)
    assert made("live") - made("once") == {"diverge_live"}


@pytest.mark.parametrize("options", [{}, {"threads": 1}])
def test_a_reference_is_held_once_beside_a_model_under_transformers(ggufs, options, monkeypatch):
    monkeypatch.setattr(LlamaEngine, "head", None)
    before = set(psutil.Process().children())
    with lossbook.Session() as session:
        session.compare("alpha.gguf", "beta", "story.txt", engine_options=options, **LLAMA)
        assert len(set(psutil.Process().children()) - before) == 1


def test_what_can_move_the_number_is_keyed_and_nothing_else(ggufs, cli, monkeypatch):
    def score(**options):
        return lossbook.evaluate("alpha.gguf", "story.txt", **LLAMA | options)

    first = score()
    for options in ({"batch_tokens": 7}, {"dtype": "bfloat16"}, {"engine_options": {"threads": 2, "kv_type": "F16"}}):
        assert (
            (again := score(**options)).cached and again.score_id == first.score_id and again.options == first.options
        )
    others = [score(engine_options=one) for one in ({"kv_type": "f32"}, {"micro_batch": 8}, {"flash_attention": False})]
    assert len({one.score_id for one in (first, *others)}) == len(cli.sql("FROM perplexity")) == 4
    version = steps.library_version
    with monkeypatch.context() as patch:
        for module in ("steps", "cache"):
            patch.setattr(
                f"lossbook.store.{module}.library_version", lambda name: version(name) + "+" * (name in newer)
            )
        newer = ("transformers", "torch", "gguf")
        assert score().cached
        newer = ("llama-cpp-python",)
        assert score(reuse_across_versions=True).cached and not score().cached
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    assert score().score_id != first.score_id
    build = llama_engine.installed_build()
    monkeypatch.setattr(llama_engine, "installed_build", lambda: build | {"features": "CPU : NEON"})
    with pytest.raises(lossbook.LossbookError, match="same build"):
        score()


def test_a_full_hit_starts_and_imports_nothing(ggufs):
    lossbook.compare("alpha", "alpha.gguf", "story.txt", **LLAMA)
    program = f"""
import subprocess, sys, lossbook
from lossbook.tasks.engines.llama_cpp import process
process.Process = None
assert lossbook.compare("alpha", "alpha.gguf", "story.txt", **{LLAMA}).cached
assert not {{"torch", "transformers", "llama_cpp", "prefect"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_failed_decode_stores_nothing_and_stops_no_other_model(ggufs, cli, monkeypatch):
    ask = Process.ask

    def overflowing(self, method, **arguments):
        if method == "start" and "alpha" in self.task:
            arguments["ids"][1] = 10**6
        return ask(self, method, **arguments)

    with lossbook.Session() as session:
        with monkeypatch.context() as patch:
            patch.setattr(Process, "ask", overflowing)
            with pytest.raises(lossbook.LossbookError, match=r"(?s)could not run alpha\.gguf.*llama_decode failed"):
                session.evaluate(["alpha.gguf", "beta.gguf"], "story.txt", **LLAMA)
        assert cli.sql("SELECT model FROM perplexity") == [{"model": "beta.gguf"}]
        assert not session.evaluate("alpha.gguf", "story.txt", **LLAMA).cached


def test_trace_filter_and_the_project_file_take_the_engine(ggufs, project, cli):
    theirs, ours = (lossbook.trace("alpha.gguf", "story.txt", engine=name) for name in (None, "llama.cpp"))
    assert ours.loss == pytest.approx(theirs.loss, abs=5e-3) and (ours.engine, ours.model_loss) == ("llama.cpp", None)
    assert "Mean loss under llama.cpp" in cli("trace", "alpha.gguf", "--data", "story.txt", *ARGS[-2:]).out
    cli("filter", "alpha.gguf", "--data", "docs.jsonl", "--max-percentile", 50, "--out", "kept.jsonl", *ARGS[-2:])
    assert len((project / "kept.jsonl").read_text().splitlines()) == 6
    assert cli.sql("SELECT engine FROM perplexity") == [{"engine": "llama.cpp"}]
    (project / "lossbook.toml").write_text(
        '[datasets]\nstory = "story.txt"\n[models]\na = "alpha.gguf"\nb = "beta.gguf"\n[[comparisons]]\n'
        'reference = "a"\ndata = "story"\nengine = "llama.cpp"\nreference_engine = "transformers"\n'
        "engine_options = { micro_batch = 16 }\n"
    )
    (row,) = (row for row in cli.json("run")["results"] if "kl_mean" in row)
    assert (row["reference_engine"], row["engine"]) == ("transformers", "llama.cpp")
    assert row["options"] == {"engine_options": {"micro_batch": 16}}


def test_a_split_file_scores_as_the_whole(ggufs, project, programs, cli):
    (project / "split").mkdir()
    split = [programs / "llama-gguf-split", "--split-max-tensors", "12", "--no-tensor-first-split"]
    subprocess.run([*split, "alpha.gguf", "split/a"], check=True, capture_output=True)
    whole, parts = lossbook.evaluate(["alpha.gguf", "split/a-00002-of-00003.gguf"], "story.txt", **LLAMA)
    assert whole.nll_sum == parts.nll_sum and lossbook.evaluate("split", "story.txt", **LLAMA).cached
    assert "Add --engine llama.cpp" in cli.refuses("eval", "split", *ARGS[:-2])


def test_an_architecture_that_transformers_lacks_is_scored(ggufs, cli, monkeypatch):
    tensors_of = gguf_models.tensors_of
    monkeypatch.setitem(gguf_models.ARCHITECTURES, "llama", "xverse")  # Llama's graph
    monkeypatch.setattr(gguf_models, "tensors_of", lambda model, _: tensors_of(model, "llama"))
    convert("alpha", "other.gguf")
    assert "Add --engine llama.cpp" in cli.refuses("eval", "other.gguf", *ARGS[:-2])
    assert lossbook.compare("alpha", "other.gguf", "story.txt", **LLAMA).kl_mean < 1e-4


def test_ids_that_llama_cpp_would_not_give_are_a_warning(ggufs, project):
    tiny.make_tokenizer(adds_bos=True).save_pretrained("with-bos")
    convert("alpha", "digits.gguf", pre="smollm")
    (project / "digits.txt").write_text("a 42 cat " * 100)
    assert not lossbook.evaluate("digits.gguf", "digits.txt", **LLAMA).warnings
    warnings = lossbook.evaluate("digits.gguf", "digits.txt", tokenizer="with-bos", **LLAMA).warnings
    assert "llama.cpp adds none" in warnings[0] and "tokenizer differs in" in warnings[1]


def test_options_that_nothing_uses_are_named(ggufs, cli):
    said = cli("eval", "alpha", "alpha.gguf", *ARGS, "--engine-option", "kv_type=f32", "--dtype", "float32").err
    assert "not a GGUF file. No effect on it: --engine-option kv_type, --engine llama.cpp." in said
    assert "alpha.gguf is scored by llama.cpp. No effect on it: --dtype." in said
    assert "No effect" not in cli("compare", "alpha", "alpha.gguf", *ARGS, "--dtype", "float32").err
    assert "sees no GPU" in cli.refuses("eval", "alpha.gguf", *ARGS, "--engine-option", "gpu_layers=all")
    assert "Drop --reference-dtype" in cli.refuses(
        "compare", "alpha.gguf", "beta", *ARGS, "--reference-dtype", "float16"
    )


def test_refusals_that_need_no_binding(project, cli, monkeypatch):
    convert("alpha")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert "pip install 'lossbook[llama-cpp]'" in cli.refuses("eval", "alpha.gguf", *ARGS)
    assert "Add --engine llama.cpp" in cli.refuses("eval", "alpha.gguf", *ARGS[:2], "--engine-option", "kv_type=q8_0")
    pair = ("compare", "alpha", "alpha.gguf", *ARGS)
    assert "only GGUF files" in cli.refuses(*pair, "--reference-engine", "llama.cpp")
    assert "has no option repack" in cli.refuses(*pair, "--reference-engine-option", "repack=false")
    for option, message in {"kv_type=q3": "q8_0 or", "micro_batch=0": "from 1 to", "gpu_layers=-1": "all or"}.items():
        with pytest.raises(lossbook.InputError, match=message):
            checked({"engine_options": [option]}, EvalOptions)


@pytest.mark.parametrize(
    ("build", "device", "expected"),
    [
        ({}, None, ("0", "auto", None)),
        ({"blas": True}, None, ("0", "16", None)),
        ({"gpus": ["A", "A"], "blas": True}, None, ("all", "512", "A")),
        ({"gpus": ["A"]}, "cpu", ("0", "auto", None)),
    ],
)
def test_the_defaults_follow_the_build(monkeypatch, build, device, expected):
    monkeypatch.setattr(llama_engine, "installed_build", lambda: {"features": "", "gpus": [], "blas": False} | build)
    settings = dict(llama_engine.llama_spec({}, device).settings)
    assert tuple(map(settings.get, ("gpu_layers", "micro_batch", "gpus"))) == expected


def test_a_gpu_by_default_has_the_row_of_all_layers_and_not_that_of_the_cpu(project, monkeypatch):
    monkeypatch.setattr(llama_engine, "installed_build", lambda: {"features": "", "gpus": ["A"], "blas": False})
    model = locate_model(str(convert("alpha")), base=project)

    def options(device=None, **given):
        data = SimpleNamespace(options={"engine": "llama.cpp", "engine_options": given})
        return Evaluation.of(model, data, {"device": device}).engine_options

    assert options() == options(gpu_layers="all") == {"gpu_layers": "all"}
    assert options("cpu") == options(gpu_layers=0) == {} != options(gpu_layers=3)


def test_a_kind_of_tokenizer_that_transformers_lacks_is_taken_from_the_original(project, cli):
    path = project / convert("alpha")
    path.write_bytes(path.read_bytes().replace(b"gpt2", b"rwkv"))
    assert "as --tokenizer" in cli.refuses("eval", path.name, *ARGS[:2])


def test_every_part_of_a_split_file_is_hashed_and_a_missing_one_is_named(tmp_path):
    def write(last):
        writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama", split_max_tensors=1)
        for number, value in enumerate((0, 0, last)):
            writer.add_tensor(f"blk.{number}.attn_q.weight", np.full((2, 32), value, np.float16))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return locate_model("a-00001-of-00003.gguf", base=tmp_path)

    assert write(0).digest != (model := write(1)).digest
    assert (model.parameters, model.bits_per_weight) == (192, 16)
    assert model.size == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert {locate_model(spec, base=tmp_path).digest for spec in (".", "a-00003-of-00003.gguf")} == {model.digest}
    (tmp_path / "a-00002-of-00003.gguf").rename(tmp_path / "b.gguf")
    with pytest.raises(lossbook.InputError, match=r"a-00002-of-00003\.gguf is missing"):
        locate_model("a-00003-of-00003.gguf", base=tmp_path)
    with pytest.raises(lossbook.InputError, match=r"b\.gguf is part 2 of 3"):
        locate_model("b.gguf", base=tmp_path)
