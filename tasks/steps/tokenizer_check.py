"""The step that checks our ids against llama.cpp's own tokenizer."""

from collections import Counter

from lossbook.store.artifacts import Stored
from lossbook.store.errors import LossbookError
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engines import llama_cpp
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles
from lossbook.tasks.steps.tokens import LIBRARIES

SAMPLE_TOKENS = 16_384


@step(version=1, libraries=(*LIBRARIES, "llama-cpp-python"))
def check_tokenizer(store: Store, *, shard: Stored, tokenizer: TokenizerFiles, model: ModelFiles) -> Output:
    """The ids that `tokenizer` gives for a shard's text, and llama.cpp does not."""
    import numpy as np
    import pyarrow as pa

    from lossbook.tasks.formats.tables import put_table
    from lossbook.tasks.scoring.shards import read_windows

    encoder, ids = loaded.encoder(tokenizer), np.concatenate([window.ids for window in read_windows(store, shard)])
    text = "".join(encoder.decode([ids[:SAMPLE_TOKENS]]))
    ours = encoder.encode_documents([text])[0].ids.tolist()
    facts: dict[str, int]
    try:
        theirs = llama_cpp.llama_tokens(model, text)
    except LossbookError:  # It throws at a character that the vocabulary cannot spell. The scores stand all the same.
        differing, facts = [], {"failed": True}
    else:
        differing = sorted((Counter(ours) - Counter(theirs["ids"])).elements())
        facts = {"differing": len(differing), "tokens": len(ours), "adds_bos": theirs["adds_bos"]}
    listing = put_table(store, "token_match", pa.schema([("token_id", pa.int32())]), {"token_id": differing})
    return Output(listing, facts=facts)
