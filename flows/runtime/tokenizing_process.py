"""Reading and tokenizing a large source in a second process, while this one imports Prefect and loads a model.

Both are Python code, so a thread would only take turns with them. The process writes objects and no records. Each
output is committed by the task that asks for its key, and what the process does not deliver is computed there as usual.
"""

import contextlib
import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import IO

from lossbook.store.artifacts import Stored
from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.store.steps import Call, Output
from lossbook.store.watch import Watch
from lossbook.tasks.steps.documents import read, read_stream
from lossbook.tasks.steps.tokens import tokenize, tokenize_stream

MIN_BYTES = 8 << 20  # of the source; for less, starting the process costs about as much as it saves
TOKENIZING_THREADS = 2


@contextlib.contextmanager
def tokenizing_process(planned: list[Call], cache: Cache) -> Iterator[None]:
    """For the first source that the `planned` calls read, if that is worth it."""
    reading = next((call for call in planned if call.step in (read, read_stream)), None)
    if reading is None or not _is_worthwhile(reading) or cache.find(reading):
        yield
        return
    tokenizing = next((call for call in planned if call.step in (tokenize, tokenize_stream)), None)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # so that it runs this very lossbook
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True) as process:
        assert process.stdin
        process.stdin.write(pickle.dumps((cache, reading, tokenizing)))
        process.stdin.flush()
        promised = {reading.key: Future[Output | None]()}
        cache.early.update(promised)
        receiver = threading.Thread(target=_receive, args=(process.stdout, promised, cache), name="lossbook-receive")
        receiver.start()
        try:
            yield
        finally:
            process.terminate()
            receiver.join()


def _is_worthwhile(reading: Call) -> bool:
    source, in_part = reading.arguments["source"], reading.arguments.get("limit") or reading.arguments.get("chunks")
    is_large = bool(source.files) and source.size >= MIN_BYTES and not in_part
    return is_large and not reading.stored_inputs and "prefect" not in sys.modules


def _receive(pipe: IO[bytes], promised: dict[str, Future[Output | None]], cache: Cache) -> None:
    """Each message is a key, its output, and the keys that will follow."""
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                key, output, following = pickle.load(pipe)
                promised |= (more := {one: Future[Output | None]() for one in following})
                cache.early.update(more)
                promised.pop(key).set_result(output)
    finally:
        for future in promised.values():
            future.set_result(None)


def _work(cache: Cache, reading: Call, tokenizing: Call | None) -> None:
    from lossbook.tasks.tokenization.snapshot import recall_snapshot

    if tokenizing and not recall_snapshot(tokenizing.arguments["tokenizer"].digest):
        tokenizing = None  # or both processes would import torch
    pool, chunks = ThreadPoolExecutor(TOKENIZING_THREADS), itertools.count()
    tokens: dict[str, Future[Output]] = {}

    def on_put(chunk: Stored) -> None:
        if tokenizing and chunk.kind == "text":
            item = {"chunks": [chunk], "first": [next(chunks) == 0]}
            call = tokenizing.step(**tokenizing.arguments | {name: item[name] for name in tokenizing.step.each})
            if call.key not in tokens and not cache.find(call):
                tokens[call.key] = pool.submit(_output, cache.store, call)

    def send(key: str, output: Output, following: list[str]) -> None:
        pickle.dump((key, output, following), sys.stdout.buffer)
        sys.stdout.flush()

    try:
        watch = Watch(reading.arguments["source"].hashed)
        text = _output(replace(cache.store, on_put=on_put), reading)
        watch.check()
        send(reading.key, text, list(tokens))
        for key, future in tokens.items():
            send(key, future.result(), [])
    finally:
        pool.shutdown(cancel_futures=True)


def _output(store: Store, call: Call) -> Output:
    result = call.step.function(store := store.watched(), **call.arguments)
    (made,) = [result] if isinstance(result, Output) else result
    store.check_reads()
    return made if isinstance(made, Output) else made()


def _end_with_the_parent() -> None:
    os.read(0, 1)  # returns when the pipe closes, however the parent ends
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    with contextlib.suppress(BaseException):  # the task meets the same fault, in its usual place
        given = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_the_parent, daemon=True).start()
        _work(*given)
    os._exit(0)
