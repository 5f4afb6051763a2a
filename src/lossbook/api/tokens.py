"""`tokenize` and `decode`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from lossbook.api.calls import InMemory, outcome_of, typed
from lossbook.api.display import Displayed
from lossbook.flows.options.groups import Data, DecodeOptions, Spec, TokenizeOptions, Tokenizer
from lossbook.flows.pipelines.decode import decode_pipeline
from lossbook.flows.pipelines.tokenize import tokenize_pipeline


@dataclass(frozen=True, kw_only=True)
class TokenFile(Displayed):
    """A file that `tokenize` wrote. It is a path too, so the torch datasets take it as it is."""

    path: Path
    digest: str
    rows: int
    tokens: int
    token_dtype: str | None  # of a .bin
    dropped: dict[str, int]
    cached: bool
    warnings: list[str] = field(default_factory=list, hash=False)
    columns: dict[str, list[str]] | None = field(default=None, hash=False)

    def __fspath__(self) -> str:
        return str(self.path)


def tokenize(
    data: Data, tokenizer: Tokenizer, out: Spec, *, dataset: str | None = None, **options: Unpack[TokenizeOptions]
) -> TokenFile:
    """Write a source as a token file. The options are those of `lossbook tokenize`, with underscores."""
    with InMemory() as objects:
        source = objects.data(data, dataset)
        outcome = outcome_of(tokenize_pipeline, source, objects.tokenizer(tokenizer), out, **options)
    return typed(TokenFile, outcome.results[0], path=Path(out).expanduser().absolute())


def decode(file: Data, tokenizer: Tokenizer, out: Spec, **options: Unpack[DecodeOptions]) -> Path:
    """Write a token file's text to `out`, and return that path."""
    with InMemory() as objects:
        outcome_of(decode_pipeline, objects.data(file), objects.tokenizer(tokenizer), out, **options)
    return Path(out).expanduser().absolute()
