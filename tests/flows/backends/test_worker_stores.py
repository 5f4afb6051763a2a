"""A worker's side of a task, in this process and with a folder as the remote."""

import shutil
from dataclasses import replace

import pytest

from lossbook.flows.backends.direct import Work
from lossbook.flows.backends.worker_stores import RemoteTask
from lossbook.flows.inputs import Inputs
from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.store.remote.cache import RemoteCache
from lossbook.store.remote.url import RemoteUrl
from lossbook.tasks.steps.tokens import vocabulary

from hub_standin import HubStandIn


@pytest.mark.parametrize("spec", ["alpha", "team/alpha"])
def test_a_worker_gets_files_that_it_lacks_from_the_remote_or_the_hub(project, tmp_path, monkeypatch, spec):
    store = Store(project / "client").create()
    remote = RemoteCache(RemoteUrl.of(tmp_path / "remote"), store, upload=True)
    cache = Cache(store, "run", remote=remote)
    with HubStandIn(tmp_path / "hub") as hub:
        hub.push("team/alpha", project / "alpha")
        hub.use(monkeypatch)
        call = vocabulary(tokenizer=(tokenizer := Inputs(store, project, {}).tokenizer(spec)))
        task = RemoteTask.prepared(cache, [call], set)
        shutil.rmtree(tokenizer.folder)
        monkeypatch.setenv("LOSSBOOK_STORE", str(tmp_path / "worker"))
        assert Work(replace(cache, remote=None), [call], task).perform() == 1
    assert bool(task.sent) == (spec == "alpha") and not cache.find(call)
    store.check(*replace(cache, needed=frozenset(Store.find().objects())).look_up([call])[call.key].made)
