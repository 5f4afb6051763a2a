"""From what the user typed to a source and its digest, without reading its rows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.hashing import file_digest
from lossbook.store.keys import digest_of
from lossbook.tasks.formats.token_layout import ARRAY_SUFFIXES, grouped, megatron_prefix, with_companions
from lossbook.tasks.sources import hub
from lossbook.tasks.sources.folders import NOT_DATA, list_files, skipped_note, without_bookkeeping
from lossbook.tasks.sources.formats import format_of
from lossbook.tasks.sources.hub_data import HubData, HubFiles, choose_part, matching_files
from lossbook.tasks.sources.partitions import Partition, partitions_of
from lossbook.tasks.sources.paths import absolute, shown
from lossbook.tasks.sources.splits import Purpose

SHORT_NAMES = {
    ("wikitext2", "score"): "hf:Salesforce/wikitext:wikitext-2-raw-v1:test",
    ("wikitext2", "calibrate"): "hf:Salesforce/wikitext:wikitext-2-raw-v1:train",
    ("pileval", "score"): "hf:mit-han-lab/pile-val-backup:default:validation",
    ("pileval", "calibrate"): "hf:mit-han-lab/pile-val-backup:default:validation",
}
HUB_SPEC = re.compile(r"hf:(?P<name>[^@:]+)(?:@(?P<revision>[^:]+))?(?P<words>(?::[^:]*){0,2})")
HUB_PATHS = (
    re.compile(
        r"hf://datasets/(?P<name>[^/@:]+/[^/@:]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)"
    ),  # as the Hub writes it
    re.compile(r"hf:(?P<name>[^/@:]+/[^/@:]+)/(?P<path>[^@:]+)(?:@(?P<revision>[^:]+))?"),
)
HUB_FORMS = "Write hf:NAME[@REVISION][:CONFIG][:SPLIT], or hf:ORG/NAME/PATH[@REVISION] for files."


@dataclass(frozen=True, kw_only=True)
class Source(Outside):
    """The digest covers the files' bytes, formats, order and partitions; for Hub data, commit, config, split."""

    kind: str = "source"
    name: str
    files: tuple[Path, ...] = ()  # empty for Hub data
    size: int = 0  # bytes on disk, 0 if unknown
    notes: tuple[str, ...] = ()
    location: str = ""  # "hf:NAME@COMMIT:CONFIG:SPLIT", or the path; `locate_source` takes it back
    labels: tuple[str, ...] = ()  # the files as messages name them
    partitions: tuple[Partition, ...] = ()  # of each file, if any has one
    hub: HubData | None = None
    hub_files: HubFiles | None = None
    # Of a transform's rows, whose file may not be there: what `lists_of_integers` gives, and what brings the file.
    columns: Mapping[str, bool] | None = None
    provide: Callable[[], object] | None = None


def locate_source(spec: str, *, base: Path, purpose: Purpose = "score") -> Source:
    """Find a file, a folder, a glob or a Hub dataset. Paths are relative to `base`; `purpose` picks a default split."""
    if not spec.strip() or "\0" in spec:
        raise InputError(f"{spec!r} names no data. Give a file, a folder, a glob or hf:NAME.")
    if parts := next(filter(None, (form.fullmatch(spec) for form in HUB_PATHS)), None):
        return _hub_files(spec, parts["name"], unquote(parts["revision"] or "main"), parts["path"].rstrip("/"))
    if spec.startswith("hf:") or (spec, purpose) in SHORT_NAMES:
        return _on_hub(spec, purpose)
    try:
        files, notes = files_named(spec, base, purpose)
        name = shown(absolute(spec, base), base)
        partitions = partitions_of(files, absolute(spec, base))
        return Source(
            digest=digest_of([*([format_of(file), file_digest(file)] for file in files), *partitions]),
            partitions=partitions,
            name=name,
            files=tuple(files),
            size=sum(file.stat().st_size for file in files),
            notes=notes,
            location=name,
            labels=tuple(shown(file, base) for file in files),
        )
    except OSError as error:
        raise InputError(f"{error.filename or spec} cannot be read: {error.strerror}. Check the file.") from None


def files_named(spec: str, base: Path, purpose: Purpose) -> tuple[list[Path], tuple[str, ...]]:
    """The local files, with the masks and indexes that lie beside token files, and notes for the user."""
    data = megatron_prefix(absolute(spec, base))
    files, notes = ([data], ()) if data else list_files(spec, base, purpose)
    return with_companions(files), notes


def _on_hub(spec: str, purpose: Purpose) -> Source:
    parts = HUB_SPEC.fullmatch(SHORT_NAMES.get((spec, purpose), spec))
    if not parts or not hub.NAME.fullmatch(parts["name"]):
        raise InputError(f"{spec} does not name a Hub dataset. {HUB_FORMS}")
    words = [word for word in parts["words"].split(":") if word]
    with hub.open_repo("dataset", parts["name"], parts["revision"]) as repo:
        config, split = words if len(words) == 2 else choose_part(repo, words[0] if words else None, purpose)
    chosen = () if split in words else (f"Using the {split} split of {repo.name}.",)
    return Source(
        digest=digest_of({"commit": repo.commit, "config": config, "split": split}),
        name=spec,
        notes=(*repo.notes, *chosen),
        location=f"hf:{repo.name}@{repo.commit}:{config}:{split}",
        hub=HubData(repo=repo, config=config, split=split),
    )


def _hub_files(spec: str, name: str, revision: str, pattern: str) -> Source:
    """One file is fetched now, and is then like a local one. Many could be terabytes, so they wait for the reader."""
    if not hub.NAME.fullmatch(name) or {"", ".", ".."} & set(pattern.split("/")):
        raise InputError(f"{spec} does not name files of a Hub dataset. {HUB_FORMS}")
    try:
        with hub.open_repo("dataset", name, revision) as repo:
            found = matching_files(repo, pattern)
            names = [file for file in found if file == pattern or not NOT_DATA.fullmatch(Path(file).name)]
            names = [file.as_posix() for file in without_bookkeeping(list(map(Path, names)), Path(pattern), spec)]
            if not names:
                raise InputError(f"{name} has no data file {pattern}. Check the path under Files on its Hub page.")
            shard = _hub_shard(repo, spec, names)
            names = shard or names
            fetched = [hub.download(repo, file) for file in names] if shard or len(names) == 1 else []
    except hub.NotOnHubError as error:
        raise hub.NotOnHubError(f"{error} {HUB_FORMS}") from None
    if fetched:
        source = locate_source(str(fetched[0]), base=fetched[0].parent)
    else:
        files = HubFiles(repo=repo, names=tuple(names))
        source = Source(digest=digest_of({"commit": repo.commit, "files": names}), name=spec, hub_files=files)
    partitions = partitions_of([Path(file) for file in names], Path(pattern))
    return replace(
        source,
        digest=digest_of([source.digest, partitions]) if partitions else source.digest,
        partitions=partitions,
        name=spec,
        notes=(*repo.notes, *skipped_note(spec, sorted(set(found) - set(names)))),
        location=f"hf:{name}/{pattern}@{repo.commit}",
        labels=tuple(f"hf:{name}/{file}" for file in names),
    )


def _hub_shard(repo: hub.Repo, spec: str, names: list[str]) -> list[str]:
    """If the names are of token arrays: the file of ids, with its index and masks, named or not."""
    paths = [Path(name) for name in names]
    arrays = [path for path in paths if path.suffix.lower() in ARRAY_SUFFIXES]
    if not arrays:
        return []
    patterns = ((arrays[0].parent / f"*{suffix}").as_posix() for suffix in (*ARRAY_SUFFIXES, ".csv.gz"))
    beside = {Path(name) for pattern in patterns for name in matching_files(repo, pattern)}
    shard, *others = grouped(paths, beside.__contains__)
    if others:
        raise InputError(
            f"{spec} is {len(others) + 1:,} files, and token arrays are read from this machine. "
            f"Name one, or fetch those that you want with `hf download {repo.name} --repo-type dataset`."
        )
    return [path.as_posix() for path in shard.files.values()]
