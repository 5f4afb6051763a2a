import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from engine_models import IDS, assert_scores, build, make_windows, own_logits

from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.logits import Logits
from lossbook.tasks.engines.transformers import attention, head_choice, shortcuts
from lossbook.tasks.engines.transformers.check import check_paths, sample_windows
from lossbook.tasks.engines.transformers.engine import Engine, Shortcut

ROOT = Path(__file__).parents[3]
WINDOWS = sample_windows(np.random.default_rng(0).integers(0, IDS, 200), 48)


def verdicts(found):
    return {one.path: one.verdict for one in found.paths}


def test_the_plain_path_is_the_untouched_model_on_one_window_at_a_time(monkeypatch):
    model, windows, calls = build(), make_windows(), []
    expected, modules = [own_logits(model, window) for window in windows], list(model.modules())
    monkeypatch.setattr(softmax, "losses", None)
    engine = Engine(model, name="tiny", batch_tokens=5000, allowed=Shortcut.NONE)
    model.lm_head.register_forward_hook(lambda _, __, logits: calls.append(logits.shape[:2]))
    assert_scores(engine.score(windows), windows, expected)
    assert sorted(calls) == sorted((1, window.fed) for window in windows)
    assert list(model.modules()) == modules and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("family", "kernel"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_the_plain_path_does_without_flash_attention(family, kernel):
    model = build(family)
    model.config._attn_implementation_internal = "flash_attention_2"
    assert Engine(model, name="tiny", allowed=Shortcut.NONE).details["attention"] == kernel


def test_a_plain_comparison_equals_the_tiled_one():
    windows, results = make_windows([20, 7]), []
    for allowed in (Shortcut.NONE, Shortcut.ALL):
        ours, theirs = (Engine(build(seed=n, vocab_size=IDS + 9 * n), name="tiny", allowed=allowed) for n in (0, 1))
        results.append(list(ours.compare_live(windows, theirs, shared=IDS, vocabulary=IDS + 5)))
    for plain, tiled in zip(*results, strict=True):
        for field in ("nll", "entropy", "top", "kl", "same_top", "delta_p"):
            np.testing.assert_allclose(getattr(plain, field), getattr(tiled, field), atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_model_passes_on_every_path(dtype):
    found = check_paths(build().to(dtype), WINDOWS, name="tiny")
    assert found.passed and found.engine["packed"] and (found.rounding > 1e-4) == (dtype != torch.float32)
    padded = "agrees" if dtype == torch.float32 else "unused"
    heads = ["reference", "agrees", "unused", "agrees"]
    assert list(verdicts(found).values()) == [*heads, padded, "agrees", padded, "agrees"]
    assert all(one.tokens_per_second > 0 and one.peak_bytes > 0 for one in found.paths if one.verdict != "unused")
    assert f"torch {torch.__version__}" in str(found) and "Passed" in str(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_that_only_long_windows_show_fails_from_its_own_path_on(monkeypatch, dtype):
    right = attention._equal_lengths
    monkeypatch.setattr(attention, "_equal_lengths", lambda *given: right(*given) * (0.5 if given[3] > 30 else 1))
    found = check_paths(build().to(dtype), WINDOWS, name="tiny")
    wrong = [path for path, verdict in verdicts(found).items() if verdict == "disagrees"]
    assert wrong == ["packed batches", *["shared prefixes"] * (dtype == torch.float32), "all, as in eval"]
    assert not found.passed and "FAILED: packed batches" in str(found) and "plain=true" in str(found)


def test_a_fault_after_a_long_shared_prefix_fails_in_its_own_row(monkeypatch):
    right = attention._last_tokens
    monkeypatch.setattr(
        attention, "_last_tokens", lambda q, k, *rest: right(q, k, *rest) * (0.5 if k.shape[1] > 16 else 1)
    )
    assert "FAILED: shared prefixes, all, as in eval." in str(check_paths(build(), WINDOWS, name="tiny"))


def test_a_kernel_that_rounds_fails_and_one_that_does_not_compile_is_only_reported(monkeypatch):
    def rounding(head, hidden, targets, vocabulary):
        return softmax.losses(Logits.of(hidden @ head.weight.T), targets)

    def broken(*_):
        raise RuntimeError("Failed to find C compiler")

    for kernel, verdict in ((rounding, "disagrees"), (broken, "unused")):
        monkeypatch.setattr(head_choice, "kernel_for", lambda _, kernel=kernel: kernel)
        found = check_paths(build().bfloat16(), WINDOWS, name="tiny")
        assert verdicts(found)["Triton head"] == verdict and found.passed == (verdict == "unused")
        assert found.engine["head"] == "tiled"
    assert "Triton head: RuntimeError: Failed to find C compiler" in str(found)


def test_a_path_that_crashes_fails_and_the_others_are_still_reported(monkeypatch):
    monkeypatch.setattr(shortcuts, "speed_up_layers", lambda *_: 1 / 0)
    found = check_paths(build(), WINDOWS, name="tiny")
    assert not found.passed and list(verdicts(found).values())[-2:] == ["agrees", "failed"]


# In a process in which nothing is installed under the name lossbook, and these modules cannot be imported.
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.argv = "gpu.py tiny --device cpu --length 48 --windows 1 --rounds 1 --peak 1".split()
runpy.run_module("gpu", run_name="__main__")
import pytest
sys.exit(pytest.main("-q -p no:cacheprovider tests/tasks/engines/test_engine_gpu.py".split()))
"""
# transformers itself needs these.
ALWAYS_THERE = {"filelock", "huggingface_hub", "jinja2", "numpy", "safetensors", "tokenizers", "torch", "transformers"}


@pytest.mark.usefixtures("in_ci")
def test_the_gpu_benchmark_and_tests_need_only_torch_transformers_and_the_checkout():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {line.partition(">")[0] for line in declared} - ALWAYS_THERE | {"hypothesis", "peft"}
    assert {"prefect", "duckdb", "pyarrow", "accelerate", "psutil"} <= absent
    path = os.pathsep.join(str(ROOT / folder) for folder in ("src", "benchmarks"))
    env = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", BARE, " ".join(absent)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("Passed", "of the bfloat16 peak", "documents:", "chats:", "sensitivities:", " passed"):
        assert words in done.stdout
