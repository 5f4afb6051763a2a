"""`llama-imatrix` and `llama-quantize`, and what their files and logs say."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError, suggestion
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.process import failure, run_tool
from lossbook.tasks.quantizers.tool import CalibrationUse, Pairs, Tool, answer, find_program
from lossbook.tasks.sources.paths import absolute

QUANTIZE, IMATRIX, TOKENIZE = "llama-quantize", "llama-imatrix", "llama-tokenize"
FILTERS = ("include-weights", "exclude-weights")  # of the tensors that get their importance
OPTIONS = {
    **dict.fromkeys(("pure", "leave-output-tensor", "allow-requantize", "process-output"), bool),
    **dict.fromkeys(("output-tensor-type", "token-embedding-type", *FILTERS), str),
}
NEEDS_IMPORTANCE = re.compile(r"IQ1_.*|IQ2_.*|IQ3_XXS|IQ3_XS|Q2_K_S")
FLOATS = ("F32", "F16", "BF16")
IGNORES_IMPORTANCE = (*FLOATS, "Q8_0", "Q1_0", "TQ1_0", "TQ2_0", "MXFP4_MOE", "MXFP4")
UNMEASURED_TYPE, UNMEASURED_BLOCK = "Q4_K", 256
SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")
MIN_LENGTH = 16  # llama-imatrix passes over shorter batches
# The quantized file records these names, so they must not vary.
TEXT, MATRIX = "calibration.txt", "imatrix.gguf"


def find_tool(folder: Any, base: Path) -> Tool:
    """From a folder, the `bin` or `build/bin` in it, or else the PATH."""
    places = [""] if folder is None else [f"{absolute(folder, base) / sub}/" for sub in ("build/bin", "bin", "")]
    found = ((name, find_program(place + name, base)) for place in places for name in (QUANTIZE, IMATRIX, TOKENIZE))
    paths = {name: path for name, path in found if path}
    if missing := [name for name in (QUANTIZE, IMATRIX) if name not in paths]:
        raise InputError(
            f"{missing[0]} is not {'on the PATH' if folder is None else f'in {folder}'}. "
            "Install llama.cpp (micromamba create -p DIR -c conda-forge llama.cpp), and give --tool-dir DIR."
        )
    real = paths[QUANTIZE].resolve().parent
    nearby = (path for place in (real, real.parent / "lib") for path in sorted(place.glob("lib*")))
    # The programs are thin, and a build from an archive does not know its own version.
    libraries = [path for path in nearby if re.match(r"lib(llama|ggml).*\.(so|dylib)", path.name)]
    files = [paths[QUANTIZE], paths[IMATRIX], *dict.fromkeys(path.resolve() for path in libraries if path.exists())]
    files += [SYSTEM_CONFIG] if SYSTEM_CONFIG.is_file() else []  # the programs cannot be kept from reading it
    said = answer(paths[IMATRIX], ["--version"], r"^(version): *(.*\S)", about=Tool.of("", {}, files).digest)
    return Tool.of(f"llama.cpp {said[0][1]}", paths, files)


def schemes_of(tool: Tool) -> dict[str, str]:
    """Each name that the tool takes, with the scheme that it stands for."""
    line = r"^ *\d+ +or +(\w+) *: *(?:alias for (\w+))?"
    listed = answer(Path(tool.paths[QUANTIZE]), ["--help"], line, about=tool.digest)
    return {name: alias or name for name, alias in listed}


def checked_scheme(tool: Tool, scheme: str) -> str:
    if scheme.upper() not in (listed := schemes_of(tool)):
        raise InputError(f"{tool.name} has no scheme {scheme}. Choose from: {', '.join(listed)}.")
    return listed[scheme.upper()]


def ordered_types(scheme: str, given: Mapping[str, str], options: Mapping[str, Any]) -> Pairs:
    """In their order, since the first pattern that matches a tensor decides."""
    for pattern in given:
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"--tensor-type {pattern} is not a regular expression ({error}).") from None
    if scheme in FLOATS and (given or any(name.endswith("-type") for name in options)):
        raise InputError(
            f"llama.cpp applies no tensor types to {scheme}. Take Q8_0, and name the tensors to keep wide."
        )
    return tuple((pattern.lower(), kind.upper()) for pattern, kind in given.items())


def calibration_use(scheme: str, types: Pairs, options: Mapping[str, Any]) -> CalibrationUse:
    kinds = [scheme, *(kind for _, kind in types)]
    if any(map(NEEDS_IMPORTANCE.fullmatch, kinds)):
        return "needed"
    return "ignored" if set(kinds) <= set(IGNORES_IMPORTANCE) and not options.get("process-output") else "optional"


def measure(tool: Tool, model: Path, text: bytes, shape: Sequence[int], head: bool, work: Path, how: ToolRun) -> Path:
    """As many chunks as the part has rows, so that it keeps its share of the set.

    The tool wants two chunks, and drops one that is a token short. So the text is repeated, and the rest is not read.
    """
    (work / TEXT).write_bytes(text * 3)
    arguments = ["-m", str(model), "-f", TEXT, "-o", MATRIX, "-c", str(shape[1]), "--chunks", str(shape[0])]
    arguments += ["-b", "512", "--parse-special", "--no-escape", "--no-ppl", "--output-frequency", str(shape[0] + 1)]
    arguments += ["--process-output"] * head + ["-t", str(how.threads)] * bool(how.threads)
    return _matrix(tool, arguments, work, how)


def merge(tool: Tool, model: Path, parts: Sequence[Path], work: Path, how: ToolRun) -> Path:
    for index, part in enumerate(parts):  # a comma in the store's path would split it
        (work / f"{index}.gguf").symlink_to(part)
    names = ",".join(f"{index}.gguf" for index in range(len(parts)))
    return _matrix(tool, ["-m", str(model), "--in-file", names, "-o", MATRIX], work, how)


def tokens_read(tool: Tool, model: Path, work: Path, how: ToolRun) -> list[int] | None:
    """The ids that `measure` made of its text, if there is the program to ask."""
    if TOKENIZE not in tool.paths:
        return None
    arguments = ["-m", str(model), "-f", TEXT, "--ids", "--no-escape", "--log-disable"]
    if not (found := re.search(r"^\[[\d, ]*\]", run_program(tool, TOKENIZE, arguments, work, how), re.MULTILINE)):
        raise failure(f"{TOKENIZE} printed no ids", work)
    return list(json.loads(found[0]))


def unseen_experts(matrix: Path) -> dict[str, int]:
    """How many experts saw no token, of how many, in all layers together."""
    from lossbook.tasks.engines.gguf_reader import Reader

    counts = (one for one in Reader(matrix).tensors if one.name.endswith(".counts") and one.n_elements > 1)
    layers = {tuple(one.name.split(".")[:2]): one.data.ravel() for one in counts}
    return {"unseen": sum(int((one == 0).sum()) for one in layers.values()), "experts": sum(map(len, layers.values()))}


def quantize(
    tool: Tool,
    files: Sequence[Path],
    scheme: str,
    matrix: Path | None,
    types: Pairs,
    options: Mapping[str, Any],
    work: Path,
    how: ToolRun,
) -> tuple[Path, list[str]]:
    """The file, and the warnings about it. `files` are the base's, with the first of a split model first."""
    from lossbook.tasks.engines.gguf_reader import Reader

    tensors = (one for file in files for one in Reader(file).tensors)
    kept = spared(unmeasured(tensors, matrix), scheme, types) if matrix else []
    arguments = type_arguments(kept, types, options)
    if matrix:
        (work / MATRIX).symlink_to(matrix)
        arguments += ["--imatrix", MATRIX]
    arguments += [str(files[0]), "out.gguf", scheme, *[str(how.threads)] * bool(how.threads)]
    log = run_program(tool, QUANTIZE, arguments, work, how)
    warnings = [*_warnings(log), *_unmet(work / "out.gguf", types)]
    if kept:
        warnings.append(
            f"layers that text does not reach, such as those for multi-token prediction, have no importance. So "
            f"{UNMEASURED_TYPE} was asked for {len(kept)} of its tensors, such as {kept[0]}."
        )
    return work / "out.gguf", warnings


def type_arguments(kept: Sequence[str], types: Pairs, options: Mapping[str, Any]) -> list[str]:
    """`kept` are the tensors that are spared a type that needs importance."""
    patterns = [*((exactly(name), UNMEASURED_TYPE) for name in kept), *types]
    arguments = [word for pattern, kind in patterns for word in ("--tensor-type", f"{pattern}={kind}")]
    for name, value in options.items():
        for one in value if isinstance(value, list) else [value]:
            arguments += [f"--{name}"] if one is True else [f"--{name}", one]
    return arguments


def exactly(tensor: str) -> str:
    """Without its anchors, output.weight would also match attn_output.weight."""
    return f"^{re.escape(tensor)}$"


def unmeasured(tensors: Iterable[Any], matrix: Path) -> list[str]:
    """The matrices whose whole layer has no importance."""
    from lossbook.tasks.engines.gguf_reader import Reader

    def layer(name: str) -> str:
        return ".".join(name.split(".")[:2])

    measured = {layer(one.name) for one in Reader(matrix).tensors}
    matrices = (one.name for one in tensors if len(one.shape) > 1 and one.shape[0] % UNMEASURED_BLOCK == 0)
    return [name for name in matrices if name.startswith("blk.") and layer(name) not in measured]


def spared(names: Sequence[str], scheme: str, types: Pairs) -> list[str]:
    """Those unmeasured tensors at which the tool would abort, since their type needs importance."""

    def type_of(name: str) -> str:
        return next((kind for pattern, kind in types if re.search(pattern, name)), scheme)

    return [name for name in names if NEEDS_IMPORTANCE.fullmatch(type_of(name))]


def names_in(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise InputError(f"{text!r} names no tensor. Write names with commas between them, as in attn_q,attn_k.")
    return names


def check_filter(option: str, names: str | list[str], matrix: Path) -> None:
    """The tool looks for each name within those of the measured tensors, and says nothing if it finds none."""
    from lossbook.tasks.engines.gguf_reader import Reader

    measured = [one.name.removesuffix(".counts") for one in Reader(matrix).tensors if one.name.endswith(".counts")]
    for name in [names] if isinstance(names, str) else names:
        if not any(name in tensor for tensor in measured):
            parts = dict.fromkeys(tensor.split(".")[-2] for tensor in measured)
            raise InputError(f"{name} in {option} matches no tensor that has importance. {suggestion(name, parts)}")


def check_types(files: Sequence[Path], types: Pairs, options: Mapping[str, Any]) -> None:
    """The tool answers a wrong type with its usage, and a pattern that matches nothing with silence."""
    from gguf import GGMLQuantizationType

    from lossbook.tasks.engines.gguf_reader import Reader

    known = [kind.name for kind in GGMLQuantizationType]
    for kind in [*(kind for _, kind in types), *(value for name, value in options.items() if name.endswith("-type"))]:
        if kind.upper() not in known:
            raise InputError(f"{kind} is not a type of a single tensor. Choose from: {', '.join(known)}.")
    names = [tensor.name for file in files for tensor in Reader(file).tensors] if types else []
    for pattern, _ in types:
        if not any(re.search(pattern, name) for name in names):
            parts = dict.fromkeys(name.split(".")[-2] for name in names if "." in name)
            raise InputError(f"--tensor-type {pattern} matches no tensor. {suggestion(pattern, parts)}")


def _warnings(log: str) -> Iterator[str]:
    if total := re.search(r"(\d+) of (\d+) tensor\(s\) required fallback", log):
        changes = Counter(re.findall(r"required for (?:type +)?(\w+).*?(?:falling back to|quantization) +(\w+)", log))
        listed = ", ".join(f"{count} from {old.upper()} to {new.upper()}" for (old, new), count in changes.items())
        yield f"{total[1]} of its tensors fell back to another type, as their rows do not fill whole blocks ({listed})."
    if missing := re.findall(r"did not find weights for (blk\.\S+)", log):
        yield f"{len(missing)} of its tensors, such as {missing[0]}, were quantized without importance."


def _unmet(result: Path, types: Pairs) -> Iterator[str]:
    """The tool leaves norms and routers as they are, and some builds ignore all patterns with `--pure`."""
    from lossbook.tasks.engines.gguf_reader import Reader

    tensors = Reader(result).tensors if types else []
    for pattern, kind in types:
        if not any(one.tensor_type.name == kind and re.search(pattern, one.name) for one in tensors):
            yield f"no tensor that matches {pattern} became {kind}."


def _matrix(tool: Tool, arguments: list[str], work: Path, how: ToolRun) -> Path:
    run_program(tool, IMATRIX, arguments, work, how)
    if not (work / MATRIX).is_file():
        raise failure(f"{IMATRIX} wrote no importance matrix", work)
    return work / MATRIX


def run_program(tool: Tool, program: str, arguments: list[str], work: Path, how: ToolRun) -> str:
    # Variables and the user's config.ini act as flags that are not keyed. Variables that choose a device may stay.
    unkeyed = re.compile(r"LLAMA_(?!ARG_(DEVICE|N_GPU_LAYERS|MAIN_GPU|SPLIT_MODE|TENSOR_SPLIT)$).*")
    environment = {key: value for key, value in os.environ.items() if not unkeyed.fullmatch(key)}
    environment["XDG_CONFIG_HOME"] = str(work)
    return run_tool(program, [tool.paths[program], *arguments], work, how, environment=environment)
