"""From a calibration set to llama.cpp's importance matrix, which is measured part by part."""

from dataclasses import dataclass

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.llama_cpp.header import Labels
from lossbook.tasks.quantizers.llama_cpp.programs import MATRIX, MIN_LENGTH, TEXT, TOKENIZE
from lossbook.tasks.quantizers.llama_cpp.steps import (
    import_importance,
    label_importance,
    measure_importance,
    merge_importance,
)
from lossbook.tasks.quantizers.setup import Steps
from lossbook.tasks.quantizers.tool import Tool
from lossbook.tasks.steps.sets import decode_parts

# Rows are cut and joined without regard to words, which changes a few tokens at each join and is no news.
CHANGED_AT_A_JOIN, CHANGED_SHARE = 3, 0.005


@dataclass(frozen=True, kw_only=True)
class Importance:
    matrix: Stored
    dataset: str
    chunks: int
    length: int | None = None  # of a chunk, if we measured it
    is_told_truly: bool = False  # by llama-quantize. A merge loses the counts, and another's may name a path.
    warnings: list[str]

    @property
    def labels(self) -> Labels:
        """For a file that was quantized with it."""
        told: Labels = {"file": MATRIX, "dataset": self.dataset, "chunks_count": self.chunks}
        return {f"quantize.imatrix.{key}": value for key, value in told.items()}

    def for_others(self, steps: Steps) -> Stored:
        if self.is_told_truly or self.length is None:
            return self.matrix
        labels = {"imatrix.datasets": [TEXT], "imatrix.chunk_count": self.chunks, "imatrix.chunk_size": self.length}
        return steps.one(label_importance(importance=self.matrix, labels=labels)).output


def imported(steps: Steps, file: Outside, gguf: ModelFiles) -> Importance:
    record = steps.one(import_importance(file=file, base=gguf))
    dataset, chunks = record.facts["dataset"], record.facts["chunks"]
    return Importance(matrix=record.output, dataset=dataset, chunks=chunks, warnings=_unseen(record))


def importance_of(steps: Steps, parts: Record, gguf: ModelFiles, tool: Tool, head: bool) -> Importance:
    """`gguf` is the base as the tool reads it."""
    base, how = steps.base, steps.how
    assert base.tokenizer
    if (length := parts.facts["length"]) < MIN_LENGTH:
        raise InputError(
            f"llama-imatrix cannot measure rows of {length} tokens. Give the set a --length of {MIN_LENGTH} or more."
        )
    texts = [one.output for one in steps.each(decode_parts(parts=parts.pieces, tokenizer=base.tokenizer))]
    measured = steps.each(measure_importance(texts=texts, parts=parts.pieces, base=gguf, tool=tool, head=head, how=how))
    whole = measured[0]
    if len(measured) > 1:
        whole = steps.one(merge_importance(parts=[one.output for one in measured], base=gguf, tool=tool, how=how))
    warnings = [text for name, one in zip(parts.facts["names"], measured, strict=True) if (text := _changed(name, one))]
    return Importance(
        matrix=whole.output,
        dataset=TEXT,
        chunks=sum(one.facts["rows"] for one in measured),
        length=length,
        is_told_truly=len(measured) == 1,
        warnings=list(dict.fromkeys([*warnings, *_unseen(whole)])),
    )


def _unseen(matrix: Record) -> list[str]:
    text = (
        "{unseen:,} of its {experts:,} experts saw no token of the set, and were quantized without importance. "
        "Use more rows, or more varied ones."
    )
    return [text.format_map(matrix.facts)] if matrix.facts["unseen"] else []


def _changed(part: str, measured: Record) -> str | None:
    if "tokens_back" not in measured.facts:
        return f"without {TOKENIZE} beside the other programs, it was not checked how llama.cpp tokenizes the set."
    rows, tokens, back = (measured.facts[name] for name in ("rows", "tokens", "tokens_back"))
    if tokens - back <= CHANGED_AT_A_JOIN * rows + CHANGED_SHARE * tokens:
        return None
    return (
        f"llama.cpp takes text, and tokenizes the part {part} differently: "
        f"it measured {back * 1000 // tokens / 10:g}% of the part's {tokens:,} tokens, and others in place of the rest."
    )
