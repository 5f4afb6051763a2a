"""What `--engine-option` takes, for each engine."""

from collections.abc import Mapping
from typing import NamedTuple

from lossbook.store.errors import InputError, suggestion
from lossbook.tasks.engines.scorer import LLAMA_CPP, TRANSFORMERS

Value = str | int | bool
BOOLEAN = ("true", "false")
CACHE_TYPES = ("f16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


class EngineOption(NamedTuple):
    engine: str
    words: tuple[str, ...] = ()
    numbers: range = range(0)
    default: Value | None = None  # None where it depends on the machine or on another option


ENGINE_OPTIONS = {
    "plain": EngineOption(TRANSFORMERS, BOOLEAN, default=False),
    "gpu_layers": EngineOption(LLAMA_CPP, ("all",), range(100_000)),
    "kv_type": EngineOption(LLAMA_CPP, CACHE_TYPES, default="f16"),
    "k_type": EngineOption(LLAMA_CPP, CACHE_TYPES),
    "v_type": EngineOption(LLAMA_CPP, CACHE_TYPES),
    "flash_attention": EngineOption(LLAMA_CPP, ("auto", *BOOLEAN), default="auto"),
    "micro_batch": EngineOption(LLAMA_CPP, numbers=range(1, 1 + 2**16)),
    "repack": EngineOption(LLAMA_CPP, BOOLEAN, default=True),
    "threads": EngineOption(LLAMA_CPP, numbers=range(1, 513)),
}


def engine_options(given: object) -> dict[str, Value]:
    """From a mapping, or from flags like `plain=true`. Those at their default are left out."""
    if isinstance(given, list | tuple) and all(isinstance(item, str) for item in given):
        if bare := [item for item in given if "=" not in item]:
            raise InputError(f"--engine-option {bare[0]} has no value. Write KEY=VALUE, as in plain=true.")
        pairs = [item.split("=", 1) for item in given]
    elif isinstance(given, Mapping):
        pairs = [[str(key), str(value)] for key, value in given.items()]
    else:
        raise InputError(f"engine_options is {given!r}. Give a mapping, such as {{'plain': True}}.")
    options: dict[str, Value] = {}
    for key, text in ([part.strip() for part in pair] for pair in pairs):
        if options.setdefault(key, value := _value(key, text)) != value:
            both = f"{options[key]} and {value}".lower()
            raise InputError(f"The engine option {key} is given as both {both}. Give it once.")
    return {key: value for key, value in sorted(options.items()) if value != ENGINE_OPTIONS[key].default}


def options_for(engine: str, options: Mapping[str, Value] | None) -> dict[str, Value]:
    return {key: value for key, value in (options or {}).items() if ENGINE_OPTIONS[key].engine == engine}


def _value(key: str, text: str) -> Value:
    if key not in ENGINE_OPTIONS:
        raise InputError(f"There is no engine option {key!r}. {suggestion(key, ENGINE_OPTIONS)}")
    _, words, numbers, _ = ENGINE_OPTIONS[key]
    if (word := text.lower()) in words:
        return word == "true" if word in BOOLEAN else word
    if text.isdecimal() and len(text) < 10 and int(text) in numbers:
        return int(text)
    allowed = [*words, *([f"a whole number from {numbers[0]} to {numbers[-1]:,}"] if numbers else [])]
    raise InputError(f"The engine option {key} is {text!r}. Give {' or '.join(allowed)}.")
