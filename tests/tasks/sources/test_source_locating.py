import os
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lossbook.store.errors import InputError
from lossbook.tasks.sources.documents import read_documents
from lossbook.tasks.sources.in_memory import source_in_memory
from lossbook.tasks.sources.locate import locate_source
from lossbook.tasks.sources.options import Reading, Tally
from lossbook.tasks.sources.tokenized import token_file

from input_samples import put, source_at, texts


@pytest.fixture
def corpus(tmp_path):
    for name in ("b.txt", "a/z.txt", "c é.TXT", "README.md", "LICENSE", ".hidden", ".lossbook/x.txt", "a/Thumbs.db"):
        put(tmp_path / "corpus" / name, name)
    return tmp_path / "corpus"


def test_a_folder_gives_its_data_files_in_order_even_with_a_link_back_up(corpus):
    (corpus / "a/up").symlink_to(corpus)
    assert texts(corpus) == ["a/z.txt", "b.txt", "c é.TXT"]


def test_a_glob_is_relative_to_the_base_and_a_name_with_brackets_is_no_glob(corpus):
    base = corpus.rename(corpus.with_name("[1]"))
    assert locate_source("**/*", base=base).digest == source_at(base).digest
    source = locate_source("**/*.txt", base=base)
    assert (source.name, source.files) == ("**/*.txt", (base / "a/z.txt", base / "b.txt"))
    assert pickle.loads(pickle.dumps(source)) == source


def test_the_digest_follows_bytes_format_and_order_and_never_names(corpus, tmp_path):
    first = source_at(corpus).digest
    moved = shutil.copytree(corpus, tmp_path / "moved")
    (moved / "b.txt").rename(moved / "bb.raw")
    assert source_at(moved).digest == first
    assert source_at(shutil.copy(moved / "bb.raw", tmp_path / "bb.csv")).digest != source_at(moved / "bb.raw").digest
    (moved / "bb.raw").rename(moved / "zz.txt")
    assert source_at(moved).digest != first
    stat = (corpus / "b.txt").stat()
    os.utime(put(corpus / "b.txt", "B.txt"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert source_at(corpus).digest != first


def test_a_name_is_relative_only_inside_the_base(corpus):
    assert locate_source(str(corpus / "a/../b.txt"), base=corpus).name == "b.txt"
    assert locate_source("../b.txt", base=corpus / "a").name == (corpus / "b.txt").as_posix()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bb.txt", "Did you mean b.txt"),
        ("wikitext-2", "Did you mean wikitext2"),
        ("*.jsonl", "no data files"),
        ("org/name", "hf:NAME"),
        ("x" * 5000, "no file"),
        ("", "names no data"),
    ],
    ids=lambda value: value[:20],
)
def test_a_source_that_is_not_there_gets_a_remedy(corpus, spec, message):
    with pytest.raises(InputError, match=message):
        locate_source(spec, base=corpus)


def test_token_files_are_told_from_text(tmp_path):
    assert token_file(source_at(put(tmp_path / "a.BIN", b"\1\0")))
    for columns, expected in [({"input_ids": [[1]]}, True), ({"input_ids": [[1]], "Text": ["a"]}, False)]:
        pq.write_table(pa.table(columns), tmp_path / "a.parquet")
        assert bool(token_file(source_at(tmp_path / "a.parquet"), "text")) == expected
    pq.write_table(pa.table({"word": ["input_ids"]}), tmp_path / "a.parquet")
    assert not token_file(source_at(tmp_path / "a.parquet"))


def test_a_saved_dataset_gives_the_split_for_the_purpose_without_its_caches(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": [f"{name} {n}" for n in range(3)]}) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 1, "test": 2})
    put(tmp_path / "saved/test/cache-1.arrow", b"left by map")
    assert texts(tmp_path / "saved") == texts(tmp_path / "saved/test") == ["test 0", "test 1", "test 2"]
    assert "train split" in locate_source("saved", base=tmp_path, purpose="calibrate").notes[0]


def test_subfolders_are_read_whatever_their_names_and_skipped_files_are_counted(corpus):
    named = [f"{folder}/x.txt" for folder in ("citation", "license", "notice", "old~", "readme")]
    for name in named:
        put(corpus / name, name)
    assert texts(corpus)[3:] == named
    (note,) = source_at(corpus).notes
    assert "4 files and 1 folder as not data (.hidden, .lossbook/, LICENSE, README.md, a/Thumbs.db)" in note
    assert "3 files as" in locate_source("corpus/**/*", base=corpus.parent).notes[0]
    assert (texts(corpus / "LICENSE"), source_at(corpus / "notice").notes) == (["LICENSE"], ())


@pytest.mark.parametrize(
    "name",
    ["_committed_123", "_SUCCESS", "_temporary/0/part-1.jsonl", "_manifest.json", ".part-0.crc", "dataset_info.json"],
)
def test_a_writers_own_files_are_skipped_and_named(tmp_path, name):
    for folder, data, content in [("rows", "part-0.jsonl", '{"text": "a"}'), ("plain", "part-0", "a")]:
        put(tmp_path / folder / data, content)
        digest = source_at(tmp_path / folder).digest
        put(tmp_path / folder / name, '{"text": "added part-0"}')
        source = source_at(tmp_path / folder)
        assert (texts(tmp_path / folder), source.digest) == (["a"], digest) and name in source.notes[0]


@pytest.mark.parametrize(
    "name", ["MANIFEST", "files.txt", "part-0.crc", "stats.json", "index.jsonl", "runs.csv", "_delta_log/0.json"]
)
def test_what_may_only_describe_the_tables_beside_it_is_refused(tmp_path, name):
    put(tmp_path / "in/part-0.jsonl", '{"text": "a"}')
    put(tmp_path / "in" / name, "description\nMy data" if name.endswith(".csv") else '{"description": "My data"}')
    with pytest.raises(InputError, match=r"glob|Delta"):
        texts(tmp_path / "in", skip_bad=True)
    assert texts(tmp_path / "in/part-*.jsonl") == ["a"]


def test_an_underscore_hides_no_document_and_no_partition(tmp_path):
    for name in ("code/__init__.py", "code/main.py", "code/_vendor/six.py", "rows/_c0=1/a.jsonl"):
        put(tmp_path / name, '{"text": "a"}')
    assert (len(texts(tmp_path / "code")), texts(tmp_path / "rows")) == (3, ["a"])


def test_a_dict_that_lacks_the_text_is_a_bad_row_as_in_a_file():
    lacking, null = [{"text": "a", "n": 1}, {"txt": "b"}], [{"text": "a", "n": 1}, {"text": None, "txt": "b"}]
    with source_in_memory(lacking) as source, source_in_memory(null) as other:
        with pytest.raises(InputError, match=r"2: the row has no column 'text'.*--skip-bad"):
            list(read_documents(source, Reading(), Tally()))
        (document,) = read_documents(source, Reading(skip_bad=True), tally := Tally())
        assert (document.text, document.meta, tally.bad) == ("a", {"n": 1}, 1)
        assert len(list(read_documents(other, Reading(), Tally()))) == 1 and source.digest != other.digest
