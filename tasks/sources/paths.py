"""Paths as the user types them, and as we show them."""

import os
from pathlib import Path


def absolute(spec: str, base: Path) -> Path:
    """Links are kept as they are, so that `checkpoints/latest` keeps its name."""
    return Path(os.path.abspath(base / os.path.expanduser(spec)))  # noqa: PTH100, PTH111 (these two never raise)


def below(file: Path, named: Path) -> tuple[str, ...]:
    """The parts of a file's path that the user did not spell out in naming its folder, or a glob."""
    return file.relative_to(os.path.commonpath([file, named])).parts


def shown(path: Path, base: Path) -> str:
    """Relative to `base` when inside it."""
    base = absolute(".", base)
    return escaped(path.relative_to(base) if path.is_relative_to(base) and path != base else path)


def escaped(path: Path) -> str:
    """Bytes that are not UTF-8 are spelled out, so that it can be stored and still differs from other paths."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")
