"""Which occurrences of a name are one place, and what places are called."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossbook.catalog.places import Occurrence, names_of, places_of


def seen(origin, digest, *, name="final", root="/p/.lossbook", host="mine", store=""):
    return Occurrence(0, name, digest, origin, store, host, root, 0, 0)


def rows(*occurrences):
    """The newest digest of each place, by the place's name."""
    places = places_of([replace(one, key=at, first=at, last=at) for at, one in enumerate(occurrences)])
    newest = [max(place, key=lambda one: one.last) for place in places]
    names = names_of(places, {one.key for one in newest}, {occurrences[0].name})
    assert sorted(one.key for place in places for one in place) == list(range(len(occurrences)))
    assert len(dict(zip(names, newest, strict=True))) == len({one.digest for one in newest})
    return {name: one.digest for name, one in zip(names, newest, strict=True)}


CASES = {
    "new weights": ([seen("/p/final", "a"), seen("/p/final", "b", host="node2")], {"final": "b"}),
    "two folders": ([seen("/x/1/final", "a"), seen("/x/2/final", "b")], {"1/final": "a", "2/final": "b"}),
    "deep difference": ([seen("/x/o/final", "a"), seen("/y/o/final", "b")], {"x/o/final": "a", "y/o/final": "b"}),
    "the project's own": ([seen("/p/final", "a"), seen("/x/final", "b")], {"final": "a", "x/final": "b"}),
    "same bytes": ([seen("/x/final", "a"), seen("/y/final", "a")], {"final": "a"}),
    "project moved": ([seen("/p/final", "a"), seen("/q/final", "b", root="/q/.lossbook")], {"final": "b"}),
    "moved, store deep in it": (
        [seen("/p/final", "a", root="/p/out/store"), seen("/q/final", "b", root="/q/out/store")],
        {"final": "b"},
    ),
    "store moved": ([seen("/p/final", "a"), seen("/p/final", "b", root="/big/store")], {"final": "b"}),
    "old path used anew": (
        [seen("/p/final", "a"), *(seen(f"/{at}/final", at, root="/q/.lossbook") for at in "qp")],
        {"final": "q", "p/final": "p"},
    ),
    "colleague": (
        [seen("/p/final", "a"), seen("/c/final", "b", root="/c/.lossbook", store="c")],
        {"final": "a", "c/final": "b"},
    ),
    "same path elsewhere": (
        [seen("/p/final", "a"), seen("/p/final", "b", host="gpu", store="c")],
        {"final": "a", "final (gpu)": "b"},
    ),
    "same folder, two stores": ([seen("/p/final", "a"), seen("/p/final", "b", store="c")], {"final": "b"}),
    "label": (
        [seen("/p/step-1", "a", name="best"), seen("/p/step-2", "b", name="best")],
        {"best (step-1)": "a", "best": "b"},
    ),
    "hub": ([seen("hf:o/m", "a", name="o/m"), seen("hf:o/m", "b", name="o/m", store="c", host="x")], {"o/m": "b"}),
    "revisions": (
        [seen("hf:o/m@1", "a", name="m"), seen("hf:o/m@2", "b", name="m")],
        {"m (hf:o/m@1)": "a", "m": "b"},
    ),
    "memory": ([seen("memory", "a"), seen("memory", "b", root="/q")], {"final": "b"}),
    "two ends of paths": ([seen("1/out", "a"), seen("2/out", "b")], {"final (1/out)": "a", "final": "b"}),
    "an end, then its path": (
        [seen("final", "a"), seen("final", "b"), seen("/p/final", "c", host="new")],
        {"final": "c"},
    ),
    "an end is only one path": (
        [seen("final", "a"), seen("/x/2/final", "b", root="/s"), seen("/x/1/final", "a", root="/s")],
        {"1/final": "a", "2/final": "b"},
    ),
    "no origin": ([seen("", "a"), seen("/p/final", "b")], {"final": "b"}),
    "an end in another store": (
        [seen("final", "a", store="c"), seen("/p/final", "b")],
        {"final (a)": "a", "final": "b"},
    ),
}


@pytest.mark.parametrize(("occurrences", "expected"), CASES.values(), ids=CASES)
def test_only_the_same_place_replaces_a_row(occurrences, expected):
    assert rows(*occurrences) == expected


ANY = [
    seen(origin, digest, host=host, store=store, root=root)
    for origin, digest, host, store, root in itertools.product(
        ("/p/final", "/q/final", "/p/other", "memory", "hf:final", "final", "p/final", ""),
        "abc",
        "gh",
        ("", "c"),
        ("/p/s", "/q/s"),
    )
]


@given(st.lists(st.sampled_from(ANY), min_size=1, max_size=8))
def test_no_occurrence_is_lost_and_unlike_bytes_never_share_a_name(occurrences):
    assert set(rows(*occurrences).values()) <= {one.digest for one in occurrences}
