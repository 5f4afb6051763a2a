"""`lossbook tokenize` against the `tokenizers` library's batch call, and a calibration edit against `import torch`.

python benchmarks/tokenizing.py [--rounds N] [--only gpt2|granite|calib]

The text is the Python source on this machine: the standard library, then the installed packages. No file is repeated
until they run out, since repeats flatter a tokenizer that remembers words.
These are whole commands, with the server up, an empty store and a tokenizer that was used before. The ids must agree.
"""

import argparse
import filecmp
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

TOKENIZERS = {"gpt2": ("openai-community/gpt2", 40), "granite": ("ibm-granite/granite-4.0-350m", 200)}  # with megabytes
DOCUMENT_CHARACTERS = 2_000
CALIBRATION_CHARACTERS = 11_000_000  # as WikiText-2's training split, which the recipe reads by default
BATCH_CALL = """
import itertools, json, sys, numpy, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
eos = json.load(open(f"{sys.argv[1]}/config.json"))["eos_token_id"]
dtype = "<u2" if tokenizer.get_vocab_size() <= 1 << 16 else "<u4"
with open("code.jsonl", encoding="utf-8") as rows, open("theirs.bin", "wb") as out:
    while texts := [json.loads(row)["text"] for row in itertools.islice(rows, 1000)]:
        for encoding in tokenizer.encode_batch_fast(texts):
            out.write(numpy.array(encoding.ids + [eos], dtype).tobytes())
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


def write_documents(file: str, text: str, size: int) -> None:
    """JSONL of that many bytes. Each pass over the text is cut at other places, so that no chunk comes twice."""
    with Path(file).open("wb") as out:
        for offset in itertools.count():
            for start in range(offset, len(text), DOCUMENT_CHARACTERS):
                row = {"text": text[start : start + DOCUMENT_CHARACTERS]}
                out.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
                if out.tell() >= size:
                    return


def race(title: str, sides: dict[str, Callable[[], Child]], rounds: int) -> Timings:
    timings = interleave(sides, rounds, warm_up=False)
    print(f"{title}, load {os.getloadavg()[0]:.1f}")
    for name, child in timings.results.items():
        print(f"  {name}: {timings.median(name):.1f} s, {child.cpu_seconds:.1f} CPU s, {megabytes(child.peak_bytes)}")
    return timings


def tokenize(file: str, name: str) -> Child:
    Path("ours.bin").unlink(missing_ok=True)
    return lossbook("tokenize", file, "--tokenizer", f"./{name}", "--out", "ours.bin", "--store", uuid.uuid4().hex)


def fetch(name: str) -> None:
    Path(name).mkdir(exist_ok=True)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZERS[name][0], file), Path(name, file))


def against_the_batch_call(name: str, rounds: int) -> None:
    fetch(name)
    text = source_text(size := TOKENIZERS[name][1] * 10**6)
    write_documents("code.jsonl", text, size)
    Path("line.txt").write_text(text[:80])
    for title in ("One line, the first use of this tokenizer", "One line"):
        race(title, {"ours": lambda: tokenize("line.txt", name)}, 1)
    sides = {
        "batch call": lambda: run_child([sys.executable, "-c", BATCH_CALL, name]),
        "ours": lambda: tokenize("code.jsonl", name),
    }
    timings = race(f"{name}, {megabytes(size)} of JSONL from {megabytes(len(text))} of source", sides, rounds)
    if not filecmp.cmp("ours.bin", "theirs.bin", shallow=False):
        raise SystemExit("the ids differ")
    print(f"  same ids, {timings.ratio('batch call', 'ours'):.2f} times as fast")


def calibration_edit(rounds: int) -> None:
    fetch("gpt2")
    Path("calibration.txt").write_text(source_text(CALIBRATION_CHARACTERS))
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
    parser.add_argument("--only", choices=[*TOKENIZERS, "calib"])
    options = parser.parse_args()
    with workbench():
        lossbook("server", "ui")
        for name in TOKENIZERS:
            if options.only in (None, name):
                against_the_batch_call(name, options.rounds)
        if options.only in (None, "calib"):
            calibration_edit(2 * options.rounds - 1)


if __name__ == "__main__":
    main()
