"""`quantize` and `sweep` with the real llama.cpp, on tiny models."""

import shutil
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer, MixtralConfig, MixtralForCausalLM

import lossbook
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.llama_cpp import converter as converting
from lossbook.tasks.quantizers.llama_cpp import programs as llama

import tiny
from gguf_models import write_gguf

RECIPE = """length = 32
[[part]]
name = "story"
source = "story.txt"
rows = 4
[[part]]
name = "notes"
source = "notes.txt"
rows = 1
"""


@pytest.fixture
def quantize(project, programs, cli):
    write_gguf("base.gguf", AutoModelForCausalLM.from_pretrained("alpha"), tokenizer=tiny.make_tokenizer())
    Path("notes.txt").write_text(tiny.prose(100, 1))
    Path("mix.toml").write_text(RECIPE)

    def run(scheme, *more, base="base.gguf", out="q.gguf", how=cli.json):
        defaults = {"--with": "llama.cpp", "--tool-dir": programs, "--threads": 1}
        tool = [word for flag, value in defaults.items() if flag not in more for word in (flag, value)]
        return how("quantize", base, *tool, "--scheme", scheme, "--out", out, *more)

    return run


def steps():
    return Counter(record.step for record in all_records(Store.find()))


def newest(step):
    return max((one for one in all_records(Store.find()) if one.step == step), key=lambda one: one.created_at)


def tensors(path):
    return {one.name: one for one in gguf.GGUFReader(path).tensors}


def warnings(result):
    return " ".join(result["results"][0]["warnings"])


def test_schemes_share_a_matrix_and_an_edit_measures_only_its_part(quantize, cli):
    (row,) = quantize("q4_0", "--calibration", "mix.toml")["results"]
    assert (row["base"], row["calibration"], row["quantization"]) == ("base.gguf", "mix.toml", "gguf Q4_0")
    assert [text for text in row["warnings"] if "fell back" not in text] == []
    assert row["model_digest"] == cli.json("register", "q.gguf")["results"][0]["model_digest"]
    matrix = tensors(Store.find().path(newest("merge_importance").output))
    assert matrix["blk.0.attn_q.weight.counts"].data.item() == 5 * 32  # the single row counts once
    assert quantize("Q4_0", "--calibration", "mix.toml", "--threads", 2)["steps"]["computed"] == 0
    assert quantize("Q5_0", "--calibration", "mix.toml", out="q5.gguf")["steps"]["computed"] == 2  # and its label
    assert steps()["measure_importance"] == 2
    Path("notes.txt").write_text(tiny.prose(100, 2))
    (edited,) = quantize("Q4_0", "--calibration", "mix.toml")["results"]
    assert steps()["measure_importance"] == 3 and newest("measure_importance").facts["rows"] == 1
    assert edited["model_digest"] != row["model_digest"]
    assert "mix.toml" in cli("lineage", "q.gguf").out


def test_the_weights_are_those_of_the_tools_run_by_hand(quantize, programs, cli):
    cli("calib", "concat", "--tokenizer", "alpha", "--data", "story.txt", "--length", 32, "--rows", 6, "--name", "rows")
    quantize("Q4_0", "--calibration", "rows")
    for words in (
        "llama-imatrix -m base.gguf -f story.txt -c 32 --chunks 6 -t 1 -o m.gguf",
        "llama-quantize --imatrix m.gguf base.gguf hand.gguf Q4_0 1",
        "llama-quantize base.gguf plain.gguf Q4_0 1",
    ):
        subprocess.run([programs / words.split()[0], *words.split()[1:]], check=True, capture_output=True)
    ours, by_hand, plain = (tensors(name)["blk.1.ffn_up.weight"].data for name in ("q.gguf", "hand.gguf", "plain.gguf"))
    assert np.mean(ours == by_hand) > 0.99 > np.mean(ours == plain)


def test_the_merged_matrix_is_the_sum_of_the_parts_measured_by_hand(quantize, programs):
    parts = {"a": ("story.txt", 4), "b": ("notes.txt", 2), "a_again": ("story.txt", 4)}
    tables = (f'[[part]]\nname = "{name}"\nsource = "{file}"\nrows = {rows}\n' for name, (file, rows) in parts.items())
    Path("mix.toml").write_text("length = 32\n" + "".join(tables))
    quantize("Q4_0", "--calibration", "mix.toml")
    for name, (file, rows) in parts.items():
        words = f"-m base.gguf -f {file} -c 32 --chunks {rows} -t 1 -o {name}.gguf".split()
        subprocess.run([programs / "llama-imatrix", *words], check=True, capture_output=True)
    ours, by_hand = tensors(Store.find().path(newest("merge_importance").output)), [tensors(f"{n}.gguf") for n in parts]
    assert ours.keys() == by_hand[0].keys() and steps()["measure_importance"] == 2
    for name, tensor in ours.items():
        np.testing.assert_allclose(tensor.data, sum(part[name].data for part in by_hand), rtol=1e-5)


def test_conversations_are_measured_with_their_special_tokens(quantize, cli):
    turns = [[{"role": role, "content": tiny.prose(2, index)} for role in ("user", "assistant")] for index in range(30)]
    tiny.write_jsonl(Path("chat.jsonl"), [{"messages": one} for one in turns])
    Path("chat.toml").write_text('length = 32\n[[part]]\nsource = "chat.jsonl"\nchat = true\nrows = 6\n')
    cli("calib", "chat.toml", "--tokenizer", "alpha", "--name", "rows")
    quantize("Q4_0", "--calibration", "rows")
    assert newest("measure_importance").facts["rows_back"] == 6


def test_the_same_inputs_give_the_same_bytes_in_another_store(quantize):
    digests = [
        quantize("Q4_0", "--calibration", "mix.toml", "--store", store)["results"][0]["model_digest"]
        for store in ("one", "two, too")
    ]
    assert digests[0] == digests[1]


def test_tensor_types_pass_through_and_fallbacks_are_told_of_on_a_hit_too(quantize, cli):
    first = quantize("Q4_K", "--tensor-type", "attn_v=f16")
    assert tensors("q.gguf")["blk.0.attn_v.weight"].tensor_type.name == "F16"
    assert "fell back" in warnings(first) and "from Q4_K to Q5_0" in warnings(first)
    again = quantize("Q4_K_M", "--tensor-type", "attn_v=F16", how=cli)
    assert "0 steps computed" in again.err and "fell back" in again.err
    assert (
        cli.sql("SELECT warnings FROM models WHERE model = 'q.gguf'")[0]["warnings"] == first["results"][0]["warnings"]
    )


def test_a_split_base_is_read_whole_and_a_type_that_had_no_effect_is_told_of(quantize, programs):
    split = [programs / "llama-gguf-split", "--split-max-tensors", "12", "base.gguf", "part"]
    subprocess.run(split, check=True, capture_output=True)
    types = ["--tensor-type", r"blk\.1\.ffn_down=Q8_0", "--tensor-type", "norm=Q8_0"]
    said = warnings(quantize("Q4_0", *types, "--calibration", "mix.toml", base="part-00001-of-00002.gguf"))
    assert "no tensor that matches norm became Q8_0" in said and "ffn_down" not in said
    assert tensors("q.gguf").keys() == tensors("base.gguf").keys()


def test_another_build_is_a_miss_and_too_little_disk_starts_no_tool(quantize, programs, cli, monkeypatch):
    quantize("Q4_0")
    (folder := Path("newer")).mkdir()
    (folder / "llama-imatrix").write_text("#!/bin/sh\necho version: 9999")
    (folder / "llama-imatrix").chmod(0o755)
    (folder / "llama-quantize").symlink_to(programs / "llama-quantize")
    newer = quantize("Q4_0", "--tool-dir", folder)
    assert newer["steps"]["computed"] == 1 and newer["results"][0]["tags"]["tool_version"] == "llama.cpp 9999"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    for out in ("q.gguf", "new.gguf"):
        assert "too little disk" in quantize("Q5_0", out=out, how=partial(cli, status=1)).err
    assert steps()["quantize_gguf"] == 2


def test_random_ids_and_an_unused_set_are_told_of(quantize):
    Path("mix.toml").write_text(RECIPE + '[[part]]\nname = "noise"\npacker = "random"\nrows = 4\n')
    said = warnings(quantize("Q4_0", "--calibration", "mix.toml"))
    assert "tokenizes the part noise differently" in said and "story" not in said
    unused = quantize("Q8_0", "--calibration", "mix.toml")
    assert "was not used" in warnings(unused) and unused["results"][0]["calibration"] is None


def test_rows_that_start_with_bos_are_measured_whole(quantize):
    tokenizer = tiny.make_tokenizer(adds_bos=True)
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(Path("gamma"), tokenizer=tokenizer))
    write_gguf("bos.gguf", model, tokenizer=tokenizer, pre="llama-bpe")
    Path("rows.txt").write_text("".join("<s>" + " cat" * 31 for _ in range(3)))
    quantize("Q4_0", "--calibration", "concat", "--data", "rows.txt", "--length", 32, "--rows", 3, base="bos.gguf")
    assert newest("measure_importance").facts["rows_back"] == 3


def test_a_set_of_the_original_tokenizer_fits_a_gguf_that_pads_its_vocabulary(quantize, cli):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(Path("wide"), vocab_size=352))
    write_gguf("wide.gguf", model, tokenizer=tiny.make_tokenizer())
    cli("calib", "mix.toml", "--tokenizer", "wide", "--name", "rows")
    assert quantize("Q4_0", "--calibration", "rows", base="wide.gguf")["results"][0]["calibration"] == "rows"
    assert steps()["match_vocabularies"] == 1


def test_experts_that_saw_no_token_are_told_of(quantize):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 64, "num_experts_per_tok": 1, "num_hidden_layers": 1, "head_dim": 8}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=320, max_position_embeddings=64, **shape, **experts))
    write_gguf("moe.gguf", model, tokenizer=tiny.make_tokenizer())
    assert "of its 64 experts saw no token" in warnings(quantize("Q4_0", "--calibration", "mix.toml", base="moe.gguf"))


def test_what_cannot_work_is_refused(quantize, cli, monkeypatch):
    for expected, arguments in {
        "no scheme Q4_9. Choose from": ["Q4_9"],
        "IQ2_XS needs a calibration set": ["IQ2_XS"],
        "matches no tensor. Did you mean 'attn_v'": ["Q4_0", "--tensor-type", "attn_vv=Q8_0"],
        "not a type of a single tensor": ["Q4_0", "--tensor-type", "attn_v=Q4_K_M"],
        "applies no tensor types to F16": ["F16", "--tensor-type", "attn_v=Q8_0"],
        "Did you mean 'pure'": ["Q4_0", "--tool-option", "pur=true"],
        "cannot measure rows of 8 tokens": ["Q4_0", "--calibration", "mix.toml", "--length", 8],
    }.items():
        assert expected in quantize(*arguments, how=cli.refuses)
    assert "--converter" in quantize("Q4_0", base="alpha", how=cli.refuses)
    assert "also an input" in quantize("Q4_0", out="base.gguf", how=cli.refuses)
    assert not Path("q.gguf").exists() and not steps()["quantize_gguf"]
    quantize("Q8_0")
    assert "allow-requantize" in quantize("Q4_0", base="q.gguf", out="r.gguf", how=cli.refuses)
    again = quantize("Q4_0", "--tool-option", "allow-requantize=true", base="q.gguf", out="r.gguf")
    assert "already quantized" in warnings(again)


def test_each_name_of_include_weights_is_passed_and_one_that_matches_nothing_is_refused(quantize, cli):
    def with_option(option, **how):
        return quantize("Q4_0", "--calibration", "mix.toml", "--tool-option", option, **how)

    quantize("Q4_0", out="plain.gguf")
    (row,) = with_option("include-weights=attn_q,attn_k")["results"]
    ours, plain = tensors("q.gguf"), tensors("plain.gguf")
    changed = {name.split(".")[-2] for name in ours if not np.array_equal(ours[name].data, plain[name].data)}
    assert changed == {"attn_q", "attn_k"} and row["calibration"] == "mix.toml"
    for option in ("include-weights=attn_q,attn_x", "exclude-weights=attn_x"):
        assert "attn_x in" in with_option(option, how=cli.refuses)
    assert "needs a calibration set" in quantize("Q4_0", "--tool-option", "exclude-weights=attn_q", how=cli.refuses)


def test_a_layer_that_text_does_not_reach_gets_a_type_that_needs_no_importance(project, programs):
    """As a layer for multi-token prediction: the matrix is measured on a model that lacks it."""
    for layers in (1, 2):
        shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": layers}
        model = AutoModelForCausalLM.from_pretrained(tiny.make_model(Path(f"deep{layers}"), **shape))
        write_gguf(f"{layers}.gguf", model, tokenizer=tiny.make_tokenizer())
    tool, how = llama.find_tool(programs, project), ToolRun(threads=1)
    matrix = llama.measure(tool, project / "1.gguf", tiny.prose(50).encode(), (2, 32), False, project, how)
    matrix = matrix.rename(project / "measured.gguf")
    path, said = llama.quantize(tool, [project / "2.gguf"], "Q2_K_S", matrix, (), {}, project, how)
    assert [tensors(path)[f"blk.{layer}.ffn_up.weight"].tensor_type.name for layer in (0, 1)] == ["Q2_K", "Q4_K"]
    assert "Q4_K was asked for 7 of its tensors" in said[-1]


def test_llama_cpp_reads_no_setting_that_is_not_keyed(tmp_path, monkeypatch):
    for name in (llama.QUANTIZE, llama.IMATRIX):
        (tmp_path / name).write_text('#!/bin/sh\necho version: 1; env; cat "$XDG_CONFIG_HOME/llama.cpp/config.ini"; :')
        (tmp_path / name).chmod(0o755)
    (config := tmp_path / "config" / "llama.cpp" / "config.ini").parent.mkdir(parents=True)
    config.write_text("[*]\ncache-type-k = q4_0\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("LLAMA_ARG_CACHE_TYPE_K", "LLAMA_MOE_RANDOM_ROUTING", "LLAMA_ARG_DEVICE"):
        monkeypatch.setenv(name, "1")
    tool = llama.find_tool(tmp_path, tmp_path)
    seen = llama.run_program(tool, llama.IMATRIX, [], tmp_path, ToolRun()).splitlines()
    assert [line for line in seen if line.startswith(("LLAMA_", "cache-type"))] == ["LLAMA_ARG_DEVICE=1"]
    monkeypatch.setattr(llama, "SYSTEM_CONFIG", config)
    assert llama.find_tool(tmp_path, tmp_path).digest != tool.digest


def test_a_gemma_2_with_a_head_of_its_own_is_refused(quantize, cli):
    shape = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    config = AutoConfig.for_model("gemma2", tie_word_embeddings=False, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained("gemma")
    assert "(lm_head.weight)" in quantize("Q8_0", "--converter", "llama.cpp", base="gemma", how=cli.refuses)


def test_a_granite_4_whose_layers_the_converter_would_take_for_mamba_is_refused(quantize, cli):
    shape = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "shared_intermediate_size": 32}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_local_experts": 0, "mamba_n_heads": 4}
    config = AutoConfig.for_model("granitemoehybrid", layer_types=["full_attention"], **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained("granite")
    assert 'Write "attention"' in quantize("Q8_0", "--converter", "llama.cpp", base="granite", how=cli.refuses)


def test_gpt_2s_masks_are_kept_from_the_converter_and_stay_in_the_base(tmp_path):
    names = ["h.0.attn.bias", "h.0.attn.c_attn.bias", "h.0.attn.masked_bias"]
    save_file({name: torch.ones(2) for name in names}, base := tmp_path / "model.safetensors")
    (link := tmp_path / "links" / base.name).parent.mkdir()
    link.symlink_to(base)
    converting._drop_masks(link.parent)
    assert list(load_file(link)) == ["h.0.attn.c_attn.bias"] and sorted(load_file(base)) == names


def make_alpha_convertible():
    """The converter takes a byte-level tokenizer only if it is on its list, and any that is like Llama 2's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehot", "▁t", "at"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    shutil.rmtree("alpha")
    tiny.make_model(Path("alpha"), tokenizer=LlamaTokenizer(vocab=vocabulary, merges=[("▁", "t"), ("a", "t")]))


def test_a_folder_is_converted_once_and_again_only_when_gc_took_it(quantize, converter, cli):
    make_alpha_convertible()
    made = quantize("Q4_0", "--converter", converter, "--calibration", "mix.toml", base="alpha")
    assert made["results"][0]["base"] == "alpha" and "lacks" not in warnings(made)
    Path("alpha").rename("moved")
    assert quantize("Q8_0", "--converter", converter.parent, base="moved", out="q8.gguf")["steps"]["computed"] == 2
    assert lossbook.compare("moved", "q8.gguf", "story.txt", length=32, device="cpu").kl_mean < 0.01
    assert {one["kind"] for one in cli.json("gc", "--weights")["taken"]} == {"weights"}
    assert quantize("Q8_0", "--converter", converter, base="moved", out="q8.gguf")["steps"]["computed"] == 0
    plan = quantize("Q5_0", "--converter", converter, "--dry-run", base="moved")["plan"]
    assert [one["step"] for one in plan if one["state"] == "would run"] == ["convert_to_gguf"]


def test_a_sweep_from_a_folder_measures_each_part_once_and_an_edit_only_its_part(quantize, programs, converter, cli):
    def sweep(how=cli.json):
        tool = ["--with", "llama.cpp", "--tool-dir", programs, "--converter", converter, "--threads", 1]
        grid = ["--scheme", "Q4_0", "--scheme", "q4_0", "--scheme", "Q5_0", "--seeds", 2, "--drop-weights"]
        grid += [word for one in ("none", "mix.toml", "./mix.toml") for word in ("--recipe", one)]
        return how("sweep", "alpha", *tool, *grid, "--data", "docs.jsonl", "--length", 32, "--limit", 4)

    make_alpha_convertible()
    Path("mix.toml").write_text(RECIPE.replace("rows", 'packer = "sampled"\nrows'))
    first = sweep()
    assert [(row["scheme"], row["recipe"], row["seeds"]) for row in first["results"]] == [
        (scheme, *recipe) for scheme in ("Q4_0", "Q5_0") for recipe in (("none", 1), ("mix.toml", 2))
    ]
    assert first["results"][0]["kl_mean"] > first["results"][2]["kl_mean"] > 0
    assert [steps()[name] for name in ("convert_to_gguf", "measure_importance", "quantize_gguf")] == [1, 4, 6]
    (fell_back,) = [note for note in sweep(cli).err.splitlines() if "fell back" in note]
    assert fell_back.split(": ")[1] == "alpha Q4_0"
    assert fell_back.endswith("(For 3 models.) Likewise for alpha Q5_0.")
    assert len(list(Store.find().objects("weights"))) == 1  # the converted base
    again = sweep()
    assert (again["steps"]["computed"], again["results"]) == (0, first["results"])
    Path("notes.txt").write_text(tiny.prose(100, 2))
    sweep()
    assert steps()["measure_importance"] == 6 and newest("measure_importance").facts["rows"] == 1
