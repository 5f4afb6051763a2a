"""The step that cuts tokens into windows and shards."""

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.tasks.scoring.protocols import Windowing

SHARD_TOKENS = 8000


@step(version=1)
def cut_windows(
    store: Store, *, tokens: list[Stored], windowing: Windowing, shard_tokens: int = SHARD_TOKENS
) -> Output:
    """The output is the manifest, and its pieces are the shards."""
    from lossbook.tasks.formats.tables import table_writer
    from lossbook.tasks.scoring.shards import MANIFEST, ShardWriter, cuts_of

    with table_writer(store, "windows", MANIFEST) as manifest:
        writer = ShardWriter(store, manifest, windowing, shard_tokens)
        for document, cuts in cuts_of(store, tokens, windowing):
            writer.add(document, cuts)
        writer.end_shard()
        counts = {name: writer.counts[name] for name in ("documents", "windows", "tokens", "truncated", "double_bos")}
        facts = {"digest": writer.digest, "dropped": dict(writer.dropped), **counts}
        return Output(manifest.finish(count=counts["windows"], covering=writer.digest), writer.shards, facts)
