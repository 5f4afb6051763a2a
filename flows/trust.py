"""The boundary of trust. A project file or a recipe may be a stranger's, and is not its reader's consent.

Until the user trusts it, a file may only use the keys that are declared harmless here, and write inside its own folder.
So a new key is refused until somebody has thought about it.
"""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.folder import DEFAULT_NAME, Store
from lossbook.store.home import user_folder
from lossbook.store.keys import digest_of
from lossbook.tasks.sources.paths import absolute, shown

# They read files and the Hub, or choose among the things that lossbook itself does.
_READING = "field encoding delimiter no_header header_line quoting raw skip_bad"
_SCORING = """data protocol length stride limit bos eos trim_vocab token_dtype plain_specials tokenizer dtype detokenize
    engine engine_options sums_only shard_tokens"""
_LIMITS = "by max_perplexity max_kl max_increase metrics max min"
_REFERENCE = "reference reference_dtype reference_engine reference_engine_options"
_QUANTIZING = "base with tensor_types tool_options threads"
HARMLESS = {
    table: frozenset(keys.split())
    for table, keys in {
        "datasets": f"source {_READING}",
        "models": "path base calibration tags experiment step latest exclude",
        "calibrations": "recipe tokenizer data rows length samples seed overlap",
        "quantizations": f"""{_QUANTIZING} scheme calibration tags imatrix size holdout limit dtype engine
            engine_options""",
        "evaluations": f"models {_SCORING} {_LIMITS}",
        "comparisons": f"models {_SCORING} {_LIMITS} {_REFERENCE}",
        "sweeps": f"""{_QUANTIZING} {_SCORING} {_LIMITS} {_REFERENCE} schemes recipes seeds drop_weights
            calibration_data calibration_field calibration_rows calibration_length calibration_samples""",
        "filters": f"""model reference {_SCORING} keep where min_perplexity max_perplexity min_percentile
            max_percentile""",
        "metrics": "value",  # SQL, which can read nothing but its tokens
        "schedules": "cron interval timezone",
        "run": "device batch_tokens max_memory workers reuse_across_versions",
        "recipe": "description data length rows samples seed",
        "part": f"""{_READING} name source packer rows weight seed per_document columns chat split keep_separator
            drop_lines strip limit shuffle join plain_specials default_specials bos eos skip_empty max_tokens
            samples""",
    }.items()
}
OUTPUTS = ("out", "exports", "imatrix_out")  # harmless as long as they stay inside the folder
PROGRAMS = ("command", "converter", "python", "tool_dir")
EFFECTS = {"dask": "connects to a scheduler", "remote": "uses a remote"} | dict.fromkeys(PROGRAMS, "runs a program")
EFFECTS |= {"transform": "runs Python code", "arguments": "go to that code"}
# Prefect reads these from the working folder. They can name a server, and code to log with.
PREFECT_SETTINGS = {"prefect.toml": b"", ".env": b"prefect_", "pyproject.toml": b"tool.prefect"}


class UntrustedError(InputError):
    """It ends the whole run, where another wrong input of a project fails only the jobs that need it."""


def trust(path: Path) -> None:
    """A folder, for all the files directly in it; or one file."""
    mark = _mark(path)
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.write_bytes(os.fsencode(path.absolute()))


def distrust(folder: Path) -> None:
    for path in (folder, *(one for one in folder.glob("*") if not one.is_dir())):
        _mark(path).unlink(missing_ok=True)


def require_trust(file: Path, requests: list[str]) -> None:
    """Refuse a file that asks for more than is harmless, unless the user has trusted it."""
    if requests and not (_mark(file.parent).exists() or _mark(file).exists()):
        command = shlex.join(["lossbook", "trust", os.path.relpath(file.parent)]).removesuffix(" .")
        listing = "".join(f"\n  {request}" for request in requests)
        raise UntrustedError(
            f"{shown(file, Path.cwd())} is not trusted, and nothing was done. It asks for this:{listing}\n"
            f"Read it. If you trust it, run: {command}"
        )


def table_requests(kind: str, label: str, table: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """What one table asks for that takes trust. `label` says where it is in its file."""
    for key, value in table.items():
        if key in OUTPUTS:
            for spec in value.values() if isinstance(value, Mapping) else [value]:
                if not _is_inside(path := absolute(spec, folder), folder):
                    yield f"{label}.{key} writes {_real(path)}"
        elif key not in HARMLESS.get(kind, ()):
            text = shlex.join(map(str, value)) if isinstance(value, list) else value
            yield f"{label}.{key} {EFFECTS.get(key, 'is set')}: {text}"


def store_requests(named: Path | None, folder: Path) -> Iterator[str]:
    """The store may be the file's choice, or have come with its folder, and so may the links in it."""
    users_own = Store.find(start=folder).root
    comes_with_it = not os.environ.get("LOSSBOOK_STORE") and os.path.lexists(folder / DEFAULT_NAME)
    if named is not None and _real(named) != users_own:
        root = named
    elif comes_with_it:
        root = folder / DEFAULT_NAME
    else:
        return
    if not _is_inside(root, folder) and _real(root) != _real(folder) / DEFAULT_NAME:
        yield f"its store is {_real(root)}"
    else:
        yield from (f"its store writes {_real(link)}, through a link" for link in root.glob("*") if link.is_symlink())


def prefect_requests(folder: Path) -> Iterator[str]:
    """A working folder within the project's, or above it, may have come with it."""
    is_related = Path.cwd().is_relative_to(_real(folder)) or _real(folder).is_relative_to(Path.cwd())
    for name, sign in PREFECT_SETTINGS.items() if is_related else ():
        if Path(name).is_file() and sign in Path(name).read_bytes().lower():
            yield f"{name} has settings for Prefect, which can name a server"


def _is_inside(path: Path, folder: Path) -> bool:
    """Hidden files and folders do not count, since other tools run what they find in `.git` or `.envrc`."""
    path, folder = _real(path), _real(folder)
    return folder in path.parents and not any(part.startswith(".") for part in path.relative_to(folder).parts)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(os.fspath(path).replace("\0", "")))


def _mark(path: Path) -> Path:
    """A file goes by the folder that it was found in, from which its paths start, even if it is a link."""
    place = _real(path) if path.is_dir() else _real(path.parent) / path.name
    return user_folder() / "trusted" / digest_of(os.fsencode(place).hex())
