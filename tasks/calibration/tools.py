"""The quantizers that a set can be exported for: the file that each takes, and how to hand it over."""

import shlex
from dataclasses import dataclass
from typing import Any

MEASURED_ROWS = 16  # ExLlamaV2's default


@dataclass(frozen=True)
class Tool:
    form: str  # a key of `exporting.WRITERS`
    suffix: str
    usage: str


TOOLS = {
    "llm-compressor": Tool(
        "columns",
        ".parquet",
        "dataset = datasets.Dataset.from_parquet({file!r})\n"
        "llmcompressor.oneshot(model=model, recipe=recipe, dataset=dataset,\n"
        "                      num_calibration_samples={rows}, max_seq_length={length})",
    ),
    "gptqmodel": Tool("columns", ".parquet", "model.quantize(datasets.Dataset.from_parquet({file!r}).to_list())"),
    "autoawq": Tool(
        "lists",
        ".json",
        "model.quantize(tokenizer, quant_config=config, calib_data=json.load(open({file!r})),\n"
        "               max_calib_samples={rows}, max_calib_seq_len={length})  # it drops longer rows",
    ),
    "autoround": Tool(
        "lists",
        ".json",
        "rows = [torch.tensor([row]) for row in json.load(open({file!r}))]\n"
        "AutoRound(model, tokenizer, dataset=rows, nsamples={rows}, seqlen={length})  # it drops shorter rows",
    ),
    "exllamav2": Tool(
        "text_column",
        ".parquet",
        "python convert.py -i MODEL -o WORK -cf OUT -c {word} -r {rows} -l {length} -mr {measured} -ml {length}",
    ),
    "imatrix": Tool(
        "text", ".txt", "llama-imatrix -m MODEL.gguf -f {word} -c {length} --parse-special -o imatrix.gguf"
    ),
}


def usage(tool: str, file: str, rows: int, length: int) -> str:
    known = {"file": file, "word": shlex.quote(file), "measured": min(rows, MEASURED_ROWS)}
    return TOOLS[tool].usage.format(rows=rows, length=length, **known)


def round_trip(facts: dict[str, Any], rows: int, length: int) -> str | None:
    """How much of a text export tokenizes back."""
    if "tokens_back" not in facts:
        return None
    share = facts["tokens_back"] * 1000 // (rows * length) / 10  # rounded down, so that 100% means all
    whole = f"{facts['rows_back']:,} of {rows:,} rows"
    return f"Tokenized again, the text gives back {share:g}% of the tokens, and {whole} whole."
