"""Each main command once, as a real process. `make test-versions` runs this on the oldest and newest that we allow."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest

import tiny
from gguf_models import write_gguf
from hub_standin import HubStandIn
from input_samples import put

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_flow")]

PROJECT = """
[models]
beta = "beta"

[datasets]
story = "story.txt"

[[evaluations]]
models = ["beta"]
data = "story"
"""


def test_a_score_is_the_models_own_loss_from_a_folder_a_gguf_and_a_zst_file(project, cli):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained("alpha"), AutoTokenizer.from_pretrained("alpha")
    write_gguf("alpha.gguf", model, tokenizer=tokenizer)
    put(project / "short.txt", text := tiny.prose(12))
    put(project / "short.txt.zst", pa.compress(text.encode(), "zstd", asbytes=True))
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
    expected = pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)

    for name, data in [("alpha", "short.txt"), ("alpha.gguf", "short.txt"), ("alpha", "short.txt.zst")]:
        (row,) = cli.json("eval", name, "--data", data, "--protocol", "rolling")["results"]
        assert row["perplexity"] == expected


def test_a_zst_file_is_streamed_from_the_hub(project, cli, tmp_path, monkeypatch):
    put(tmp_path / "data/val.jsonl.zst", pa.compress((project / "docs.jsonl").read_bytes(), "zstd", asbytes=True))
    with HubStandIn(tmp_path) as hub:
        hub.use(monkeypatch).push("mit-han-lab/pile-val-backup", tmp_path / "data", kind="dataset")
        command = "calib", "concat", "--tokenizer", "alpha", "--data", "pileval", "--rows", 2, "--length", 16
        (row,) = cli.json(*command, "--out", "set.safetensors")["results"]
    assert (row["rows"], row["length"]) == (2, 16)


def test_compare_calib_tokenize_and_a_project_reach_the_catalog(project, cli):
    (row,) = cli.json("compare", "alpha", "beta", "--data", "story.txt")["results"]
    assert row["kl_mean"] > 0
    cli(
        "calib",
        "gptq",
        "--tokenizer",
        "alpha",
        "--data",
        "story.txt",
        "--rows",
        2,
        "--length",
        16,
        "--out",
        "set.safetensors",
    )
    cli("tokenize", "docs.jsonl", "--tokenizer", "alpha", "--out", "docs.bin")
    assert (project / "set.safetensors").stat().st_size and (project / "docs.bin").stat().st_size
    put(project / "lossbook.toml", PROJECT)
    cli("run")
    assert cli.sql("SELECT model FROM perplexity WHERE dataset = 'story'") == [{"model": "beta"}]
    cli("report", "--out", "report.html")
    cli("verify")


def test_workers_give_the_one_process_result_and_the_process_ends_without_a_warning(project, cli):
    arguments = ["eval", "alpha", "--data", "docs.jsonl", "--protocol", "documents", "--json"]
    (alone,) = cli.json(*arguments[:-1], "--store", "alone")["results"]
    command = [sys.executable, "-m", "lossbook", *arguments, "--workers", "1"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert ran.returncode == 0 and "Warning" not in ran.stderr, ran.stderr
    assert json.loads(ran.stdout)["results"][0]["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-5)
