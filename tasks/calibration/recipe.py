"""Recipes and their parts. Each field is a key of the TOML file; docs/recipes.md says what they mean."""

from dataclasses import dataclass
from typing import Any

from lossbook.store.keys import added

DATA = "{data}"  # in a part's source, stands for --data
MAX_TOKENS = 1 << 30  # in a set; real ones have a few million


@dataclass(frozen=True, kw_only=True)
class Part:
    name: str
    source: str = DATA
    transform: str | None = added(None)
    arguments: dict[str, Any] | None = added(None)  # noqa: RUF009 (it is a field)
    packer: str = "blocks"
    rows: int | None = None
    weight: float | None = None
    seed: int | None = None
    per_document: bool = False

    field: str | None = None
    columns: tuple[str, ...] | None = None  # empty for all
    chat: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    no_header: bool = False
    header_line: int | None = None
    quoting: str | None = None
    raw: bool = False
    skip_bad: bool = False

    split: str | None = None
    keep_separator: bool = False
    drop_lines: int | None = None
    strip: bool = False
    limit: int | None = None
    shuffle: bool = False
    join: str | None = None

    plain_specials: bool = False
    default_specials: bool = False
    bos: bool = False
    eos: bool = False
    skip_empty: bool = False
    max_tokens: int | None = None
    samples: int | None = None

    @property
    def judges_documents(self) -> bool:
        """Whether it needs each document's own tokens, rather than one stream."""
        return self.packer == "aligned" or self.per_document or self.skip_empty or self.max_tokens is not None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    parts: tuple[Part, ...]
    description: str = ""
    data: str | None = None
    length: int = 2048
    rows: int | None = None
    samples: int | None = None
    seed: int = 0
