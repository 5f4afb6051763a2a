"""Hub datasets, at one commit, through the `datasets` library.

A small parquet split, or one in CSV, is downloaded to the Hub's cache and read like local files. Any other is
streamed, so that taking 500 documents of C4 fetches little more than those.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.sources import hub
from lossbook.tasks.sources.formats import format_by_name
from lossbook.tasks.sources.options import Reading, Row, Tally
from lossbook.tasks.sources.splits import Purpose, usual_split

MAX_DOWNLOAD_BYTES = 64 << 20
MAX_DOWNLOAD_FILES = 16


@dataclass(frozen=True, kw_only=True)
class HubData:
    repo: hub.Repo
    config: str
    split: str


@dataclass(frozen=True, kw_only=True)
class HubFiles:
    """Files of a dataset's repository. Each is downloaded when the reader comes to it."""

    repo: hub.Repo
    names: tuple[str, ...]


def choose_part(repo: hub.Repo, word: str | None, purpose: Purpose) -> tuple[str, str]:
    """The config and split that `hf:NAME` or `hf:NAME:WORD` means. The word is a config if there is one so named."""
    config, split = hub.known(repo, ["dataset part", repo.commit, word, purpose], lambda: _part(repo, word, purpose))
    return config, split


def _part(repo: hub.Repo, word: str | None, purpose: Purpose) -> tuple[str, str]:
    with _online(repo):
        configs = _datasets().get_dataset_config_names(_address(repo), revision=repo.commit)
    try:
        builder = _builder(repo, word if word in configs else None)
    except InputError:
        if word in configs or len(configs) < 2:
            raise
        raise InputError(
            f"{repo.name} has the configs {', '.join(configs[:20])}. Name one, as in hf:{repo.name}:{configs[0]}:train."
        ) from None
    config, splits = builder.config.name, [str(split) for split in builder.config.data_files]
    if word is None or word in configs:
        word = usual_split(splits, purpose, repo.name, example=f"hf:{repo.name}:{config}:")
    elif word not in splits:
        raise InputError(f"{repo.name} has no config or split {word}. Choose from {', '.join(configs[:20] + splits)}.")
    return config, word


def matching_files(repo: hub.Repo, pattern: str) -> list[str]:
    """The files that a path, a folder or a glob stands for in the repository, in order."""
    if (repo.folder / pattern).is_file():
        return [pattern]
    return list(hub.known(repo, ["dataset glob", repo.commit, pattern], lambda: _glob(repo, pattern)))


def _glob(repo: hub.Repo, pattern: str) -> list[str]:
    from huggingface_hub import HfFileSystem

    with _online(repo):
        remote, root = HfFileSystem(), f"datasets/{repo.name}@{repo.commit}/"
        matches = cast(dict[str, Any], remote.glob(root + pattern, detail=True)).items()
        found = (file for url, info in matches for file in ([url] if info["type"] == "file" else remote.find(url)))
        return sorted({file.removeprefix(root) for file in found}, key=lambda file: file.split("/"))


def split_files(data: HubData) -> list[str]:
    """The split's files if it is small and in parquet, or is in CSV; else none."""
    part = [data.repo.commit, data.config, data.split]
    parquet = hub.known(data.repo, ["dataset files", *part], lambda: _small_parquet_files(data))
    return list(parquet or hub.known(data.repo, ["dataset tables", *part], lambda: _csv_files(data)))


def stream(data: HubData, label: str, reading: Reading, tally: Tally) -> Iterator[Row]:
    from lossbook.tasks.sources.arrow_rows import BATCH_ROWS, batch_rows

    with _online(data.repo):
        builder = _split_builder(data)
        # Undecoded, so that a column of images or sound needs no further package.
        dataset = builder.as_streaming_dataset(data.split).decode(False)
        if builder.name in ("parquet", "arrow"):  # as batches, which keep the columns' types
            found = (batch for table in dataset.with_format("arrow").iter(BATCH_ROWS) for batch in table.to_batches())
            yield from batch_rows(found, label, reading, tally, kind=builder.name)
        else:
            yield from (Row(values=row, where=f"{label}, row {number}") for number, row in enumerate(dataset, 1))


def _datasets() -> Any:
    import datasets

    # One counts downloads; the other asks a further service, which knows only the newest commit.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    return datasets


def _address(repo: hub.Repo) -> str:
    """With the bare name, `datasets` would prefer a local folder of that name."""
    return f"hf://datasets/{repo.name}" if Path(repo.name).exists() else repo.name


def _builder(repo: hub.Repo, config: str | None) -> Any:
    with _online(repo):
        builder = _datasets().load_dataset_builder(_address(repo), config, revision=repo.commit)
    if type(builder).__name__ == "Cache":  # what `datasets` falls back on, whatever its commit
        raise hub.UnreachableError(f"The Hub could not be reached for the dataset {repo.name}. Check the network.")
    return builder


def _split_builder(data: HubData) -> Any:
    builder = _builder(data.repo, data.config)
    if data.split not in builder.config.data_files:
        splits = ", ".join(map(str, builder.config.data_files))
        raise InputError(f"{data.repo.name} has no split {data.split} in {data.config}. Choose from {splits}.")
    return builder


def _small_parquet_files(data: HubData) -> list[str]:
    from huggingface_hub import HfFileSystem

    builder = _split_builder(data)
    urls = builder.config.data_files[data.split]
    if builder.name != "parquet" or builder.config.columns or builder.config.filters or len(urls) > MAX_DOWNLOAD_FILES:
        return []
    files = _names(data, urls)
    with _online(data.repo):
        size = sum(HfFileSystem().info(url)["size"] for url in urls)
    return files if all(files) and size <= MAX_DOWNLOAD_BYTES else []


def _csv_files(data: HubData) -> list[str]:
    """`datasets` would read them with pandas, which makes null of `NA` and 7 of `007`."""
    builder = _split_builder(data)
    files = _names(data, builder.config.data_files[data.split]) if builder.name == "csv" else []
    if any(format_by_name(Path(file)) not in ("csv", "tsv") for file in files):
        raise InputError(f"{data.repo.name} keeps its tables in an archive, or elsewhere. Download and unpack them.")
    return files


def _names(data: HubData, urls: list[str]) -> list[str]:
    """Empty for a file that is not in the repository."""
    return [url.partition(f"@{data.repo.commit}/")[2] for url in urls]


@contextlib.contextmanager
def _online(repo: hub.Repo) -> Iterator[None]:
    """`datasets` raises all kinds of errors for data that it cannot read, and those are the data's fault."""
    if not repo.online:
        raise hub.not_here(repo, "that part")
    try:
        with hub.hub_errors("dataset", repo.name):
            yield
    except (LossbookError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
        raise InputError(f"The dataset {repo.name} cannot be read: {cause}. Check its Hub page.") from None
