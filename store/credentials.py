"""Recognizing a secret in text. What users give is refused if it holds one, and what we store or show loses it."""

import os
import re
from collections.abc import Iterator, Mapping

HIDDEN = "***"
MIN_LENGTH = 12  # a shorter value, such as "postgres", is likely to be an ordinary word too

# A name as a flag, a key or a variable has it. In this field, most tokens are no secret.
_NOT_TOKENS = "bos eos eot pad unk sep cls mask per special start end stop first last max min".split()  # noqa: SIM905
_NAME = (
    r"[\w.-]*?(?:"
    + "".join(f"(?<!{word}[_-])" for word in _NOT_TOKENS)
    + r"token|secret|passw(?:or)?d|passphrase|credentials?|authorization|(?<![a-z])auth|auth[_-]string"
    r"|(?:api|access|secret|private|account|license|wandb)[_-]?key|connection[_-]string|lossbook_notify)"
)
# Not a switch, a count or a token such as <image>, nor something that a shell or a placeholder fills in later.
_VALUE = r"""(?!(?:true|false|none|\d{1,4}|<\S+>|\[\w+\])(?![^\s"'])|[-${*])(?P<secret>[^\s"']+)"""
_URL = r"(?<![\w+.-])[a-z][\w+.-]+:/+"  # `Path` makes one slash of two

SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
FORMS = [
    re.compile(rf"{_URL}(?P<secret>[^\s/:@]*:(?!\d+/)\S*)@", re.IGNORECASE),  # a login; its password may hold a slash
    re.compile(r"\bhttps?:/+(?P<secret>[^\s/:@]+)@", re.IGNORECASE),  # a token as the user's name
    re.compile(rf"{_URL}\S*?[?&](?:{_NAME}|key|[\w-]*sig|[\w-]*signature)=(?P<secret>[^\s\"']+)", re.IGNORECASE),
    re.compile(r"\b(?P<secret>(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,})\b"),
]
NAMED_FORMS = [
    re.compile(rf"(?<![\w/-])(?!--no[_-])--?{_NAME}[ =]+[\"']?{_VALUE}", re.IGNORECASE),
    re.compile(rf"(?<![\w./-]){_NAME}={_VALUE}", re.IGNORECASE),
    re.compile(rf"\bcurl .*?(?:-u|--user) +[\"']?[^\s:]+:{_VALUE}"),
    # With quotes, it takes a long value or a variable's name, since `token='the'` is a fair condition.
    re.compile(rf"(?<![\w./-]){_NAME}[\"']? *[:=] *[\"'](?=[^\s\"']{{{MIN_LENGTH}}}){_VALUE}", re.IGNORECASE),
    re.compile(rf"(?<![\w./-])(?=[A-Z\d]+_[A-Z\d_]+=)(?i:{_NAME})=[\"']{_VALUE}"),
    re.compile(rf"\b(?:authorization: *(?:bearer |basic |token )?+|api-key: *){_VALUE}", re.IGNORECASE),
]


def redacted(text: str, *, is_sql: bool = False) -> str:
    """The text without its secrets, and without the value of any secret variable of the environment.

    In SQL, `token` is a column, so no name is taken for a sign.
    """
    for name, value in os.environ.items():
        if len(value) >= MIN_LENGTH and value in text and value[0] != "/" and SECRET_NAME.fullmatch(name):
            text = text.replace(value, HIDDEN)
    for form in FORMS if is_sql else [*FORMS, *NAMED_FORMS]:
        text = form.sub(_without_secret, text)
    return text


def holds_secret(value: object, *, is_sql: bool = False) -> bool:
    """Of text, a path, or a collection of those."""
    return any(redacted(text, is_sql=is_sql) != text for text in _texts(value))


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
