"""The options of a part, grouped by the step that they key, so that changing one repeats no earlier step."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """From a source's rows to documents."""

    columns: tuple[str, ...] | None = None
    chat: bool = False
    split: str | None = None
    keep_separator: bool = False
    drop_lines: int | None = None
    strip: bool = False
    limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class Selection:
    """From tokenized documents to the stream that a packer sees."""

    joined: bool = False  # the documents were tokenized as one string, so special tokens go round the whole
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    templated: bool = False  # a chat template may have put those there already
    skip_empty: bool = False
    max_tokens: int | None = None
    samples: int | None = None
    order: tuple[int, int] | None = None  # how many documents were shuffled, and the seed
