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
    from lossbook.tasks.scoring.shards import MANIFEST, Sharder, cuts_of, put_shard

    with table_writer(store, "windows", MANIFEST) as manifest:
        sharder = Sharder(manifest, windowing, shard_tokens)
        shards = [put_shard(store, windows) for windows in sharder.shards(cuts_of(store, tokens, windowing))]
        counts = {name: sharder.counts[name] for name in ("documents", "windows", "tokens", "truncated", "double_bos")}
        facts = {"digest": sharder.digest, "dropped": dict(sharder.dropped), **counts}
        return Output(manifest.finish(count=counts["windows"], covering=sharder.digest), shards, facts)
