"""These need only pytest, torch, transformers, Triton, and `src` on the path."""

import numpy as np
import pytest
import torch
from engine_models import FAMILIES, IDS, assert_scores, build, make_chats, make_windows, own_logits

from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.transformers import float32_logits
from lossbook.tasks.engines.transformers.check import check_paths, sample_windows
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.load import load_model
from lossbook.tasks.engines.transformers.sensitivity import predicted_kl
from lossbook.tasks.engines.transformers.weight_rows import FileTensor, find_rows

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# The tests that take any device run on a CPU too, so that a failure on a GPU is not the test's own.
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


@needs_cuda
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.05)])
def test_each_family_scores_as_its_own_forward_pass(family, dtype, tolerance):
    model, windows = build(family).to("cuda", dtype), make_windows() + make_chats()
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name=family)
    assert engine.head is not None
    assert_scores(engine.score(windows), windows, expected, atol=tolerance)


@needs_cuda
def test_the_compiled_kernel_equals_float64():
    pytest.importorskip("triton")
    from triton_cases import CASES, check_offset, check_values

    check_values("cuda", [(300, 50_257, 96, torch.bfloat16, False, 1.0, None, None), *CASES[2:4]])
    check_offset("cuda", torch.bfloat16)


@needs_cuda
def test_packed_batches_never_make_the_host_wait():
    engine = Engine(build().to("cuda", torch.float16), name="tiny", batch_tokens=64)
    assert engine.details["packed"] and engine.details["shared_prefixes"]
    torch.cuda.set_sync_debug_mode("error")  # It lets through only the explicit waits for finished results.
    try:
        list(engine.score(make_windows() + make_chats(), keep_hidden=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_a_model_against_itself_has_no_divergence():
    engine, windows = Engine(build().to("cuda", torch.float16), name="tiny"), make_windows() + make_chats()
    scores = list(engine.score(windows, keep_hidden=True))
    pairs = zip(windows, (losses.hidden for losses in scores), strict=True)
    for compared, scored in zip(engine.compare(pairs, engine.head, shared=IDS), scores, strict=True):
        assert not compared.kl.any()
        np.testing.assert_allclose(compared.nll, scored.nll, atol=1e-4, rtol=0)


@needs_cuda
@pytest.mark.parametrize("max_memory", [None, {"": "90KB"}, {"0": "90KB", "cpu": "1GB"}, {"0": "90KB", "cpu": "30KB"}])
def test_a_model_scores_the_same_wherever_its_weights_are(tmp_path, max_memory):
    pytest.importorskip("accelerate")
    model, windows = build(), make_windows()
    model.save_pretrained(tmp_path)
    loaded = load_model(Checkpoint("tiny", str(tmp_path)), device="cuda", dtype="float32", max_memory=max_memory)
    expected = [own_logits(model, window) for window in windows]
    assert_scores(Engine(loaded, name="tiny").score(windows), windows, expected, atol=1e-3)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_of_16_bit_matrices_is_summed_and_returned_in_float32(dtype):
    x, weight = (torch.randn(rows, 4096, device="cuda").to(dtype) for rows in (64, 300))
    expected = x.double() @ weight.double().T
    torch.testing.assert_close(float32_logits.linear(x, weight).double(), expected, atol=5e-3, rtol=0)


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox", "mistral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_fast_path_agrees_with_the_plain_one(family, dtype):
    model = build(family, max_position_embeddings=512).to("cuda", dtype)
    found = check_paths(model, sample_windows(np.random.default_rng(0).integers(0, IDS, 2000), 512), name=family)
    assert found.passed, str(found)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.05), (torch.bfloat16, 0.3)])
def test_long_shared_prefixes_give_the_losses_of_each_window_alone(device, dtype, tolerance):
    """Longer than a block of the attention kernels, with shared key heads."""
    model = build(max_position_embeddings=1024, head_dim=64, initializer_range=0.1).to(device, dtype)
    windows = make_chats((500, 131), count=6, longest=300)
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name="tiny")
    assert engine.details["shared_prefixes"] == (device == "cuda" or dtype == torch.float32)
    assert_scores(engine.score(windows), windows, expected, atol=tolerance)


def sensitivities(device, dtype):
    model = build(initializer_range=0.05).bfloat16().to(device, dtype).requires_grad_(False)
    arrays = {name: one.float().cpu().numpy() for name, one in model.model.layers.named_parameters() if one.ndim == 2}
    rng = np.random.default_rng(0)
    errors = {name: rng.normal(0, 2e-3, array.shape).astype(np.float32) for name, array in arrays.items()}
    tensors = {name: FileTensor([*one.shape[::-1]], lambda at, one=one: one[:, at]) for name, one in arrays.items()}

    def errors_of(drawn):
        return {name: {"noise": errors[name][chosen]} for name, chosen in drawn.items()}

    ids = rng.integers(3, IDS, (16, 32))
    found = predicted_kl(model, find_rows(model, tensors), ids, errors_of, name="tiny", on_row=lambda: None)
    return [found[name]["noise"] for name in arrays]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.05), (torch.bfloat16, 0.25)])
def test_the_sensitivities_for_a_size_are_those_of_a_cpu_in_float32(device, dtype, tolerance):
    """Rounding may draw another label for a token, so they agree as two samples do."""
    expected = sensitivities("cpu", torch.float32)
    assert min(expected) > 0
    np.testing.assert_allclose(sensitivities(device, dtype), expected, rtol=tolerance)
