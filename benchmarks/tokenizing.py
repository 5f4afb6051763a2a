"""`lossbook tokenize` against the `tokenizers` library's batch call, and a calibration edit against `import torch`.

python benchmarks/tokenizing.py [--rounds N] [--megabytes N] [--data FOLDER] [--large]

The text is the Python source on this machine: the standard library, then the installed packages. No file is repeated,
since repeats flatter a tokenizer that remembers words. --data adds prose, from the .utf8 and .raw files under FOLDER,
which is repeated to fill the size, in long rows and in short ones.
--large adds one run on a text file of ten times the size, for its memory.
These are whole commands, with the server up and an empty store, and the ids must agree.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import sysconfig
import uuid
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download
from measure import Child, Timings, interleave, run_child
from workbench import lossbook, megabytes, workbench

GPT2 = "openai-community/gpt2"
DOCUMENT_CHARACTERS, SHORT_CHARACTERS = 2_000, 300
CALIBRATION_CHARACTERS = 11_000_000  # as WikiText-2's training split, which the recipe reads by default
BATCH_CALL = """
import itertools, json, sys, numpy, tokenizers
tokenizer = tokenizers.Tokenizer.from_file("gpt2/tokenizer.json")
with open(sys.argv[1], encoding="utf-8") as rows, open("theirs.bin", "wb") as out:
    while texts := [json.loads(row)["text"] for row in itertools.islice(rows, 1000)]:
        for encoding in tokenizer.encode_batch_fast(texts):
            out.write(numpy.array(encoding.ids + [50256], "<u2").tobytes())
"""


def source_text(size: int) -> str:
    folders = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    texts, held = {}, 0
    for path in itertools.chain.from_iterable(sorted(folder.rglob("*.py")) for folder in folders):
        text = path.read_text("utf-8", "ignore").replace("\0", "").replace("\ufeff", "")
        held += len(text) * (text not in texts)
        texts[text] = None
        if held >= size:
            break
    return "".join(texts)[:size]


def write_documents(file: str, text: str, size: int, characters: int = DOCUMENT_CHARACTERS) -> None:
    """JSONL of that many bytes. Each pass over the text is cut at other places, so that no chunk comes twice."""
    with Path(file).open("wb") as out:
        for offset in itertools.count():
            for start in range(offset, len(text), characters):
                row = {"text": text[start : start + characters]}
                out.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
                if out.tell() >= size:
                    return


def race(title: str, sides: dict[str, Callable[[], Child]], rounds: int) -> Timings:
    timings = interleave(sides, rounds, warm_up=False)
    print(f"{title}, load {os.getloadavg()[0]:.1f}")
    for name, child in timings.results.items():
        print(f"  {name}: {timings.median(name):.1f} s, {child.cpu_seconds:.1f} CPU s, {megabytes(child.peak_bytes)}")
    return timings


def tokenize(file: str) -> Child:
    Path("ours.bin").unlink(missing_ok=True)
    return lossbook("tokenize", file, "--tokenizer", "./gpt2", "--out", "ours.bin", "--store", uuid.uuid4().hex)


def against_the_batch_call(file: str, rounds: int) -> None:
    sides = {"batch call": lambda: run_child([sys.executable, "-c", BATCH_CALL, file]), "ours": lambda: tokenize(file)}
    timings = race(file, sides, rounds)
    if Path("ours.bin").read_bytes() != Path("theirs.bin").read_bytes():
        raise SystemExit(f"the ids of {file} differ")
    print(f"  same ids, {timings.ratio('batch call', 'ours'):.2f} times as fast")


def calibration_edit(text: str, rounds: int) -> None:
    Path("calibration.txt").write_text(text[:CALIBRATION_CHARACTERS])
    rows = itertools.count(128, -1)

    def calib() -> Child:
        return lossbook("calib", "gptq", "--tokenizer", "./gpt2", "--data", "calibration.txt", "--rows", next(rows))

    calib()
    sides = {"import torch": lambda: run_child([sys.executable, "-c", "import torch"]), "ours": calib}
    timings = race("calib gptq with another --rows", sides, rounds)
    print(f"  {timings.ratio('ours', 'import torch'):.2f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=40)
    parser.add_argument("--data", type=lambda folder: Path(folder).resolve(), metavar="FOLDER")
    parser.add_argument("--large", action="store_true")
    options = parser.parse_args()
    text = source_text(size := options.megabytes * 10**6)
    with workbench():
        lossbook("server", "ui")
        Path("gpt2").mkdir()
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(GPT2, name), Path("gpt2", name))
        Path("line.txt").write_text(text[:80])
        for title in ("One line, the first use of this tokenizer", "One line"):
            race(title, {"ours": lambda: tokenize("line.txt")}, 1)
        write_documents("code.jsonl", text, size)
        against_the_batch_call("code.jsonl", options.rounds)
        if options.data:
            files = sorted(file for file in options.data.rglob("*") if file.suffix in (".utf8", ".raw"))
            prose = "".join(file.read_text("utf-8") for file in files)
            for file, characters in (("prose.jsonl", DOCUMENT_CHARACTERS), ("short.jsonl", SHORT_CHARACTERS)):
                write_documents(file, prose, size, characters)
                against_the_batch_call(file, options.rounds)
        calibration_edit(text, 2 * options.rounds - 1)
        if options.large:
            with Path("large.txt").open("w") as large:
                large.writelines(text.replace("\n\n\n", f"\n# {copy}\n") for copy in range(10))
            race(f"{10 * options.megabytes} MB", {"ours": lambda: tokenize("large.txt")}, 1)


if __name__ == "__main__":
    main()
