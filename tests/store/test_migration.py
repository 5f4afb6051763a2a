"""The migration to format 3, on the fixtures of formats 1 and 2."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow as pa
import pytest

import lossbook
from lossbook.catalog.queries import connect, select
from lossbook.store import journal
from lossbook.store.artifacts import Artifact
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.migrations import migrate
from lossbook.store.migrations.faults import SMOLLM2_TOKENIZERS, is_suspect
from lossbook.store.records import all_records, record_folder, records_of
from lossbook.store.runs import all_runs, file_of, write_run
from lossbook.tasks.formats.tables import put_table

from scenario import COMMANDS, write_inputs

FIXTURES = Path(__file__).parent
FIGURES = """
    SELECT score_id, perplexity, warnings, (SELECT list(kl_low) FROM comparisons) AS kl_low,
        (SELECT count(*) FROM runs) AS runs, (SELECT count(*) FROM token_nll) AS tokens,
        (SELECT count(*) FROM lineage) AS edges, (SELECT list(warnings) FROM calibrations) AS of_sets
    FROM perplexity_history ORDER BY ALL
"""
# One child is killed before its nth change to the store, and another finishes the work.
KILLS = """
import itertools, os, shutil, sys
from pathlib import Path
import pyarrow.compute, pyarrow.parquet, pyarrow.acero
from lossbook.store.folder import Store
from lossbook.store.migrations import migrate

fixture, root = map(Path, sys.argv[1:])
os.fsync = lambda _: None

def migrated(moment=0):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    turns = itertools.count(1)
    def audit(event, arguments):
        is_change = event == "os.rename" or (event == "os.remove" and os.path.exists(arguments[0]))
        if is_change and next(turns) == moment:
            os.kill(os.getpid(), 9)
    sys.addaudithook(audit)
    migrate(Store(root))
    os._exit(0)

def files_after(moment):
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(fixture, root)
    status = migrated(moment)
    assert migrated() == 0 and Store(root).format == 3
    return status, {path for name in ("runs", "records", "objects") for path in (root / name).rglob("*.*")}

_, whole = files_after(0)
for moment in itertools.count(1):
    status, files = files_after(moment)
    assert files == whole, (moment, files ^ whole)
    if status == 0:
        break
    assert status == -9
print(moment)
"""


def copied(number, folder):
    return Store(shutil.copytree(FIXTURES / f"format-{number}", folder))


def ask(store, query=FIGURES):
    with connect(store) as connection:
        return select(connection, query)


def as_remote(store, folder):
    """As format 2 pushed it."""
    for name in ("objects", "records"):
        shutil.copytree(store.root / name, folder / name)
    for name in journal.names(store, "runs"):
        target = folder / name.replace("runs/2", f"runs/merged/{'0' * 16}/2")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(store.root / name, target)
    (folder / "remote.json").write_text('{"format": 2}')
    return folder


def add_old(store, like, **changes):
    """A record as format 2 wrote it."""
    record = replace(like, **changes)
    body = asdict(record) | {"key": digest_of([record.action, record.libraries])}
    del body["id"], body["format"]
    return replace(record, id=journal.id_of(journal.append(store, record_folder(record.action), body)))


def add_old_run(store, entries, **changes):
    run = asdict(replace(next(all_runs(store)), id="added", finished_at=journal.now(), entries=entries, **changes))
    for which in ("errors", "entries"):
        content = journal.encoded(run[which])
        journal.add(store, name := f"runs/lists/{journal.id_for(content)}.json", content)
        run[which] = name
    journal.append(store, "runs/2026-12", run | {"root": "/p/.lossbook"})


def entry_of(store, kind):
    return next(one for run in all_runs(store) for one in run.entries if one.kind == kind)


def serves(store, record):
    return record.id in {one.id for one in records_of(store, record.action)}


@pytest.mark.usefixtures("in_ci")
def test_a_kill_at_any_point_is_finished_by_the_next_command_with_the_same_files(tmp_path):
    command = [sys.executable, "-c", KILLS, FIXTURES / "format-1", tmp_path / "store"]
    assert int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) > 15


def test_many_commands_may_meet_an_old_store_at_once(tmp_path):
    alone, shared = copied(1, tmp_path / "alone"), copied(1, tmp_path / "shared")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [shared] * 4)) == [ask(alone)] * 4


def test_format_2_keeps_its_records_and_their_hits(tmp_path):
    old = list(all_records(store := copied(2, tmp_path / "store")))
    migrate(store)
    assert {one.id for one in old} < {one.id for one in all_records(store)}
    assert all(record.key in {one.key for one in records_of(store, record.action)} for record in old)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("way", ["merge", "pull", "a light pull first"])
@pytest.mark.usefixtures("in_ci")
def test_older_files_that_arrive_are_migrated_once_and_their_source_is_left_alone(tmp_path, cli, number, way):
    old, ours = copied(number, tmp_path / "old"), Store(tmp_path / "ours")
    source = old.root if way == "merge" else as_remote(old, tmp_path / "team")
    command, before = ("merge" if way == "merge" else "pull", source, "--store", ours.root), set(source.rglob("*"))
    if "light" in way:
        cli(*command, "--light")
    cli(*command)
    again = cli.json(*command)
    assert (again["runs"], again["records"], ours.format) == (0, 0, 3) and set(source.rglob("*")) == before
    assert ask(ours) == ask(old)
    assert [serves(ours, one) for one in all_records(old)] == [serves(old, one) for one in all_records(old)]


@pytest.mark.usefixtures("in_ci")
def test_a_run_that_was_written_again_is_still_the_same_run_everywhere(tmp_path, cli):
    theirs, ours = copied(1, tmp_path / "theirs"), Store(tmp_path / "ours")
    team = as_remote(theirs, tmp_path / "team")
    cli("merge", theirs.root, "--store", ours.root)
    write_run(migrate(theirs), replace(next(all_runs(theirs)), id="later", entries=[]))
    assert cli.json("merge", theirs.root, "--store", ours.root)["runs"] == 1
    assert len(list((ours.root / "runs/merged").iterdir())) == 1
    assert lossbook.push(team, store=theirs.root).runs == 1 and not lossbook.pull(team, store=ours.root).runs
    assert json.loads((team / "remote.json").read_text()) == {"format": 3}
    assert not lossbook.push(tmp_path / "new", store=ours.root).damaged
    assert lossbook.pull(tmp_path / "new", store=tmp_path / "third").runs == 8
    assert ask(Store(tmp_path / "third")) == ask(ours)


def test_reading_through_an_old_remote_takes_what_is_right_and_no_more(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    command = ["eval", "one", *COMMANDS[2].split()[3:], "--reuse-across-versions", "--dry-run"]
    for number, is_hit in ((1, False), (2, True)):
        team = as_remote(copied(number, tmp_path / f"old-{number}"), tmp_path / f"team-{number}")
        assert (cli.json(*command, "--remote", team)["steps"]["computed"] == 0) is is_hit


def test_rows_of_one_name_from_two_hosts_or_paths_both_stay(tmp_path):
    store = copied(1, tmp_path / "store").create()
    (run,) = (run for run in all_runs(store) if run.command == "eval")
    for digest, (host, typed) in {"a": ("gpu", "one"), "b": ("example", "other/out")}.items():
        model, *_, score = run.entries
        entries = [
            replace(model, slot=digest, digest=digest, body=model.body | {"location": typed}),
            replace(score, digest=digest, body=score.body | {"model_digest": digest}),
        ]
        journal.append(store, "runs/2026-12", asdict(replace(run, id=digest, host=host, entries=entries)))
    rows = ask(store, "SELECT origin FROM perplexity WHERE protocol = 'blocks' ORDER BY ALL")
    assert [row["origin"] for row in rows] == ["example:one", "example:other/out", "gpu:one"]


@pytest.mark.parametrize("sign", ["bytes", "damaged/", "a mark"])
@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.usefixtures("in_ci")
def test_what_the_first_release_may_have_made_of_a_damaged_object_is_marked(tmp_path, cli, sign, is_merged):
    store = copied(1, tmp_path / "store").create()
    (tokenized,) = (one for one in all_records(store) if one.step == "cut_windows" and "blocks" in str(one.parameters))
    (shard,) = tokenized.pieces
    if sign == "bytes":
        (store.root / shard.file).write_bytes(bytes(shard.size))
    elif sign == "damaged/":
        store.write(f"damaged/{shard.file.replace('/', '+')}", b"")
    else:
        (name,) = journal.names(store, record_folder(tokenized.action))
        store.write(f"{name}.doubted", b"")
    if is_merged:
        cli("merge", store.root, "--store", (store := Store(tmp_path / "ours")).root, status=int(sign == "bytes"))
    (row,) = ask(store, "SELECT protocol, warnings FROM perplexity WHERE len(warnings) > 0")
    assert row["protocol"] == "blocks" and "from a damaged file" in row["warnings"][0]


MPS = {"device": "mps:0", "dtype": "bfloat16", "torch": "2.9.1", "inputs_checked": True}
TOWER = {"model": {"architecture": "Gemma3", "notes": [": It has a vision or audio tower"]}}
READ = {"step": "read", "parameters": {"exchanges": True}}
WRONG = {  # how a record differs; the words of the warning on what was made from it; whether it still serves hits
    "mps": ({"details": MPS}, "on MPS", False),
    "mps, new torch": ({"details": MPS | {"torch": "2.13.0"}}, None, True),
    "mps, float32": ({"details": MPS | {"dtype": "float32"}}, None, True),
    "mask": (READ | {"text": '{"messages": [{"loss_mask": 0}]}'}, "a mask on a turn", False),
    "unknown mask": (READ | {"text": '{"messages": [{"loss_scale": 0}]}'}, "a mask on a turn", False),
    "no mask": (READ | {"text": json.dumps({"content": 'say "loss_mask": 0', "masked": True})}, None, True),
    "hub csv": ({"step": "read", "facts": {"null": 2}, "takes": "on the hub"}, "such as NA", False),
    "local csv": ({"step": "read", "facts": {"null": 2}}, None, True),
    "smollm2": ({"step": "tokenize", "takes": min(SMOLLM2_TOKENIZERS)}, "digits", True),
    "names": ({"step": "quantize_gguf", "parameters": {"options": {"include-weights": "q,k"}}}, "as one", True),
    "name": ({"step": "quantize_gguf", "parameters": {"options": {"include-weights": "q"}}}, None, True),
    "tower": ({"step": "compress", "facts": TOWER}, "tower", True),
    "routers": ({"step": "compress", "facts": {"model": {"architecture": "AfmoeForCausalLM"}}}, "routers", True),
    "head": (
        {"step": "convert_to_gguf", "facts": {"model": {"architecture": "gemma2", "parameters": 900}}, "takes": "base"},
        "untied head",
        False,
    ),
    "tied": (
        {"step": "convert_to_gguf", "facts": {"model": {"architecture": "gemma2", "parameters": 968}}, "takes": "base"},
        None,
        True,
    ),
}


def test_a_wrong_result_of_format_2_stays_with_a_warning_until_a_run_shows_it_to_be_right(tmp_path):
    store = copied(2, tmp_path / "store").create()
    score, registration = entry_of(store, "score"), entry_of(store, "registration")
    (summary,) = (one for one in all_records(store) if one.id == score.record_id)
    entries = [
        replace(entry_of(store, "input"), digest="on the hub", body={"name": "hf:some/table"}),
        replace(model := entry_of(store, "model"), digest="base"),
    ]
    made = {}
    for name, (changes, _, _) in WRONG.items():
        fields = {"pieces": [], "facts": {}, "parameters": {}, "output": replace(summary.output, digest=name)} | changes
        fields["inputs"] = {"given": [Artifact(kind="source", digest=fields.pop("takes", f"input of {name}"))]}
        if text := fields.pop("text", None):
            fields["pieces"] = [put_table(store, "text", pa.schema({"text": pa.string()}), {"text": [text]})]
        made[name] = add_old(store, summary, **fields)
        output = replace(summary.output, digest=f"score of {name}")
        later = add_old(store, summary, inputs={"given": [Artifact(kind="model", digest=name)]}, output=output)
        entries += [
            replace(model, slot=name, digest=name),
            replace(registration, slot=name, digest=name, body={"name": name}),
            replace(score, slot=name, digest=output.digest, record_id=later.id, body=score.body | {"model": name}),
        ]
    add_old_run(store, entries)
    for view in ("perplexity", "models"):
        found = {row["model"]: row["warnings"] for row in ask(store, f"FROM {view}")}
        for name, (_, words, is_hit) in WRONG.items():
            marks = [text for text in found[name] if text.removeprefix(f"{name}: ").startswith("This may be wrong")]
            assert [words in text for text in marks] == [True] * bool(words), name
            assert serves(store, made[name]) is is_hit and (is_hit or is_suspect(made[name])), name
    again = [entry for entry in entries if entry.kind == "score"]
    write_run(store, replace(next(all_runs(store)), id="again", finished_at=journal.now(), entries=again))
    assert not ask(store, "FROM perplexity_history WHERE contains(warnings::VARCHAR, 'may be wrong')")


@pytest.mark.parametrize("is_pulled", [False, True])
@pytest.mark.usefixtures("in_ci")
def test_an_old_secret_reaches_neither_the_catalog_nor_the_report_nor_a_push(tmp_path, monkeypatch, cli, is_pulled):
    monkeypatch.chdir(tmp_path)
    store, url = copied(2, tmp_path / "store").create(), "s3://key:sesame@bucket/x"
    options = {"options": {"token": "sesame"}, "command": ["tool", "--api-key", "sesame"]}
    record = add_old(store, next(all_records(store)), step="quantize_by_command", parameters=options)
    entry = entry_of(store, "registration")
    entry = replace(entry, record_id=record.id, body=entry.body | {"tags": {"settings": "token=sesame", "bits": "4"}})
    add_old_run(store, [entry], notes=[f"Reading {url}"], errors=[f"{url} is not there."])
    runs = set(map(file_of, journal.names(store, "runs/2026-12")))
    if is_pulled:
        cli("pull", as_remote(store, tmp_path / "old"), "--store", (store := Store(tmp_path / "ours")).root)
    cli("report", "--out", "report.html", "--store", store.root)
    assert not cli.json("push", "team", "--store", store.root)["damaged"]
    files = [Path("report.html"), *store.root.rglob("*"), *Path("team").rglob("*")]
    assert not [file for file in files if file.is_file() and b"sesame" in file.read_bytes()]
    assert runs <= set(map(file_of, journal.names(store, "runs")))
    (row,) = ask(store, "SELECT errors FROM runs WHERE run_id = 'added'")
    assert row["errors"] == ["s3://***@bucket/x is not there."]
    assert {"tags": {"settings": "token=***", "bits": "4"}} in ask(store, "SELECT tags FROM registrations")
    steps = ask(store, "SELECT step FROM internal.entries JOIN internal.records USING (record_id)")
    assert {"step": "quantize_by_command"} in steps
