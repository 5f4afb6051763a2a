"""The Python files that transformers would run from a model's own folder."""

import posixpath
import re
from collections.abc import Iterable

from lossbook.store.errors import InputError
from lossbook.tasks.models.places import Place

RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*\)|.*)", re.MULTILINE)


def needs_trust(name: str) -> InputError:
    return InputError(
        f"{name} needs Python code from its own repository. Read that code, then pass --trust-remote-code to run it."
    )


def code_files(place: Place, references: Iterable[object]) -> list[str]:
    """The files of the `module.Class` references in an `auto_map`, and all that they import from the folder."""
    waiting = []
    for reference in filter(None, references):
        repository, _, target = str(reference).rpartition("--")
        if repository:
            # transformers would run that repository's newest commit, which no digest here could follow.
            raise InputError(
                f"{place.name} takes its code from another repository, {repository}, which lossbook cannot pin. "
                f"Copy the model and those .py files into one folder, and remove `{repository}--` from its auto_map."
            )
        waiting.append(target.rpartition(".")[0].replace(".", "/") + ".py")
    found = set()
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found.add(file)
        for dots, module, names in RELATIVE_IMPORT.findall(place.path(file).read_text("utf-8", "replace")):
            stem = posixpath.join(posixpath.dirname(file), *[".."] * (len(dots) - 1), *module.split("."))
            guesses = [stem, *(posixpath.join(stem, name) for name in ["__init__", *re.findall(r"\w+", names)])]
            waiting += [path for guess in guesses if place.has(path := posixpath.normpath(guess) + ".py")]
    return sorted(found)
