"""The built-in recipes against the quantizers' own code, id for id."""

import hashlib
import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.mark.parametrize("recipe", ["exl2", "exl2-measure", "concat", "awq", "gptq"])
@pytest.mark.usefixtures("in_ci")
def test_a_built_in_recipe_gives_the_ids_of_the_original(
    recipe, reference_data, shared_store, tmp_path, monkeypatch, cli
):
    monkeypatch.chdir(reference_data)
    cases = json.loads((reference_data / "expected.json").read_text())
    (case,) = [one for one in cases if one["command"].startswith(f"calib {recipe} ")]
    out = tmp_path / "set.safetensors"
    cli(*[out if word == "OUT.safetensors" else word for word in shlex.split(case["command"])], "--store", shared_store)
    ids, expected = load_file(out)["input_ids"], case["file"]
    assert ids.dtype == np.int64 and list(ids.shape) == expected["shape"]
    for row, start in case.get("row_starts", {}).items():
        assert ids[int(row), : len(start)].tolist() == start
    kept = np.delete(ids, expected.get("leave_out_rows", []), axis=0)
    assert hashlib.sha256(kept.astype("<i8").tobytes()).hexdigest() == expected["sha256_ids"]
