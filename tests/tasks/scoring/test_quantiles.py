import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lossbook.tasks.scoring.divergence import PERCENTILES
from lossbook.tasks.scoring.quantiles import percentiles


@settings(max_examples=25)
@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=40), st.integers(1, 5))
def test_percentiles_are_numpys_however_the_values_are_split(values, parts):
    values = np.float32(values)
    expected = np.percentile(values.astype(float), PERCENTILES)
    assert percentiles(lambda: np.array_split(values, parts), PERCENTILES) == pytest.approx(expected, 1e-9, 1e-9)


def test_close_values_are_told_apart_and_an_infinite_one_spoils_only_the_top():
    values = np.float32([*1 + np.random.default_rng(0).permutation(1000) * 2.0**-23, np.inf])
    assert percentiles(lambda: [values], [0, 50, 100]) == [1, 1 + 500 * 2.0**-23, np.inf]
