import numpy as np
import pytest
import torch
from engine_models import IDS, assert_scores, build, make_windows, own_logits, plain

from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.head_file import load_head, save_head
from lossbook.tasks.engines.transformers.load import load_model

WINDOWS = make_windows()


def engine_of(model, *, own_logits=False, **options):
    if own_logits:
        model.lm_head.register_forward_hook(lambda *_: None)
    engine = Engine(model, name="tiny", **options)
    assert (engine.head is None) == own_logits
    return engine


def pairs_of(engine):
    return [(w, losses.hidden) for w, losses in zip(WINDOWS, engine.score(WINDOWS, keep_hidden=True), strict=True)]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("fallback", [False, True])
def test_a_comparison_equals_float64_on_every_path(live, fallback):
    model, reference = build("phi", vocab_size=IDS + 5), build("gemma2", seed=1, vocab_size=IDS + 45, hidden_size=16)
    ours, theirs = ([own_logits(each, window) for window in WINDOWS] for each in (model, reference))
    engine, other = engine_of(model, own_logits=fallback), engine_of(reference, own_logits=live)
    if live:
        results = list(engine.compare_live(WINDOWS, other, shared=IDS))
    else:
        results = list(engine.compare(pairs_of(other), other.head, shared=IDS))
    assert_scores(results, WINDOWS, ours)
    for losses, window, b, a in zip(results, WINDOWS, ours, theirs, strict=True):
        q, p = b[:, :IDS].log_softmax(1), a[:, :IDS].log_softmax(1)
        np.testing.assert_allclose(losses.kl, (p.exp() * (p - q)).sum(1), atol=2e-5)
        assert losses.same_top.tolist() == (p.argmax(1) == q.argmax(1)).tolist()
        delta_p = (-plain(b, window)[0]).exp() - (-plain(a, window)[0]).exp()
        np.testing.assert_allclose(losses.delta_p, delta_p, atol=2e-6)


@pytest.mark.parametrize(("dtype", "batch_tokens"), [(torch.float32, None), (torch.float32, 1), (torch.bfloat16, None)])
def test_a_model_against_itself_has_no_divergence(dtype, batch_tokens):
    reference = engine_of(build(vocab_size=3000).to(dtype))
    pairs = pairs_of(reference)
    assert pairs[0][1].dtype == dtype
    engine = engine_of(build(vocab_size=3000).to(dtype), batch_tokens=batch_tokens)
    for losses in engine.compare(pairs, reference.head, shared=3000):
        assert not losses.kl.any()
        assert losses.same_top.all()


@pytest.mark.parametrize(("family", "shard"), [("gemma2", "1GB"), ("phi", "20KB"), ("granite", "1GB")])
@pytest.mark.parametrize("changed", [False, True])
def test_a_saved_head_is_tiny_stable_and_survives_a_move(family, shard, changed, tmp_path):
    build(family).bfloat16().save_pretrained(tmp_path / "a", max_shard_size=shard)
    checkpoint = Checkpoint("tiny", str(tmp_path / "a"))
    head = Engine(load_model(checkpoint, device="cpu", dtype="float32"), name="tiny").head
    if changed:
        head.weight[-1, -1] += 1
    for name in ("one", "two"):
        save_head(head, checkpoint, tmp_path / name)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    assert ((tmp_path / "one").stat().st_size < 2000) != changed
    moved = Checkpoint("tiny", str((tmp_path / "a").rename(tmp_path / "b")))
    loaded = load_head(tmp_path / "one", None if changed else moved, device="cpu")
    assert (loaded.weight.dtype, loaded.dtype) == (torch.float32 if changed else torch.bfloat16, torch.float32)
    torch.testing.assert_close((loaded.weight.float(), loaded.bias), (head.weight, head.bias), atol=0, rtol=0)
    assert (loaded.scale, loaded.cap) == (head.scale, head.cap)
