"""A file with two plausible readings is refused with the option that settles it, and what is left out is noted."""

import csv
import io
import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.tasks.sources.options import Reading, Tally
from lossbook.tasks.steps.documents import read, read_stream, reading_notes

from input_samples import documents, jsonl, put, source_at, texts

SWALLOWED = 'id\ttext\n1\t"It opens\n2\tgoes on\n3\tand closes"\n'


def notes_of(path, **options):
    texts(path, tally := Tally(), **options)
    return " ".join(tally.facts()["notes"])


def test_a_cell_that_says_text_does_not_make_its_row_the_header(tmp_path):
    path = put(tmp_path / "a.csv", ",type,content\n0,text,The cat sat\n1,code,print(1)\n")
    assert texts(path) == texts(path, field="content") == ["The cat sat", "print(1)"]
    with pytest.raises(InputError, match="no column 'text'"):
        texts(path, field="text")
    assert texts(put(tmp_path / "b.csv", "sentence\nHello\ntext\nBye\n")) == ["Hello", "text", "Bye"]
    assert texts(put(tmp_path / "c.csv", "label,text\npos,text\nneg,b\n")) == ["text", "b"]


@pytest.mark.parametrize(
    ("content", "field", "expected"),
    [
        ("1,Great movie\n0,Bad film\n", None, ["Great movie", "Bad film"]),
        ("1,Great movie\n", None, ["Great movie"]),
        ("Great movie;4,5\nBad film;1\n", None, ["Great movie", "Bad film"]),
        ("NA,Great movie\n0,Bad film\n", "column_2", ["Great movie", "Bad film"]),
        ("pos\tGreat\nneg\tBad\n", "column_2", ["Great", "Bad"]),
        ("Great movie\nBad film\n", None, ["Great movie", "Bad film"]),
        ("0,text,Hello\n1,code,pass\n", "column_3", ["Hello", "pass"]),
        ("text,The cat sat\ncode,pass\n", "column_2", ["The cat sat", "pass"]),
        ("text,Hello\ntext,Bye\n", "column_2", ["Hello", "Bye"]),
        ("The cat sat.,abc\nA dog ran.,3\n", "column_1", ["The cat sat.", "A dog ran."]),
        ("1,Great movie,unknown\n0,Bad film,3\n", "column_2", ["Great movie", "Bad film"]),
        ("Excellent\nThe cat sat.\n", None, ["Excellent", "The cat sat."]),
        ("Great story\nThe cat sat.\n", None, ["Great story", "The cat sat."]),
        ("good\nbad\nthe cat sat\nthe dog ran\n", None, ["good", "bad", "the cat sat", "the dog ran"]),
        ("2024-01-02,好\n2024-01-03,不好\n", None, ["好", "不好"]),
    ],
)
def test_a_table_without_a_header_is_refused_and_loses_no_row_with_the_option(tmp_path, content, field, expected):
    path = put(tmp_path / "a.csv", content)
    with pytest.raises(InputError, match=r"line 1.*--no-header"):
        texts(path, skip_bad=True)
    assert texts(path, no_header=True, field=field) == expected


def ten_rows(folder, header, row):
    expected = [f"The cat sat {at} times." for at in range(10)]
    lines = [header, *(row.format(at=at, text=text) for at, text in enumerate(expected))]
    return put(folder / "a.csv", "\n".join(lines)), expected


@pytest.mark.parametrize(
    ("header", "row"),
    [
        *((name, "{text}") for name in ("sentence", "lyrics", "文本")),
        ("lyrics,", "{text},"),
        ("id,Satz", "{at},{text}"),
        ("text,0,1", "{text},0.5,0.{at}"),
        ("text,Is it good?", "{text},yes"),
        ("text,source", "{text},source"),
        ("review,sentiment", "{text},positive"),
    ],
)
def test_an_ordinary_header_needs_no_option(tmp_path, header, row):
    path, expected = ten_rows(tmp_path, header, row)
    assert texts(path) == expected
    assert "--no-header" not in notes_of(path)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        *((name, "{text}") for name in ("data", "Review Text", "ReviewText", "Satz")),
        (",songs", "{at},{text}"),
        (",0", "{at},{text}"),
        ("Timestamp,What did you think?", "2024-01-02,{text}"),
    ],
)
def test_a_header_of_unknown_names_is_found_by_its_text_column_or_its_line(tmp_path, header, row):
    path, expected = ten_rows(tmp_path, header, row)
    with pytest.raises(InputError, match=r"--field.*--header-line.*--no-header"):
        texts(path)
    assert texts(path, field=header.split(",")[-1]) == texts(path, header_line=1) == expected


@pytest.mark.parametrize(
    "others", [{"tags": ["Ann Lee"]}, {"meta": {"license": "CC BY"}}, {"id": "a1", "url": "https://a.example"}]
)
def test_what_describes_a_text_is_no_rival_to_it(tmp_path, others):
    path = put(tmp_path / "a.jsonl", jsonl([{"content": "The cat sat"} | others, {"content": ""} | others]))
    assert texts(path) == ["The cat sat", ""]


@pytest.mark.parametrize("others", [{"authors": ["Ann Lee"]}, {"info": {"license": "CC BY"}}])
def test_words_in_a_nested_column_need_the_text_column_named(tmp_path, others):
    path = put(tmp_path / "a.jsonl", jsonl([{"content": "The cat sat"} | others, {"content": ""} | others]))
    with pytest.raises(InputError, match="--field"):
        texts(path)
    assert texts(path, field="content") == ["The cat sat", ""]


def test_a_tsv_from_excel_has_quotes_round_its_commas(tmp_path):
    content = 'id\ttext\r\n1\t"a, b"\r\n2\tc\r\n3\t"d, e"\r\n4\t"f, g"\r\n'
    assert texts(put(tmp_path / "a.tsv", content)) == ["a, b", "c", "d, e", "f, g"]
    with pytest.raises(InputError, match="--quoting"):
        texts(put(tmp_path / "a.tsv", content + "5\th, i\r\n"))


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Satz\nGuten Tag\n", 1),
        ("0,1\n7,Guten Tag\n", 1),
        ("Exported,2024-01-02\nid,text\n1,Guten Tag\n", 2),
        ("Text\nid,text\n1,Guten Tag\n", 2),
        ("Text\nid,text,\n1,Guten Tag\n", 2),
        ("Reviews\ntext\nGuten Tag\n", 2),
        ("memo\n" * 300 + "id,text\n1,Guten Tag\n", 301),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_header_that_does_not_show_itself_is_named_by_its_line(tmp_path, content, line):
    path = put(tmp_path / "a.csv", content)
    with pytest.raises(InputError, match="--header-line"):
        texts(path)
    assert texts(path, header_line=line) == ["Guten Tag"]
    with pytest.raises(InputError, match="no header on line 999"):
        texts(path, header_line=999)


@pytest.mark.parametrize(
    ("name", "content", "as_text", "as_syntax"),
    [
        ("a.tsv", SWALLOWED, ['"It opens', "goes on", 'and closes"'], ["It opens\n2\tgoes on\n3\tand closes"]),
        ("a.csv", 'id,text\n1,"a\n2,b"\n', ['"a', 'b"'], ["a\n2,b"]),
        ("a.csv", 'tag|text\nx|"a\n\ny|b"\n', ['"a', 'b"'], ["a\n\ny|b"]),
        ("a.tsv", 'text\tn\n"a\t1\nb"\t2\n', ['"a', 'b"'], ["a\t1\nb"]),
        ("a.tsv", 'text\tn\n"a\t1\nb"\t\n', ['"a', 'b"'], ["a\t1\nb"]),
        ("a.tsv", 'id\ttext\n1\t"a\n1b\tb"\n', ['"a', 'b"'], ["a\n1b\tb"]),
        ("a.tsv", 'text\n"a\nb"\n', ['"a', 'b"'], ["a\nb"]),
        ("a.tsv", 'id\ttext\n1\t"Go away."\n', ['"Go away."'], ["Go away."]),
        ("a.tsv", "id\ttext\n" + "1\ta\n" * 300 + '2\t"a\n3\tb"\n', ['"a', 'b"'], ["a\n3\tb"]),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_quotes_that_may_be_text_are_refused_until_the_option_says(tmp_path, name, content, as_text, as_syntax):
    path = put(tmp_path / name, content)
    with pytest.raises(InputError, match=r"--quoting csv.*--quoting none"):
        texts(path, skip_bad=True)
    assert texts(path, quoting="none")[-len(as_text) :] == as_text
    assert texts(path, quoting="csv")[-1:] == as_syntax


def test_one_row_with_a_single_reading_settles_the_quotes_of_its_file(tmp_path):
    unquoted = put(tmp_path / "a.tsv", SWALLOWED + '4\ta 5" disk\n5\t"Hi"\n')
    assert texts(unquoted) == ['"It opens', "goes on", 'and closes"', 'a 5" disk', '"Hi"']
    quoted = put(tmp_path / "b.tsv", 'id\ttext\n1\t"a, b"\n2\t"a 5"" disk"\n')
    assert texts(quoted) == ["a, b", 'a 5" disk']
    assert texts(put(tmp_path / "a.csv", 'id,text\n1,"Hello\nworld, again"\n')) == ["Hello\nworld, again"]


@pytest.mark.parametrize(
    ("rows", "remedy"),
    [
        ([{"id": "doc-a", "doc": {"body": "a cat"}}], "--field doc.body"),
        ([{"title": "On cats", "doc": {"text": "a cat, at length"}}], "--field doc.text"),
        ([{"id": "doc-a", "parts": [{"say": "a cat"}]}], "--field parts.0.say"),
        ([{"doc": {"body": "a cat"}}], "--field doc.body"),
        ([{"summary": "On cats", "steps": ["Feed the cat first"]}], "--field steps.0"),
        ([{"content": "On cats", "type": "a tale of cats"}], "more than one text column"),
        ([{"name": "doc-a", "body": None}], "no clear text column"),
        ([{"url": "https://a.example/b", "n": 1}], "no clear text column"),
        ([{"input_ids": "[1, 2, 3]"}], "no clear text column"),
        ([{"title": "On cats", "body": None}] * 150 + [{"title": "On dogs", "body": "a dog"}], "line 151.*'body'"),
        ([{"body": "a cat"}] * 150 + [{"body": "a cat", "text": "dog"}], "line 151.*'text'"),
        ([{"instruction": "Add them.", "input": "", "output": "4"}], "--protocol responses"),
        ([{"prompt": "Two and two?", "completion": [{"role": "assistant", "content": "4"}]}], "--protocol responses"),
        ([{"chosen": "Yes, it is.", "rejected": None}], "--protocol responses"),
        ([{"question": "Two and two?", "answer": 4}], "--field"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_text_column_is_not_guessed(tmp_path, rows, remedy):
    for name, content in (("a.jsonl", jsonl(rows)), ("a.json", jsonl(rows))):
        with pytest.raises(InputError, match=remedy):
            texts(put(tmp_path / name, content), skip_bad=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a", "text": "b"}', "'text' has two values"),
        ('{"data": [{"text": "a"}], "test": [{"text": "b"}]}', "'data' and in 'test'"),
        ('{"text": "About", "data": [{"text": "a"}]}', "'data' and in 'text'"),
        ('{"name": "My set", "train": [{"text": "a"}, {"text": "b"}]}', "more than one text column"),
    ],
)
def test_json_with_two_places_for_its_text_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        texts(put(tmp_path / "a.json", content))


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", "Export\nof March\nid,text\n1,a\n", "2 lines above the header"),
        ("a.csv", "id,text\n1,a\nid,text\n", "1 row repeats the header"),
        ("a.csv", "id,text\n1,a\n , \n", "1 row of blank cells"),
        ("a.csv", "# Export\n# of March\ntext\na\n", "2 lines above the header"),
        ("a.csv", "id, text\n1, a\n", "space after each separator"),
        ("a.json", '{"about": "My set", "data": [{"text": "a"}]}', "Left out beside it: about"),
        ("a.jsonl", '{"tags": ["b c"], "body": "a", "meta": {"from": "the web"}}', "The text is the column 'body'"),
        ("metadata.json", '{"version": "a"}', "The text is the column 'version'"),
        ("a.jsonl", '{"instruction": "b", "output": "c", "text": "a"}', "not instruction, output"),
    ],
)
def test_what_is_left_out_is_noted(tmp_path, name, content, note):
    path = put(tmp_path / name, content)
    assert texts(path) == ["a"]
    assert note in notes_of(path)


def test_text_files_that_are_something_else_are_noted_or_refused_and_clean_files_get_no_note(tmp_path):
    assert "looks like JSON" in notes_of(put(tmp_path / "a.jsonl.1", jsonl([{"text": "a"}])))
    assert "looks like token ids" in notes_of(put(tmp_path / "a.txt", "464 3797 " * 2000))
    assert "CR alone" in notes_of(put(tmp_path / "a.txt", "a\rb\r"))
    assert "2 rows have an empty text cell" in notes_of(put(tmp_path / "a.csv", "kg,text\n[kg],\n1,a\n2,\n"))
    assert "1 row looks like a total" in notes_of(put(tmp_path / "a.csv", "text,n\na,1\nTotal,1\n"))
    with pytest.raises(InputError, match="Markdown"):
        texts(put(tmp_path / "a.csv", "```csv\ntext\na\n```\n"))
    with pytest.raises(InputError, match="git lfs pull"):
        texts(put(tmp_path / "a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"))
    for name, content in [("a.txt", "1 cat"), ("a.csv", "id,text\n\n1,a\n\n"), ("a.jsonl", '{"id": "x", "text": "a"}')]:
        assert notes_of(put(tmp_path / name, content)) == ""


@pytest.mark.parametrize(("step", "arguments"), [(read, {}), (read_stream, {"cut": False})])
def test_a_reading_step_records_its_text_column_and_its_notes(tmp_path, step, arguments):
    put(tmp_path / "in/a.csv", "Export\nid,Text\n1,a\n")
    put(tmp_path / "in/b.jsonl", '{"TEXT": "b"}')
    store, source = Store.find(tmp_path / "store").create(), source_at(tmp_path / "in")
    facts = step.function(store, source=source, reading=Reading(), **arguments).facts
    assert facts["columns"] == {"text": ["Text", "TEXT"]}
    assert reading_notes("in", facts) == ["in: 1 line above the header was left out (see --header-line)."]


@pytest.mark.parametrize(
    "options", [{"quoting": "yes"}, {"header_line": 0}, {"header_line": "2"}, {"header_line": 1, "no_header": True}]
)
def test_a_wrong_table_option_is_refused(options):
    with pytest.raises(InputError, match=r"--quoting|--header-line"):
        Reading(**options)


CELLS = st.sampled_from(
    ["text", "id", "7", "", " ", "a cat", "Fine.", '"a', 'b"', '"c"', "d, e", "f;g", "h\ni", "j\tk"]
)
GRIDS = st.integers(1, 3).flatmap(
    lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1, max_size=4)
)


def outcome(path):
    """The documents with their other columns, or None if the file is refused or something in it is noted."""
    try:
        found = documents(path, tally := Tally())
    except InputError:
        return None
    return None if any(tally.counts.values()) or tally.null else (found, tally.facts())


@settings(max_examples=300)
@given(GRIDS, st.sampled_from(",;\t"), st.booleans(), st.data())
@pytest.mark.usefixtures("in_ci")
def test_no_cell_of_a_table_changes_unnoticed(tmp_path, grid, separator, quoted, data):
    def saved(rows):
        out = io.StringIO()
        csv.writer(out, delimiter=separator).writerows(rows)
        content = out.getvalue() if quoted else "".join(separator.join(row) + "\n" for row in rows)
        return put(tmp_path / ("a.tsv" if separator == "\t" else "a.csv"), content)

    rows = [["text", "id", "n"][: len(grid[0])], *grid]
    before = outcome(saved(rows))
    row, cell = data.draw(st.sampled_from(grid)), data.draw(st.integers(0, len(grid[0]) - 1))
    row[cell] += "z"
    after = outcome(saved(rows))
    assert after is None or after != before


@settings(max_examples=300)
@given(GRIDS, st.booleans())
def test_a_tsv_is_read_as_it_was_written_or_refused(tmp_path, grid, quoted):
    rows = [["id", "text"], *([str(number), " ".join(row)] for number, row in enumerate(grid))]
    assume(quoted or not any(set(text) & set("\t\n") for _, text in rows))
    out = io.StringIO()
    csv.writer(out, delimiter="\t", **({} if quoted else {"quoting": csv.QUOTE_NONE, "quotechar": None})).writerows(
        rows
    )
    path = put(tmp_path / "a.tsv", out.getvalue())
    try:
        found = texts(path)
    except InputError as error:
        assert "--quoting" in str(error)
        found = texts(path, quoting="csv" if quoted else "none")
    assert found == [text for _, text in rows[1:]]


NAMES = st.sampled_from(["text", "Text", "body", "id", "meta", "data", "prompt", "completion"])
VALUES = st.recursive(CELLS | st.none(), lambda inner: st.dictionaries(NAMES, inner, max_size=2), max_leaves=3)


@settings(max_examples=150)
@given(st.lists(st.dictionaries(NAMES, VALUES, min_size=1, max_size=3), min_size=1, max_size=3), st.data())
def test_no_cell_of_a_json_row_changes_unnoticed(tmp_path, rows, data):
    name, save = data.draw(st.sampled_from([("a.jsonl", jsonl), ("a.json", json.dumps)]))
    before = outcome(put(tmp_path / name, save(rows)))
    holder = data.draw(st.sampled_from(rows))
    while isinstance(holder[key := data.draw(st.sampled_from(sorted(holder)))], dict) and holder[key]:
        holder = holder[key]
    holder[key] = "new words"
    after = outcome(put(tmp_path / name, save(rows)))
    assert after is None or after != before


@pytest.mark.usefixtures("in_ci")
def test_commands_take_the_table_options_and_repeat_their_notes_on_a_hit(project, cli):
    put(project / "in/a.tsv", '1\t"the cat\n2\t=a dog"\n')
    put(project / "in/README.md", "Reviews.")
    command = ("filter", "alpha", "--data", "in", "--max-percentile", 100, "--out", "kept.csv", "--device", "cpu")
    assert "--no-header" in cli.refuses(*command)
    assert "--quoting" in cli.refuses(*command, "--no-header")
    command += ("--no-header", "--quoting", "none")
    for ran in (cli(*command), cli(*command)):
        assert all(note in ran.err for note in ("skipped 1 file", "'column_2'", "apostrophe"))
    assert cli.json(*command)["steps"]["computed"] == 0
    assert texts(project / "kept.csv", field="column_2") == ['"the cat', "'=a dog\""]
