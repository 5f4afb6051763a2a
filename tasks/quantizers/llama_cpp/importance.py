"""From a calibration set to llama.cpp's importance matrix, which is measured part by part."""

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.llama_cpp.programs import MIN_LENGTH, TOKENIZE
from lossbook.tasks.quantizers.llama_cpp.steps import measure_importance, merge_importance
from lossbook.tasks.quantizers.setup import Steps
from lossbook.tasks.quantizers.tool import Tool
from lossbook.tasks.steps.sets import decode_parts

# Rows are cut and joined without regard to words, which changes a few tokens at each join and is no news.
CHANGED_AT_A_JOIN, CHANGED_SHARE = 3, 0.005


def importance_of(steps: Steps, parts: Record, gguf: ModelFiles, tool: Tool, head: bool) -> tuple[Stored, list[str]]:
    """The matrix, and the warnings about it. `gguf` is the base as the tool reads it."""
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
    if unseen := whole.facts["unseen"]:
        warnings.append(
            f"{unseen:,} of its {whole.facts['experts']:,} experts saw no token of the set, and were quantized without "
            "importance. Use more rows, or more varied ones."
        )
    return whole.output, list(dict.fromkeys(warnings))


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
