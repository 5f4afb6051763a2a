"""What `--with llama.cpp` checks, and the order of its steps."""

from dataclasses import dataclass
from typing import Any

from lossbook.store.artifacts import Outside
from lossbook.store.errors import InputError
from lossbook.store.hashing import file_digest, noting_files
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.quantizers.llama_cpp import converter, programs
from lossbook.tasks.quantizers.llama_cpp.importance import Importance, importance_of, imported
from lossbook.tasks.quantizers.llama_cpp.labels import labels_of
from lossbook.tasks.quantizers.llama_cpp.steps import convert_to_gguf, label_gguf, quantize_gguf
from lossbook.tasks.quantizers.models import is_quantized, least_bytes
from lossbook.tasks.quantizers.setup import Asked, Calibration, Setup, Steps
from lossbook.tasks.quantizers.tool import Tool, checked_options, find_python
from lossbook.tasks.sources.paths import absolute

OWN_OPTIONS = ("tool_dir", "converter", "python", "tensor_types", "imatrix", "imatrix_out")
WRITES = "gguf"


def set_up(asked: Asked) -> Setup:
    base = asked.base
    tool = programs.find_tool(asked.options.get("tool_dir"), asked.folder)
    scheme = programs.checked_scheme(tool, asked.scheme)
    given = checked_options("llama.cpp", asked.tool_options, programs.OPTIONS)
    options = {key: value for key, value in given.items() if value}
    types = programs.ordered_types(scheme, asked.options.get("tensor_types", {}), options)
    if base.gguf_file and is_quantized(base) and not options.get("allow-requantize"):
        raise InputError(
            f"{base.name} is already quantized ({base.quantization}). Start from the original weights, "
            "or give --tool-option allow-requantize=true."
        )
    use = programs.calibration_use(scheme, types, options)
    needer = f"{scheme} with these tensor types" if types else scheme
    if filters := [name for name in programs.FILTERS if name in options]:
        if filters[1:]:
            raise InputError("llama.cpp takes include-weights or exclude-weights, not both. Drop one.")
        if use == "ignored":
            raise InputError(f"{scheme} takes no importance for {filters[0]} to choose from. Drop that option.")
        use, needer = "needed", f"--tool-option {filters[0]}"
        # One name stays a string, as in the keys of existing results.
        names = programs.names_in(options[filters[0]])
        options[filters[0]] = names[0] if len(names) == 1 else names
    idle = [f"--{name}" for name in ("converter", "python") if base.gguf_file and name in asked.options]
    return Setup(
        tool=tool,
        scheme=scheme,
        options=options,
        calibration_use=use,
        calibration_reason=needer if use == "needed" else f"{scheme} takes none",
        least_bytes=least_bytes(base, scheme),
        tensor_types=types,
        converter=None if base.gguf_file else _converter(asked),
        imatrix=_matrix_file(asked) if "imatrix" in asked.options else None,
        labels=labels_of(base, asked.folder) if asked.is_published else None,
        notes=(f"{base.name} is a GGUF file already, so {' and '.join(idle)} had no effect.",) if idle else (),
    )


@dataclass(frozen=True)
class Prepared:
    """What all the schemes of a base and a set share."""

    gguf: ModelFiles
    importance: Importance | None
    options: dict[str, Any]  # for llama-quantize
    warnings: list[str]


def prepare(steps: Steps, setup: Setup, calibration: Calibration | None) -> Prepared:
    gguf = steps.base
    warnings: list[str] = []
    if setup.converter:
        converted = steps.one(convert_to_gguf(base=gguf, beside=steps.beside, tool=setup.converter, how=steps.how))
        gguf = steps.model_of(converted)
        warnings += converted.facts["warnings"]
    options, importance = dict(setup.options), None
    head = options.pop("process-output", False)
    if setup.imatrix:
        importance = imported(steps, setup.imatrix, gguf)
    elif calibration:
        importance = importance_of(steps, calibration.parts, gguf, setup.tool, head)
    return Prepared(gguf, importance, options, [*warnings, *(importance.warnings if importance else ())])


def make(steps: Steps, setup: Setup, calibration: Calibration | None) -> tuple[Record, list[str]]:
    prepared = prepare(steps, setup, calibration)
    importance = prepared.importance
    call = quantize_gguf(
        base=prepared.gguf,
        importance=importance.matrix if importance else None,
        tool=setup.tool,
        scheme=setup.scheme,
        tensor_types=(*setup.tensor_types, *setup.chosen_types),
        options=prepared.options,
        how=steps.how,
    )
    record = steps.one(call)
    if setup.labels is None or not (setup.labels or (importance and not importance.is_told_truly)):
        return record, prepared.warnings
    labels = {**setup.labels, **(importance.labels if importance else {})}
    labelled = steps.one(label_gguf(model=steps.model_of(record), labels=labels))
    return labelled, [*prepared.warnings, *record.facts["warnings"]]


def _matrix_file(asked: Asked) -> Outside:
    if not (path := absolute(asked.options["imatrix"], asked.folder)).is_file():
        raise InputError(f"There is no importance matrix at {path}. Give --imatrix a file that llama-imatrix wrote.")
    with noting_files() as hashed:
        digest = digest_of(["importance", file_digest(path)])
    return Outside(kind="importance_file", digest=digest, hashed=tuple(hashed))


def _converter(asked: Asked) -> Tool:
    if "converter" not in asked.options:
        raise InputError(
            f"{asked.base.name} is not a GGUF file, and llama.cpp's packages lack its converter. "
            f"Get llama.cpp's source, and give --converter its {converter.CONVERTER}."
        )
    converter.check_base(asked.base)
    python = find_python(asked.options.get("python"), asked.folder)
    return converter.find_converter(asked.options["converter"], python, asked.folder)
