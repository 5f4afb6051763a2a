"""Tokenizing SFT examples, and telling the user what the chat template did not take."""

import itertools
from collections import Counter
from collections.abc import Sequence

from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.formatting import counted
from lossbook.store.records import Record
from lossbook.store.steps import Call
from lossbook.tasks.steps.tokens import BadExampleError


def example_tokens(run: Run, name: str, call: Call, earlier: int = 0) -> list[Record]:
    """`call` tokenizes chunks of the source `name`, which come after `earlier` examples."""
    try:
        return run.steps(call)
    except BadExampleError as error:
        message, digest, index = error.args
        before = itertools.takewhile(lambda chunk: chunk.digest != digest, call.arguments["chunks"])
        number = earlier + sum(chunk.count for chunk in before) + index + 1
        remedy = "" if call.arguments.get("reward_model") else " --skip-bad skips such rows."
        raise InputError(f"{name}, example {number:,}: {message}{remedy}") from None


def template_notes(name: str, chunks: Sequence[Stored], records: Sequence[Record]) -> list[str]:
    """`records` are those of the tokenized `chunks`."""
    omissions = sum((Counter(record.facts["omissions"]) for record in records), Counter[str]())
    notes = [f"{name}: in {_conversations(count)} the chat template {what}." for what, count in omissions.items()]
    for at, record in enumerate(records):
        if record.facts["skipped"]:
            index, cause = record.facts["first_skipped"]
            number = sum(chunk.count for chunk in chunks[:at]) + index + 1
            total = sum(one.facts["skipped"] for one in records)
            return [*notes, f"{name}: skipped {_conversations(total)}. The first is example {number:,}: {cause}"]
    return notes


def _conversations(count: int) -> str:
    return counted(count, "{conversation|conversations}")
