import pytest
import torch
from engine_models import FAMILIES, assert_scores, build, make_chats, make_windows, own_logits

from lossbook.tasks.engines.transformers.cpu import matmul
from lossbook.tasks.engines.transformers.engine import Engine


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_scores_as_its_own_forward_pass_on_the_fast_path(family):
    model, windows = build(family), make_windows() + make_chats()
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name=family)
    assert engine.details["head"] == "tiled"
    assert engine.details["batch_tokens"] > 1
    assert_scores(engine.score(windows), windows, expected)
    plain_attention = family not in ("gemma2", "mamba", "bloom", "lfm2")
    assert engine.details["packed"] == engine.details["shared_prefixes"] == plain_attention


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "lfm2"])
@pytest.mark.parametrize("owned", [True, False])
@pytest.mark.parametrize("batch_tokens", [1, 30, 5000])
def test_results_do_not_depend_on_the_batch_size(family, owned, batch_tokens):
    model, windows = build(family), make_windows()
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name=family, batch_tokens=batch_tokens, owned=owned)
    assert_scores(engine.score(windows), windows, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mamba"])
@pytest.mark.parametrize("onednn", [True, False])
def test_long_windows_score_the_same_with_either_matrix_library(family, onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "onednn_gain", lambda: 2.0 * onednn)
    model, windows = build(family, max_position_embeddings=512), make_windows([301, 5, 301, 257, 200, 257])
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name=family)
    assert engine.details["layers"].startswith("onednn") == onednn
    assert "fused" in engine.details["layers"].split(", ") or family == "mamba"
    assert_scores(engine.score(windows), windows, expected, atol=2e-4)


ROPES = {
    "longrope": {"original_max_position_embeddings": 16, "short_factor": [1.0] * 4, "long_factor": [7.0] * 4},
    "dynamic": {},
}


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("owned", [True, False])
def test_a_long_window_does_not_change_the_rotary_frequencies_of_others(rope, owned):
    def fresh():
        settings = {"rope_type": rope, "rope_theta": 100.0, "factor": 4.0} | ROPES[rope]
        return build(rope_parameters=settings, max_position_embeddings=16 if rope == "dynamic" else 64)

    windows = make_windows([30, 15, 18, 16, 17, 8, 19])
    expected = [own_logits(fresh(), window) for window in windows]
    assert_scores(Engine(fresh(), name=rope, owned=owned).score(windows), windows, expected)


def test_logits_large_enough_to_reach_a_cap_are_capped():
    model, windows = build("gemma2", final_logit_softcapping=30.0), make_windows()
    engine = Engine(model, name="gemma2", owned=False)  # Checked while its logits are far below the cap.
    with torch.no_grad():
        model.model.norm.weight *= 200
    expected = [own_logits(model, window) for window in windows]
    assert expected[0].max() > 29.9
    assert_scores(engine.score(windows), windows, expected, atol=2e-3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "lfm2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.2), (torch.float16, 0.03)])
def test_sixteen_bit_models_take_the_fast_path(family, dtype, tolerance):
    model, windows = build(family).to(dtype), make_windows([20, 5, 9])
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name=family)
    assert engine.details["head"] == "tiled"
    assert engine.details["packed"] == (family in ("llama", "granite"))
    assert_scores(engine.score(windows), windows, expected, atol=tolerance)
