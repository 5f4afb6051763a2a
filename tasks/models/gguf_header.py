"""What a GGUF file's header says. `gguf` needs numpy and is slow on a vocabulary, so the answer goes in the memo."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from blake3 import blake3

from lossbook.store.errors import InputError
from lossbook.store.memo import remembered
from lossbook.tasks.models.places import IncompleteCheckpointError, Place, gguf_parts
from lossbook.tasks.tokenization.gguf_tokenizer import literal_tokens

PADDING_TOKEN = re.compile(r"\[PAD\d+\]")


@dataclass(frozen=True, kw_only=True)
class GgufHeader:
    architecture: str
    causal: bool
    context: int | None
    parts: int
    parameters: int
    weight_type: str  # such as "Q4_K_M"
    bits_per_weight: float | None  # as llama.cpp reports it: of the tensors alone
    settings: dict[str, Any]
    tensors: list[str]
    tokenizer_settings: dict[str, Any]
    vocabulary_size: int
    unpadded: int | None  # the number of ids before a last run of the converter's [PADn], if there are any [PADn]
    tokenizer_digest: str | None  # of the tokenizer's entries alone, which all quantizations of a model share


def read_header(path: Path, digest: str, name: str) -> GgufHeader:
    return GgufHeader(**remembered(["gguf header", 5, digest], lambda: asdict(_read(path, name))))


def read_parts(place: Place, file: str) -> tuple[GgufHeader, list[str], int]:
    """Of a file that may be split: the header as if it were joined, each part's digest, and their size."""
    files = gguf_parts(file)
    paths = [place.path(part) for part in files]
    digests = [place.digest(part) for part in files]
    names = [f"{part} of {place.name}" for part in files] if files[1:] else [place.name]
    headers = list(map(read_header, paths, digests, names))
    for number, (part, header) in enumerate(zip(files, headers, strict=True)):
        if (said := header.settings.get("split.no", 0), header.parts) != (number, len(files)):
            raise InputError(
                f"{part} is part {said + 1} of {header.parts}, which its name does not say. "
                f"Name the parts as in model-{said + 1:05}-of-{header.parts:05}.gguf."
            )
    whole, parameters = headers[0], sum(header.parameters for header in headers)
    if files[1:] and parameters:
        whole = replace(
            whole,
            parameters=parameters,
            tensors=[name for header in headers for name in header.tensors],
            bits_per_weight=sum((one.bits_per_weight or 0) * one.parameters for one in headers) / parameters,
            weight_type=next((one.weight_type for one in headers if one.weight_type != "unknown"), "unknown"),
        )
    return whole, digests, sum(path.stat().st_size for path in paths)


def _read(path: Path, name: str) -> GgufHeader:
    from gguf import LlamaFileType

    from lossbook.tasks.engines.gguf_reader import CutShortError, Reader

    with path.open("rb") as file:
        start = file.read(8)
    if len(start) == 8 and start not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
        raise InputError(f"{name} is not a GGUF file of version 2 or 3. Convert or download it again.")
    try:
        reader = Reader(path)
        values, tokenizer_settings = reader.settings(), reader.tokenizer_settings()
        tokens, types = (reader.fields.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
        texts = [tokens.parts[index].tobytes().decode(errors="replace") for index in tokens.data] if tokens else []
        tokenizer_settings["has_literal_tokens"] = bool(types and literal_tokens(texts, types.contents()))
    except CutShortError as error:
        raise IncompleteCheckpointError.of(name, str(error)) from None
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            raise InputError(f"{name} has a tensor type that is new ({error}). Run: pip install -U gguf") from None
        raise IncompleteCheckpointError.of(name, "its GGUF header is not whole") from None
    tokenizer = sorted(key for key in reader.fields if key.startswith("tokenizer.") or key == "general.architecture")
    entries = (part.tobytes() for key in tokenizer for part in reader.fields[key].parts)
    counts: Counter[str] = Counter()
    for tensor in reader.tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:  # embeddings and norms are kept wider
            counts[tensor.tensor_type.name] += tensor.n_elements
    file_types = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType if kind.name.startswith("MOSTLY")}
    commonest = max(counts, key=counts.__getitem__, default="unknown")
    architecture = str(values.get("general.architecture", "unknown"))
    context = values.get(f"{architecture}.context_length")
    elements = sum(tensor.n_elements for tensor in reader.tensors)
    return GgufHeader(
        architecture=architecture,
        causal=bool(values.get(f"{architecture}.attention.causal", not architecture.startswith(("t5", "clip")))),
        context=context if isinstance(context, int) else None,
        parts=int(values.get("split.count") or 1),
        parameters=sum(tensor.n_elements for tensor in reader.tensors if not tensor.name.startswith("rope_")),
        weight_type=file_types.get(values.get("general.file_type", 0), commonest),
        bits_per_weight=8 * sum(tensor.n_bytes for tensor in reader.tensors) / elements if elements else None,
        settings=values,
        tensors=[tensor.name for tensor in reader.tensors],
        tokenizer_settings=tokenizer_settings,
        vocabulary_size=len(texts),
        unpadded=_unpadded(texts),
        tokenizer_digest=blake3(b"".join(entries)).hexdigest() if "tokenizer.ggml.tokens" in tokenizer else None,
    )


def _unpadded(texts: list[str]) -> int | None:
    used = [index for index, text in enumerate(texts) if not PADDING_TOKEN.fullmatch(text)]
    return used[-1] + 1 if 0 < len(used) < len(texts) else None
