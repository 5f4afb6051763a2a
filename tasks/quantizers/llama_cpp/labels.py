"""What llama.cpp's converter would say of a base, from its model card and its folder's name.

The converter sees neither, so that no edit to them converts, measures or quantizes again. They are added at the end.
"""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.memo import remembered
from lossbook.store.steps import library_version
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.places import open_place
from lossbook.tasks.quantizers.llama_cpp.header import Labels

CARD = "README.md"
LOCAL_PATH = re.compile(r"(?:/|~|\.\.?/|[A-Za-z]:\\|file:).*")


def labels_of(base: ModelFiles, start: Path) -> Labels:
    if base.gguf_file:  # it has its own, which llama-quantize keeps
        return {}
    with open_place(base.location, start) as place:
        card = place.digest(CARD) if CARD in place.files else None
        saved_as = place.settings("config.json").get("_name_or_path")
        name = base.location.removeprefix("hf:").partition("@")[0] if place.repo else str(place.folder)
        subject = ["gguf labels", 1, library_version("gguf"), card, saved_as, Path(name).name, base.parameters]
        return dict(remembered(subject, lambda: _read(base, place.folder if card else None, saved_as, Path(name))))


def without_folders(value: Any) -> Any:
    """Trainers write the paths of their machine into a card, and llama-imatrix into a matrix."""
    if isinstance(value, dict):
        return {key: without_folders(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(without_folders, value))
    return PureWindowsPath(value).name if isinstance(value, str) and LOCAL_PATH.fullmatch(value) else value


def _read(base: ModelFiles, folder: Path | None, saved_as: str | None, name: Path) -> Labels:
    import yaml
    from gguf import GGUFWriter, Metadata

    try:
        card = without_folders(Metadata.load_model_card(folder))
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"The YAML at the top of {CARD} of {base.name} cannot be read. Correct it: {error}") from None
    config = {"_name_or_path": saved_as}
    metadata = Metadata.apply_metadata_heuristic(Metadata(), card, config, name, base.parameters or 0)
    metadata.name = metadata.name or name.name
    metadata.set_gguf_meta_model(writer := GGUFWriter(None, ""))
    values = {key: one.value for key, one in writer.kv_data[0].items() if key != "general.architecture"}
    return {
        key: value if key.endswith(".count") else list(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in values.items()
    }
