"""What each `quant_method` needs: packages, or kernels from the Hub, which run only with the user's permission.

Importing this imports nothing heavy.
"""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.scorer import UnusableModelError

# The modules that each needs, with their names on PyPI.
PACKAGES = {
    "compressed-tensors": {"compressed_tensors": "compressed-tensors"},
    "gptq": {"gptqmodel": "gptqmodel", "optimum": "optimum"},
    "awq": {"gptqmodel": "gptqmodel"},
    "bitsandbytes": {"bitsandbytes": "bitsandbytes"},
    "auto-round": {"auto_round": "auto-round"},
    "hqq": {"hqq": "hqq"},
    "torchao": {"torchao": "torchao"},
}
# transformers runs these with kernels from the Hub. It can dequantize the first kind instead.
DEQUANTIZABLE = ("fp8", "mxfp8", "mxfp4", "metal")
KERNELS_ONLY = ("fbgemm_fp8", "eetq", "nvfp4")


class HubKernelError(FileNotFoundError):
    """transformers takes this kind of error for a kernel that is absent, and falls back where it can."""


def prepare(checkpoint: Checkpoint, config: Any) -> None:
    """Refuse a method that cannot run here, and ask for dequantized weights where kernels would come from the Hub."""
    import transformers
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    holder = _holder(config)
    quantization = getattr(holder, "quantization_config", None)
    if not quantization:
        return
    settings = quantization if isinstance(quantization, dict) else quantization.to_dict()
    bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if bitsandbytes else settings.get("quant_method")
    require(checkpoint, f"is quantized with {method}", PACKAGES.get(str(method), {}))
    # transformers skips a method that it does not know, and would score the tensors as if they were plain weights.
    if not bitsandbytes and method not in AUTO_QUANTIZER_MAPPING:
        raise UnusableModelError(
            f"{checkpoint.name} is quantized with '{method}', which transformers {transformers.__version__} cannot "
            "run. Export it in a format that transformers reads, or load it yourself and pass the model in Python."
        )
    if method in KERNELS_ONLY and not checkpoint.allow_hub_kernels:
        raise needs_leave(checkpoint, f"the kernels for {method}")
    if method in DEQUANTIZABLE:
        holder.quantization_config = settings | {"dequantize": not checkpoint.allow_hub_kernels}


def check_dequantized(checkpoint: Checkpoint, config: Any, model: Any) -> list[str]:
    """A note if the weights were dequantized. A result that is keyed as the kernels' must not come from such."""
    settings = getattr(_holder(config), "quantization_config", None)
    if not isinstance(settings, dict) or settings.get("quant_method") not in DEQUANTIZABLE:
        return []
    if not checkpoint.allow_hub_kernels:
        return [
            f"Its {settings['quant_method']} weights were dequantized, and its activations are not quantized. "
            "On a GPU that has them, --allow-hub-kernels runs its own kernels, which may give another loss."
        ]
    if not getattr(model, "is_quantized", False):
        raise InputError(
            f"The kernels for {checkpoint.name} cannot run here: they need a recent GPU, Triton and the package "
            "kernels. Drop --allow-hub-kernels to score it with its weights dequantized."
        )
    return []


def _holder(config: Any) -> Any:
    return config if getattr(config, "quantization_config", None) else config.get_text_config()


def needs_leave(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(f"{checkpoint.name} needs {what} from the Hub. To fetch and run that, pass --allow-hub-kernels.")


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """transformers has no one switch for them, but it fetches them all through this function."""
    from transformers.integrations import hub_kernels

    def refuse(name: str, *_: object, **__: object) -> None:
        raise HubKernelError(f"the kernel {name}")

    names = vars(hub_kernels)
    fetch = names.get("get_kernel_hub")  # absent without the package kernels, and then never called
    names["get_kernel_hub"] = refuse
    try:
        yield
    finally:
        names["get_kernel_hub"] = fetch


def require(checkpoint: Checkpoint, why: str, packages: Mapping[str, str]) -> None:
    missing = " ".join(package for module, package in packages.items() if importlib.util.find_spec(module) is None)
    if missing:
        raise InputError(f"{checkpoint.name} {why}, which needs another package. Run: pip install {missing}")
