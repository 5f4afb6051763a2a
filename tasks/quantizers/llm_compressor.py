"""llm-compressor, which runs in an environment of its own because it pins its own transformers."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.exports import require_room
from lossbook.store.folder import Store
from lossbook.store.records import Record
from lossbook.store.steps import Output, step
from lossbook.store.weights import work_folder
from lossbook.tasks.engines.transformers.extras import TOWER, extra_kind
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.models.tokenizer_files import SETTINGS, VOCABULARY
from lossbook.tasks.quantizers.models import BESIDE, least_bytes, linked_folder, put_model
from lossbook.tasks.quantizers.process import run_tool
from lossbook.tasks.quantizers.setup import Asked, Calibration, Setup, Steps
from lossbook.tasks.quantizers.tensors import tensors_of
from lossbook.tasks.quantizers.tool import CalibrationUse, Tool, answer, checked_options, find_python, package_versions

OWN_OPTIONS = ("python",)
WRITES = "folder"
SCRIPT = Path(__file__).with_name("llm_compressor_script.py")
PACKAGES = ("llmcompressor", "compressed-tensors", "transformers", "torch")
INNER_ROUTER = re.compile(r"\.(?:router|gate|gating)\.[\w.]+\.weight$")
COMMON = {"group-size": int, "symmetric": bool, "ignore": str, "dtype": str}
OPTIONS: dict[str, dict[str, type]] = {
    "GPTQ": COMMON | {"dampening-frac": float, "block-size": int, "actorder": str},
    "AWQ": COMMON | {"duo-scaling": bool, "n-grid": int},
    "RTN": COMMON,
}
# Each preset, and whether its activations have scales that are fixed from data.
PRESETS = """
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
for name, scheme in PRESET_SCHEMES.items():
    if "weights" in scheme:
        print("preset", name, getattr(scheme.get("input_activations"), "dynamic", True) is not True)
"""


def set_up(asked: Asked) -> Setup:
    base = asked.base
    if base.quantization:
        raise InputError(
            f"{base.name} is {base.quantization}. Give llm-compressor the original model's folder or Hub id."
        )
    if not base.tokenizer:
        raise InputError(f"{base.name} has no tokenizer files, which llm-compressor needs. Add them.")
    tool = find_tool(find_python(asked.options.get("python"), asked.folder))
    scheme, use = checked_scheme(tool, asked.scheme)
    method = scheme.partition("-")[0]
    return Setup(
        tool=tool,
        scheme=scheme,
        options=checked_options(method, asked.tool_options, OPTIONS[method]),
        calibration_use=use,
        calibration_reason=scheme if use == "needed" else f"{scheme} takes none",
        least_bytes=least_bytes(base, scheme),
    )


def make(steps: Steps, setup: Setup, calibration: Calibration | None) -> tuple[Record, list[str]]:
    call = compress(
        base=steps.base,
        beside=steps.beside,
        calibration=calibration.rows if calibration else None,
        tool=setup.tool,
        scheme=setup.scheme,
        options=setup.options,
        how=steps.how,
        leaves_more=_has_tower_or_inner_router(steps.base),
    )
    return steps.one(call), []


def _has_tower_or_inner_router(base: ModelFiles) -> bool:
    return any(extra_kind(one.name, {}) == TOWER or INNER_ROUTER.search(one.name) for one in tensors_of(base))


@step(version=1, added=("leaves_more",))
def compress(
    store: Store,
    *,
    base: ModelFiles,
    beside: Outside,
    calibration: Stored | None,
    tool: Tool,
    scheme: str,
    options: dict[str, Any],
    how: ToolRun,
    leaves_more: bool = False,
) -> Output:
    """`leaves_more` is only for the key: the script finds a tower or a router's inner layers by itself."""
    require_room(store.root, least_bytes(base, scheme), f"{base.name} as {scheme}")
    with work_folder(store) as work:
        job = {
            "base": linked_folder(base, beside, work).name,
            "rows": calibration and str(store.path(calibration)),
            "scheme": scheme,
            "options": options,
            "trust_remote_code": base.trust_remote_code,
        }
        path, warnings = quantize(tool, job, work, how)
        return put_model(store, path, work, base, "llm-compressor", warnings)


def find_tool(python: Path) -> Tool:
    versions = package_versions(python, PACKAGES)
    if "llmcompressor" not in versions:
        raise InputError(
            f"{python} has no llm-compressor. Give it an environment of its own, and name that with --python: "
            "python -m venv compressor && compressor/bin/pip install llmcompressor"
        )
    return Tool.of(f"llm-compressor {versions['llmcompressor']}", {"python": python}, [], versions)


def checked_scheme(tool: Tool, scheme: str) -> tuple[str, CalibrationUse]:
    """METHOD-PRESET. A method alone takes W4A16."""
    method, _, preset = scheme.upper().partition("-")
    if method not in OPTIONS:
        raise InputError(f"The scheme {scheme} names no method. Write GPTQ, AWQ or RTN and a preset, as in GPTQ-W4A16.")
    presets = dict(answer(Path(tool.paths["python"]), ["-c", PRESETS], r"^preset (\S+) (\w+)", about=tool.digest))
    if (preset := preset or "W4A16") not in presets:
        raise InputError(f"{tool.name} has no preset {preset}. Choose from: {', '.join(presets)}.")
    return f"{method}-{preset}", "ignored" if method == "RTN" and presets[preset] == "False" else "needed"


def quantize(tool: Tool, job: Mapping[str, Any], work: Path, how: ToolRun) -> tuple[Path, list[str]]:
    """The folder, and the warnings about it. `job` is what the script reads."""
    shutil.copyfile(SCRIPT, work / SCRIPT.name)  # where it is, its neighbours would shadow that environment's packages
    (work / "job.json").write_text(json.dumps(job))
    run_tool("llm-compressor", [tool.paths["python"], SCRIPT.name], work, how)
    base = work / job["base"]
    for name in (file.relative_to(base).as_posix() for file in base.rglob("*")):
        # The base's own files, since another version of transformers would save them in its own way.
        if any(pattern.fullmatch(name) for pattern in (VOCABULARY, SETTINGS, BESIDE)) or name.endswith(".py"):
            (work / "out" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(base / name, work / "out" / name)
    return work / "out", [f"llm-compressor says: {text}" for text in json.loads((work / "warnings.json").read_bytes())]
