"""What a run says about a result stays with that result."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lossbook

import tiny


@pytest.mark.usefixtures("in_ci")
def test_a_warning_is_in_its_own_rows_on_a_cached_run_too(project, cli):
    extra = {"v_head.summary.weight": torch.zeros(1, 32)}
    save_file(load_file("alpha/model.safetensors") | extra, "alpha/model.safetensors", {"format": "pt"})
    command = ("compare", "alpha", "beta", "--data", "docs.jsonl", "--protocol", "documents", "--length", 8)
    (first,), (again,) = (cli.json(*command)["results"] for _ in range(2))
    assert first == again

    def topics(warnings):
        return sorted(word for word in ("v_head", "were cut") for text in warnings if word in text)

    assert topics(first["warnings"]) == ["v_head", "were cut"]
    rows = {row["model"]: topics(row["warnings"]) for row in cli.sql("FROM perplexity")}
    assert rows == {"alpha": ["v_head", "were cut"], "beta": ["were cut"]}
    assert not lossbook.evaluate("beta", "story.txt").warnings


def test_a_name_that_stands_for_other_weights_on_another_dataset_is_flagged_until_it_is_scored_again(project):
    lossbook.evaluate("alpha", "docs.jsonl")
    shutil.copyfile("beta/model.safetensors", "alpha/model.safetensors")
    (warning,) = lossbook.evaluate("alpha", "story.txt").warnings
    assert "alpha stood for other weights" in warning
    (row,) = lossbook.sql("SELECT warnings FROM perplexity WHERE dataset = 'docs.jsonl'")
    assert "other weights since this result, on story.txt" in row["warnings"][0]
    lossbook.evaluate("alpha", "docs.jsonl")
    assert lossbook.sql("SELECT warnings FROM perplexity") == [{"warnings": []}] * 2


def test_sets_and_token_files_keep_their_warnings_and_a_note_on_the_run_is_none(project, cli):
    tiny.write_jsonl(project / "holes.jsonl", [{"text": tiny.prose(60)}, {"text": None}])
    for command in (
        "tokenize holes.jsonl --tokenizer alpha --out holes.bin",
        "calib concat --tokenizer alpha --data holes.jsonl --field text --rows 1 --length 8 --out set.safetensors",
    ):
        (row,) = cli.json(*command.split())["results"]
        assert ["null text" in text for text in row["warnings"]] == [True]
    next(project.glob(".lossbook/objects/calibration/*/*")).unlink()
    ran = cli(*command.split())
    assert "Computing again" in ran.err and cli.sql("SELECT warnings FROM calibrations") == [
        {"warnings": row["warnings"]}
    ]
