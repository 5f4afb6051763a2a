import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import lossbook
import lossbook.flows

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


@pytest.mark.parametrize("module", [lossbook, lossbook.flows])
def test_every_public_name_loads(module):
    assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_help_and_version_import_nothing_heavy():
    script = (
        "import sys; from lossbook.cli.main import run; run(['eval', '--help']); run(['--version']);"
        "print({'torch', 'prefect', 'duckdb', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    )
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[-2].startswith("lossbook 0.")
    assert lines[-1] == "set()"
