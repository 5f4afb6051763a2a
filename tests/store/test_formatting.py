import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossbook.store.formatting import change, counted, increase, number, percent, size, trimmed

MAGNITUDES = st.builds(lambda mantissa, power: mantissa * 10.0**power, st.floats(1, 10), st.integers(-20, 20))
WRITTEN = r"-?\d{1,3}(,\d{3})*(\.\d+)?(e-?[1-9]\d*)?"


def read(text):
    assert re.fullmatch(WRITTEN, text), text
    return float(text.replace(",", ""))


def test_numbers_read_as_a_person_would_write_them():
    values = (None, math.inf, 0, 21.32198, 154_321.5, 0.000012345, 2.5e17)
    assert list(map(number, values)) == ["-", "inf", "0", "21.322", "154,322", "0.000012345", "2.50e17"]
    assert list(map(change, (1, 1.11, 0.995, 1.0002, 1541))) == ["0%", "+11.00%", "-0.50%", "+0.020%", "×1,541"]
    assert list(map(size, (0, 999, 999_990, 269_060_552))) == ["0 B", "999 B", "1.0 MB", "269.1 MB"]
    assert (percent(0.375), percent(1540, 0)) == ("37.5%", "154,000%")
    assert [counted(count, "{row has|rows have}") for count in (1, 1200)] == ["1 row has", "1,200 rows have"]
    assert (number(9.99999), change(0.001), increase(154_000)) == ("10.000", "÷1,000", "×1,541")
    assert list(map(trimmed, (0, 1000.0, 0.00001, 0.25, 1e-9, 1.2345e15))) == [
        "0",
        "1,000",
        "0.00001",
        "0.25",
        "1e-9",
        "1.2345e15",
    ]


@given(MAGNITUDES, st.sampled_from([1, -1]), st.integers(2, 7))
def test_a_number_reads_back_and_has_an_exponent_only_if_it_is_extreme(magnitude, sign, digits):
    value, is_ordinary = sign * magnitude, 1e-6 <= magnitude < 9e11
    assert read(number(value, digits)) == pytest.approx(value, rel=10 ** (1 - (digits if is_ordinary else 2)), abs=0)
    assert read(trimmed(value, digits)) == pytest.approx(value, rel=10 ** (1 - digits), abs=0)
    assert not (is_ordinary and "e" in number(value, digits) + trimmed(value, digits))
    assert not re.search(r"\.\d*0(e|$)", trimmed(value, digits))


@given(MAGNITUDES | st.floats(0.05, 20))
def test_a_change_reads_back_and_a_percentage_has_at_most_three_whole_digits(ratio):
    text = change(ratio)
    if text.endswith("%"):
        assert re.fullmatch(r"0%|[+-]\d{1,3}\.\d+%", text) and text.startswith("-") == (ratio < 1)
        assert 1 + float(text[:-1]) / 100 == pytest.approx(ratio, abs=1e-4)
    else:
        assert read(text[1:]) >= 10
        assert read(text[1:]) ** {"×": 1, "÷": -1}[text[0]] == pytest.approx(ratio, rel=0.01, abs=0)


@given(st.floats(0, 1), st.integers(0, 2))
def test_only_none_reads_as_0_percent_and_only_all_as_100(share, decimals):
    text = percent(share, decimals)
    assert float(text.strip("<>%")) == pytest.approx(100 * share, abs=1.01 * 10**-decimals)
    assert (text in (percent(0, decimals), percent(1, decimals))) == (share in (0, 1))
