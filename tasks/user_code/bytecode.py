"""What a function's bytecode does, reads and imports. The functions and classes within it count too."""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
CLOSURE_READS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
IMPORTERS = ("import_module", "__import__")


def content_of(code: CodeType) -> tuple[Any, ...]:
    """All but its file and its lines."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_exceptiontable, code.co_consts, counts, names


def reads_of(code: CodeType) -> list[tuple[bool, tuple[str, ...]]]:
    """For each variable from outside: whether it is global, and its name with those of the attributes that follow."""
    found = []
    for steps in _instructions(code):
        for index, step in enumerate(steps):
            if step.opname in GLOBAL_READS + CLOSURE_READS:
                following = itertools.islice(steps, index + 1, None)
                attributes = itertools.takewhile(lambda one: one.opname in ATTRIBUTE_READS, following)
                found.append((step.opname in GLOBAL_READS, (step.argval, *(one.argval for one in attributes))))
    return list(dict.fromkeys(found))


def imports_of(code: CodeType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module, with leading dots if it is relative, and the names that are taken from it."""
    for steps in _instructions(code):
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
            if third.opname == "IMPORT_NAME":
                yield "." * first.argval + third.argval, second.argval or ()
            elif second.argval in IMPORTERS and third.opname == "LOAD_CONST" and isinstance(third.argval, str):
                yield third.argval, ()


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    yield [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
