"""What the keys of a model's results must say beside its digest. For most models in float32 that is nothing."""

from collections.abc import Mapping

from lossbook.store.errors import InputError
from lossbook.store.steps import library_version
from lossbook.tasks.engines.llama_cpp.process import BLAS_TOKENS
from lossbook.tasks.engines.options import Value
from lossbook.tasks.engines.scorer import FLOAT32_LOGITS, LLAMA_CPP, TRANSFORMERS, EngineSpec
from lossbook.tasks.engines.transformers.quantizers import DEQUANTIZABLE
from lossbook.tasks.models import loaded
from lossbook.tasks.models.accounted import passes_check
from lossbook.tasks.models.llama_build import build_settings, installed_build
from lossbook.tasks.models.locate import ModelFiles

GPU_MICRO_BATCH = 512  # llama.cpp's default


def engine_for(model: ModelFiles, asked: str | None) -> str:
    return LLAMA_CPP if asked == LLAMA_CPP and model.gguf_file and not model.adapter else TRANSFORMERS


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


def engine_spec(model: ModelFiles, dtype: str = "float32", options: Mapping[str, object] | None = None) -> EngineSpec:
    """Under transformers. `options` are the user's, as `engine_options` leaves them."""
    # A 16-bit result without this setting was computed from rounded logits.
    logits = [FLOAT32_LOGITS] if dtype in ("bfloat16", "float16") else []
    chosen = sorted((key, str(value).lower()) for key, value in (options or {}).items())
    return EngineSpec(settings=(*_of_checkpoint(model).settings, *logits, *chosen))


def _of_checkpoint(model: ModelFiles) -> EngineSpec:
    checkpoint = loaded.checkpoint_of(model)
    if checkpoint is None:
        return EngineSpec()
    if model.allow_hub_kernels:
        return EngineSpec(settings=(("hub_kernels", library_version("kernels")),))
    if (model.base or model).quantization in DEQUANTIZABLE:
        return EngineSpec(settings=(("weights", "dequantized"),))
    if model.accounted or (model.accounted is None and passes_check(checkpoint, model.digest, model.libraries)):
        return EngineSpec()
    # A result under the plain key left a part of the checkpoint out. Loading now applies that part, or refuses.
    return EngineSpec(settings=(("checkpoint", "whole"),))
