"""Splits three texts: the first third of each is for calibration, and the last third is held out.

python make_data.py WIKI_TEST_RAW STANDARD_CAL_DATA
"""

import sys
from pathlib import Path

wiki, folder = map(Path, sys.argv[1:])
sources = {"wiki": wiki, "code": folder / "code.utf8", "multilingual": folder / "multilingual.utf8"}

for name, source in sources.items():
    text = source.read_text("utf-8")
    third = len(text) // 3
    Path(f"calibrate-{name}.txt").write_text(text[:third], "utf-8")
    Path(f"{name}.txt").write_text(text[2 * third :], "utf-8")
