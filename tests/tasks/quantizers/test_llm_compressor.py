"""The real llm-compressor. LOSSBOOK_TEST_COMPRESSOR names its environment; this one needs compressed-tensors."""

import json
import os
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import lossbook

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_prefect")]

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
