"""What a checkpoint's `quantization_config` says: the method, the width of a weight, and who unpacks it."""

from dataclasses import dataclass
from typing import Any

# Distribution names. transformers unpacks the other methods itself, and its version is keyed anyway.
LIBRARIES = {
    "aqlm": ("aqlm",),
    "auto-round": ("auto-round",),
    "awq": ("gptqmodel",),
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed-tensors",),
    "gptq": ("gptqmodel", "optimum"),
    "hqq": ("hqq",),
    "quanto": ("optimum-quanto",),
    "quark": ("amd-quark",),
    "torchao": ("torchao",),
}


@dataclass(frozen=True, kw_only=True)
class Quantization:
    method: str | None = None
    bits: int | None = None
    libraries: tuple[str, ...] = ()


def quantization_of(config: dict[str, Any]) -> Quantization:
    settings = config.get("quantization_config") or config.get("compression_config")
    if not isinstance(settings, dict):
        return Quantization()
    method = str(settings.get("quant_method", "bitsandbytes"))  # which was the only one before the key existed
    widths = [settings.get("bits"), settings.get("w_bit")]
    if settings.get("load_in_4bit") or method == "mxfp4":
        widths.append(4)
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            widths.append(group["weights"].get("num_bits"))
    bits = next((width for width in widths if isinstance(width, int) and width > 0), None)
    return Quantization(method=method, bits=bits, libraries=LIBRARIES.get(method, ()))
