"""GGUF files under llama.cpp's own kernels."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from lossbook.store.errors import InputError
from lossbook.tasks.engines.llama_cpp.process import BLAS_TOKENS, ask_once
from lossbook.tasks.engines.options import Value
from lossbook.tasks.engines.scorer import LLAMA_CPP, EngineSpec, Scorer
from lossbook.tasks.engines.transformers.cpu.heap import release_freed_memory
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engine_table import EngineSetup
from lossbook.tasks.models.engines.llama_build import build_settings, installed_build, require_build
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement
from lossbook.tasks.models.places import gguf_parts

if TYPE_CHECKING:
    from lossbook.tasks.engines.llama_cpp.engine import LlamaEngine

TAKES = "GGUF files"
DTYPE = "float32"  # that of its activations and logits
LOADS_QUICKLY = True
HAS_TOKENIZER = True
GPU_MICRO_BATCH = 512  # llama.cpp's default


def takes(model: ModelFiles) -> bool:
    return bool(model.gguf_file) and not model.adapter


def set_up(model: ModelFiles, placement: Placement, options: dict[str, Value], flags: Mapping[str, Any]) -> EngineSetup:
    placement = replace(placement, threads=int(options.pop("threads", 0)) or None)
    spec = llama_spec(options, placement.device)
    on_gpu = "gpus" in dict(spec.settings)
    # A GPU's kernels give other numbers than the CPU's, so they have a row of their own, even by default.
    if layers := options.pop("gpu_layers", "all" if on_gpu else 0):
        options["gpu_layers"] = layers
    unused = [name for name in ("dtype", "batch_tokens", "max_memory") if flags.get(name)]
    unused += [] if on_gpu or placement.device in (None, "cpu") else ["device"]
    return EngineSetup(
        model=replace(model, libraries=()),
        dtype=DTYPE,
        placement=placement,
        spec=spec,
        options=options,
        unused=tuple(f"--{name}".replace("_", "-") for name in unused),
    )


def llama_spec(options: Mapping[str, Value], device: str | None) -> EngineSpec:
    """With the defaults filled in, so that one way of running a file has one key."""
    build = installed_build()
    layers = options.get("gpu_layers", "all" if build["gpus"] and device != "cpu" else 0)
    if layers and not build["gpus"]:
        raise InputError(
            f"The engine option gpu_layers is {layers}, but this llama-cpp-python sees no GPU. Drop it, or build for "
            "yours, as in: CMAKE_ARGS=-DGGML_CUDA=on pip install --force-reinstall --no-cache-dir llama-cpp-python"
        )
    usual = BLAS_TOKENS // 2 if build["blas"] and layers != "all" else GPU_MICRO_BATCH if layers else "auto"
    cache = options.get("kv_type", "f16")
    defaults = {"k_type": cache, "v_type": cache, "flash_attention": "auto", "micro_batch": usual, "repack": True}
    chosen = {key: str(options.get(key, value)).lower() for key, value in (defaults | {"gpu_layers": layers}).items()}
    return EngineSpec(LLAMA_CPP, tuple(sorted((chosen | build_settings(build, on_gpu=bool(layers))).items())))


def load(model: ModelFiles, dtype: str, placement: Placement, spec: EngineSpec) -> tuple[Scorer, object]:
    from lossbook.tasks.engines.llama_cpp.engine import LlamaEngine

    release_freed_memory()  # building a large tokenizer leaves 300 MB
    settings, index = dict(spec.settings), (placement.device or "").partition(":")[2]
    engine = LlamaEngine(
        [model.folder / part for part in gguf_parts(str(model.gguf_file))],
        settings,
        name=model.name,
        threads=placement.threads,
        gpu=int(index) if index and "gpus" in settings else None,
        check_build=partial(require_build, settings),
    )
    return engine, engine


def memory(model: ModelFiles) -> int:
    return model.size


def llama_tokens(model: ModelFiles, text: str) -> dict[str, Any]:
    """What llama.cpp's own tokenizer makes of a text. A second process would cost 100 MB beside a loaded model."""
    for (digest, _, _, spec), held in list(loaded.models.get().engines.items()):
        if digest == model.digest and spec.name == LLAMA_CPP and not held.is_stale:
            return cast("LlamaEngine", held.engine).tokenize(text)
    return ask_once("tokenize the data", "tokenize", path=str(model.folder / str(model.gguf_file)), text=text)
