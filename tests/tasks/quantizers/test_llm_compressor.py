"""The real llm-compressor. LOSSBOOK_TEST_COMPRESSOR names its environment; this one needs compressed-tensors."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import lossbook

import tiny

pytestmark = pytest.mark.slow

# In the tool's process, it writes down the ids that reach the model.
SPY = """import json, sys
if sys.orig_argv[-1].endswith("llm_compressor_script.py"):
    import torch

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and type(inputs[0]) is torch.Tensor:
            print(json.dumps(inputs[0].tolist()), file=open({file!r}, "a"))

    torch.nn.modules.module.register_module_forward_pre_hook(note)
"""


@pytest.fixture
def environment():
    if not (folder := os.environ.get("LOSSBOOK_TEST_COMPRESSOR")):
        pytest.skip("install llmcompressor in an environment, and set LOSSBOOK_TEST_COMPRESSOR to its folder")
    return Path(folder).absolute()


def test_gptq_awq_and_rtn_run_on_exactly_our_rows(environment, project, monkeypatch, cli):
    (project / "spy").mkdir()
    (project / "spy" / "sitecustomize.py").write_text(SPY.format(file=str(seen := project / "seen.jsonl")))
    monkeypatch.setenv("PYTHONPATH", str(project / "spy"))
    lossbook.calibrate("concat", tokenizer="alpha", data="story.txt", rows=8, length=64, out="set.safetensors")
    rows = [[row] for row in load_file("set.safetensors")["input_ids"].tolist()]
    options = {"python": environment, "calibration": "set.safetensors", "tool_options": {"group_size": 16}}
    made = {}
    for method in ("gptq", "awq", "rtn"):
        seen.write_text("")
        made[method] = lossbook.quantize("alpha", "llm-compressor", f"{method}-W4A16", out=method, **options)
        read = [json.loads(line) for line in seen.read_text().splitlines()]
        assert read == rows * (len(read) // len(rows)) and bool(read) == (method != "rtn")
        (group,) = json.loads(Path(method, "config.json").read_text())["quantization_config"]["config_groups"].values()
        assert (group["weights"]["num_bits"], group["weights"]["group_size"]) == (4, 16)
    assert made["gptq"].calibration == "set.safetensors" and "was not used" in made["rtn"].warnings[0]
    assert len({one.model_digest for one in made.values()}) == 3
    assert lossbook.quantize("alpha", "llm-compressor", "GPTQ", out="again", **options).cached
    kl = {one.model: one.kl_mean for one in lossbook.compare("alpha", list(made), "story.txt", length=64, device="cpu")}
    assert 0 < kl["gptq"] < kl["rtn"] < 0.5 and 0 < kl["awq"] < 1.2 * kl["rtn"], kl
    common = ["quantize", "alpha", "--with", "llm-compressor", "--python", environment, "--out", "no", "--scheme"]
    assert "needs a calibration set" in cli.refuses(*common, "RTN-FP8")
    assert "has no preset W4" in cli.refuses(*common, "GPTQ-W4")
    assert "group_size" in cli(*common, "RTN-W4A16", status=1).err  # 128 does not divide the width


TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
GEMMA_4 = {"hidden_size_per_layer_input": 0, "global_head_dim": 8}
ROWS = {"calibration": "concat", "data": "story.txt", "rows": 2, "length": 16}


def compressed(environment, kind, scheme, config, **options):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config)).save_pretrained(kind)
    tiny.make_tokenizer().save_pretrained(kind)
    settings = {"python": environment, "tool_options": {"group_size": 16} | options, **ROWS}
    made = lossbook.quantize(kind, "llm-compressor", scheme, out="out", **settings)
    return made, load_file(f"{kind}/model.safetensors"), load_file("out/model.safetensors")


def test_a_vision_tower_is_left_as_it_was(environment, project):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"text_config": TEXT, "vision_config": vision | {"image_size": 28, "patch_size": 14}}
    made, base, result = compressed(environment, "gemma3", "GPTQ-W4A16", config | {"mm_tokens_per_image": 4})
    towers = [[one.tolist() for name, one in sorted(side.items()) if "vision" in name] for side in (base, result)]
    assert towers[0] and towers[0] == towers[1] and made.warnings == []
    assert any(name.endswith("q_proj.weight_packed") for name in result)


@pytest.mark.parametrize(
    ("kind", "experts", "router"),
    [
        ("hunyuan_v1_moe", {"num_experts": 4, "moe_topk": 2}, "mlp.gate.wg"),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, **GEMMA_4}, "router.proj"),
        ("afmoe", {"num_experts": 4, "num_experts_per_tok": 2, "num_dense_layers": 0}, "mlp.router.gate"),
    ],
)
def test_a_router_is_left_whatever_its_name(environment, project, kind, experts, router):
    made, base, result = compressed(environment, kind, "RTN-W4A16", TEXT | experts | {"moe_intermediate_size": 32})
    name = f"model.layers.0.{router}.weight"
    assert (base[name] == result[name]).all() and [text for text in made.warnings if "was not used" not in text] == []


def test_a_fall_back_to_rounding_is_a_warning_of_the_result(environment, project):
    made, *_ = compressed(environment, "llama", "GPTQ-W4A16", TEXT, dampening_frac=-2)  # no Hessian can be inverted
    assert any("round-to-nearest instead of GPTQ" in text for text in made.warnings), made.warnings
