import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.transformers.head import Head


def random_head(ids, width, biased=False, scale=1.0, cap=None):
    return Head(torch.randn(ids, width), torch.randn(ids) if biased else None, scale, cap)


def plain_logits(head, hidden, dtype=torch.float64):
    logits = head.scale * (hidden.to(dtype) @ head.weight.to(dtype).T + (0 if head.bias is None else head.bias))
    return logits if head.cap is None else head.cap * torch.tanh(logits / head.cap)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setitem(softmax.TILES, "cpu", (7, 16))
    monkeypatch.setattr(softmax, "ROWS", 3)
    torch.manual_seed(0)


@pytest.mark.parametrize(("tokens", "ids", "width"), [(1, 1, 1), (7, 16, 3), (8, 17, 5), (23, 131, 67), (2, 15, 9)])
@pytest.mark.parametrize("options", [{}, {"biased": True, "scale": 30.0}, {"biased": True, "scale": 0.7, "cap": 4.0}])
def test_tiles_err_no_more_than_the_plain_float32_formula(tokens, ids, width, options):
    head, hidden, targets = random_head(ids, width, **options), torch.randn(tokens, width), torch.randint(ids, [tokens])
    exact, plain = (plain_logits(head, hidden, dtype).log_softmax(1) for dtype in (torch.float64, torch.float32))
    nll, entropy, top = softmax.losses(head.logits(hidden), targets)
    allowed = 4 * (plain - exact).abs().max() + 1e-6
    assert (nll + exact[range(tokens), targets]).abs().max() <= allowed
    assert (entropy + (exact.exp() * exact).sum(1)).abs().max() <= allowed
    assert top.bool().tolist() == (exact.argmax(1) == targets).tolist()


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 150), st.integers(0, 20), st.integers(0, 20), st.booleans())
def test_divergence_equals_float64_whatever_the_heads_are_padded_to(tokens, shared, our_padding, their_padding, trim):
    ours, theirs = random_head(shared + our_padding, 5, True), random_head(shared + their_padding, 3, scale=2.0)
    b, a, targets = torch.randn(tokens, 5), torch.randn(tokens, 3), torch.randint(shared, [tokens])
    vocabulary = shared if trim else None
    rows = softmax.divergence(ours.logits(b), theirs.logits(a), targets, shared, vocabulary).double()
    torch.testing.assert_close(
        rows[:3], softmax.losses(ours.logits(b), targets, vocabulary).double(), atol=1e-5, rtol=0
    )
    b, a = plain_logits(ours, b)[:, :vocabulary], plain_logits(theirs, a)[:, :vocabulary]
    q, p = b[:, :shared].log_softmax(1), a[:, :shared].log_softmax(1)
    delta_p = b.softmax(1)[range(tokens), targets] - a.softmax(1)[range(tokens), targets]
    expected = torch.stack([(p.exp() * (p - q)).sum(1), (p.argmax(1) == q.argmax(1)).double(), delta_p])
    torch.testing.assert_close(rows[3:], expected, atol=2e-5, rtol=0)
