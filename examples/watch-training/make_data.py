"""Writes train.jsonl and valid.jsonl from text that comes with Python: its manual and its source."""

import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

CHARACTERS = 800  # in a document
VALID = 12  # documents of each kind

modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
texts = {
    "manual": [topics[name] for name in ("compound", "specialnames", "types", "typesseq")],
    "code": [path.read_text("utf-8", "replace") for path in modules],
}

with Path("train.jsonl").open("w") as train, Path("valid.jsonl").open("w") as valid:
    for kind, wholes in texts.items():
        pieces = [text[at : at + CHARACTERS] for text in wholes for at in range(0, len(text) - CHARACTERS, CHARACTERS)]
        for index, piece in enumerate(random.Random(0).sample(pieces, 100)):
            print(json.dumps({"kind": kind, "text": piece}), file=valid if index < VALID else train)
