"""The errors that users see. Each message names the cause and the remedy, and is shown without a traceback."""

from collections.abc import Iterable, Mapping

from lossbook.store.credentials import holds_secret, redacted

SQL_OPTIONS = frozenset({"where", "metrics", "max", "min"})


class LossbookError(Exception):
    """The work failed. The command line ends with status 1."""

    def __init__(self, *args: object) -> None:
        # Messages quote users, libraries and tools, and go on to terminals, run files and Prefect's database.
        super().__init__(*(redacted(one) if isinstance(one, str) else one for one in args))


class InputError(LossbookError):
    """Wrong usage or bad input: trying again cannot help. The command line ends with status 2."""


class TransientError(LossbookError):
    """A transient error, such as a dropped connection. Flows retry it."""


def refuse_secrets(given: Mapping[str, object], file: str | None = None) -> None:
    """`given` has a user's arguments by name, or the keys of a `file`."""
    for name, value in given.items():
        if holds_secret([name, value], is_sql=not SQL_OPTIONS.isdisjoint(name.split("."))):
            raise InputError(
                f"{f'In {file}, ' if file else ''}{name} holds a password, key or token, which would be stored with "
                "the results. Put it in the environment, as in HF_TOKEN or AWS_SECRET_ACCESS_KEY: libraries and tools "
                "read it there."
            )


def suggestion(word: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not known."""
    import difflib

    known = list(known)
    near = difflib.get_close_matches(word[:200].lower(), known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
