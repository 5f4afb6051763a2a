"""Recognizing a secret in text. What users give is refused if it holds one, and what we store or show loses it."""

import os
import re
from collections.abc import Iterator, Mapping

HIDDEN = "***"
MIN_LENGTH = 12  # a shorter value, such as "postgres", is likely to be an ordinary word too

# A name as a flag, a key or a variable has it. In this field, most tokens are no secret.
_NOT_TOKENS = "bos eos eot pad unk sep cls mask per special start end stop first last max min".split()  # noqa: SIM905
_WORDS = (
    "".join(f"(?<!{word}[_-])" for word in _NOT_TOKENS)
    + r"token|secret|passw(?:or)?d|passphrase|credentials?|authorization|(?<![a-z])auth|auth[_-]string"
    r"|(?:api|access|secret|private|account|license|wandb)[_-]?key|connection[_-]string|lossbook_notify"
)
_NAME = rf"[\w.-]*?(?:{_WORDS})"
# Not a switch, a count or a token such as <image>, nor something that a shell or a placeholder fills in later.
_VALUE = r"""(?!(?:true|false|none|\d{1,4}|<\S+>|\[\w+\])(?![^\s"'])|[-${*])(?P<secret>[^\s"']+)"""
_URL = r"(?<![\w+.-])[a-z][\w+.-]+:/+"  # `Path` makes one slash of two

SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
FORMS = [
    rf"(?i){_URL}(?P<secret>[^\s/:@]*:(?!\d+/)\S*)@",  # a login; its password may hold a slash
    r"(?i)\bhttps?:/+(?P<secret>[^\s/:@]+)@",  # a token as the user's name
    rf"(?i){_URL}\S*?[?&](?:{_NAME}|key|[\w-]*sig|[\w-]*signature)=(?P<secret>[^\s\"']+)",
    r"\b(?P<secret>(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,})\b",
]
NAMED_FORMS = [
    rf"(?i)(?<![\w/-])(?!--no[_-])--?{_NAME}[ =]+[\"']?{_VALUE}",
    rf"(?i)(?<![\w./-]){_NAME}={_VALUE}",
    rf"\bcurl .*?(?:-u|--user) +[\"']?[^\s:]+:{_VALUE}",
    # With quotes, it takes a long value or a variable's name, since `token='the'` is a fair condition.
    rf"(?i)(?<![\w./-]){_NAME}[\"']? *[:=] *[\"'](?=[^\s\"']{{{MIN_LENGTH}}}){_VALUE}",
    rf"(?<![\w./-])(?=[A-Z\d]+_[A-Z\d_]+=)(?i:{_NAME})=[\"']{_VALUE}",
    rf"(?i)\b(?:authorization: *(?:bearer |basic |token )?+|api-key: *){_VALUE}",
]
# Every form has one of these. Most commands have none, and compiling the forms would take 3% of a cached run.
SIGN = re.compile(rf"(?i):/|hf_|gh._|curl |api-key|(?:{_WORDS})[ =:\"']")


def redacted(text: str, *, is_sql: bool = False) -> str:
    """The text without its secrets, and without the value of any secret variable of the environment.

    In SQL, `token` is a column, so no name is taken for a sign.
    """
    return _without(_secret_values(), text, is_sql)


def holds_secret(value: object, *, is_sql: bool = False) -> bool:
    """Of text, a path, or a collection of those."""
    known = _secret_values()
    return any(_without(known, text, is_sql) != text for text in _texts(value))


def _secret_values() -> list[str]:
    long = ((name, value) for name, value in os.environ.items() if len(value) >= MIN_LENGTH and value[0] != "/")
    return [value for name, value in long if SECRET_NAME.fullmatch(name)]


def _without(known: list[str], text: str, is_sql: bool) -> str:
    for value in known:
        text = text.replace(value, HIDDEN)
    if SIGN.search(text):
        for form in FORMS if is_sql else [*FORMS, *NAMED_FORMS]:
            text = re.sub(form, _without_secret, text)
    return text


def _without_secret(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return found.string[found.start() : start] + HIDDEN + found.string[end : found.end()]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield f"{key}={item}" if isinstance(item, str | int) else str(key)
            yield from _texts(item)
    elif isinstance(value, list | tuple):
        yield " ".join(item for item in value if isinstance(item, str))  # a flag and its value are two words
        for item in value:
            yield from _texts(item)
