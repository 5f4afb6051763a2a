import bz2
import contextlib
import csv
import datetime
import gzip
import io
import json
import lzma
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lossbook.store.errors import InputError
from lossbook.tasks.sources import json_rows, plain_text
from lossbook.tasks.sources.options import MAX_ROW_CHARACTERS, Reading, Tally
from lossbook.tasks.sources.rows import read_rows
from lossbook.tasks.sources.text_files import read_settings_text

from input_samples import documents, jsonl, put, source_at, texts

TEXTS = ['Café, "naïve"; 東京', "NA", "007", "", "two\nlines", " a\u2028b\x85c\td ", "None"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def table(rows, separator=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(columns, **options):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, **options)
    return out.getvalue()


FILES = {
    "a.jsonl": jsonl(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, "\t"),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n{text}\n  \n".encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "upper case": lambda text: text.replace("text", "TEXT").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd frames": lambda text: zstd(text[:9].encode()) + zstd(text[9:].encode()),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_documents(tmp_path, name):
    for way, save in SAVED.items():
        path = put(tmp_path / (name.upper() + (".gz" if way == "gzip" else "")), save(FILES[name]))
        assert [{**document.meta, "text": document.text} for document in documents(path)] == ROWS, way


@pytest.mark.parametrize("way", ["gzip", "zstd frames", "bzip2", "xz"])
def test_a_damaged_archive_is_refused(tmp_path, way):
    packed = SAVED[way](FILES["a.jsonl"])
    with pytest.raises(InputError, match="damaged"):
        texts(put(tmp_path / "a.txt", packed[:10] + b"\xff" * 40 + packed[50:]))


@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_token_ids_are_never_taken_for_text(tmp_path, encoding):
    for width in "HI":
        ids = struct.pack(f"<8{width}", 32, 3797, 11, 262, 3290, 13, 198, 50256) * 20
        with pytest.raises(InputError, match="binary data"):
            texts(put(tmp_path / "ids.raw", ids), encoding=encoding)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", FILES["a.jsonl"]),
        ("a.json", FILES["a.jsonl"]),
        ("a.jsonl", FILES["a.json"]),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.csv", table(ROWS, ";")),
        ("a.csv", "sep=|\n" + table(ROWS, "|")),
        ("a.csv", "Export, March\n\n" + table(ROWS)),
        ("a.csv", "Export;\n;\n" + table(ROWS, ";").replace("text", "Body")),
        ("a.csv", "Reviews\n" + table(ROWS)),
        ("a.csv", "Title,\n" + table(ROWS).replace("text", "Body")),
        ("a.csv", "Reviews\n\n" + table([{"text": text} for text in TEXTS])),
        ("a.csv", "My texts\n" + table([{"text": text} for text in TEXTS])),
        ("a.csv", table(ROWS).replace("id,", ",", 1)),
        ("a.parquet", parquet({"body": pa.array(TEXTS).dictionary_encode(), "n": range(7)}, row_group_size=2)),
        ("no-extension", parquet({"text": [text.encode() for text in TEXTS]})),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_other_layouts_give_the_same_texts(tmp_path, name, content):
    assert texts(put(tmp_path / name, content)) == TEXTS


@pytest.mark.filterwarnings("ignore:.*infer_string")
def test_fastparquet_and_feather_files_are_read(tmp_path):
    import fastparquet
    import pandas as pd
    from pyarrow import feather

    frame = pd.DataFrame({"text": [*TEXTS, None], "doc": [{"body": text} for text in [*TEXTS, None]]})
    fastparquet.write(str(tmp_path / "a.parquet"), frame)
    feather.write_feather(frame, tmp_path / "a.feather")
    for name in ("a.parquet", "a.feather"):
        assert texts(tmp_path / name) == texts(tmp_path / name, field="doc.body") == TEXTS


def test_unquoted_commas_in_one_column_and_quotes_in_tsv_stay_text(tmp_path):
    assert texts(put(tmp_path / "a.csv", "text\na, b\nc, d\ne, f\n")) == ["a, b", "c, d", "e, f"]
    assert texts(put(tmp_path / "a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n')) == ['"Hi" she said', '"open']
    assert texts(put(tmp_path / "b.csv", "id~text\n1~a,b\n"), delimiter="~") == ["a,b"]


@given(st.text("a\r\n\ufeffé😀"), st.integers(1, 5))
def test_a_text_file_is_one_document_wherever_its_pieces_are_cut(tmp_path, monkeypatch, text, size):
    monkeypatch.setattr(plain_text, "PIECE_CHARACTERS", size)
    path = put(tmp_path / "a.txt", text)
    pieces = documents(path)
    assert [piece.more for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    assert "".join(piece.text for piece in pieces) == text.removeprefix("\ufeff").replace("\r\n", "\n")
    assert [row.values for row in read_rows(source_at(path), Reading(raw=True), Tally())] == [{"text": text}]


@settings(max_examples=50)
@given(st.lists(st.text('a "\\,]}\r\n\0\u2028\ufeff😀'), min_size=1, max_size=5), st.integers(1, 40))
def test_any_text_comes_back_from_json_wherever_its_blocks_are_cut(tmp_path, monkeypatch, written, size):
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", size)
    rows = [{"text": text, "n": -1.5e10} for text in written]
    assert texts(put(tmp_path / "a.json", json.dumps(rows))) == written
    assert texts(put(tmp_path / "a.jsonl", jsonl(rows))) == written


@given(st.lists(st.text('ab ,;|\t"\né'), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_text_comes_back_from_csv_with_any_separator(tmp_path, written, separator):
    rows = [{"id": number, "text": text} for number, text in enumerate(written)]
    path = put(tmp_path / "a.csv", table(rows, separator))
    try:
        assert texts(path) == written
    except InputError as error:  # each line of a cell could be a row
        assert "--quoting" in str(error) and separator in "\t|" and any("\n" in text for text in written)
        assert texts(path, quoting="csv") == written


def test_null_text_is_counted_and_meta_is_strict_json(tmp_path):
    columns = {
        "text": [None, "a"],
        "on": [None, datetime.date(2024, 1, 2)],
        "x": [0, float("nan")],
        "b": [b"", b"\xff"],
    }
    (document,) = documents(put(tmp_path / "a.parquet", parquet(columns)), tally := Tally())
    assert (tally.null, document.meta) == (1, {"on": "2024-01-02", "x": None, "b": "<1 bytes>"})


def test_a_dotted_field_reaches_into_objects_and_lists(tmp_path):
    rows = [{"a.b": "flat", "Doc": {"turns": [{"say": "deep", "n": 1}]}}, {"a.b": "", "Doc": None}]
    path, tally = put(tmp_path / "a.jsonl", jsonl(rows)), Tally()
    assert texts(path, field="a.b") == ["flat", ""]
    (document,) = documents(path, tally, field="doc.turns.0.say")
    assert (document.text, document.meta["Doc"], tally.null) == ("deep", {"turns": [{"n": 1}]}, 1)


@pytest.mark.parametrize(
    ("name", "content", "message", "options"),
    [
        ("a.txt", "x\ncafé".encode("cp1252"), "line 2.*0xE9.*--encoding", {"encoding": "cp1252"}),
        ("a.txt", "café".encode("utf-16-le"), "--encoding utf-16-le", {"encoding": "utf-16-le"}),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2.*--encoding", {"encoding": "latin-1"}),
        ("a.json", '{"data": [{"text": "café"}]}'.encode("cp1252"), "--encoding", {"encoding": "latin-1"}),
        ("a.jsonl", jsonl([{"title": "a", "body": "café"}]), "title, body.*--field", {"field": "BODY"}),
        ("a.jsonl", jsonl([{"Text": "a", "TEXT": "café"}]), "'Text' and 'TEXT'.*--field", {"field": "TEXT"}),
        ("a.csv", "id;m|body\n1;2|café\n", "--delimiter", {"delimiter": "|", "field": "body"}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path, name, content, message, options):
    path = put(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        texts(path)
    assert texts(path, **options)[0].endswith("café")


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"text": "cut', "not valid JSON"),
        ("a.jsonl", b"# a comment", "no comments"),
        ("a.jsonl", b"[1]", "must be an object"),
        ("a.jsonl", b'{"text": 7}', "holds 7, not text"),
        ("a.jsonl", b'{"other": "x"}', "no column 'text'"),
        ("a.jsonl", b'{"text": "a", "m": ["\\ud83d"]}', "surrogate"),
        ("a.jsonl", b'{"text": "\xff"}', "0xFF"),
        ("a.jsonl", b'{"text": "a", "n": ' + b"9" * 5000 + b"}", "digits"),
        ("a.jsonl", b'{"text": "a", "m": ' + b"[" * 200 + b"]" * 200 + b"}", "nests deeper"),
        ("a.jsonl", b"[" * 100_000, "nests deeper"),
        ("a.csv", b"2,a,b", "3 cells"),
        ("a.csv", b'2,"open', "quoted cell"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_a_bad_row_is_named_by_file_and_line_or_skipped_and_counted(tmp_path, name, bad, cause):
    around = b'id,text\n1,a\n%b\n3,"b"\n' if name == "a.csv" else b'{"text": "a"}\n\n%b\n{"text": "b"}\n'
    path, tally = put(tmp_path / name, around % bad), Tally()
    with pytest.raises(InputError, match=f"^{name}, line 3: .*{cause}.*--skip-bad"):
        texts(path)
    assert texts(path, tally, skip_bad=True) == ["a", "b"]
    assert (tally.bad, tally.first_bad[: len(name) + 8]) == (1, f"{name}, line 3")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(FILES["a.jsonl"].encode())[:-9], "cut short"),
        ("a.jsonl.zst", zstd(FILES["a.jsonl"].encode())[:-9], "cut short"),
        ("a.parquet", parquet({"text": TEXTS})[:-9], "cut short"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2.*closing bracket"),
        ("a.json", '[{"text": "a"},\n{"text": "b" "n": 1}, {"text": "and so on"}]', "line 2.*not valid JSON"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', "more after the array"),
        ("a.xlsx", b"PK\3\4 and so on", "office document"),
        ("a.csv", "This first line is a sentence and no header\nand so on\n", "not a header"),
        ("a.jsonl", jsonl([{"id": "x", "messages": []}]), "--protocol responses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_whole_is_refused_even_with_skip_bad(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        texts(put(tmp_path / name, content), skip_bad=True)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.zst", b'{"text": "', b"a"),
        ("a.jsonl.zst", b"", b"\n"),
        ("a.json.zst", b'[{"text": "', b"a"),
        ("a.csv.zst", b'text\n"', b"a" * 1023 + b"\n"),
        ("a.txt.zst", b"", b"a"),
    ],
    ids=lambda value: repr(value[:12]),
)
@pytest.mark.usefixtures("in_ci")
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_at_the_limit(tmp_path, name, start, filler):
    path = put(tmp_path / name, zstd(start) + zstd(filler * ((1 << 20) // len(filler))) * 10_000)
    with pytest.raises(InputError, match="limit"):
        texts(path, skip_bad=True)


def test_a_parquet_row_over_the_limit_is_refused(tmp_path):
    path = put(tmp_path / "a.parquet", parquet({"text": ["a", "a" * (MAX_ROW_CHARACTERS + 1)]}, compression="zstd"))
    with pytest.raises(InputError, match=r"row 2.*limit"):
        texts(path)


def test_rows_come_before_the_rest_of_the_file_is_read(tmp_path):
    path = put(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(ROWS).encode() * 5000)[:-20])
    assert next(read_rows(source_at(path), Reading(), Tally())).where == "a.jsonl.gz, line 1"


SAMPLES = {name: text.encode() for name, text in FILES.items()} | {"a.parquet": parquet({"text": TEXTS})}


@settings(max_examples=200)
@given(st.sampled_from(sorted(SAMPLES)), st.integers(0, 700), st.integers(0, 9), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_gives_clean_documents_or_an_input_error(tmp_path, name, at, cut, patch, skip_bad):
    at %= len(SAMPLES[name])
    path = put(tmp_path / name, SAMPLES[name][:at] + patch + SAMPLES[name][at + cut :])
    with contextlib.suppress(InputError):
        for document in documents(path, skip_bad=skip_bad):
            json.dumps([document.text, document.meta], ensure_ascii=False, allow_nan=False).encode()


def test_settings_survive_any_editor_and_a_legacy_encoding_is_named(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        assert read_settings_text(put(tmp_path / "a.toml", 'a = "é"\r\n'.encode(encoding))) == 'a = "é"\n'
    with pytest.raises(InputError, match=r"line 2.*UTF-8"):
        read_settings_text(put(tmp_path / "a.toml", '\na = "é"'.encode("cp1252")))
    with pytest.raises(InputError, match="cannot be read"):
        read_settings_text(tmp_path / "missing.toml")
