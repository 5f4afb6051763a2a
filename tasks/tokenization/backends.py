"""Rust tokenizers from JSON, and copies of them, with every Unigram score exact.

The library's own JSON reader may move a score's last digit, and Unigram breaks ties by sums of scores.
"""

import json

from tokenizers import Tokenizer, models


def read_backend(text: str) -> Tokenizer:
    backend = Tokenizer.from_str(text)
    if isinstance(backend.model, models.Unigram):
        saved = json.loads(text)["model"]
        scored = [(token, score) for token, score in saved["vocab"]]
        backend.model = models.Unigram(scored, saved.get("unk_id"), saved.get("byte_fallback", False))
    return backend


def copy_backend(backend: Tokenizer) -> Tokenizer:
    return read_backend(backend.to_str())
