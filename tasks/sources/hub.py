"""The Hugging Face Hub: a name becomes a commit, and the commit's files land in the Hub's usual cache.

Everything is fetched by commit, so a push in the middle of a run cannot mix two revisions. Messages are our own and
never quote the library's, which can hold URLs, headers and so credentials. huggingface_hub takes 0.3 s to import,
so it is imported only where a Hub name is used.
"""

import contextlib
import errno
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from lossbook.store.errors import InputError, LossbookError, TransientError
from lossbook.store.exports import replacing
from lossbook.store.keys import digest_of
from lossbook.store.memo import recall, remember, remembered

Kind = Literal["model", "dataset"]

MAX_RETRIES = 3
REQUEST_SECONDS = 10
COMMIT = re.compile(r"[0-9a-f]{40}")
NAME = re.compile(r"(?!.*(?:--|\.\.))(?:\w[\w.-]{0,95}/)?\w(?:[\w.-]{0,94}\w)?", re.ASCII)
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
# By name, because huggingface_hub 1 raises httpx's classes and 2 raises httpx2's.
NO_NETWORK = {"ConnectError", "ConnectTimeout", "ProxyError"}
DROPPED = {"TransportError", "DecodingError", "XetDownloadError", "ConnectionError", "TimeoutError"}


class UnreachableError(TransientError):
    """No connection to the Hub could be made at all."""


class OfflineError(InputError):
    """The user has turned the network off, and something is needed that is not on this machine."""


class NotOnHubError(InputError):
    """The Hub has no such repository, or none that this user may see."""


@dataclass(frozen=True, kw_only=True)
class Repo:
    """A repository at one commit."""

    kind: Kind
    name: str
    revision: str  # as asked for
    commit: str
    files: tuple[str, ...]
    online: bool = True

    @property
    def folder(self) -> Path:
        return _cache_folder(self.kind, self.name) / "snapshots" / self.commit

    @property
    def notes(self) -> tuple[str, ...]:
        if self.online:
            return ()
        cause = "HF_HUB_OFFLINE is set" if _settings().HF_HUB_OFFLINE else "The Hub could not be reached"
        return (f"{cause}; using the snapshot of {self.name} at commit {self.commit[:12]}.",)


@contextlib.contextmanager
def open_repo(kind: Kind, name: str, revision: str | None) -> Iterator[Repo]:
    """The repository as it is now, for one request; without a network, as it was last used.

    A commit becomes the last used only when the block succeeds, so a broken download leaves the older one in place.
    """
    revision = revision or "main"
    last = _last_used(kind, name, revision)
    if last and last.online and last.commit == revision:
        yield last
        return
    try:
        with hub_errors(kind, name):
            repo = _look_up(kind, name, revision, has_snapshot=last is not None)
    except (TransientError, OfflineError):  # a Hub that keeps failing is as good as no network
        if last is None:
            raise
        repo = replace(last, online=False)
    yield repo
    if repo.online and repo != last:
        for known_as in {revision, repo.commit}:
            remember(_memory(kind, name, known_as), {"commit": repo.commit, "files": repo.files})
    _write_ref(repo)


def download(repo: Repo, file: str) -> Path:
    """The file's place in the snapshot, fetched if it is not there yet."""
    path = repo.folder / file
    if path.is_file():
        return path
    if not repo.online:
        raise not_here(repo, file)
    from huggingface_hub import hf_hub_download

    with hub_errors(repo.kind, repo.name):
        hf_hub_download(repo.name, file, repo_type=repo.kind, revision=repo.commit, library_name="lossbook")
    if repo.kind == "dataset":  # its files are fetched after `open_repo` is done
        _write_ref(repo)
    return path


def known(repo: Repo, subject: list[Any], find: Callable[[], Any]) -> Any:
    """A fact about a commit that takes a network to `find`. A copy stays with its files, for any LOSSBOOK_HOME."""
    copy = _cache_folder(repo.kind, repo.name) / ".lossbook" / digest_of(subject)
    fact = remembered(subject, lambda: json.loads(copy.read_bytes()) if copy.is_file() else find())
    _keep(copy, json.dumps(fact))
    return fact


def not_here(repo: Repo, what: str) -> LossbookError:
    """The error for needing more of a repository than its snapshot has, without a network."""
    missing = f"{what} of {repo.name} is not on this machine"
    if _settings().HF_HUB_OFFLINE:
        return OfflineError(f"HF_HUB_OFFLINE is set, and {missing}. Unset it to fetch it.")
    return UnreachableError(f"The Hub could not be reached, and {missing}. Check the network and HF_ENDPOINT.")


@contextlib.contextmanager
def hub_errors(kind: Kind, name: str) -> Iterator[None]:
    """Turn the Hub's errors into ours. huggingface_hub has already retried the transient ones."""
    _settings()
    try:
        yield
    except LossbookError:
        raise
    except Exception as error:
        raise _explain(error, kind, name) or error from None


def _explain(error: BaseException, kind: Kind, name: str) -> LossbookError | None:
    """Our error for one that came from the Hub, however deeply a library wrapped it; None for any other."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    classes = {parent.__name__ for link in chain for parent in type(link).__mro__}
    statuses = [getattr(getattr(link, "response", None), "status_code", 0) for link in chain]
    status = next((status for status in statuses if status >= 400), None)
    what = f"the {kind} {name}"
    if any(isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT) for link in chain):
        return LossbookError(
            f"The disk is full while fetching {what}. Free some space, or set HF_HOME to another disk."
        )
    if "OfflineModeIsEnabled" in classes:
        return OfflineError(f"HF_HUB_OFFLINE is set, and {what} is not wholly on this machine. Unset it to fetch it.")
    if "GatedRepoError" in classes:
        return InputError(f"Access to {what} is gated. Accept its terms on its Hub page, then {LOG_IN}.")
    if "RevisionNotFoundError" in classes:
        return InputError(f"The Hub has {what}, but not at that revision. Check the branch, tag or commit after `@`.")
    if status and (status >= 500 or status in (408, 429)):
        return TransientError(f"The Hub answered with status {status} for {what}. Try again in a while.")
    if status:
        return NotOnHubError(
            f"The Hub does not offer {what} (status {status}). Check its name and revision; if it is private, {LOG_IN}."
        )
    if classes & NO_NETWORK:
        return UnreachableError(f"The Hub could not be reached for {what}. Check the network and HF_ENDPOINT.")
    if classes & DROPPED or "Consistency check failed" in str(error):
        return TransientError(f"The connection to the Hub broke while fetching {what}. Try again in a while.")
    if "LocalEntryNotFoundError" in classes:
        return UnreachableError(f"What answered for {what} is not the Hub. Check the network and HF_ENDPOINT.")
    return None


def _settings() -> Any:
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for the native downloader, and for child processes
    return constants


def _look_up(kind: Kind, name: str, revision: str, *, has_snapshot: bool) -> Repo:
    # HfApi.repo_info makes this same request, but never retries it, and takes 0.15 s to import on every cached run.
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    # With a snapshot to fall back on, a machine without a network should not sit through the waits.
    retries: dict[str, Any] = {"retry_on_exceptions": ()} if has_snapshot else {}
    response = http_backoff(
        "GET",
        f"{_settings().ENDPOINT}/api/{kind}s/{name}/revision/{quote(revision, safe='')}",
        params={"expand": ["sha", "siblings"] if kind == "model" else ["sha"]},  # datasets can have 100,000 files
        headers=build_hf_headers(library_name="lossbook"),
        timeout=REQUEST_SECONDS,
        max_retries=MAX_RETRIES,
        **retries,
    )
    hf_raise_for_status(response)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        answer = response.json()
        if COMMIT.fullmatch(answer["sha"]):
            files = tuple(sorted(file["rfilename"] for file in answer["siblings"])) if kind == "model" else ()
            return Repo(kind=kind, name=name, revision=revision, commit=answer["sha"], files=files)
    raise UnreachableError(f"What answered for the {kind} {name} is not the Hub. Check the network and HF_ENDPOINT.")


def _cache_folder(kind: Kind, name: str) -> Path:
    return Path(_settings().HF_HUB_CACHE).expanduser().resolve() / "--".join([f"{kind}s", *name.split("/")])


def _write_ref(repo: Repo) -> None:
    """Downloads by commit write no refs/main, by which every program finds the snapshot without a network."""
    if repo.online and repo.revision != repo.commit and repo.folder.is_dir():
        _keep(_cache_folder(repo.kind, repo.name) / "refs" / repo.revision, repo.commit)


def _keep(path: Path, text: str) -> None:
    with contextlib.suppress(OSError, LossbookError):  # the Hub's cache may be read-only
        if not path.is_file() or path.read_text() != text:
            with replacing(path) as temporary:
                temporary.write_text(text)


def _memory(kind: Kind, name: str, revision: str) -> list[str]:
    return ["hub", str(_cache_folder(kind, name)), revision]


def _last_used(kind: Kind, name: str, revision: str) -> Repo | None:
    """What lossbook last used; else what another program left in the Hub's cache, whose list of files may be short."""
    if last := recall(_memory(kind, name, revision)):
        return Repo(kind=kind, name=name, revision=revision, commit=last["commit"], files=tuple(last["files"]))
    from huggingface_hub import snapshot_download

    try:
        snapshot = Path(
            snapshot_download(name, repo_type=kind, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except (OSError, ValueError):
        return None
    files = tuple(sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()))
    return Repo(kind=kind, name=name, revision=revision, commit=snapshot.name, files=files, online=False)
