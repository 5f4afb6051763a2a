"""Steps that need no model, for testing the store by itself."""

import os
import time
from pathlib import Path

from lossbook.store.cache import Cache
from lossbook.store.runs import new_run_id
from lossbook.store.steps import Output, step


def put_text(store, kind, text):
    with store.temporary(".txt") as path:
        path.write_text(text)
        return store.put(path, kind)


@step(version=1)
def spell(store, *, text, times=1):
    return Output(put_text(store, "text", text * times))


@step(version=1, each=("texts",))
def shout(store, *, texts):
    for text in texts:
        if log := os.environ.get("TOY_LOG"):
            with Path(log).open("a") as file:
                file.write(f"{text.digest}\n")
            time.sleep(0.02)
        yield Output(put_text(store, "loud", store.path(text).read_text().upper()))


def do(store, call, **policy):
    cache = Cache(store, new_run_id(), **policy)
    cache.perform(call.split())
    return [cache.find(one) for one in call.split()]
