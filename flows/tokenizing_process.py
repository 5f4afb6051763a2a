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
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import IO

from lossbook.store.artifacts import Stored
from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.store.steps import Call, Output
from lossbook.store.watch import Watch
from lossbook.tasks.engines.transformers.cpu.heap import keep_freed_memory
from lossbook.tasks.models import loaded
from lossbook.tasks.sources.formats import format_of
from lossbook.tasks.steps.documents import read, read_stream
from lossbook.tasks.steps.tokens import tokenize, tokenize_stream, vocabulary

MIN_BYTES = 8 << 20  # of the source; for less, starting the process costs about as much as it saves
THREADS = 2  # beside the one that reads
# No idle BLAS threads, and one heap whose freed pages are used again, save a tenth of its time.
LEAN = {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}

Promises = dict[str, Future[Output | None]]


@contextlib.contextmanager
def tokenizing_process(planned: list[Call], cache: Cache) -> Iterator[None]:
    """For the first source that the `planned` calls read, if that is worth it."""
    reading = next((call for call in planned if call.step in (read, read_stream)), None)
    tokenizing = next((call for call in planned if call.step in (tokenize, tokenize_stream)), None)
    if not (reading and tokenizing and _is_worthwhile(reading, tokenizing)) or cache.find(reading):
        yield
        return
    environment = LEAN | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # so that it runs this very lossbook
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True) as process:
        assert process.stdin
        listing = vocabulary(tokenizer=tokenizing.arguments["tokenizer"])
        process.stdin.write(pickle.dumps((cache, listing, reading, tokenizing)))
        process.stdin.flush()
        promised = _promise(cache, [listing.key, reading.key])
        receiver = threading.Thread(target=_receive, args=(process.stdout, promised, cache), name="lossbook-receive")
        receiver.start()
        try:
            yield
        finally:
            process.terminate()
            receiver.join()


def _is_worthwhile(reading: Call, tokenizing: Call) -> bool:
    source, in_part = reading.arguments["source"], reading.arguments.get("limit") or reading.arguments.get("chunks")
    on_disk = source.files and not reading.stored_inputs and not tokenizing.stored_files
    on_disk = on_disk and tokenizing.arguments["tokenizer"].digest not in loaded.in_memory
    return bool(on_disk) and source.size >= MIN_BYTES and not in_part and "prefect" not in sys.modules


def _promise(cache: Cache, keys: Iterable[str]) -> Promises:
    cache.early.update(promised := {key: Future[Output | None]() for key in keys})
    return promised


def _receive(pipe: IO[bytes], promised: Promises, cache: Cache) -> None:
    """Each message is a key, its output, and the keys that will follow."""
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                key, output, following = pickle.load(pipe)
                promised |= _promise(cache, following)
                promised.pop(key).set_result(output)
    finally:
        for future in promised.values():
            future.set_result(None)


def _work(pipe: IO[bytes], cache: Cache, listing: Call, reading: Call, tokenizing: Call) -> None:
    import pyarrow.parquet  # noqa: F401 (two threads that import it at once can see it half made)

    keep_freed_memory()
    if not {"parquet", "arrow"} & set(map(format_of, reading.arguments["source"].files)):
        _hide_pandas_from_pyarrow()  # only the dates of those formats depend on it
    # These threads give way to the reading, as no record can be written before that has ended.
    pool, chunks = ThreadPoolExecutor(THREADS, initializer=os.nice, initargs=(10,)), itertools.count()
    lister = ThreadPoolExecutor(1)
    tokens: dict[str, Future[Output]] = {}

    def on_put(chunk: Stored) -> None:
        if listed.done():
            listed.result()  # a tokenizer that cannot be loaded is not left waiting for the source's end
        if chunk.kind == "text":
            item = {"chunks": [chunk], "first": [next(chunks) == 0]}
            call = tokenizing.step(**tokenizing.arguments | {name: item[name] for name in tokenizing.step.each})
            if call.key not in tokens and not cache.find(call):
                tokens[call.key] = pool.submit(_output, cache.store, call)

    def send(key: str, output: Output | None, following: Iterable[str] = ()) -> None:
        pickle.dump((key, output, list(following)), pipe)
        pipe.flush()

    try:
        listed = lister.submit(
            lambda: send(listing.key, None if cache.find(listing) else _output(cache.store, listing))
        )
        watch = Watch(reading.arguments["source"].hashed)
        text = _output(replace(cache.store, on_put=on_put), reading)
        watch.check()
        listed.result()
        send(reading.key, text, tokens)
        for key, future in tokens.items():
            send(key, future.result())
    finally:
        # A thread that the exit cut short would leave its temporary file.
        pool.shutdown(cancel_futures=True)
        lister.shutdown()


def _hide_pandas_from_pyarrow() -> None:
    """pyarrow looks for it once, at its first array, and importing it takes 0.2 s."""
    import pyarrow

    class Absent:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Absent())
    pyarrow.array([])
    del sys.meta_path[0]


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
        given, outputs = pickle.load(sys.stdin.buffer), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # a tokenizer's own code may print
        threading.Thread(target=_end_with_the_parent, daemon=True).start()
        _work(outputs, *given)
    os._exit(0)
