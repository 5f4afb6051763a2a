import json
import os
import random
import subprocess
import sys
from pathlib import Path

import fastparquet
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoTokenizer

import lossbook
from lossbook.flows.execute import execute
from lossbook.flows.pipelines.overlap import overlap_entries
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.tokenization.encoder import Encoder

import tiny
from hub_standin import HubStandIn

MIX = """
length = 32

[[part]]
name = "story"
source = "story.txt"
rows = 4

[[part]]
name = "docs"
source = "docs.jsonl"
packer = "aligned"
shuffle = true
rows = 3

[[part]]
name = "noise"
packer = "random"
rows = 1
"""
BUILD = ("calib", "mix.toml", "--tokenizer", "alpha", "--out", "set.safetensors")


@pytest.fixture
def mix(project):
    (project / "mix.toml").write_text(MIX)
    return project / "mix.toml"


@pytest.fixture
def tokenizer(project):
    return AutoTokenizer.from_pretrained("alpha")


@pytest.fixture
def tokenized(monkeypatch):
    """Every text that a tokenizer is given."""
    texts, encode = [], Encoder._encode
    monkeypatch.setattr(
        Encoder, "_encode", lambda self, given, *rest: texts.extend(given) or encode(self, given, *rest)
    )
    return texts


def built(recipe, tokenizer="alpha", **options):
    Path("one.toml").write_text(recipe)
    return lossbook.calibrate("one.toml", tokenizer, **options)


def ids_of(file="set.safetensors"):
    return load_file(file)["input_ids"].tolist()


def texts_of(file):
    return [json.loads(line)["text"] for line in Path(file).read_text().splitlines()]


def made_by(cli, *arguments):
    """The steps that a command computes."""
    before = {record.id for record in all_records(Store.find())}
    cli(*arguments)
    return sorted(record.step for record in all_records(Store.find()) if record.id not in before)


def test_the_file_the_display_and_the_views_tell_of_the_same_rows(mix, cli, tokenizer, as_flow):
    out = cli(*BUILD).out
    ids, story = ids_of(), tokenizer(Path("story.txt").read_text()).input_ids
    assert ids[:4] == [story[start : start + 32] for start in range(0, 128, 32)]
    assert "8 rows of 32 tokens" in out and "50.0%" in out and "37.5%" in out
    assert tokenizer.decode(story[:12]).replace("\n", "\\n") in out
    (row,) = cli.sql("FROM calibrations")
    expected = {"name": "set.safetensors", "recipe": "mix.toml", "tokenizer": "alpha", "rows": 8, "length": 32}
    assert {name: row[name] for name in expected} == expected
    rows = cli.sql("FROM calibration_rows ORDER BY row")
    assert [(one["part"], one["source"]) for one in rows] == [
        *[("story", "story.txt")] * 4,
        *[("docs", "docs.jsonl")] * 3,
        ("noise", None),
    ]
    documents = [[0, *tokenizer(text).input_ids, 1] for text in texts_of("docs.jsonl")]
    for index, skip in ((4, 1), (5, 0), (6, 0)):
        assert [one for number in rows[index]["documents"] for one in documents[number]][skip : skip + 32] == ids[index]

    scored = cli("eval", "alpha", "--data", "set.safetensors").out
    assert all(name in scored for name in ("story", "docs", "noise"))
    parts = cli.sql("SELECT meta ->> 'part' AS part, tokens FROM document_nll ORDER BY document")
    assert parts == [{"part": one["part"], "tokens": 31} for one in rows]
    assert cli.sql(f"FROM lineage WHERE parent = '{row['digest']}' AND step = 'read_token_file'")


def test_a_repeat_computes_nothing_and_imports_nothing_heavy(mix, cli):
    arguments = [*BUILD, "--for", "imatrix", "--overlap", "docs.jsonl", "--json"]
    first = json.loads(cli(*arguments).out)
    script = (
        "import sys; from lossbook.cli.main import run; status = run(sys.argv[1:]);"
        "heavy = {'torch', 'transformers', 'prefect', 'pyarrow', 'numpy'} & set(sys.modules);"
        "sys.exit(str(heavy) if heavy else status)"
    )
    before = Path("set.safetensors").read_bytes()
    Path("set.safetensors").write_bytes(b"edited")
    again = json.loads(
        subprocess.run([sys.executable, "-c", script, *arguments], check=True, stdout=subprocess.PIPE).stdout
    )
    assert again == {"steps": {"computed": 0, "cached": first["steps"]["computed"]}, "results": first["results"]}
    assert Path("set.safetensors").read_bytes() == before


def test_changing_one_part_rebuilds_that_part_alone(mix, cli):
    cli(*BUILD)
    mix.write_text(MIX.replace("rows = 4", "rows = 5"))
    assert "the recipe changed" in cli(*BUILD, "--dry-run").out
    assert made_by(cli, *BUILD) == ["assemble", "pack"]
    Path("story.txt").write_text(tiny.prose(400, 1))
    assert made_by(cli, *BUILD) == ["assemble", "pack", "read_part", "tokenize_stream"]
    # Models may have been quantized with the earlier sets, so those stay.
    assert [row["latest"] for row in cli.sql("FROM calibrations ORDER BY latest")] == [False, False, True]
    mix.write_text(MIX.replace("rows = 4", "rows = 6"))
    assert [line.split()[6] for line in cli(*BUILD).out.splitlines()[3:6]] == ["new", "cached", "cached"]


@pytest.mark.parametrize("workers", [(), pytest.param(("--workers", "2"), marks=pytest.mark.slow)])
def test_another_process_hash_seed_and_worker_count_give_the_same_bytes(mix, cli, workers):
    cli(*BUILD)
    command = [sys.executable, "-m", "lossbook", *BUILD[:-1], "other.safetensors", "--store", "other", *workers]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert Path("other.safetensors").read_bytes() == Path("set.safetensors").read_bytes()


@pytest.mark.parametrize(
    "part",
    [
        "source = 'long.txt'",
        "source = 'many.jsonl'\npacker = 'aligned'",
        "source = 'many.jsonl'\nshuffle = true\nmax_tokens = 30",
        "source = 'many.jsonl'\npacker = 'sampled'\nper_document = true",
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_a_part_tokenizes_only_what_it_needs_and_chunks_change_no_id(project, monkeypatch, tokenized, part):
    texts = [tiny.prose(5 + number % 20, number) for number in range(400)]
    tiny.write_jsonl(project / "many.jsonl", [{"text": text} for text in texts])
    (project / "long.txt").write_text(" ".join(texts))
    recipe = f"length = 16\nrows = 24\n[[part]]\n{part}"
    at_once = built(recipe, store="whole")
    tokenized.clear()
    monkeypatch.setattr("lossbook.tasks.tokenization.chunks.CHUNK_CHARACTERS", 600)
    in_chunks = built(recipe)
    assert (in_chunks.digest, in_chunks.parts) == (at_once.digest, at_once.parts)
    assert 0 < sum(map(len, tokenized)) < sum(map(len, texts)) / 4
    assert len(set(tokenized)) == len(tokenized)


def test_two_parts_on_one_text_tokenize_it_once(project, tokenized):
    built("length = 16\n[[part]]\nrows = 2\n[[part]]\npacker = 'sampled'\nrows = 2", data="story.txt")
    assert tokenized == [Path("story.txt").read_text()]


def test_gptq_and_awq_add_a_tokenizers_own_bos_and_a_printed_recipe_is_the_same(project, cli):
    tokenizer, texts = tiny.make_tokenizer(adds_bos=True), texts_of("docs.jsonl")
    stream, draw = tokenizer("\n\n".join(texts)).input_ids, random.Random(3)
    starts = [draw.randint(0, len(stream) - 17) for _ in range(5)]
    options = {"data": "docs.jsonl", "length": 16}
    gptq = lossbook.calibrate("gptq", tokenizer, rows=5, seed=3, **options)
    assert gptq.lists() == [stream[start : start + 16] for start in starts]
    awq = lossbook.calibrate("awq", tokenizer, samples=4, **options)
    stream = [one for number in (0, 7, 6, 9) for one in tokenizer(texts[number]).input_ids]
    assert awq.tensor().flatten().tolist() == stream[: len(stream) // 16 * 16]
    assert awq.parts[0]["dropped"] == {"tokens left over": len(stream) % 16}
    assert built(cli("calib", "awq", "--print").out, tokenizer, samples=4, **options).digest == awq.digest


def test_columns_chat_and_token_files_are_sources_and_paths_start_at_the_recipe(project):
    tokenizer, folder = tiny.make_tokenizer(adds_bos=True), project / "my [recipes]"
    folder.mkdir()
    pq.write_table(pa.table({"n": [1, None], "a": ["the cat", "dog"], "b": [None, "ran far"]}), folder / "t.parquet")
    messages = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on the mat"}]
    tiny.write_jsonl(folder / "chat.jsonl", [{"messages": messages}])
    (folder / "ids.bin").write_bytes(bytes([5, 0, 6, 0, 7, 0, 8, 0]))
    parts = [
        "source = 't.parquet'\ncolumns = 'all'",
        "source = 'c*.jsonl'\nchat = true\nbos = true",
        "source = 'ids.bin'",
    ]
    (folder / "r.toml").write_text("\n[[part]]\n".join(["length = 2", *parts]))
    streams = [
        [one for text in ("1 the cat", "dog ran far") for one in tokenizer.encode(text, add_special_tokens=False)],
        tokenizer.apply_chat_template(messages)["input_ids"],
        [5, 6, 7, 8],
    ]
    expected = [one for stream in streams for one in stream[: len(stream) // 2 * 2]]
    assert lossbook.calibrate(folder / "r.toml", tokenizer).tensor().flatten().tolist() == expected


def test_a_part_streams_from_the_hub(project, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_bytes(Path("docs.jsonl").read_bytes())
    recipe = "length = 16\nrows = 3\n[[part]]\npacker = 'aligned'\nlimit = 9\nshuffle = true"
    with HubStandIn(tmp_path) as hub:
        hub.use(monkeypatch).push("org/data", tmp_path / "data", kind="dataset")
        assert built(recipe, data="hf:org/data").digest == built(recipe, data="docs.jsonl").digest


def test_each_tool_gets_the_file_that_it_takes(mix, cli, tokenizer):
    tools = ("llm-compressor", "gptqmodel", "autoawq", "autoround", "exllamav2", "imatrix")
    out = cli(*BUILD, *(word for tool in tools for word in ("--for", tool))).out
    ids = ids_of()
    for tool in tools[:2]:
        assert pq.read_table(f"set.{tool}.parquet").to_pydict() == {"input_ids": ids, "attention_mask": [[1] * 32] * 8}
    for tool in tools[2:4]:
        assert json.loads(Path(f"set.{tool}.json").read_text()) == ids
    frame = fastparquet.ParquetFile("set.exllamav2.parquet").to_pandas()
    assert list(frame.columns) == ["text"]
    assert list(frame.text[:8]) == [tokenizer.decode(ids[row]) for row in (0, 4, 1, 5, 7, 2, 6, 3)]
    assert sum(len(tokenizer(text).input_ids) for text in frame.text) >= 9 * 32
    assert Path("set.imatrix.txt").read_bytes().decode() == tokenizer.decode([one for row in ids for one in row])
    for words in ("max_calib_seq_len=32", "seqlen=32", "-r 8 -l 32", "-c 32 --parse-special", "% of the tokens"):
        assert words in out
    assert all(128 < one["tokens_back"] < 256 for one in cli.sql("FROM calibrations")[0]["exports"][-2:])
    cli(*BUILD[:-1], "mine.txt", "--for", "imatrix")
    assert Path("mine.txt").read_bytes() == Path("set.imatrix.txt").read_bytes()
    assert len(cli.sql("FROM calibrations")) == 1 and len(cli.sql("FROM calibration_rows")) == 8


@pytest.mark.usefixtures("in_ci")
def test_a_set_in_python_gives_tensors_lists_a_dataset_and_batches_with_ids_past_uint16(project, tokenizer):
    tokenizer.add_tokens([f"<t{number}>" for number in range(65_600 - len(tokenizer))])
    (project / "wide.txt").write_text(tokenizer.decode([65_599]) * 6)
    found = built("length = 2\n[[part]]\nsource = 'wide.txt'", tokenizer)
    assert found.lists() == [[65_599] * 2] * 3 == found.tensor().tolist()
    assert found.tensor().dtype == torch.int64 and len(found) == 3 and not found.cached
    assert found.dataset().to_dict() == {"input_ids": found.lists(), "attention_mask": [[1, 1]] * 3}
    shapes = [(batch["input_ids"].shape, batch["attention_mask"].device.type) for batch in found.batches(2, "meta")]
    assert shapes == [((2, 2), "meta"), ((1, 2), "meta")]


def test_a_collected_set_is_rebuilt_only_when_it_must_be_handed_out(mix, cli):
    cli(*BUILD)
    store, before = Store.find(), ids_of()
    for path in list(store.root.glob("objects/*/*/*")):
        if path.parts[-3] != "calibration_rows":
            store.mark(path.relative_to(store.root).as_posix(), "collected").touch()
            path.unlink()
    assert cli.json(*BUILD)["steps"]["computed"] == 0
    assert len(cli.sql("FROM calibration_rows")) == 8
    assert lossbook.calibrate(mix, "alpha").lists() == before


def test_overlap_is_in_the_catalog_and_warns_only_when_high(mix, cli):
    Path("other.txt").write_text(tiny.prose(400, 99))
    tiny.write_jsonl(Path("chat.jsonl"), [{"prompt": "the", "completion": " " + Path("story.txt").read_text()}])
    ran = cli(*BUILD, "--overlap", "story.txt", "--overlap", "other.txt", "--overlap", "chat.jsonl")
    assert "overlaps story.txt" in ran.err and "overlaps chat.jsonl" in ran.err and "other.txt:" not in ran.err
    shares = {(row["dataset"], row["part"]): row["share"] for row in cli.sql("FROM calibration_overlaps")}
    assert len(shares) == 9
    assert (shares["story.txt", "story"], shares["story.txt", "noise"], shares["other.txt", "story"]) == (1, 0, 0)


def test_the_check_beside_a_comparison_never_fails_it(mix, cli):
    cli(*BUILD)
    tiny.make_tokenizer(seed=5, size=300).save_pretrained("other")
    Path("bad.jsonl").write_text('{"text": "the cat"}\nnot JSON\n')
    (made,) = [record.output for record in all_records(Store.find()) if record.step == "assemble"]
    gone = Stored(kind="calibration", digest="0", file="objects/calibration/00/0.safetensors", size=1)
    cases = [(made, "set.safetensors", "alpha"), (made, "bad.jsonl", "alpha"), (made, "story.txt", "other")]

    def check(run):
        for calibration, data, name in [*cases, (gone, "story.txt", "alpha")]:
            files, source = run.inputs.tokenizer(name), run.inputs.source(data)
            words = vocabulary_of(run, files)
            run.add(
                *overlap_entries(run, calibration, "s", source, files, Reading(), vocabulary=words, token_dtype=None)
            )

    outcome = execute("compare", lambda run: run.job("check", lambda: check(run)), {}, {})
    assert not outcome.failures and [result.row["share"] for result in outcome.results] == [1, 1, 1]
    for words in ("bad.jsonl, line 2", "another vocabulary", "no longer in the store"):
        assert any(words in note for note in outcome.notes)


def test_eos_stands_in_for_a_missing_bos_and_a_missing_eos_is_refused(project, caplog):
    recipe = "length = 8\n[[part]]\nsource = 'docs.jsonl'\npacker = 'aligned'\nrows = 1\n"
    assert built(recipe, tiny.make_tokenizer(bos=None)).lists()[0][0] == 1
    assert "has no BOS, so EOS (id 1) stands in" in caplog.text
    with pytest.raises(lossbook.InputError, match=r"has no EOS token.*Set eos = false"):
        built(recipe, tiny.make_tokenizer(eos=None))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("source = 'story.txt'\nrows = 500", "story.txt has too little text for the part part1: its "),
        ("source = 'docs.jsonl'\nmax_tokens = 1", "(after skipping 12 documents over 1 tokens)"),
        ("source = 'docs.jsonl'\npacker = 'sampled'\nper_document = true\nrows = 1", "none of its documents has 128"),
        ("source = 'empty.jsonl'\nshuffle = true", "empty.jsonl has too little text"),
        ("source = 'chat.jsonl'", "Put chat = true in the part"),
        ("source = 'odd.bin'", "odd.bin has 3 bytes"),
        ("source = 'storry.txt'", "Did you mean story.txt?"),
        ("rows = 1", "needs --data"),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_a_part_that_cannot_be_built_gives_one_message_and_no_file(project, cli, part, message):
    (project / "empty.jsonl").write_text("")
    (project / "odd.bin").write_bytes(b"\1\0\2")
    tiny.write_jsonl(project / "chat.jsonl", [{"messages": [{"role": "user", "content": "the cat"}]}])
    (project / "mix.toml").write_text(f"length = 128\n[[part]]\n{part}")
    assert message in cli.refuses(*BUILD)
    assert not Path("set.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("calib", "gtpq", "--tokenizer", "alpha"), "Did you mean 'gptq'?"),
        (("calib", "gptq"), "--tokenizer"),
        (("calib", "exl2", "--tokenizer", "alpha"), "--data is the folder"),
        ((*BUILD, "--data", "story.txt"), "has no part that reads --data"),
        ((*BUILD, "--rows", 0), "--rows is 0"),
        ((*BUILD, "--for", "imatix"), "Did you mean 'imatrix'?"),
        ((*BUILD[:-1], "set.parquet"), "--for TOOL"),
        ((*BUILD[:-1], "set.parquet", "--for", "imatrix"), "End its name with .txt"),
        ((*BUILD[:-1], "story.txt", "--for", "imatrix"), "is also an input"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(mix, cli, arguments, message):
    assert message in cli.refuses(*arguments)
    assert not Path(".lossbook").exists()
