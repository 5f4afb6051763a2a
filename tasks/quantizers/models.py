"""Models on their way to a tool and back: a folder of only the files that are keyed, and the result as objects."""

import json
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Artifact, Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.exports import LISTING
from lossbook.store.folder import Store
from lossbook.store.hashing import noting_files
from lossbook.store.keys import digest_of, plain
from lossbook.store.records import Record
from lossbook.store.steps import Output
from lossbook.store.weights import folder_of, put_weights
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles, locate_model
from lossbook.tasks.models.places import open_place
from lossbook.tasks.quantizers.process import ToolError, failure
from lossbook.tasks.quantizers.tensors import check_result

GGUF = "model.gguf"
# No score depends on these, but a tool carries them over into its result.
BESIDE = re.compile(r"(generation|(video_)?(pre)?processor)_config\.json")
PERMISSIONS = ("trust_remote_code", "allow_pickle", "allow_hub_kernels")
OF_THE_PLACE = {"name", "location", "folder", "origin", "hashed", "stored", "tokenizer", "adapter", "base", "training"}


def files_beside(base: ModelFiles, start: Path) -> Outside:
    """What a tool reads of a base beyond what its digest covers."""
    digests = {}
    with noting_files() as hashed:
        if not base.gguf_file:
            with open_place(base.location, start) as place:
                digests = {file: place.digest(file) for file in place.files if BESIDE.fullmatch(file)}
    digest = digest_of([base.tokenizer and (base.tokenizer.files_digest or base.tokenizer.digest), digests])
    return Outside(kind="model_settings", digest=digest, hashed=tuple(hashed))


def least_bytes(base: ModelFiles, scheme: str) -> int:
    """A bound from below on the result's size. The first number in a scheme's name is its bits for each weight."""
    bits = re.search(r"\d+", scheme)
    return (base.parameters or 0) * int(bits[0] if bits else 0) // 8


def is_quantized(model: ModelFiles) -> bool:
    return model.quantization not in (None, "gguf F32", "gguf F16", "gguf BF16")


def path_of(model: ModelFiles) -> Path:
    return model.folder / model.gguf_file if model.gguf_file else model.folder


def linked_folder(base: ModelFiles, beside: Outside, work: Path) -> Path:
    """A tool that is given this can read nothing that is not keyed: no stray weights or code, nor the folder's name."""
    folder = work / "model"
    for path in {file.path for file in (*base.hashed, *beside.hashed) if file.path.is_relative_to(base.folder)}:
        (link := folder / path.relative_to(base.folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return folder


def put_model(
    store: Store, path: Path, work: Path, base: ModelFiles, tool: str, warnings: list[str] | None = None
) -> Output:
    """Take in the GGUF file or the folder that a tool wrote. The facts say all that `locate_model` would of it."""
    if path.is_file():
        (work / "made").mkdir()
        if path.is_symlink():  # a relative one would not survive the move
            (work / "link").symlink_to(path.resolve())
            path = work / "link"
        path = path.rename(work / "made" / GGUF)
    try:
        if not path.exists():
            raise InputError("There is nothing at the path that it was given.")
        permissions = {"trust_remote_code": base.trust_remote_code, "allow_pickle": base.allow_pickle}
        model = locate_model(str(path), base=work, **permissions)
        if model.adapter:
            raise InputError("It is an adapter. Have the tool merge it.")
    except InputError as error:
        raise failure(f"{tool} wrote no model that lossbook can read: {str(error).rstrip('.')}", work) from None
    everything = model.folder.rglob("*.gguf" if model.gguf_file else "*")
    found = sorted({path_of(model), *everything} - {model.folder / LISTING})
    try:
        warnings = [*(warnings or []), *check_result(base, model, [one for one in found if one.is_file()])]
    except InputError as error:
        raise ToolError(f"{tool} made a model that cannot be right, and nothing was kept. {error}.") from None
    tensors = [tensor for file in found for tensor in _tensor_types(file)] if model.gguf_file else []
    files = {one.relative_to(model.folder).as_posix(): put_weights(store, one, work) for one in found if one.is_file()}
    with store.temporary(".json") as listing:
        listing.write_text(json.dumps({name: one.file for name, one in files.items()}))
        manifest = store.put(listing, "model", digest=model.digest)
    facts: dict[str, Any] = {"model": _facts(model), "tokenizer": model.tokenizer and _facts(model.tokenizer)}
    if model.gguf_file:
        facts["tensors"] = tensors
    return Output(manifest, list(files.values()), facts | {"files": list(files), "warnings": warnings})


def model_of(store: Store, record: Record, base: ModelFiles, name: str, origin: str, location: str) -> ModelFiles:
    """The model that a step made, without opening its files."""
    stored: tuple[tuple[str, Stored], ...] = tuple(zip(record.facts["files"], record.pieces, strict=True))
    ours = {"name": name, "origin": origin, "stored": stored, "folder": folder_of(store, stored)}

    def restored(kind: type[Artifact], facts: dict[str, Any]) -> dict[str, Any]:
        known = {one.name: facts[one.name] for one in fields(kind) if one.name in facts}
        values = {key: tuple(value) if isinstance(value, list) else value for key, value in known.items()}
        # A record may be from a remote, which must not give itself permission to run code.
        values |= {key: values[key] and getattr(base, key) for key in PERMISSIONS if key in values}
        return values | ours | {"notes": tuple(name + note for note in facts["notes"])}

    tokenizer = record.facts["tokenizer"] and TokenizerFiles(**restored(TokenizerFiles, record.facts["tokenizer"]))
    if tokenizer and base.tokenizer and tokenizer.digest == base.tokenizer.files_digest:  # the same files, read alike
        tokenizer = replace(tokenizer, digest=base.tokenizer.digest, files_digest=tokenizer.digest)
    return ModelFiles(**restored(ModelFiles, record.facts["model"]), tokenizer=tokenizer, location=location)


def _tensor_types(file: Path) -> list[dict[str, Any]]:
    from lossbook.tasks.engines.gguf_reader import Reader

    return [{"name": one.name, "type": one.tensor_type.name, "size": int(one.n_bytes)} for one in Reader(file).tensors]


def _facts(files: ModelFiles | TokenizerFiles) -> dict[str, Any]:
    facts = {one.name: plain(getattr(files, one.name)) for one in fields(files) if one.name not in OF_THE_PLACE}
    return facts | {"notes": [note.removeprefix(files.name) for note in files.notes]}
