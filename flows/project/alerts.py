"""Telling somebody what is newly wrong with a project, once, and when all is well again.

What each URL has been told is kept in the user's state folder, since a run may fail before it finds its store. The URLs
hold secrets, so only their digests are written, and Apprise's own log is kept quiet.
"""

import contextlib
import json
import logging
import os
import platform
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lossbook.flows.backends.server import hold, is_held
from lossbook.flows.verdicts import Problem, accept_command
from lossbook.store.errors import InputError
from lossbook.store.exports import replacing
from lossbook.store.folder import DEFAULT_NAME
from lossbook.store.formatting import counted, visible
from lossbook.store.home import user_folder
from lossbook.store.keys import digest_of

VARIABLE = "LOSSBOOK_NOTIFY"
PATIENCE_SECONDS = 8  # for all the URLs together
MAX_LISTED = 10  # problems in a message
MAX_CHARACTERS = 400  # of one
MAX_UNSENT = 5  # messages that wait for a service to come back
KILLED = Problem(keys=("killed",), text="A run ended without a word, as after a kill, a lack of memory or a power cut.")
ALL_WELL = "All is well again: the last run had no failure that has not been accepted."
# What chat services make a mention, a tag or a link of. A space of no width after it leaves plain text.
MARKUP = re.compile(r"([@<\]])")


def chosen_urls(given: Sequence[str]) -> list[str]:
    """Those that were given, else those of the environment. No message here quotes one."""
    urls = list(dict.fromkeys(given or os.environ.get(VARIABLE, "").split()))
    for number, url in enumerate(urls, 1):
        with _unlogged():
            is_known = isinstance(url, str) and url.split() == [url] and _service(url) is not None
        if not is_known:
            raise InputError(
                f"URL {number} of --notify or {VARIABLE} is not one that Apprise knows. Write it as in "
                "slack://TOKEN/#channel, mailtos://USER:PASSWORD@example.com or json://HOST/path, with %20 for a space."
            )
    return urls


class Alerts:
    def __init__(self, project: Path, urls: Sequence[str], store: "str | os.PathLike[str] | None") -> None:
        self._project, self._urls, self._patience = project, urls, float(PATIENCE_SECONDS)
        self._folder = user_folder() / "alerts" / digest_of(os.fsencode(project).hex())[:16]
        is_usual = not store or Path(store).resolve() == project.parent.resolve() / DEFAULT_NAME
        self._store_flag = [] if is_usual else ["--store", str(Path(store or "").absolute())]  # for `lossbook accept`

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A run holds a mark, which only a kill leaves behind. The next run tells of that first."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # `tell` says so
                if self._urls:
                    self._leave_mark(stack)
            yield

    def _leave_mark(self, stack: contextlib.ExitStack) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        mark = self._folder / f"running-{secrets.token_hex(8)}"
        with self._alone():
            left = [path for path in self._folder.glob("running-*") if not is_held(path)]
            stack.enter_context(hold(mark) or contextlib.nullcontext())
            stack.callback(mark.unlink, missing_ok=True)
        if left:
            self._patience /= 2  # this run may send twice
            self.tell([KILLED], is_whole=False)
        for path in left:
            path.unlink(missing_ok=True)

    def tell(self, problems: Sequence[Problem], *, is_whole: bool) -> list[str]:
        """Unless `is_whole`, the run did not get far enough to see what else is wrong. Return notes for the user."""
        if not self._urls:
            return []
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._alone():
                states = {url: self._updated(url, problems, is_whole) for url in self._urls}
                due = {url: state for url, state in states.items() if state["unsent"]}
                sent = self._send({url: "\n\n".join(state["unsent"]) for url, state in due.items()}, bool(problems))
                for url in sent:
                    self._save(url, due[url] | {"unsent": []})
        except OSError as error:
            return [f"No alert was sent, because {self._folder} cannot be written: {error.strerror}."]
        return [
            f"The alert to URL {number} ({url.partition(':')[0]}) could not be delivered. The next run tries again."
            for number, url in enumerate(self._urls, 1)
            if url in due and url not in sent
        ]

    def _updated(self, url: str, problems: Sequence[Problem], is_whole: bool) -> dict[str, Any]:
        """What is to be said is saved before it is sent, so that neither a kill nor an outage loses it."""
        try:
            before = json.loads(self._file(url).read_bytes())
        except (FileNotFoundError, ValueError):
            before = {"told": [], "unsent": []}
        told, keys = set(before["told"]), {key for problem in problems for key in problem.keys}
        new = [problem for problem in problems if not told.issuperset(problem.keys)]
        messages = [self._message(new, len(problems) - len(new))] if new else [ALL_WELL] if told and not keys else []
        state = {"told": sorted(keys if is_whole else keys | told), "unsent": [*before["unsent"], *messages]}
        state["unsent"] = state["unsent"][-MAX_UNSENT:]
        if state != before:
            self._save(url, state)
        return state

    def _message(self, new: Sequence[Problem], old: int) -> str:
        texts = (" ".join(problem.text.split()) for problem in new[:MAX_LISTED])
        lines = [f"- {_as_text(text[:MAX_CHARACTERS])}{'...' * (len(text) > MAX_CHARACTERS)}" for text in texts]
        if len(new) > MAX_LISTED:
            lines.append(f"And {len(new) - MAX_LISTED:,} more that are new. The view `gates` has them all.")
        if old:
            lines.append(counted(old, "earlier {failure still stands|failures still stand}."))
        if models := list(dict.fromkeys(problem.model for problem in new[:MAX_LISTED] if problem.model)):
            lines += ["", f"If that is expected, run this in {_as_text(str(self._project.parent))}:"]
            lines += [_as_text(accept_command(model, self._store_flag)) for model in models]
        return "\n".join(lines)

    def _send(self, bodies: dict[str, str], has_problems: bool) -> list[str]:
        """Side by side, in threads that are left behind if a service hangs. Return the URLs that took theirs."""
        name = _as_text(f"{self._project.parent.name} on {platform.node()}")
        title, sent = f"lossbook: {name} {'needs attention' if has_problems else 'is well'}", list[str]()

        def send(url: str) -> None:
            with _unlogged(), contextlib.suppress(Exception):  # an alert never costs a result
                if _service(url).notify(bodies[url], title, "failure" if has_problems else "success", "text"):
                    sent.append(url)

        threads = [threading.Thread(target=send, args=(url,), name="lossbook-alert", daemon=True) for url in bodies]
        deadline = time.monotonic() + self._patience
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        return sent[:]

    def _alone(self) -> contextlib.AbstractContextManager[object]:
        return hold(self._folder / "lock") or contextlib.nullcontext()

    def _file(self, url: str) -> Path:
        return self._folder / f"{digest_of(url)[:8]}.json"

    def _save(self, url: str, state: dict[str, Any]) -> None:
        with replacing(self._file(url)) as temporary:
            temporary.write_text(json.dumps(state))


def _as_text(text: str) -> str:
    return MARKUP.sub("\\1\u200b", visible(text))


def _service(url: str) -> Any:
    """None if Apprise cannot use the URL."""
    import apprise

    service = apprise.Apprise()
    return service if service.add(url) else None


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Apprise quotes URLs in its log. What the caller's own threads log there is let through."""
    logger, thread = logging.getLogger("apprise"), threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_anothers)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)
