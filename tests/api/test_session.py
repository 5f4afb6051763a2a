import inspect
import shutil
from dataclasses import fields

import pytest

import lossbook
from lossbook.flows.backends import server
from lossbook.flows.options.declare import declared
from lossbook.flows.options.groups import ReadOptions
from lossbook.tasks.calibration.recipe import Part
from lossbook.tasks.models import loaded
from lossbook.tasks.sources.options import Reading

pytestmark = pytest.mark.usefixtures("as_flow")


@pytest.fixture
def loads(monkeypatch):
    names, load = [], loaded.module
    monkeypatch.setattr(loaded, "module", lambda model, *rest: names.append(model.name) or load(model, *rest))
    return names


@pytest.mark.usefixtures("in_ci")
def test_a_session_holds_its_store_the_server_and_its_models(project, loads, monkeypatch):
    before = len(loaded._alive)
    with lossbook.Session("elsewhere") as session:
        first = session.evaluate("alpha", "story.txt", length=16)
        with server.gate():
            assert server.clients() == 1
        session.compare("alpha", "beta", "docs.jsonl", protocol="documents")
        assert session.evaluate("alpha", "story.txt", length=16, force=True).perplexity == first.perplexity
        assert loads == ["alpha", "beta"]
        assert session.connect().execute("SELECT count(*) FROM perplexity").fetchall() == [(3,)]
    assert len(loaded._alive) == before
    with server.gate():
        assert server.clients() == 0
    assert not (project / ".lossbook").exists()


@pytest.mark.usefixtures("in_ci")
def test_a_session_loads_changed_files_again_and_keeps_one_large_model(project, loads, monkeypatch):
    monkeypatch.setattr("lossbook.api.session.MAX_MODEL_BYTES", 1000)
    with lossbook.Session() as session:
        old = session.evaluate("alpha", "story.txt")
        shutil.copy("beta/model.safetensors", "alpha")
        assert session.evaluate("alpha", "story.txt").perplexity != old.perplexity
        session.evaluate("alpha", "story.txt", length=8)
        assert loads == ["alpha", "alpha"] and len(session._shared._models.engines) == 1
    lossbook.evaluate("alpha", "story.txt", length=9)
    lossbook.evaluate("alpha", "story.txt", length=10)
    assert len(loads) == 4


def test_every_function_is_a_method_with_the_same_signature(project):
    names = [name for name in lossbook.__all__ if name.islower() and name not in ("connect", "check", "transform")]
    for name in names:
        assert inspect.signature(getattr(lossbook.Session(), name)) == inspect.signature(getattr(lossbook, name))
    assert len(names) > 7


def test_every_reading_option_reaches_the_steps_and_the_recipes():
    assert set(declared(ReadOptions)) == {one.name for one in fields(Reading)} <= {one.name for one in fields(Part)}
