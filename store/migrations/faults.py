"""The faults of the releases that wrote formats 1 and 2, as far as records show them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lossbook.store.folder import Store
from lossbook.store.records import Record

# The first release's steps took these from the store. Format 2 checked their bytes, and its records say so.
STORED_KINDS = {
    *("text", "documents", "stream", "tokens", "vocabulary", "calibration_part", "windows", "shard"),
    *("losses", "loss_sums", "score", "head", "states", "divergences"),
}
READS = ("read", "read_stream", "read_part", "first_row")
SMOLLM2_TOKENIZERS = {
    "4dd8be285376c65940cc80e32259563a50ca9ad6d4e0e2918d719e6a82fbd12b",
    "3e69209789e04ca001f6be217f36c888b8ad063b2a2b957cd65f57601953bd47",
}
TURN_MASK = re.compile(
    r'"(?:loss_mask|trainable)": ?"?(?:0|false|False)\b'
    r'|"(?!masked"|loss_mask")(?:loss_scale|\w*(?:mask|learn|ignor|supervis)\w*)": ?(?:0|1|true|false)\b'
)
WITH_ROUTERS = ("Gemma4", "HunYuanMoE", "Afmoe", "LongcatFlash", "Dbrx", "JetMoe", "Zaya")
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)  # files from a remote hold whatever they like


@dataclass(frozen=True)
class Fault:
    what: str | None  # follows "the lossbook that made it"; None where nothing shows that the result is wrong
    keeps_key: bool = False  # today's step has the same key, so the record must not serve hits


def warning_of(what: str) -> str:
    return f"This may be wrong: the lossbook that made it {what}. Run its command again to check it."


def is_unchecked(record: Record) -> bool:
    """Whether the first release made it from objects, whose bytes it did not check."""
    takes_objects = any(item.kind in STORED_KINDS for items in record.inputs.values() for item in items)
    return record.format is None and takes_objects and "inputs_checked" not in record.details


def lacks_kl_sums(record: Record) -> bool:
    return record.step == "summarize_comparison" and [piece.kind for piece in record.pieces] == ["token_kl"]


def is_suspect(record: Record) -> bool:
    """Whether it may be retired, going by nothing but the record, as for one in a remote."""
    return record.format is None and (
        is_unchecked(record)
        or lacks_kl_sums(record)
        or _is_not_causal(record)
        or _reads_turns(record)
        or _dropped_rows(record)
        or _converts_gemma(record)
    )


@dataclass(frozen=True)
class Evidence:
    """What a store knows beyond one record."""

    store: Store
    hub_sources: Collection[str]  # digests
    model_parameters: Mapping[str, int]  # by digest
    damaged: Collection[str]  # ids of unchecked records that took a damaged object

    def faults_of(self, record: Record) -> Iterator[Fault]:
        taken = record.taken
        if record.id in self.damaged:
            yield Fault("computed from a damaged file without checking it")
        if is_unchecked(record) or lacks_kl_sums(record):
            yield Fault(None, keeps_key=True)
        if _is_not_causal(record):
            yield Fault("ran in 16 bits on MPS, where torch before 2.13 lets a token see later ones", keeps_key=True)
        if _reads_turns(record):
            if not all(self.store.has(one) and not self.store.is_damaged(one.file) for one in record.pieces):
                yield Fault(None, keeps_key=True)
            elif any(map(TURN_MASK.search, self._texts(record))):
                yield Fault("ignored a mask on a turn of a conversation, such as loss_mask", keeps_key=True)
        if _dropped_rows(record) and not taken.isdisjoint(self.hub_sources):
            yield Fault("could take cells of a Hub dataset in CSV, such as NA, for missing", keeps_key=True)
        if record.step.startswith("tokenize") and taken & SMOLLM2_TOKENIZERS:
            yield Fault("did not split digits as SmolLM2's tokenizer.json says")
        if _converts_gemma(record):
            before = max(self.model_parameters.get(digest, 0) for digest in taken)
            if before > (record.facts["model"]["parameters"] or before):
                yield Fault("could drop an untied head in the conversion to GGUF", keeps_key=True)
        yield from map(Fault, _of_quantizer(record))

    def _texts(self, record: Record) -> Iterator[str]:
        import pyarrow.parquet as pq

        for piece in record.pieces:
            yield from pq.ParquetFile(self.store.root / piece.file).read(["text"])["text"].to_pylist()


class Lineage:
    """Carries each fault to all that was made from its record. What a valid record has made too is right."""

    def __init__(self, records: Iterable[Record], faults: Mapping[str, Collection[str]]) -> None:
        self._faults, self._found = faults, dict[str, frozenset[str]]()
        self._makers = defaultdict[str, list[Record]](list)
        for record in records if faults else ():
            for artifact in record.made:
                self._makers[artifact.digest].append(record)

    def of_record(self, record: Record) -> frozenset[str]:
        if record.id not in self._found:
            self._found[record.id] = own = frozenset(self._faults.get(record.id, ()))  # a step may give what it took
            self._found[record.id] = own.union(*map(self.of_digest, record.taken))
        return self._found[record.id]

    def of_digest(self, digest: str) -> frozenset[str]:
        return min(map(self.of_record, self._makers.get(digest, ())), key=len, default=frozenset())


def _is_not_causal(record: Record) -> bool:
    device, dtype, torch = (str(record.details.get(name)) for name in ("device", "dtype", "torch"))
    version = [int(number) for number in re.findall(r"\d{1,9}", torch)[:2]]
    return device.startswith("mps") and dtype in ("float16", "bfloat16") and version < [2, 13]


def _reads_turns(record: Record) -> bool:
    return record.step in READS and bool(record.parameters.get("exchanges"))


def _dropped_rows(record: Record) -> bool:
    return record.step in READS and bool(record.facts.get("null") or record.facts.get("bad"))


def _converts_gemma(record: Record) -> bool:
    return record.step == "convert_to_gguf" and _model_of(record).get("architecture") in ("gemma", "gemma2")


def _model_of(record: Record) -> dict[str, Any]:
    return model if isinstance(model := record.facts.get("model"), dict) else {}


def _of_quantizer(record: Record) -> Iterator[str]:
    if record.step == "quantize_gguf":
        for name in ("include-weights", "exclude-weights"):
            if isinstance(value := record.parameters["options"].get(name), str) and "," in value:
                yield f"passed the names in {name} as one, which matched no tensor"
    if record.step == "compress" and not record.parameters.get("leaves_more"):
        if any("a vision or audio tower" in note for note in _model_of(record).get("notes", ())):
            yield "quantized a vision or audio tower, or saved it with scales that were never set"
        if str(_model_of(record).get("architecture")).startswith(WITH_ROUTERS):
            yield "could quantize the routers of a mixture of experts"
