"""`format-1` is the store that the first release wrote for scenario.py. Never write it again: it must keep opening."""

import json
import shutil
from pathlib import Path

import pytest

from scenario import COMMANDS, write_inputs

HERE = Path(__file__).parent
ROWS = json.loads((HERE / "format-1.json").read_text())  # what each query gave in that release


@pytest.fixture
def old_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "format-1", ".lossbook")


def test_it_opens_whole(old_store, cli):
    cli("verify")
    for query, rows in ROWS.items():
        expected = [
            {name: pytest.approx(one) if isinstance(one, float) else one for name, one in row.items()} for row in rows
        ]
        assert cli.sql(query) == expected, query


def test_its_results_still_hit(old_store, tmp_path, cli):
    write_inputs(tmp_path)
    for command in COMMANDS:
        if not command.startswith("register"):
            assert cli.json(*command.split(), "--reuse-across-versions")["steps"]["computed"] == 0, command
