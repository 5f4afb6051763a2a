#!/bin/sh
# Usage: run.sh [CALIBRATION_TEXT [EVALUATION_TEXT]]. It writes into the current folder.
set -eu
here=$(dirname "$0")
base=${BASE:-HuggingFaceTB/SmolLM2-135M}
python=${QUANTIZER_PYTHON:-python}

lossbook calib "$here/text.toml" --tokenizer "$base" --data "${1:-wikitext2}" --out text.safetensors --for llm-compressor
lossbook calib "$here/noise.toml" --tokenizer "$base" --out noise.safetensors --for llm-compressor

for recipe in text noise; do
    if [ ! -f "gptq-$recipe/tokenizer.json" ]; then  # written last, so the quantizer had finished
        "$python" "$here/quantize.py" "$base" "$recipe.llm-compressor.parquet" "gptq-$recipe"
    fi
    lossbook register "gptq-$recipe" --base "$base" --calibration "$recipe.safetensors" --tag method=gptq --tag bits=4
done

lossbook compare "$base" gptq-text gptq-noise --data "${2:-wikitext2}" --length 512 --limit 8
lossbook sql "$(cat "$here/rank.sql")"
