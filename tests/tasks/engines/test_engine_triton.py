import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.logits import Logits
from lossbook.tasks.engines.transformers import head_choice
from lossbook.tasks.engines.transformers.head import Head

# transformers imports Triton wherever it can, at a cost to every run. Beside a CPU torch it is best kept off the path.
ASIDE = Path(sys.prefix) / "triton"
needs_triton = pytest.mark.skipif(
    not (ASIDE.is_dir() or importlib.util.find_spec("triton")),
    reason=f"run: pip install --no-deps --target {ASIDE} triton",
)


def run_cases(mode, **env):
    command = [sys.executable, Path(__file__).with_name("triton_cases.py"), mode]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ASIDE)]))
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_triton
@pytest.mark.usefixtures("in_ci")
def test_the_kernel_equals_float64_on_awkward_shapes():
    run_cases("interpret", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.usefixtures("in_ci")
def test_the_kernel_compiles_for_sm80_and_sm90(tmp_path):
    run_cases("compile", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def test_a_kernel_that_rounds_its_logits_is_not_accepted_however_fast(monkeypatch):
    def rounding(head, hidden, targets, vocabulary):
        return softmax.losses(Logits.of(hidden @ head.weight.T), targets)

    torch.manual_seed(0)
    head, hidden = Head(torch.randn(300, 8).half()), torch.randn(4, 8).half()
    monkeypatch.setattr(head_choice, "_seconds", lambda reduce, *_: reduce is head_choice.tiled)
    for kernel, accepted in ((rounding, False), (lambda *given: head_choice.tiled(*given), True)):
        monkeypatch.setattr(head_choice, "kernel_for", lambda _, kernel=kernel: kernel)
        assert (head_choice.choose(head, hidden) is kernel) == accepted


def test_a_kernel_that_skips_the_cap_is_not_accepted():
    torch.manual_seed(0)
    head, hidden = Head(torch.randn(300, 8), cap=30.0), torch.randn(4, 8) / 4
    assert head_choice.is_right(head_choice.tiled, head, hidden)
    assert not head_choice.is_right(lambda _, *rest: head_choice.tiled(Head(head.weight), *rest), head, hidden)
