"""What `AutoTokenizer` made of some files, in a form that loads without transformers or torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer

from lossbook.store.keys import digest_of
from lossbook.store.memo import recall, remember
from lossbook.store.steps import library_version
from lossbook.tasks.tokenization.backends import read_backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VERSION = 2  # Raise it when the fields change, or what `load_tokenizer` makes of the same files.
PROBE = " It's a test  of 12345 cuts, in the\n\n\tcafe\u0301 of 東京，and so on. Да x = f(y) ;\r\nThe END of it \n"
# A class that has its own version of one of these may do more than its Rust side does.
_METHODS = (
    *("__call__", "_encode_plus", "_convert_encoding", "set_truncation_and_padding", "_switch_to_input_mode"),
    *("decode", "_decode", "__len__", "get_vocab", "added_tokens_decoder"),
)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Its fields are JSON data. It stands in for transformers' tokenizer, as far as `Encoder` uses one."""

    class_name: str
    backend_json: str
    bos_token_id: int | None
    eos_token_id: int | None
    split_special_tokens: bool
    load_notes: Sequence[str]

    @cached_property
    def backend_tokenizer(self) -> Tokenizer:
        backend = read_backend(self.backend_json)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.split_special_tokens
        return backend

    def without_json(self) -> Snapshot:
        """For use, not for saving. The JSON of a large vocabulary takes 60 MB."""
        lean = replace(self, backend_json="")
        vars(lean)["backend_tokenizer"] = self.backend_tokenizer
        return lean

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __call__(self, text: str, *, add_special_tokens: bool = True, verbose: bool = False) -> dict[str, list[int]]:
        return {"input_ids": self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids}

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def decode(self, ids: list[int], **_: Any) -> str:
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens=False))


def snapshot_of(tokenizer: PreTrainedTokenizerBase) -> Snapshot | None:
    """None unless it is one of transformers' own classes, and its Rust side does all the work."""
    import transformers

    kind, base = type(tokenizer), transformers.TokenizersBackend
    if not (issubclass(kind, base) and getattr(transformers, kind.__name__, None) is kind):
        return None
    if any(getattr(kind, name, None) is not getattr(base, name, None) for name in _METHODS):
        return None
    try:
        snapshot = Snapshot(
            class_name=kind.__name__,
            backend_json=tokenizer.backend_tokenizer.to_str(),
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            split_special_tokens=bool(tokenizer.split_special_tokens),
            load_notes=getattr(tokenizer, "load_notes", []),
        )
        same = len(snapshot) == len(tokenizer) and all(
            snapshot(PROBE, add_special_tokens=added)["input_ids"]
            == tokenizer(PROBE, add_special_tokens=added, verbose=False)["input_ids"]
            for added in (False, True)
        )
    except Exception:  # A stage written in Python cannot be saved, and the Rust library raises bare Exception.
        return None
    return snapshot if same else None


def remember_snapshot(digest: str, snapshot: Snapshot) -> None:
    """Keep it in the memo, for the tokenizer files with that digest."""
    fields = asdict(snapshot)
    remember(_subject(digest), {"fields": fields, "digest": digest_of(fields)})


def recall_snapshot(digest: str) -> Snapshot | None:
    """A damaged one may still load, and give other ids, so it counts as missing."""
    kept = recall(_subject(digest))
    if not isinstance(kept, dict) or digest_of(kept.get("fields")) != kept.get("digest"):
        return None
    return Snapshot(**kept["fields"])


def _subject(digest: str) -> list[object]:
    return ["tokenizer", VERSION, digest, *map(library_version, ("transformers", "tokenizers"))]
