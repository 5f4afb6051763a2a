"""A tokenizer's files, and a digest of all that `AutoTokenizer` makes of them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.tasks.models.architectures import is_built_in
from lossbook.tasks.models.gguf_header import GgufHeader, read_header
from lossbook.tasks.models.own_code import code_files, needs_trust
from lossbook.tasks.models.places import TEMPLATES, Place
from lossbook.tasks.models.rebuilt_tokenizers import GENERIC_CLASSES, differs_from_class
from lossbook.tasks.tokenization.gguf_tokenizer import corrections, unknown_split, unlike_llama_cpp

VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tekken\.json|[\w-]*vocab[\w-]*\.(json|txt|bpe)|[^/]+\.(model(\.v\w+)?|tiktoken|spm)"
)
SETTINGS = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|emoji|normalizer)\.json|(merges|dict)\.txt|bpe\.codes"
    rf"|chat_template\.(jinja|json)|{TEMPLATES}/[^/]+\.jinja"
)


@dataclass(frozen=True, kw_only=True)
class TokenizerFiles(Outside):
    kind: str = "tokenizer"
    name: str
    folder: Path
    gguf_file: str | None = None
    trust_remote_code: bool = False
    unpadded: int | None = None  # the ids in use, where a GGUF file pads its vocabulary with [PADn]
    files_digest: str | None = None  # where `digest` also says how they are read, which is nothing to another tool
    unknown_split: str | None = None  # why a GGUF file gives a vocabulary, but cannot tokenize
    unlike_llama_cpp: str | None = None
    notes: tuple[str, ...] = ()

    def require_split(self) -> None:
        if self.unknown_split:
            raise InputError(
                f"{self.name} cannot tokenize text, because {self.unknown_split}. "
                "Pass the model that it was made from as --tokenizer."
            )

    def require_llama_cpps_ids(self, *, bos: bool) -> None:
        if self.unlike_llama_cpp == "split":
            raise InputError(
                f"{self.name} names no pre-tokenizer, so llama.cpp splits text otherwise than its model does. Convert "
                "it again, or set tokenizer.ggml.pre in it ('default' is what llama.cpp assumes)."
            )
        if self.unlike_llama_cpp == "bos" and not bos:
            raise InputError(f"llama.cpp starts a text of {self.name} with BOS, and its tokenizer does not. Add --bos.")


def find_tokenizer(place: Place, *, trust_remote_code: bool) -> TokenizerFiles | None:
    file = place.gguf_file
    header = read_header(place.path(file), place.digest(file), place.name) if file else None
    content = _in_gguf(place, header) if header else _in_folder(place, trust_remote_code)
    if content is None:
        return None
    differs = not header and differs_from_class(place, *map(place.settings, ("config.json", "tokenizer_config.json")))
    return TokenizerFiles(
        digest=digest_of(content | {"pipeline": "as saved"} if differs else content),
        files_digest=digest_of(content) if differs else None,
        name=place.name,
        folder=place.folder,
        gguf_file=place.gguf_file,
        trust_remote_code=trust_remote_code and not place.gguf_file,
        unpadded=header.unpadded if header else None,
        unknown_split=unknown_split(header.tokenizer_settings, header.vocabulary_size) if header else None,
        unlike_llama_cpp=unlike_llama_cpp(header.tokenizer_settings) if header else None,
        notes=place.notes,
    )


def _in_folder(place: Place, trust_remote_code: bool) -> dict[str, object] | None:
    config, settings = place.settings("config.json"), place.settings("tokenizer_config.json")
    auto_map = settings.get("auto_map")
    references = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    vocabulary = [file for file in place.files if VOCABULARY.fullmatch(file)]
    # Byte-level tokenizers have a class and no vocabulary.
    if not (vocabulary or references or settings.get("tokenizer_class") in ("ByT5Tokenizer", "PerceiverTokenizer")):
        return None
    files = vocabulary + [file for file in place.files if SETTINGS.fullmatch(file)]
    if trust_remote_code:
        if references:
            files += code_files(place, references if isinstance(references, list) else [references])
        if isinstance(config.get("auto_map"), dict):  # AutoTokenizer asks the config's class for the model type
            files += code_files(place, [config["auto_map"].get("AutoConfig")])
    elif references and not is_built_in(config) and settings.get("tokenizer_class") not in GENERIC_CLASSES:
        raise needs_trust(f"The tokenizer of {place.name}")
    if config:
        place.digest("config.json")  # only a part of it is keyed, but a change during the run must be noticed
    content: dict[str, object] = {
        "files": {file: place.digest(file) for file in sorted(files)},
        "class": [str(config.get(key)) for key in ("model_type", "tokenizer_class")],
    }
    # The rest that loading goes by. Each counts only when it can matter, so other digests stand.
    deciding = {
        "model_name": config.get("model_name"),
        "layer_types": config.get("model_type") == "mistral" and "layer_types" in config,  # makes it a ministral
        "tekken": "tekken.json" in files and "tokenizer.json" not in files,  # for which loading supplies BOS
        "transformers_version": "fix_mistral_regex" in settings and str(config.get("transformers_version")),
    }
    return content | {key: str(value) for key, value in deciding.items() if value}


def _in_gguf(place: Place, header: GgufHeader) -> dict[str, object] | None:
    if header.tokenizer_digest is None:
        return None
    # AutoTokenizer takes the class from a tokenizer_config.json that happens to lie beside the file.
    beside = replace(
        place, repo=None, files=frozenset(path.name for path in place.folder.glob("tokenizer_config.json"))
    )
    corrected = corrections(header.tokenizer_settings, header.architecture)
    corrected += ["refused"] if unknown_split(header.tokenizer_settings, header.vocabulary_size) else []
    return {
        "gguf": header.tokenizer_digest,
        "class": str(beside.settings("tokenizer_config.json").get("tokenizer_class")),
    } | ({"corrections": corrected} if corrected else {})
