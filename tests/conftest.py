import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import tiny

with contextlib.suppress(ImportError):  # the GPU tests run on machines that have little beside torch
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep the tests out of the user's own lossbook folder, store and Prefect settings, and stop their server."""
    folder = tmp_path_factory.mktemp("home")
    for name in [
        name for name in os.environ if name.startswith("PREFECT_") or name in ("LOSSBOOK_STORE", "LOSSBOOK_REMOTE")
    ]:
        del os.environ[name]
    os.environ |= {"LOSSBOOK_HOME": str(folder), "PREFECT_HOME": str(folder / "prefect"), "DO_NOT_TRACK": "1"}
    os.environ["LOSSBOOK_BACKEND"] = "direct"  # see `as_flow`
    yield folder
    if any(folder.glob("server-*")):
        from lossbook.flows.backends import server

        server.stop(force=True)


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("LOSSBOOK_REFERENCE_DATA")
    if not folder:
        pytest.skip("set LOSSBOOK_REFERENCE_DATA to the folder of reference corpora")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def tools():
    """The folder that `.ci/install-tools` filled. Once it is named, a missing tool fails its tests."""
    folder = os.environ.get("LOSSBOOK_TEST_TOOLS")
    if not folder:
        pytest.skip("run .ci/install-tools FOLDER, and set LOSSBOOK_TEST_TOOLS to that folder")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def in_ci():
    """For a further end-to-end case, which `make test` has no time for."""
    if not os.environ.get("LOSSBOOK_TEST_TOOLS"):
        pytest.skip("it runs in .ci/run, or with LOSSBOOK_TEST_TOOLS set")


@pytest.fixture(scope="session")
def programs(tools):
    """The folder of llama-quantize, llama-imatrix, llama-perplexity and minio."""
    return tools / "programs" / "bin"


@pytest.fixture
def compiled(tools, monkeypatch):
    """llama-cpp-python and sentencepiece can be imported, here and in child processes."""
    monkeypatch.syspath_prepend(tools / "python")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tools / "python"), os.getenv("PYTHONPATH")])))


@pytest.fixture
def converter(tools, compiled):
    return tools / "llama.cpp" / "convert_hf_to_gguf.py"


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), tiny.make_tokenizer()
    for seed, name in enumerate(("alpha", "beta")):
        tiny.make_model(folder / name, seed=seed, tokenizer=tokenizer)
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch, saved_models):
    """A fresh working folder with `story.txt`, `docs.jsonl`, and models `alpha` and `beta` that share a tokenizer."""
    folder = tmp_path / "project"
    shutil.copytree(saved_models, folder)
    (folder / "story.txt").write_text(tiny.prose(400))
    rows = [{"domain": "ab"[index % 2], "text": tiny.prose(3 + 7 * index % 23, index)} for index in range(12)]
    tiny.write_jsonl(folder / "docs.jsonl", rows)
    monkeypatch.chdir(folder)
    return folder


@dataclass
class Ran:
    status: int
    out: str
    err: str


class Cli:
    """The command line, run in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        from lossbook.cli.main import run

        self._capsys.readouterr()
        ran = Ran(run([str(argument) for argument in arguments]), *self._capsys.readouterr())
        assert ran.status == status, ran.err
        return ran

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)

    def sql(self, query, *arguments):
        return json.loads(self("sql", query, "--format", "json", *arguments).out)

    def refuses(self, *arguments):
        """The one message of a command that must end with status 2."""
        ran = self(*arguments, status=2)
        assert ran.err.count("error: ") == 1 and "Traceback" not in ran.err, ran.err
        return ran.err[ran.err.index("error: ") :]


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture
def as_flow(monkeypatch):
    """Compute as users do, in a flow on the local server. It costs a second a command, so other tests go without."""
    monkeypatch.delenv("LOSSBOOK_BACKEND")
