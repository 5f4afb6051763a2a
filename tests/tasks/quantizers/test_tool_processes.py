"""However a tool or lossbook ends, nothing goes on running."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from lossbook.store import progress
from lossbook.store.errors import InputError
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers import command
from lossbook.tasks.quantizers.process import ToolError, run_tool
from lossbook.tasks.quantizers.tool import package_versions

from processes import started, wait_for

# A child, and a grandchild that has left the session and lost its parent. All three ignore SIGTERM.
FAMILY = """import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def stay(name):
    open(f"../{name}.new", "w").write(str(os.getpid()))
    os.rename(f"../{name}.new", f"../{name}.pid")
if not os.fork():
    stay("child"); time.sleep(100)
if not os.fork():
    os.setsid()
    if not os.fork():
        stay("daemon"); time.sleep(100)
    os._exit(0)
while not (os.path.exists("../child.pid") and os.path.exists("../daemon.pid")):
    time.sleep(0.01)
stay("tool")
sys.exit(int(sys.argv[1])) if sys.argv[1:] else time.sleep(100)
"""
TOOL = [sys.executable, "-S", "-c", FAMILY]
CALLER = """import sys
from pathlib import Path
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.process import run_tool
run_tool("tool", sys.argv[2:], Path(sys.argv[1]), ToolRun())
"""

linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a process can leave its group unseen")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def survivors(work):
    ids = [int(file.read_text()) for file in work.parent.glob("*.pid")]
    assert len(ids) == 3
    return [one for one in ids if psutil.pid_exists(one)]


@linux
def test_a_tool_that_ends_takes_its_descendants_with_it(work):
    with pytest.raises(ToolError, match="status 3"):
        run_tool("tool", [*TOOL, "3"], work, ToolRun())
    assert survivors(work) == []


@linux
def test_a_run_that_is_stopped_ends_the_tool(work):
    def stop(_):
        wait_for((work.parent / "tool.pid").exists)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), progress.watched_by(stop):
        run_tool("tool", TOOL, work, ToolRun())
    assert survivors(work) == []


@linux
def test_killing_lossbook_ends_the_tool_and_clears_its_folder(work):
    with started([sys.executable, "-c", CALLER, work, *TOOL]) as caller:
        wait_for((work.parent / "tool.pid").exists)
        os.kill(caller.pid, signal.SIGKILL)
        wait_for(lambda: not survivors(work) and not work.exists(), 30)


def test_arguments_reach_a_command_as_text():
    values = {"out": "a {base} $(x); b", "base": "B"}
    words = ["--to={out}", '{"bits": {"n": 4}}', "${HOME}", "{{out}}"]
    assert [command.filled(word, values) for word in words] == ["--to=a {base} $(x); b", *words[1:3], "{out}"]


def test_a_file_after_an_equals_sign_is_keyed_by_its_bytes(tmp_path):
    def digest():
        return command.find_tool([sys.executable, "--config=c.yaml", "{out}"], {}, tmp_path).digest

    found = []
    for text in ("4", "8", "4"):
        (tmp_path / "c.yaml").write_text(text)
        found.append(digest())
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize(
    ("words", "file"),
    [
        (["--presets=presets"], "presets/deep/w4.yaml"),
        (["-m", "kit.main"], "kit/deep/round.py"),
        (["-m", "kit.main"], "helper.py"),
        (["run.py"], "helper.py"),
        (["-c", "import sys; import helper"], "helper.py"),
        (["-m", "elsewhere"], "on_path/elsewhere.py"),
    ],
)
def test_a_named_folder_and_what_python_imports_are_keyed(tmp_path, monkeypatch, words, file):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return command.find_tool([sys.executable, *words, "{out}"], {}, tmp_path).digest

    monkeypatch.setenv("PYTHONPATH", "on_path")
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/main.py").write_text("def main():\n    import os.path, helper as h  # why\n")
    (tmp_path / "run.py").write_text("from kit.main import main\n")
    (tmp_path / "helper.py").write_text("import kit")
    (tmp_path / "on_path").mkdir()
    (tmp_path / "on_path/elsewhere.py").touch()
    first = write(file, "bits = 4")
    assert first != write(file, "bits = 8") and first == write(file, "bits = 4") == write("unrelated.py", "")


def test_the_version_of_a_package_that_a_program_imports_is_keyed(tmp_path, monkeypatch):
    (program := tmp_path / "tool").write_text(f"#!{sys.executable}\nfrom some_tool.cli import main\n")
    program.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = command.find_tool([str(program), "{out}"], {}, tmp_path).digest
    (folder := tmp_path / "some_tool-2.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: some-tool\nVersion: 2\n")
    assert command.find_tool([str(program), "{out}"], {}, tmp_path).digest != before


def test_a_folder_that_cannot_be_keyed_is_refused_and_one_that_changes_is_told_of(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "MAX_FILES", 50)
    (tmp_path / "logs").mkdir()
    (tmp_path / "loop").mkdir()
    for name in "ab":
        (tmp_path / "loop" / name).symlink_to(".")
    for folder, cause in {".": "the working folder", "loop": "too many files"}.items():
        with pytest.raises(InputError, match=cause):
            command.find_tool([sys.executable, folder, "{out}"], {}, tmp_path)
    tool = command.find_tool([sys.executable, "logs", "{out}"], {}, tmp_path)
    (tmp_path / "logs" / "today").touch()
    (warning,) = command.folder_warnings(tool)
    assert "logs changed" in warning


@pytest.mark.parametrize(
    ("word", "file"),
    [("configs/{scheme}.txt", "configs/w4.txt"), ("--from=kits/{scheme}", "kits/w4/a.txt"), ("{scheme}", "w4")],
)
def test_what_the_scheme_names_is_keyed(tmp_path, word, file):
    def write(text):
        (tmp_path / file).write_text(text)
        return command.find_tool([sys.executable, word, "{out}"], {}, tmp_path, "w4").digest

    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    assert write("4") == write("4") != write("8")


def test_an_output_folder_with_the_schemes_name_is_not_keyed(tmp_path):
    before = command.find_tool([sys.executable, "{scheme}", "{out}"], {}, tmp_path, "w4").digest
    (tmp_path / "w4").mkdir()
    assert command.find_tool([sys.executable, "{scheme}", "{out}"], {}, tmp_path, "w4").digest == before


def test_an_environments_versions_are_remembered_until_a_package_changes(tmp_path, monkeypatch):
    def install(version):
        (folder := tmp_path / f"some_tool-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: some-tool\nVersion: {version}\n")
        return folder

    def versions():
        return package_versions(Path(sys.executable), ["some-tool", "absent"])

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    old = install("1.0")
    assert versions() == {"some-tool": "1.0"}
    with monkeypatch.context() as patch:
        patch.delattr("subprocess.Popen")
        assert versions() == {"some-tool": "1.0"}
    old.rename(old.with_suffix(".gone"))
    install("2.0")
    assert versions() == {"some-tool": "2.0"}
