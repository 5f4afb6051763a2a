"""Which column holds the text, and finding a column by a name in any letter case or with dots."""

import difflib
import functools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.sources.options import MAX_NESTING

# Numbers, dates and times, which a CSV file has only as text; and lists of numbers.
NUMBER = re.compile(r"[-+($€£]*[.,]?\d[\d.,:/+%-]*(?:[eE][-+]?\d+| [\d:.+-]+|T[\d:.+Z-]+)?\)?")
NOT_PROSE = re.compile(r"[\d\s.,:/+%\[\]-]*|[\d-]{10}T[\d:.+Z-]+")
WORDS = re.compile(r"\S\s+\S|[^\x00-\x7f]")  # some scripts have no spaces
CONVERSATIONS = {"messages", "conversations", "conversation"}
# Trainers make one example of several of these, so none of them is the row's text.
TRAINER_COLUMNS = CONVERSATIONS | {
    *("instruction", "input", "output", "prompt", "completion", "completions", "response"),
    *("chosen", "rejected", "system", "history", "question", "answer"),
}
TEXT_NAME = re.compile(
    r"(\w+[_-])?(text|content|body|document|doc|sentence|paragraph|passage|article|abstract|summary|story|review"
    r"|comment|message|tweet|post|description|caption|code|line|word|headline|lyric|utterance|essay|transcript"
    r"|feedback|quote|joke|poem|phrase|snippet|query|note|raw|txt|texte|texto|tekst|текст|文本|テキスト)s?_?\d*"
)
LABEL_NAME = re.compile(
    r"(\w+[_-])?(id|uid|uuid|idx|index|key|url|path|file|filename|hash|label|category|class|type|split|lang|language"
    r"|sentiment|tag|mask|sha)s?"
)
METADATA = ("meta", "metadata")

Trail = tuple[str | int, ...]


class ConversationsError(InputError):
    """Its one argument is the cause. Calibration has another remedy."""

    def __str__(self) -> str:
        return f"{self.args[0]} Use --protocol responses, or name one text column with --field."


def find_field(values: Any, name: str) -> tuple[Trail, Any] | None:
    """The keys that lead to `name`, and its value; None if there is no such column. A number indexes a list."""
    if isinstance(values, dict) and name in values:
        return (name,), values[name]
    # A column may have dots in its own name, so the longest first part is tried first.
    for cut in [len(name), *reversed([dot.start() for dot in re.finditer(r"\.", name)])]:
        key = _key(values, name[:cut])
        if key is None:
            continue
        if cut == len(name) or values[key] is None:
            return (key,), values[key]
        if inner := find_field(values[key], name[cut + 1 :]):
            return (key, *inner[0]), inner[1]
    return None


def choose_field(sample: Sequence[dict[str, Any]], field: str | None, label: str) -> str:
    """`field` if it was given; else `text` in any letter case; else the only column of the sample that holds text."""
    wanted = field or "text"
    if any(find_field(values, wanted) for values in sample):
        return wanted
    columns = list(dict.fromkeys(name for values in sample for name in values))
    listed = listing(columns)
    if len(alike := [name for name in columns if folded(name) == folded(wanted)]) > 1:
        raise InputError(f"{label} has the columns {' and '.join(map(repr, alike))}. Choose one with --field.")
    texts: dict[str, list[Any]] = {}
    for values in sample:
        for name, text in strings_in(values):
            texts.setdefault(name, []).append(text)
    if field:
        nested = [name for name in texts if folded(name).endswith(f".{folded(field)}")]
        near = nested or difflib.get_close_matches(field, [*columns, *texts], n=1)
        remedy = f"Did you mean --field {shlex.quote(near[0])}?" if near else "Choose one with --field."
        raise InputError(f"{label} has no column {field!r}; its columns are {listed}. {remedy}")
    if trainer_columns(columns):
        raise ConversationsError(f"{label} holds conversations, or prompts and responses (its columns are {listed}).")
    found = [name for name in texts if any(_is_text(name, text, nested=name not in columns) for text in texts[name])]
    if len(found) == 1 and found[0] in columns and (_is_text_name(found[0]) or any(map(_has_words, texts[found[0]]))):
        return found[0]
    if len(columns) == 1 and list(texts) == columns and not _is_label(columns[0]):
        return columns[0]
    if len(found) > 1:
        problem = f"more than one text column: {listing(found)}"
    else:
        problem = f"no clear text column among {listed}"
    example = max(found or texts or ["doc.body"], key=lambda name: sum(map(len, texts.get(name, ()))))
    raise InputError(f"{label} has {problem}. Choose one with --field, as in --field {shlex.quote(example[:200])}.")


def rival_of(values: dict[str, Any], field: str) -> str | None:
    """Another column with words in it. It would have stopped `field` from being chosen, had it been in the sample."""
    for name, text in strings_in({name: value for name, value in values.items() if name != field}):
        if folded(name) == "text" or (_has_words(text) and _is_text(name, text, nested=name not in values)):
            return name
    return None


def trainer_columns(columns: Iterable[str]) -> list[str]:
    """Those that make an SFT example or a preference pair, if there are enough of them for one."""
    found = [name for name in columns if folded(name) in TRAINER_COLUMNS]
    return found if len(found) > 1 or any(folded(name) in CONVERSATIONS for name in found) else []


def strings_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, str | bytes]]:
    """Each string in a row, with the name that --field would take. A list is shown by its first item with any."""
    if isinstance(value, str | bytes):
        yield name, value
    elif isinstance(value, dict) and depth <= MAX_NESTING:
        for key, item in value.items():
            yield from strings_in(item, f"{name}.{key}" if depth else key, depth + 1)
    elif isinstance(value, list) and depth <= MAX_NESTING:
        items = (list(strings_in(item, f"{name}.{place}", depth + 1)) for place, item in enumerate(value[:10]))
        yield from next(filter(None, items), ())


def is_usual_name(name: str) -> bool:
    """Whether datasets often have a column of this name."""
    name = folded(name)
    return name in TRAINER_COLUMNS or name == "title" or bool(TEXT_NAME.fullmatch(name) or LABEL_NAME.fullmatch(name))


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.strip()))


def listing(columns: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in columns[:30]) or "none"


def folded(name: str) -> str:
    return name.strip().casefold()


def without(values: Any, trail: Trail) -> Any:
    """A copy of `values` that lacks what the trail leads to."""
    key, rest = trail[0], trail[1:]
    copy = values.copy()
    if rest:
        copy[key] = without(values[key], rest)
    else:
        del copy[key]
    return copy


def _is_not_prose(text: str | bytes) -> bool:
    return isinstance(text, str) and bool(NOT_PROSE.fullmatch(text))


def _has_words(text: str | bytes) -> bool:
    return isinstance(text, bytes) or (bool(WORDS.search(text)) and not _is_not_prose(text))


def _own_name(name: str) -> str:
    """The last part of a dotted name that is not a place in a list."""
    return next((part for part in reversed(folded(name).split(".")) if not part.isdigit()), name)


@functools.lru_cache(maxsize=1024)
def _is_label(name: str) -> bool:
    """Ids, labels, URLs and metadata are strings too."""
    if "." in name and folded(name.partition(".")[0]) in METADATA:
        return _own_name(name) not in ("text", "body", "content")
    return bool(LABEL_NAME.fullmatch(_own_name(name)))


def _is_text(name: str, text: str | bytes, *, nested: bool) -> bool:
    """Numbers and dates are not text, nor are ids and labels without a space. In a nested column, only words are."""
    if nested:
        return not _is_label(name) and (_has_words(text) or _is_text_name(name))
    return _has_words(text) or not (_is_label(name) or _is_not_prose(text))


@functools.lru_cache(maxsize=1024)
def _is_text_name(name: str) -> bool:
    return _own_name(name) in TRAINER_COLUMNS or bool(TEXT_NAME.fullmatch(_own_name(name)))


def _key(values: Any, name: str) -> str | int | None:
    if isinstance(values, list):
        return int(name) if re.fullmatch(r"[0-9]{1,9}", name) and int(name) < len(values) else None
    if not isinstance(values, dict):
        return None
    alike = [name] if name in values else [key for key in values if folded(key) == folded(name)]
    return alike[0] if len(alike) == 1 else None
