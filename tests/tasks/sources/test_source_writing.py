import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lossbook.store.errors import InputError
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.row_writer import EXTENSIONS, write_rows

from input_samples import documents, jsonl, put, source_at, texts


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_rows_are_chosen_by_document_number_and_read_back_whole(tmp_path, extension):
    rows = [{"text": None}, {"text": "a"}, {"text": 7}, {"text": ""}, {"text": 'é,\t"\nb', "late": "column"}]
    put(tmp_path / "in/a.jsonl", jsonl(rows))
    put(tmp_path / "in/b.csv", 'text\n"whole\nfile"')
    source, out = source_at(tmp_path / "in"), tmp_path / "new" / f"out{extension}"
    assert write_rows(source, Reading(skip_bad=True), lambda number: number > 0, out) == 3
    assert texts(out) == ["", 'é,\t"\nb', "whole\nfile"]
    assert documents(out)[1].meta == {"late": "column"}
    assert write_rows(source, Reading(skip_bad=True), lambda _: False, out) == 0
    assert texts(out) == []


def test_jsonl_lines_are_kept_as_they_were_written(tmp_path):
    lines = ['{ "n":1.50 ,"text":"\\u00e9"}\n', '{"text": "b"}\n']
    write_rows(source_at(put(tmp_path / "a.jsonl", "".join(lines))), Reading(), lambda n: n == 0, tmp_path / "b.jsonl")
    assert (tmp_path / "b.jsonl").read_text() == lines[0]


def test_parquet_keeps_its_schema_and_values(tmp_path):
    columns = {
        "text": pa.array(["a", None, "b", "c", "d"], pa.large_string()),
        "n": pa.array(range(5), pa.int8()),
        "at": pa.array(range(5), pa.timestamp("ms", "UTC")),
    }
    table = pa.table(columns, metadata={"made": "here"})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert write_rows(source_at(tmp_path / "a.parquet"), Reading(), lambda n: n % 2 == 1, tmp_path / "b.parquet") == 2
    assert pq.read_table(tmp_path / "b.parquet").equals(table.take([2, 4]), check_metadata=True)


def test_a_failure_leaves_the_old_file_and_the_source_is_never_overwritten(tmp_path):
    source = source_at(put(tmp_path / "a.jsonl", '{"text": "a"}\nbroken\n'))
    out = put(tmp_path / "b.jsonl", "old")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "a.jsonl")
    for name, message in [("b.jsonl", "line 2"), ("link.jsonl", "also an input"), ("b.xlsx", "parquet")]:
        with pytest.raises(InputError, match=message):
            write_rows(source, Reading(), lambda _: True, tmp_path / name)
    assert out.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("extension", [".csv", ".tsv"])
def test_a_table_holds_no_live_formulas_and_says_so(tmp_path, extension):
    live, inert = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["-1.5", "a=b"]
    source = source_at(put(tmp_path / "a.jsonl", jsonl({"text": text, "=n": -3} for text in live + inert)))
    notes, out = [], tmp_path / f"out{extension}"
    write_rows(source, Reading(), lambda _: True, out, note=notes.append)
    assert texts(out) == [f"'{text}" for text in live] + inert
    assert documents(out)[0].meta == {"'=n": "-3"}
    assert "7 cells now start with an apostrophe" in notes[0]
