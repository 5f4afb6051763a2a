"""What calibration gains with llama.cpp, and what an edit to one part of a recipe costs.

python benchmarks/calibrated.py --data FOLDER --tools FOLDER

--data holds wikitext-2/test.parquet and exl2/, and --tools is what .ci/install-tools filled.
"""

import argparse
import json
import os
from pathlib import Path

from workbench import lossbook, workbench

BASE = "HuggingFaceTB/SmolLM2-135M"
RECIPE = """length = 512
[[part]]
name = "wiki"
source = "{data}/exl2/wiki.utf8"
rows = 4
[[part]]
name = "code"
source = "{data}/exl2/code.utf8"
rows = {code_rows}
"""
MEASURED = "SELECT count(*) AS parts FROM artifacts WHERE step = 'measure_importance'"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tools", type=Path, required=True)
    given = parser.parse_args()
    data, tools = given.data.absolute(), given.tools.absolute()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(tools / "python")]))
    tool = ["--with", "llama.cpp", "--tool-dir", tools / "programs", "--converter", tools / "llama.cpp"]

    def quantize(scheme: str, calibration: str, out: str) -> None:
        ran = lossbook(
            "quantize", BASE, *tool, "--scheme", scheme, "--calibration", calibration, "--out", out, "--json"
        )
        parts = json.loads(lossbook("sql", MEASURED, "--format", "json").output)[0]["parts"]
        steps = json.loads(ran.output)["steps"]["computed"]
        print(f"{out}: {ran.seconds:.1f} s, {ran.peak_bytes / 1e6:,.0f} MB, {steps} steps, {parts} parts so far")

    with workbench():
        Path("mix.toml").write_text(RECIPE.format(data=data, code_rows=4))
        quantize("Q4_0", "none", "plain.gguf")
        quantize("Q4_0", "mix.toml", "calibrated.gguf")
        quantize("Q4_0", "mix.toml", "calibrated.gguf")
        Path("mix.toml").write_text(RECIPE.format(data=data, code_rows=1))
        quantize("Q4_0", "mix.toml", "edited.gguf")
        text = ["--data", data / "wikitext-2/test.parquet", "--length", 512, "--limit", 8]
        ran = lossbook("compare", BASE, "plain.gguf", "calibrated.gguf", *text, "--engine", "llama.cpp", "--json")
        plain, calibrated = (row["kl_mean"] for row in json.loads(ran.output)["results"])
        print(f"KL {plain:.4f} without the set, and {calibrated:.4f} with it: {1 - calibrated / plain:.0%} less")


if __name__ == "__main__":
    main()
