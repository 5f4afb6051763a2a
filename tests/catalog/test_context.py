import numpy as np

import lossbook
from lossbook.flows.pipelines.upkeep import collect
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.scoring.shards import read_windows

import tiny

CASES = [{"protocol": "strided", "stride": 5}, {"protocol": "llamacpp"}, {"protocol": "rolling"}]


def test_context_is_a_tokens_place_in_its_window_also_after_gc(project):
    texts = [tiny.prose(20), "", "<s>" + tiny.prose(15, 1), "a cat"]
    with lossbook.Session() as session:
        ids = [session.evaluate("alpha", texts, length=13, **case).score_id for case in CASES]
    store = Store.find()
    shards = {one.facts["score_id"]: one.inputs["shards"] for one in all_records(store) if one.step == "summarize"}
    stored = {piece.digest: piece for record in all_records(store) for piece in record.pieces}
    windows = [[one for shard in shards[score] for one in read_windows(store, stored[shard.digest])] for score in ids]
    collect(store, older_than="0", max_size=None, per_token=False, dry_run=False)
    connection = lossbook.connect()
    for score, some in zip(ids, windows, strict=True):
        found = connection.execute(
            "SELECT context FROM token_nll WHERE score_id = ? ORDER BY window_index, position", [score]
        )
        assert [context for (context,) in found.fetchall()] == [at for one in some for at in np.flatnonzero(one.scored)]
    count = "SELECT count(*), count(context) FROM token_nll WHERE score_id = ?"
    ((tokens, _),) = connection.execute(count, ids[2:]).fetchall()
    for file in list(store.objects("windows")):
        (store.root / file).unlink()
    assert connection.execute(count, ids[2:]).fetchall() == [(tokens, 0)]
