"""A tool's result is held against its base."""

import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from lossbook.store.artifacts import HashedFile
from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.tensors import check_result

EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj"


def ones(*shape):
    return torch.ones(shape)


@pytest.fixture
def check(tmp_path):
    def run(given, made):
        base, result = tmp_path / "base.safetensors", tmp_path / "result.safetensors"
        save_file({EMBEDDING: ones(9, 8)} | given, base)
        save_file({EMBEDDING: ones(9, 8)} | made, result)
        model = ModelFiles(digest="", name="base", location="", folder=tmp_path)
        return check_result(replace(model, hashed=(HashedFile(base, "", ""),)), model, [result])

    return run


def test_a_dropped_head_is_refused_unless_it_is_the_embedding(check):
    assert check({"lm_head.weight": ones(9, 8)}, {}) == []
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        check({"lm_head.weight": 2 * ones(9, 8)}, {})


def test_every_dropped_tensor_is_named(check):
    tower = {f"visual.blocks.{layer}.fc.weight": ones(8, 8) for layer in range(2)}
    kept = {f"{UP}.weight": ones(8, 8)}
    assert check(kept | tower | {f"{UP}.bias": ones(8), "h.0.attn.bias": ones(4, 4)}, kept) == [
        f"it lacks 1 of its base's tensors: {UP}.bias.",
        "it lacks 2 of its base's tensors (a vision or audio tower): visual.blocks.N.fc.weight.",
    ]


def test_tensors_that_are_packed_split_or_renamed_are_not_missing(check):
    packed = torch.ones(8, 1, dtype=torch.int32)
    given = {f"language_model.{UP}.weight": ones(8, 8), "model.layers.0.mlp.experts.up_proj": ones(2, 8, 8)}
    made = {f"model.layers.0.mlp.experts.{index}.up_proj.weight_packed": packed.clone() for index in range(2)}
    assert check(given, made | {f"{UP}.weight_packed": packed, f"{UP}.weight_scale": ones(8, 1)}) == []


@pytest.mark.parametrize("values", [[1, math.nan], [1, 1.7e38], [0, 0]])
def test_a_scale_that_was_never_set_is_refused(check, values):
    with pytest.raises(InputError, match="weight_scale was never set"):
        check({}, {f"{UP}.weight_scale": torch.tensor(values, dtype=torch.bfloat16)})
