"""Paths as the user types them, and as we show them."""

import os
from pathlib import Path


def absolute(spec: str, base: Path) -> Path:
    """Links are kept as they are, so that `checkpoints/latest` keeps its name."""
    return Path(os.path.abspath(base / os.path.expanduser(spec)))  # noqa: PTH100, PTH111 (these two never raise)


def shown(path: Path, base: Path) -> str:
    """Relative to `base` when inside it. Bytes of a name that are not UTF-8 are escaped, so that it can be stored."""
    base = absolute(".", base)
    name = path.relative_to(base).as_posix() if path.is_relative_to(base) and path != base else path.as_posix()
    return os.fsencode(name).decode(errors="backslashreplace")
