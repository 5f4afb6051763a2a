"""Texts and tables that the caller has in memory, as a source: a file that lasts as long as the call."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from blake3 import blake3

from lossbook.store.artifacts import HashedFile
from lossbook.store.errors import InputError
from lossbook.store.hashing import stamp
from lossbook.store.keys import digest_of
from lossbook.tasks.sources.arrow_rows import BATCH_ROWS, arrow_rows
from lossbook.tasks.sources.documents import as_json
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Tally

LABEL = "the data in memory"
FILE_NAME = re.compile(r"[^\n]{1,1024}\.\w{1,9}")
SOURCE_NAME = re.compile(r"hf:\S+|wikitext2|pileval|[^\s:]+\.(txt|raw|jsonl?|[ct]sv|parquet|arrow|bin|npy|gz|zst)")
COLUMNS = {"numpy.ndarray", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray"}
COLUMNS |= {"pandas.Series", "pandas.Index", "pandas.ExtensionArray"}
REMEDIES = {
    "DatasetDict": 'Give one split, as in data["test"].',
    "IterableDataset": "Give some of its rows, as in list(data.take(1000)).",
    "LazyFrame": "Give data.collect().",
    "RecordBatchReader": "Give data.read_all().",
    "dict": "If it holds columns, give pandas.DataFrame(data).",
    "generator": "Give list(data).",
}


@contextlib.contextmanager
def source_in_memory(data: Any) -> Iterator[Source]:
    """Its digest covers the rows as they are read, so Arrow's many ways to hold one value all give the same."""
    with tempfile.TemporaryDirectory(prefix="lossbook-") as folder:
        path, hasher = Path(folder, "rows.jsonl" if _is_ragged(data) else "rows.arrow"), blake3()
        for content in _write_jsonl(data, path) if path.suffix == ".jsonl" else _write_arrow(data, path):
            hasher.update(content.encode())
        if hasher.digest() == blake3().digest():
            raise InputError("The data in memory has no rows. Give some text to score.")
        digest = digest_of(["memory", hasher.hexdigest()])
        yield Source(
            digest=digest,
            name=f"data {digest[:12]} (in memory)",  # or the results on one dataset would replace those on another
            location="memory",
            files=(path,),
            labels=(LABEL,),
            size=path.stat().st_size,
            hashed=(HashedFile(path, stamp(path), digest),),
        )


def _is_ragged(data: Any) -> bool:
    """Whether some dicts of a list may lack the text column. In a table that would pass for null text."""
    if not isinstance(data, Sequence) or not all(isinstance(row, Mapping) for row in data):
        return False
    return any(row.keys() != data[0].keys() for row in data) and not all("text" in row for row in data)


def _write_jsonl(rows: Sequence[Mapping[str, Any]], path: Path) -> Iterator[str]:
    with path.open("w") as file:
        for row in rows:
            file.write(line := _json(dict(row)) + "\n")
            yield line


def _write_arrow(data: Any, path: Path) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        writer = None
        for table in _tables(data):
            writer = writer or stack.enter_context(pa.ipc.new_stream(str(path), table.schema))
            writer.write_table(table, BATCH_ROWS)
    for row in arrow_rows(path, LABEL, Reading(), Tally(), kind="arrow") if writer else ():
        yield repr(row.values)


def _tables(data: Any) -> Iterator[pa.Table]:
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(data).__mro__}
    if "datasets.Dataset" in kinds:
        if data.format["type"] == "custom":
            raise InputError("The Dataset has a transform, which its stored rows lack. Apply it with .map().")
        yield from data.with_format("arrow").iter(BATCH_ROWS)  # in the order of any `select` or `shuffle`
    elif "pandas.DataFrame" in kinds:
        index = data.index.set_names([None] * data.index.nlevels)  # a level may be called 1, or as another is
        levels = [(name, index.get_level_values(at)) for at, name in enumerate(data.index.names)]
        columns = [*((name, one) for name, one in levels if name is not None and name not in data), *data.items()]
        yield pa.table([_column(values) for _, values in columns], names=[str(name) for name, _ in columns])
    elif kinds & {"polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch"}:
        yield pa.table(data.to_arrow() if "polars.DataFrame" in kinds else data)
    elif kinds & COLUMNS:
        yield _from_list(data.to_pylist() if hasattr(data, "to_pylist") else list(data))
    elif isinstance(data, Sequence) and not isinstance(data, bytes):
        yield _from_list(list(data))
    else:
        remedy = "Give a path, a list of strings or of dicts, a DataFrame, an Arrow table or a datasets.Dataset."
        raise InputError(f"A {type(data).__name__} cannot be used as data. {REMEDIES.get(type(data).__name__, remedy)}")


def _from_list(items: list[Any]) -> pa.Table:
    if items and all(isinstance(item, Mapping) for item in items):
        names = dict.fromkeys(name for item in items for name in item)
        return pa.table({str(name): _column([item.get(name) for item in items]) for name in names})
    paths = [one for one in items if isinstance(one, os.PathLike) or (isinstance(one, str) and _is_file(one))]
    if paths or (items and all(isinstance(one, str) and _names_a_source(one) for one in items)):
        raise InputError(
            f"The strings of a list are the texts to score, and {str((paths or items)[0])[:200]!r} names a source. "
            'Give one path, folder or glob; or, if it is text, give rows such as {"text": ...}.'
        )
    for number, item in enumerate(items, 1):
        if not isinstance(item, str) and not _is_missing(item):
            raise InputError(
                f"Item {number:,} of the data is a {type(item).__name__}. Give only strings, or only dicts such as "
                '{"messages": ...} or {"input_ids": ...}.'
            )
    return pa.table({"text": _column(items)})


def _is_file(text: str) -> bool:
    return bool(FILE_NAME.fullmatch(text)) and os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113


def _names_a_source(text: str) -> bool:
    return bool(SOURCE_NAME.fullmatch(text)) or os.path.exists(text)  # noqa: PTH110 (it never raises)


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType") or (type(value) is float and value != value)


def _column(values: Any) -> Any:
    """What Arrow would change goes as JSON: it gives all dicts the same keys, makes 1.0 of a 1 or a True beside 1.5,
    and of a pandas period its number.
    """
    try:
        column = pa.array(values, from_pandas=True)
        is_mixed = pa.types.is_floating(column.type) and any(isinstance(one, int) for one in values)
        if not (is_mixed or re.search("struct<|extension<pandas", str(column.type))):
            return column
    except UnicodeEncodeError as error:
        raise InputError(f"A text in the data is not Unicode: {error}. Decode it again from its bytes.") from None
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    return pa.array([None if _is_missing(one) else _json(one) for one in values], pa.json_())


def _json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"A cell of the data is not plain data ({error}). Convert or drop its column.") from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else None if _is_missing(value) else as_json(value)
