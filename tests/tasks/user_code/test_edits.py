import random
from pathlib import Path

import pytest

from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.tasks.formats.tables import table_rows
from lossbook.tasks.sources.locate import locate_source
from lossbook.tasks.steps.transforms import transform_call
from lossbook.tasks.user_code.transforms import Code, load_transform

import tiny

EDITED = """
import re
import helpers
from helpers import Marker

WORDS = {{"the", "{word}"}}
SETTINGS = {{"cut": [{cut}]}}
PATTERN = re.compile("[{letter}]")

def make(times):
    def repeat(text):
        return text * times
    return repeat

repeat, marker = make({times}), Marker({mark!r})
{comment}
def change(rows, skip, extra, end={end!r}):
    from late import PREFIX
    for row in list(rows)[skip:]:
        words = [word for word in row["text"].split() if word not in WORDS][: SETTINGS["cut"][0]]
        text = PATTERN.sub("_", helpers.joined(words)).{case}()
        yield {{"text": PREFIX + marker.mark(repeat(text)) + end + extra.read_text()}}
"""
EDITED_HELPERS = """
{comment}
GLUE = {glue!r}
def joined(words):
    return GLUE.join(words[::{order}])
class Marker:
    def __init__(self, sign):
        self.sign = sign
    def mark(self, text):
        return {side}
"""
CHOICES = {
    "word": ["one", "two"],
    "cut": [2, 3],
    "letter": "ae",
    "times": [1, 2],
    "mark": "!?",
    "comment": ["", "# a comment\n"],
    "end": ".;",
    "case": ["lower", "upper"],
    "glue": " -",
    "order": [1, -1],
    "side": ["self.sign + text", "text + self.sign"],
    "prefix": "<>",
    "skip": [0, 1],
    "extra": "xy",
}


def rows_from(folder, arguments):
    """They and whether they had to be computed, in the store in that folder."""
    code = Code.of(load_transform("edited.py:change", Path.cwd()), arguments)
    call = transform_call(locate_source("rows.jsonl", base=Path.cwd()), code)
    cache = Cache(Store(folder).create(), "run")
    computed = cache.perform([call])
    return list(table_rows(cache.store, cache.find(call).output)), bool(computed)


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edit_the_cached_rows_are_those_of_a_fresh_store(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "one apple the two Trees were here"}] * 3)
    draw = random.Random(seed)
    state, seen = {name: draw.choice(values) for name, values in CHOICES.items()}, set()
    for turn, name in enumerate(draw.sample(list(CHOICES) * 2, 2 * len(CHOICES))):
        state[name] = draw.choice([value for value in CHOICES[name] if value != state[name]])
        texts = {"edited.py": EDITED, "helpers.py": EDITED_HELPERS, "late.py": "PREFIX = {prefix!r}", "x": "{extra}"}
        for file, text in texts.items():
            Path(file).write_text(text.format(**state))
        arguments, meaning = {"skip": state["skip"], "extra": Path("x")}, repr(state | {"comment": ""})
        fresh, _ = rows_from(tmp_path / str(turn), arguments)
        assert rows_from(tmp_path / "store", arguments) == (fresh, meaning not in seen), name
        seen.add(meaning)
