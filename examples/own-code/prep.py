"""The project's preprocessing. Edit it, and `lossbook run --dry-run` says what is due."""

import re
from pathlib import Path

import lossbook

TAG = re.compile(r"<[^>]+>")


@lossbook.transform
def clean(rows, boilerplate: Path, min_words=5):
    """Strip markup, and drop boilerplate, repeats and short texts."""
    seen = set(boilerplate.read_text().splitlines())
    for row in rows:
        text = " ".join(TAG.sub(" ", row["text"]).split())
        if text not in seen and len(text.split()) >= min_words:
            seen.add(text)
            yield row | {"text": text}
