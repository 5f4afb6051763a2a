"""Steps: plain functions with a version, and the keys of their calls.

A step takes the store and keyword arguments. Arguments that are artifacts become lineage edges, and all others,
defaults included, become keyed parameters; so the key and the lineage cannot disagree, and nothing can be forgotten.
Raise a step's version whenever the same arguments would give another output.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec

from lossbook.store.artifacts import Artifact, NamedFiles, Outside, Stored
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of, is_default, plain
from lossbook.store.weights import lay_out

P = ParamSpec("P")
STEPS: dict[str, "Step[...]"] = {}  # by name, which is all that a key or a record knows of the function


class Unkeyed:
    """Base of arguments that say how to compute, such as the device, and cannot change what is computed."""


@dataclass(frozen=True)
class Output:
    """What a step returns. See `Record` for the fields."""

    artifact: Stored
    pieces: Sequence[Stored] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    byproducts: Sequence[tuple["Call", "Output"]] = ()  # other calls that the same pass answered


Deferred = Callable[[], Output]  # writes an item's objects, in another thread, while the step goes on to the next
Result = Output | Iterator[Output | Deferred]


@dataclass(frozen=True, eq=False)
class Step(Generic[P]):
    """Calling a step computes nothing: it returns a `Call`, which can be looked up or performed."""

    function: Callable[Concatenate[Store, P], Result]
    version: int
    libraries: tuple[str, ...] | None
    each: tuple[str, ...]
    added: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> "Call":
        bound = self.signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        brought = (name for value in arguments.values() for name in getattr(value, "libraries", ()))
        needed = [] if self.libraries is None else [*self.libraries, *brought]
        return Call(self, arguments, {name: library_version(name) for name in needed})

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker imports its own copy, so that what the step's module keeps, such as a loaded model, is kept.
        return _import_step, (self.function.__module__, self.name)


def step(
    *, version: int, libraries: tuple[str, ...] | None = None, each: tuple[str, ...] = (), added: tuple[str, ...] = ()
) -> Callable[[Callable[Concatenate[Store, P], Result]], Step[P]]:
    """Declare a step.

    `libraries` names the packages whose versions define its result. Unless it is None, arguments add their own, as an
    engine or a dequantizer.
    `each` names list arguments of equal length. Each item then has a key and a record of its own, and the function
    yields an `Output` or a `Deferred` for each, in order. It gets only the missing items, and may batch across them.
    `added` names arguments that are newer than the step's records. At its default such an argument must give what the
    step gave without it, and it then stays out of the key, so that those records still hit.
    """

    def declare(function: Callable[Concatenate[Store, P], Result]) -> Step[P]:
        @functools.wraps(function)
        def with_files(store: Store, /, *args: P.args, **arguments: P.kwargs) -> Result:
            for files in _stored_files(arguments):
                lay_out(store, files)
            return function(store, *args, **arguments)

        new: Step[P] = Step(with_files, version, libraries, each, added)
        places = {f"{one.function.__module__}.{one.function.__qualname__}" for one in (new, STEPS.get(new.name, new))}
        if len(places) > 1:
            raise TypeError(f"The steps {' and '.join(sorted(places))} would share their records. Rename the new one.")
        known = new.signature.parameters
        if wrong := [name for name in added if name not in known or known[name].default is inspect.Parameter.empty]:
            raise TypeError(f"{new.name} has no argument {wrong[0]} with a default. Give it one, or raise the version.")
        STEPS[new.name] = new
        return new

    return declare


@dataclass(frozen=True, eq=False)
class Call:
    """A step with its arguments."""

    step: Step[...]
    arguments: dict[str, Any]
    libraries: dict[str, str]

    @functools.cached_property
    def inputs(self) -> dict[str, list[Artifact]]:
        found = {name: value if isinstance(value, list) else [value] for name, value in self.arguments.items()}
        return {name: items for name, items in found.items() if items and isinstance(items[0], Artifact)}

    @property
    def amount(self) -> int:
        """How much work it is, in the unit of its first listed argument."""
        return sum(getattr(item, "count", 0) for item in self.arguments[self.step.each[0]]) if self.step.each else 0

    @property
    def stored_inputs(self) -> list[Stored]:
        own = [item for items in self.inputs.values() for item in items if isinstance(item, Stored)]
        return own + [item for files in self.stored_files for _, item in files]

    @property
    def stored_files(self) -> list[NamedFiles]:
        """Of the models and tokenizers among its arguments that a step made."""
        return _stored_files(self.arguments)

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        declared = self.step.signature.parameters
        unused = [name for name in self.step.added if is_default(self.arguments[name], declared[name].default)]
        return {
            name: plain(value)
            for name, value in self.arguments.items()
            if name not in self.inputs and name not in unused and not isinstance(value, Unkeyed)
        }

    @functools.cached_property
    def action(self) -> str:
        """The key without the library versions."""
        inputs = {name: [item.digest for item in items] for name, items in self.inputs.items()}
        return digest_of([self.step.name, self.step.version, inputs, self.parameters])

    @functools.cached_property
    def key(self) -> str:
        return digest_of([self.action, self.libraries])

    def split(self) -> list["Call"]:
        """One call for each item of the step's `each` arguments."""
        each = self.step.each
        if not each:
            return [self]
        rows = zip(*(self.arguments[name] for name in each), strict=True)
        items = ({name: [item] for name, item in zip(each, row, strict=True)} for row in rows)
        return [Call(self.step, self.arguments | item, self.libraries) for item in items]


def join(calls: Sequence[Call]) -> Call:
    """The inverse of `Call.split`."""
    first = calls[0]
    items = {name: [item for call in calls for item in call.arguments[name]] for name in first.step.each}
    return Call(first.step, first.arguments | items, first.libraries)


@functools.cache
def library_version(name: str) -> str:
    """The installed version, found without importing the package."""
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "absent"


def _stored_files(arguments: dict[str, Any]) -> list[NamedFiles]:
    return [one.stored for one in arguments.values() if isinstance(one, Outside) and one.stored]


def _import_step(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
