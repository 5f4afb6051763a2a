import os
import subprocess
import sys
import textwrap

import pytest

from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.user_code.transforms import Code, load_transform

PLAIN = "def f(rows):\n    yield from ({'text': str(X)} for _ in rows)\n"


def parts(folder, source, **others):
    folder.mkdir(exist_ok=True)
    for name, text in {"prep": source, **others}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return Code.of(load_transform("prep.py:f", folder), {}).parts


# Each defines X, with a value where the @ is.
VALUES = {
    "number": "X = @",
    "nested": "X = {'a': [(@, b'x')], 'b': None}",
    "set": "X = {'a', 'b', 'c', 'word@', frozenset({'x', 'y', 'z'}), ('p', 'q')}",
    "pattern": "import re\nX = re.compile('a@').sub",
    "helper": "def X(): return @",
    "default": "def X(a=@): return a",
    "keyword default": "def X(*, a=@): return a",
    "helper's global": "N = @\ndef X(): return [N for _ in 'a']",
    "recursion": "def X(n): return Y(n)\ndef Y(n): return X(n - @)",
    "closure": "def make(n): return lambda: n\nX = make(@)",
    "partial": "import functools\nX = functools.partial(round, ndigits=@)",
    "cached": "import functools\n@functools.cache\ndef X(): return @",
    "wrapped": "import contextlib\n@contextlib.contextmanager\ndef X(): yield @",
    "function's attribute": "def X(): pass\nX.n = @",
    "method": "class A:\n def go(self): return @\nclass B(A):\n def go(self): return super().go()\nX = B().go",
    "property": "class X:\n @property\n def n(self): return @",
    "class attribute": "import abc\nclass X(abc.ABC):\n n = @",
    "docstring": "class X:\n 'Say @.'",
    "slots": "class A:\n __slots__ = ('n',)\nX = A()\nX.n = @",
    "left out of its pickle": "class A:\n def __getstate__(self): return {}\nX = A()\nX.n = @",
    "dataclass": "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass A:\n n: int | None = 0\nX = A(@)",
    "named tuple": "import typing\nclass A(typing.NamedTuple):\n n: int\nX = A(@)",
    "enum": "import enum\nclass A(enum.Enum):\n ONE = @\n TWO = 9\nX = {A.ONE, A.TWO}",
    "counter": "import collections\nX = collections.defaultdict(list, a=[@]), collections.Counter(a=@)",
    "generator of numbers": "import random\nfrom random import shuffle, random as r\nX = random.Random(@), shuffle, r",
    "date": "import datetime, decimal\nX = datetime.date(2020, 1, @), decimal.Decimal('1.5')",
    "array": "import numpy as np\nX = np.arange(4) * @, np.log, np.mean, np.float32",
    "logger": "import logging\nX = logging.getLogger(__name__), @",
    "another transform": "import lossbook\n@lossbook.transform\ndef X(rows): yield @",
}


def with_value(name, value):
    lines = (line if line.lstrip()[0] == "@" else line.replace("@", str(value)) for line in VALUES[name].split("\n"))
    return "\n".join([*lines, PLAIN])


@pytest.mark.parametrize("name", VALUES)
def test_a_key_follows_a_value_and_not_its_place(tmp_path, name):
    first = parts(tmp_path / "a", with_value(name, 1))
    assert parts(tmp_path / "b", "# moved down\n\n" + with_value(name, 1) + "UNUSED = open") == first
    assert parts(tmp_path / "a", with_value(name, 2)) != first


def test_keys_are_the_same_in_processes_that_order_sets_differently(tmp_path):
    for index, name in enumerate(VALUES):
        (tmp_path / f"p{index}.py").write_text(with_value(name, 1))
    script = f"""
        from pathlib import Path
        from lossbook.tasks.user_code.transforms import Code, load_transform
        for index in range({len(VALUES)}):
            print(Code.of(load_transform(f"p{{index}}.py:f", Path.cwd()), {{}}).digest)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    printed = [
        subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    ]
    assert printed[0] == printed[1] and len(set(printed[0])) == len(VALUES)


def test_values_that_are_equal_but_act_differently_have_different_keys(tmp_path):
    values = ["1", "1.0", "True", "'1'", "b'1'", "[1]", "(1,)", "{1}", "0.0", "-0.0", "{1: 1, 2: 1}", "{2: 1, 1: 1}"]
    values += ["[[], []]", "[[]] * 2"]
    assert len({parts(tmp_path, f"X = {value}\n{PLAIN}")["global X"] for value in values}) == len(values)


@pytest.mark.parametrize(
    "use",
    [
        "import helpers\ndef f(rows): yield helpers.g()",
        "from helpers import g\ndef f(rows): yield g()",
        "import helpers\ndef f(rows): yield getattr(helpers, 'g')()",
        "def f(rows):\n import helpers\n yield helpers.g()",
        "def f(rows):\n from helpers import g\n yield g()",
        "def f(rows):\n from helpers import deeper\n yield deeper.N",
        "import importlib\ndef f(rows): yield importlib.import_module('helpers').g()",
    ],
)
def test_a_key_follows_the_users_modules_however_they_are_imported(tmp_path, use):
    helpers = "import deeper\ndef g(): return deeper.N"
    first = parts(tmp_path, use, helpers=helpers, deeper="N = 1")
    assert parts(tmp_path, use, helpers="# why\n" + helpers, deeper="N = 1") == first
    assert parts(tmp_path, use, helpers=helpers, deeper="N = 2") != first
    assert not {"prep", "helpers", "deeper"} & sys.modules.keys() and str(tmp_path) not in sys.path


def test_a_package_is_keyed_by_its_version_without_being_imported(tmp_path, monkeypatch):
    (about := tmp_path / "site-packages" / "words-1.dist-info").mkdir(parents=True)
    (about.parent / "words.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(about.parent)
    found = []
    for version in "12":
        (about / "METADATA").write_text(f"Name: words\nVersion: {version}\n")
        found.append(parts(tmp_path / "a", "def f(rows):\n import words\n yield words.go()"))
    assert [name for name in found[0] if found[0][name] != found[1][name]] == ["package words"]


def test_a_path_is_keyed_by_its_bytes(tmp_path):
    source = "from pathlib import Path\nX = Path(__file__).with_name('stop.py')\n" + PLAIN
    first = parts(tmp_path / "a", source, stop="the")
    assert parts(tmp_path / "b", source, stop="the") == first != parts(tmp_path / "a", source, stop="and")


def test_what_cannot_be_keyed_is_refused_until_there_is_a_version(tmp_path):
    source = "import lossbook, threading\nX = [threading.Lock()]\n"
    with pytest.raises(InputError, match=r"global X holds a _thread\.lock.*version="):
        parts(tmp_path, source + PLAIN)
    with pytest.raises(InputError, match="global X holds a generator"):
        parts(tmp_path, "class X:\n ids = (n for n in 'a')\n" + PLAIN)
    with pytest.raises(InputError, match=r"function f calls globals\(\).*version="):
        parts(tmp_path, "def f(rows): yield globals()['X']")
    one, two = (parts(tmp_path, f"{source}@lossbook.transform(version='{n}')\n{PLAIN}") for n in "12")
    assert one != two
    assert parts(tmp_path, f"{source}@lossbook.transform(version='1')\n{PLAIN.replace('str', 'repr')}") != one


def test_a_projects_modules_neither_shadow_libraries_nor_take_the_callers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", mine := type(sys)("helpers"))
    (tmp_path / "datasets").mkdir()
    source = "import helpers, tokenize\nX = helpers.N, tokenize.NAME\n" + PLAIN
    parts(tmp_path, source, helpers="N = 1", tokenize="raise SystemExit")
    assert sys.modules["helpers"] is mine


def test_a_file_that_fails_to_import_shows_its_own_traceback(tmp_path):
    with pytest.raises(LossbookError, match=r'(?s)last\):\n  File "[^"]*prep.py", line 2.*ZeroDivisionError'):
        parts(tmp_path, "\n1 / 0")
    assert "prep" not in sys.modules
