"""What a user's code depends on."""

import pytest

from lossbook.tasks.user_code.imports import dependencies, imported_by


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbfimport helper\n",
        b"x = 1; import helper.deep as h\r\n",
        b"if True: from helper import (\n  a,\n)\n",
        b"import \\\n  helper\n",
        b"# coding: latin-1\n'\xe9'\nimport helper\n",
        b"'''\nimport other\n'''\nh = importlib.import_module('helper')\n",
        b"\xef\xbb\xbffrom helper import (\n  a,\n)\nsyntax of a newer Python\n",
    ],
)
def test_an_import_is_found_however_it_is_written(source):
    assert imported_by(source) == ["helper"]


@pytest.mark.parametrize(("file", "text"), [("top_level.txt", "quantkit\n"), ("RECORD", "quantkit/__init__.py,,\n")])
def test_a_package_is_found_by_its_modules_name(tmp_path, monkeypatch, file, text):
    (info := tmp_path / "site-packages" / "Other_Name-2.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: Other-Name\nVersion: 2\n")
    (info / file).write_text(text)
    (tmp_path / "helper.py").write_text("import json, quantkit")
    monkeypatch.syspath_prepend(info.parent)
    found = dependencies([("helper", tmp_path)])
    assert (found.files, found.versions) == ([tmp_path / "helper.py"], {"other_name": "2"})


def test_a_package_that_is_installed_as_editable_counts_by_its_files(tmp_path, monkeypatch):
    (package := tmp_path / "src" / "editable_kit").mkdir(parents=True)
    (package / "__init__.py").write_text("import pytest")
    monkeypatch.syspath_prepend(package.parent)
    found = dependencies([("editable_kit", tmp_path)])
    assert (found.files, found.versions) == ([package / "__init__.py"], {"pytest": pytest.__version__})
