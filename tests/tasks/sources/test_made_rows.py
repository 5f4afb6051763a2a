import datetime
import decimal

import numpy as np
import pytest

from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.tasks.sources import made_rows
from lossbook.tasks.sources.arrow_rows import arrow_rows
from lossbook.tasks.sources.options import Reading, Tally

COLUMNS = {
    "text after nulls": [None] * 40 + ["é", ""],
    "floats after whole numbers": [1] * 40 + [1.5],
    "lists after empty ones": [[]] * 40 + [[1, None], None],
    "dicts of one shape": [[{"role": "user", "content": None}]] * 40 + [[{"role": "user", "content": "a"}]],
    "dicts of two shapes, late": [{"b": 1}] * 40 + [{"a": 2}],
    "dicts of two shapes, early": [{"b": 1}, {"a": [2, "x"]}, None, {}] + [{"b": 1}] * 40,
    "bytes in dicts": [{"bytes": b"\xff"}] * 20,
    "switches": [True, None, False] * 9,
    "times": [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * 20,
    "decimals": [decimal.Decimal("1.5")] * 20 + [decimal.Decimal("100.25")],
}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store").create()


def stored(store, rows):
    return made_rows.store_rows(store, rows, "f", lambda: "at line 7")[0]


def read(store, made):
    return [row.values for row in arrow_rows(store.path(made), "rows", Reading(), Tally(), kind="parquet")]


@pytest.mark.parametrize("name", COLUMNS)
def test_rows_come_back_as_they_were_and_their_digest_is_of_their_values(store, name, monkeypatch):
    rows = [{"x": value} for value in COLUMNS[name]]
    made = stored(store, rows)
    assert read(store, made) == rows and made.count == len(rows)
    assert stored(store, [*rows[:-1], rows[0], rows[-1]]).digest != made.digest
    monkeypatch.setattr(made_rows, "MAX_BATCH_ROWS", 3)
    monkeypatch.setattr(made_rows, "GROUP_BYTES", 1)
    assert stored(store, rows).digest == made.digest


def test_rows_that_differ_have_different_digests(store):
    columns = [["ab", "c"], ["a", "bc"], ["c", "ab"], [b"ab", b"c"], ["", None], [None, ""], [[1], [2]], [[1, 2], []]]
    columns += [[1], [1.0], [True], [{"a": 1}], [{"b": 1}], [{"a": 2}]]
    assert len({stored(store, [{"x": value} for value in column]).digest for column in columns}) == len(columns)


def test_nan_is_null_as_in_pandas(store):
    rows = [{"x": np.nan}] * 20 + [{"x": "a"}]
    assert read(store, stored(store, rows)) == [{"x": None}] * 20 + [{"x": "a"}]


def test_a_row_is_stored_as_it_was_when_it_was_yielded(store):
    def rows():
        row = {"ids": [], "n": np.int64(0)}
        for number in range(2):
            row["ids"].append(number)
            yield row

    assert read(store, stored(store, rows())) == [{"ids": [0], "n": 0}, {"ids": [0, 1], "n": 0}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        (["text"], "a str at line 7"),
        ([{"a": 1}, {"b": 1}], r"columns \['b'\] at line 7, and before that \['a'\]"),
        ([{1: 1}], "with a string"),
        ([{"a": 1}, {"a": "x"}], "'a' in its row 2"),
        ([{"a": 1}] * 16 + [{"a": None}, {"a": "x"}], "string as 'a' in its row 18"),
        ([{"a": 1.5}, {"a": True}], "True"),
        ([{"a": ["x"]}, {"a": [b"x"]}], "row 2"),
        ([{"a": {"x", "y"}}], "sorted"),
        ([{"a": datetime.datetime(2020, 1, 1, tzinfo=zone)} for zone in (None, datetime.UTC)], "row 2"),
        ([{"a": object()}], r"\(object\)"),
        ([{"a": 1 << 70}], "cannot hold"),
        ([{"a": "\ud800"}], "cannot hold"),
        ([{"a": (1 << 60) + 1}] * 16 + [{"a": 0.5}], "cannot hold"),
    ],
)
def test_rows_that_fit_no_table_are_refused_and_nothing_is_kept(store, rows, message):
    with pytest.raises(InputError, match=message):
        stored(store, rows)
    assert not [*store.objects(), *(store.root / "tmp").iterdir()]
