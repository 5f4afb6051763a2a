"""Loading a tokenizer from files on disk."""

from __future__ import annotations

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossbook.store.errors import InputError
from lossbook.tasks.engines.transformers.gguf.architectures import ARCHITECTURES
from lossbook.tasks.tokenization.backends import read_backend
from lossbook.tasks.tokenization.gguf_tokenizer import correct

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MISTRAL_REGEX = (
    "transformers warns that its tokenizer.json may split text by the wrong pattern. "
    'To use that of Mistral\'s own tokenizer, set "fix_mistral_regex": true in tokenizer_config.json.'
)


def load_tokenizer(
    folder: Path,
    *,
    name: str,
    gguf_file: str | None = None,
    trust_remote_code: bool = False,
    class_name: str | None = None,
) -> PreTrainedTokenizerBase:
    """The tokenizer in `folder`, or in the GGUF file of that name in it. `name` is what messages call it.

    `class_name` is the class that `AutoTokenizer` chose for these files before. Asking it again would import torch.
    """
    import transformers

    from lossbook.tasks.engines.transformers.quiet import quiet

    options = {"gguf_file": gguf_file} if gguf_file else _folder_options(folder)
    kind = getattr(transformers, class_name if class_name and not options else "AutoTokenizer")
    try:
        if gguf_file:
            entries, architecture, class_name = _gguf_entries(folder / gguf_file)
            kind = getattr(transformers, class_name)
        with quiet() as warnings:
            tokenizer: PreTrainedTokenizerBase = kind.from_pretrained(
                str(folder), local_files_only=True, trust_remote_code=trust_remote_code, **options
            )
            if not gguf_file:
                tokenizer = _as_its_file_says(tokenizer, folder)
    except MemoryError:
        raise
    except Exception as error:  # The Rust library raises bare Exception, and transformers nearly every other kind.
        if gguf_file:
            remedy = "Pass the model that it was made from as --tokenizer."
            raise InputError(f"The tokenizer in {name} cannot be loaded ({error}). {remedy}") from error
        raise InputError(_lacking(folder, name) or _explain(error, name)) from error
    # Given a config and no tokenizer files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids) | set(tokenizer.added_tokens_decoder)) + 1:
        raise InputError(
            f"The tokenizer of {name} has no vocabulary: its files are missing or empty. "
            "Save them beside the model with tokenizer.save_pretrained(folder)."
        )
    if any("fix_mistral_regex" in warning for warning in warnings):
        tokenizer.load_notes = [MISTRAL_REGEX]
    if gguf_file:
        correct(tokenizer, entries, architecture)
    return tokenizer


def _as_its_file_says(tokenizer: Any, folder: Path) -> Any:
    """The model was trained on the ids of tokenizer.json. transformers takes only the vocabulary from it, and builds
    the rest from the class. The class still gives the special tokens, and code of the model's own has the last word.
    """
    from tokenizers import models
    from transformers import TokenizersBackend
    from transformers.tokenization_utils_base import get_fast_tokenizer_file

    file = folder / get_fast_tokenizer_file(tokenizer.init_kwargs.get("fast_tokenizer_files", []))
    if not file.is_file() or not type(tokenizer).__module__.startswith("transformers."):
        return tokenizer
    if not isinstance(tokenizer, TokenizersBackend):  # a class in Python, which reads other files
        special = tokenizer.special_tokens_map
        tokenizer = TokenizersBackend.from_pretrained(str(folder), local_files_only=True, **special)
    backend = tokenizer.backend_tokenizer
    if type(tokenizer) is TokenizersBackend and not isinstance(backend.model, models.Unigram):
        return tokenizer
    saved = read_backend(file.read_text(encoding="utf-8"))
    saved.post_processor, saved.encode_special_tokens = backend.post_processor, backend.encode_special_tokens
    if getattr(backend, "fix_mistral_regex", False):  # tokenizer_config.json asked for another pattern
        saved.pre_tokenizer = backend.pre_tokenizer
    saved.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    tokenizer._tokenizer = saved
    return tokenizer


def _gguf_entries(path: Path) -> tuple[dict[str, Any], str, str]:
    """Its `tokenizer.ggml.*` entries, its architecture, and the class that loads it.

    `AutoTokenizer` first makes a config, which takes half a minute and 600 MB for a large vocabulary, and fails for
    many files that llama.cpp runs. So it is asked only where a tokenizer_config.json may name another class.
    """
    from transformers.integrations.gguf.reader import read_gguf_metadata

    values, _ = read_gguf_metadata(str(path), ("tokenizer.ggml.tokens",))
    architecture = values["general.architecture"]
    if path.with_name("tokenizer_config.json").exists() and architecture in ARCHITECTURES and "split.no" not in values:
        class_name = "AutoTokenizer"
    else:  # The other classes add nothing to what the file says.
        class_name = "GemmaTokenizer" if architecture in ("gemma2", "gemma3") else "TokenizersBackend"
    return {key.removeprefix("tokenizer.ggml."): value for key, value in values.items()}, architecture, class_name


def _folder_options(folder: Path) -> dict[str, Any]:
    if not (folder / "tekken.json").exists():
        return {}
    # With mistral_common installed, transformers would give another class, which has no offsets and no Jinja template.
    options: dict[str, Any] = {"mistral_format": False}
    if not (folder / "tokenizer.json").exists():  # The conversion leaves out what Mistral's own tokenizer does.
        config = folder / "tokenizer_config.json"
        given = json.loads(config.read_bytes()) if config.exists() else {}
        usual = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
        options |= {key: value for key, value in usual.items() if key not in given}
    return options


def _lacking(folder: Path, name: str) -> str | None:
    """transformers tries a .model file as SentencePiece's and then as tiktoken's, and reports only the second fault."""
    file = next(folder.glob("*.model"), None)
    if file is None or not file.is_file() or (folder / "tokenizer.json").exists():
        return None
    with file.open("rb") as opened:
        is_protobuf = opened.read(1) == b"\n"
    needed = {"sentencepiece": "sentencepiece", "google": "protobuf"} if is_protobuf else {"tiktoken": "tiktoken"}
    if all(map(find_spec, needed)) and (not is_protobuf or find_spec("google.protobuf")):
        return (
            f"{file.name} of {name} is damaged, or not a SentencePiece model. Copy it again." if is_protobuf else None
        )
    return f"The tokenizer of {name} is only in {file.name}. To read that, run: pip install {' '.join(needed.values())}"


def _explain(error: Exception, name: str) -> str:
    cause = " ".join(str(error).split()) or type(error).__name__
    if "trust_remote_code" in cause:
        return f"The tokenizer of {name} needs code from its own repository. If you trust it, pass --trust-remote-code."
    if isinstance(error, ImportError):
        advised = re.search(r"pip install ([\w-]+)", cause)
        if package := advised[1] if advised else (error.name or "").partition(".")[0]:
            return f"The tokenizer of {name} needs a package that is not installed. Run: pip install {package}"
        return f"The tokenizer of {name} needs a package that is not installed ({cause})."
    return (
        f"The tokenizer of {name} cannot be loaded ({cause}). Check that its files (tokenizer.json, or the vocabulary "
        "files that its class reads) are there and whole; tokenizer.save_pretrained(folder) writes them."
    )
