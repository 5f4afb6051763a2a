"""Attention kernels that are wrong or do not run, with stand-ins for MPS and FlashAttention."""

import os

import pytest
import torch
import transformers
from engine_models import FAMILIES, assert_scores, build, make_windows, own_logits
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.transformers import load
from lossbook.tasks.engines.transformers.check import check_paths
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.other_attention import textbook_attention

WINDOWS = make_windows((40, 9, 3))


def leak(monkeypatch, sees):
    """`sees(query, key)` says which further positions the causal mask lets through."""
    real = torch.nn.functional.scaled_dot_product_attention

    def attend(query, key, value, attn_mask=None, is_causal=False, **options):
        if is_causal:
            rows, columns = torch.arange(query.shape[-2])[:, None], torch.arange(key.shape[-2])
            attn_mask = (columns <= rows) | sees(rows, columns)
        return real(query, key, value, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group", [2, 4, 8])
def test_a_mask_that_works_in_groups_is_refused_and_the_kernel_is_named(monkeypatch, dtype, group):
    leak(monkeypatch, lambda query, key: query // group == key // group)
    with pytest.raises(InputError, match=r"attention kernel \(sdpa.*--dtype float32"):
        Engine(build().to(dtype), name="tiny")


@pytest.mark.parametrize("position", range(9))
def test_one_position_that_sees_the_next_is_found(monkeypatch, position):
    leak(monkeypatch, lambda query, key: (query == position) & (key == position + 1))
    with pytest.raises(InputError, match="attention kernel"):
        Engine(build(), name="tiny")


@pytest.mark.parametrize(("start", "verdict"), [(0, "failed"), (12, "disagrees")])
def test_the_checks_reference_does_not_share_a_faulty_kernel(monkeypatch, start, verdict):
    sound = check_paths(build().bfloat16(), WINDOWS, name="tiny")
    leak(monkeypatch, lambda query, key: (query >= start) & (query // 4 == key // 4))
    found = check_paths(build().bfloat16(), WINDOWS, name="tiny")
    assert sound.passed and not found.passed
    assert found.paths[0].perplexity == sound.paths[0].perplexity and found.paths[-1].verdict == verdict


@pytest.mark.parametrize("family", [*FAMILIES, "falcon"])
def test_textbook_attention_gives_the_models_own_logits(family):
    model = build(family)
    expected = own_logits(model, WINDOWS[0])
    with textbook_attention(model):
        torch.testing.assert_close(own_logits(model, WINDOWS[0]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "owned", "kept"),
    [(torch.bfloat16, 8, False, True), (torch.float32, 8, False, False), (torch.bfloat16, 264, True, False)],
)
def test_a_model_that_flash_attention_cannot_run_falls_back_to_sdpa(monkeypatch, dtype, head_dim, owned, kept):
    def flash(module, query, *arguments, **options):
        if query.dtype == torch.float32 or query.shape[-1] > 256:
            raise RuntimeError("FlashAttention takes 16 bits, and heads of at most 256")
        return sdpa_attention_forward(module, query, *arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    model = build(head_dim=head_dim).to(dtype)
    expected = [own_logits(model, window) for window in WINDOWS]
    model.config._attn_implementation = "flash_attention_2"
    engine = Engine(model, name="tiny", owned=owned)
    assert_scores(engine.score(WINDOWS), WINDOWS, expected, atol=5e-5 if dtype == torch.float32 else 0.2)
    assert (engine.details["attention"] == "flash_attention_2") == kept
    assert owned or model.config._attn_implementation == "flash_attention_2"


def test_weights_go_onto_mps_from_one_thread(monkeypatch, tmp_path):
    seen = []
    monkeypatch.delenv(load.ONE_THREAD, raising=False)
    monkeypatch.setattr(load, "require_device", torch.device)
    monkeypatch.setattr(load, "_load", lambda *_, **__: seen.append(os.getenv(load.ONE_THREAD)) or (build(), []))
    for device in ("mps", "cpu"):
        load.load_model(Checkpoint("tiny", str(tmp_path)), device=device, dtype="float16")
    assert seen == ["1", None]
