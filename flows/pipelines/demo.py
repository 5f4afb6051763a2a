"""The demo: two small models on text that comes with Python, so that no dataset has to be downloaded."""

import json
import sysconfig
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.eval import eval_pipeline
from lossbook.store.exports import replacing
from lossbook.store.home import user_folder
from lossbook.tasks.sources.locate import locate_source

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
DATASET = "python-docs-and-source"
DOCUMENTS_OF_EACH_KIND = 24
CHARACTERS = 1500
QUERY = f"""SELECT model, meta ->> 'kind' AS kind, count(*) AS documents,
       round(sum(d.nll_sum) / sum(d.bytes) / ln(2), 3) AS bits_per_byte
FROM perplexity JOIN document_nll d USING (score_id)
WHERE dataset = '{DATASET}'
GROUP BY ALL ORDER BY kind, bits_per_byte"""


def demo(**given: Any) -> Outcome:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    kinds = {
        "reference": [(name, text) for name, text in sorted(topics.items())],
        "source": [(path.name, path.read_text("utf-8", "replace")) for path in modules[: 2 * DOCUMENTS_OF_EACH_KIND]],
    }
    corpus = "".join(
        json.dumps({"kind": kind, "name": name, "text": text[:CHARACTERS]}) + "\n"
        for kind, documents in kinds.items()
        for name, text in [pair for pair in documents if len(pair[1]) >= CHARACTERS][:DOCUMENTS_OF_EACH_KIND]
    )
    path = user_folder() / "demo.jsonl"
    with replacing(path) as temporary:
        temporary.write_text(corpus)
    source = replace(locate_source(path.name, base=path.parent), name=DATASET)
    # The two tokenizers differ. `rolling` scores every byte, so bits per byte can be set side by side.
    return replace(eval_pipeline, command="demo")(MODELS, [source], protocol="rolling", length=1024, **given)
