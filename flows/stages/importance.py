"""From a calibration set to its parts, and to llama.cpp's importance matrix, which is measured part by part."""

from lossbook.catalog.lookups import vocabulary_table
from lossbook.flows.runtime.runner import Runner
from lossbook.flows.stages.tokens import vocabulary_of
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.llama_cpp import MIN_LENGTH, TOKENIZE
from lossbook.tasks.quantizers.tool import Tool
from lossbook.tasks.steps.comparisons import match_vocabularies
from lossbook.tasks.steps.quantization import measure_importance, merge_importance
from lossbook.tasks.steps.sets import decode_parts, split_set

# Rows are cut and joined without regard to words, which changes a few tokens at each join and is no news.
CHANGED_AT_A_JOIN, CHANGED_SHARE = 3, 0.005


def checked_parts(runner: Runner, base: ModelFiles, calibration: Stored, name: str) -> Record:
    """The record whose pieces are the set's parts, if the base can read them."""
    if base.tokenizer is None:
        raise InputError(
            f"{base.name} has no tokenizer files, so the set {name} cannot be checked against it. Add them."
        )
    ours = vocabulary_of(runner, base.tokenizer)
    parts = runner(split_set(calibration=calibration))
    if parts.pending:
        return parts
    if base.context and parts.facts["length"] > base.context:
        raise InputError(
            f"The rows of {name} have {parts.facts['length']} tokens, and {base.name} reads {base.context}. "
            "Build the set with a shorter --length."
        )
    if (digest := parts.facts["vocabulary"]) != ours.digest:  # as for a GGUF file and the model that it came from
        in_this_run = (one for one in list(runner.records.values()) if one.step == "vocabulary")
        theirs = next((one.output for one in in_this_run if one.facts["digest"] == digest), None)
        theirs = theirs or vocabulary_table(runner.cache.store, digest)
        call = theirs and match_vocabularies(reference=theirs, other=ours.table, padded=True)
        store = runner.cache.store
        is_known = theirs and (store.has(theirs) or store.let_go(theirs.file) == "remote")
        if not (call and (runner.has(call) or is_known)) or runner(call).facts["differing"]:
            raise InputError(
                f"The set {name} was tokenized with another vocabulary than that of {base.name}. "
                f"Build it with --tokenizer {base.name}."
            )
    return parts


def importance_of(
    runner: Runner, parts: Record | None, base: ModelFiles, gguf: ModelFiles, tool: Tool, head: bool, how: ToolRun
) -> tuple[Stored | None, list[str]]:
    """The matrix, and the warnings about it. `gguf` is the base as the tool reads it."""
    if parts is None:
        return None, []
    assert base.tokenizer
    if (length := parts.facts["length"] or MIN_LENGTH) < MIN_LENGTH:
        raise InputError(
            f"llama-imatrix cannot measure rows of {length} tokens. Give the set a --length of {MIN_LENGTH} or more."
        )
    texts = [one.output for one in runner.each(decode_parts(parts=parts.pieces, tokenizer=base.tokenizer))]
    measured = runner.each(
        measure_importance(texts=texts, parts=parts.pieces, base=gguf, tool=tool, head=head, how=how)
    )
    whole = measured[0]
    if len(measured) > 1 or parts.pending:
        whole = runner(merge_importance(parts=[one.output for one in measured], base=gguf, tool=tool, how=how))
    if whole.pending:
        return whole.output, []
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
