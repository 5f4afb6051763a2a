import pytest
from engine_models import FAMILIES, assert_scores, build, make_windows, own_logits

from lossbook.tasks.engine.engine import Engine


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_scores_as_its_own_forward_pass_on_the_fast_path(family):
    model, windows = build(family), make_windows()
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name=family)
    assert engine.details["head"] == "tiled"
    assert engine.details["batch_tokens"] > 1
    assert_scores(engine.score(windows), windows, expected)
