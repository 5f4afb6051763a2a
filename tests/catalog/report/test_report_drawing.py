"""Axes, numbers and the spelling of tokens."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossbook.catalog.report.axes import MAX_STEPS, fitted, for_table
from lossbook.catalog.report.labels import change, number, size
from lossbook.catalog.report.spans import Token, spans


@given(st.floats(1e-3, 1e90), st.one_of(st.floats(1, 1.001), st.floats(1, 20), st.floats(1, 1e90)))
def test_an_axis_holds_its_values_under_a_few_distinct_labels_that_are_true(low, factor):
    axis = fitted([low, low * factor])
    assert axis.low <= low * (1 + 1e-12) and axis.high >= low * factor * (1 - 1e-12)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= MAX_STEPS + 1
    assert [float(label.replace(",", "")) for label in axis.ticks.values()] == pytest.approx(list(axis.ticks))


def test_a_wild_interval_or_an_infinite_value_does_not_flatten_an_axis():
    axis = fitted([20, 25, math.inf], [1e-9, 1e30, math.inf, None])
    assert axis.low >= 1 and axis.high <= 100
    assert (axis.x(math.inf), axis.x(0)) == ("100.00%", "0.00%")


def test_a_broken_model_is_left_off_a_tables_axis():
    rows = [{"value": value, "low": 0.9 * value, "high": 1.1 * value} for value in (20, 25, 50_000, math.inf)]
    axis = for_table(rows, "value", "low", "high")
    assert not axis.log and axis.low <= 18 and 27.5 <= axis.high < 40
    assert for_table(rows[-1:], "value", "low", "high").high < math.inf


def test_numbers_stay_short():
    assert [number(value) for value in (None, math.inf, 0, 21.32198, 2.5e17)] == ["–", "∞", "0", "21.322", "2.50e17"]
    assert [change(ratio) for ratio in (1, 1.11, 0.995, 250, math.inf)] == ["0%", "+11.00%", "−0.50%", "×250", "×∞"]
    assert [size(count) for count in (None, 269_060_552, 14 * 10**9)] == ["–", "269.1 MB", "14.0 GB"]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\\"), min_size=1), st.sets(st.integers(1, 30)))
def test_text_reads_the_same_however_its_bytes_were_cut_into_tokens(text, cuts):
    content = text.encode()
    bounds = [0, *sorted(cut for cut in cuts if cut < len(content)), len(content)]
    parts = [content[start:end].decode(errors="backslashreplace") for start, end in itertools.pairwise(bounds)]
    joined = list(spans(Token(position, part, 1.0) for position, part in enumerate(parts)))
    assert "".join(span.text for span in joined) == text
    assert sum(span.value for span in joined) == len(parts)


def test_bytes_are_not_joined_across_a_gap_and_written_escapes_stay():
    tokens = [Token(0, r"\xc3", 1), Token(5, r"\xa9", 1), Token(6, r"\x41", 1), Token(7, r"\xe6\x9d", 1)]
    assert [span.text for span in spans(tokens)] == [token.text for token in tokens]
