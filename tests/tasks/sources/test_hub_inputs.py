import gzip
import itertools
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lossbook.store.errors import InputError, TransientError
from lossbook.tasks.models.locate import locate_model, locate_tokenizer
from lossbook.tasks.sources import hub_data
from lossbook.tasks.sources.documents import read_documents
from lossbook.tasks.sources.locate import locate_source
from lossbook.tasks.sources.options import Reading, Tally
from lossbook.tasks.sources.row_writer import write_rows

from hub_standin import DROP, HubStandIn
from input_samples import adapter, checkpoint, gguf_file, jsonl, put

CARD = """---
configs:
- config_name: wikitext-2-raw-v1
  data_files:
  - {split: test, path: small/test-*}
  - {split: train, path: small/train-*}
- config_name: other
  data_files:
  - {split: train, path: other/train-*}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubStandIn(tmp_path) as hub:
        yield hub.use(monkeypatch)


@pytest.fixture
def model(hub, tmp_path):
    folder = checkpoint(tmp_path / "model")
    put(folder / "pytorch_model.bin", b"pickled")
    put(folder / "README.md", "A model.")
    hub.push("org/model", folder)
    return folder


@pytest.fixture
def wikitext(hub, tmp_path):
    folder = tmp_path / "data"
    put(folder / "README.md", CARD)
    for name in ("small/test", "small/train", "other/train"):
        path = put(folder / f"{name}-0.parquet", b"")
        pq.write_table(pa.table({"text": [name, "", None]}), path)
    hub.push("Salesforce/wikitext", folder, kind="dataset")
    return folder


def read(source, tally=None):
    return [document.text for document in read_documents(source, Reading(), tally or Tally())]


def fetched(hub):
    return {request.split("/", 5)[5] for request in hub.requests if request.startswith("GET /org/")}


def test_a_hub_model_has_the_digest_of_its_folder_and_only_what_loads_is_fetched(hub, model, tmp_path):
    remote, local = locate_model("org/model", base=tmp_path), locate_model("model", base=tmp_path)
    assert (remote.digest, remote.tokenizer.digest) == (local.digest, local.tokenizer.digest)
    assert fetched(hub) == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert pickle.loads(pickle.dumps(remote)) == remote
    assert not any("torch" in agent for agent in hub.user_agents)


def test_a_model_on_disk_costs_one_request_and_a_pinned_one_none(hub, model, tmp_path):
    first = locate_model("org/model", base=tmp_path)
    hub.requests.clear()
    assert locate_model("org/model", base=tmp_path) == first
    assert locate_model(first.location, base=tmp_path).digest == first.digest
    assert hub.requests == ["GET /api/models/org/model/revision/main"]


def test_a_push_is_seen_at_once_and_a_revision_pins_the_old_weights(hub, model, tmp_path):
    old = locate_model("org/model", base=tmp_path)
    hub.push("org/model", model, ref="refs/pr/1")
    hub.push("org/model", checkpoint(model, value=1))
    assert locate_model("org/model", base=tmp_path).digest != old.digest
    assert locate_model("org/model@refs/pr/1", base=tmp_path).digest == old.digest
    with pytest.raises(InputError, match="not at that revision"):
        locate_model("org/model@nope", base=tmp_path)


def test_a_tokenizer_and_a_refusal_fetch_no_weights(hub, model, tmp_path):
    hub.push("org/bert", checkpoint(tmp_path / "b", model_type="bert", architectures=["BertForMaskedLM"]))
    with pytest.raises(InputError, match="not a causal language model"):
        locate_model("org/bert", base=tmp_path)
    tokenizer = locate_tokenizer("org/model", base=tmp_path)
    assert "model.safetensors" not in fetched(hub)
    assert tokenizer == locate_model("org/model", base=tmp_path).tokenizer


def test_without_a_network_the_last_whole_snapshot_is_used_with_a_note(hub, model, tmp_path):
    first = locate_model("org/model", base=tmp_path)
    hub.push("org/model", checkpoint(model, value=1))
    hub.fail(404, matching="model.safetensors")
    with pytest.raises(InputError):
        locate_model("org/model", base=tmp_path)
    hub.stop()
    again = locate_model("org/model", base=tmp_path)
    assert again.digest == first.digest
    assert "could not be reached" in again.notes[0]
    with pytest.raises(TransientError, match="could not be reached"):
        locate_model("org/other", base=tmp_path)


def test_offline_mode_uses_what_another_program_downloaded(hub, model, tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_hub_download

    for file in ("config.json", "model.safetensors"):
        hf_hub_download("org/model", file)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in locate_model("org/model", base=tmp_path).notes[0]
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        locate_model("org/other", base=tmp_path)
    assert hub.requests == []


def test_transient_errors_are_retried_and_then_reported_as_transient(hub, model, tmp_path):
    hub.fail(503, DROP, 429, matching="/api/")
    hub.fail(502, matching="HEAD")
    assert locate_model("org/model", base=tmp_path).notes == ()
    hub.fail(*[500] * 4)
    assert "using the snapshot" in locate_model("org/model", base=tmp_path).notes[0]
    hub.fail(*[500] * 4)
    with pytest.raises(TransientError, match="status 500"):
        locate_model("org/never-used", base=tmp_path)


def test_gated_and_missing_models_say_what_to_do_and_never_show_the_token(hub, model, tmp_path, monkeypatch):
    hub.push("org/gated", model, gated=True)
    monkeypatch.setenv("HF_TOKEN", "hf_TheWrongSecret")
    for name, cause in [("org/gated", "gated"), ("org/nothing", "does not offer")]:
        with pytest.raises(InputError, match=f"{cause}.*HF_TOKEN") as caught:
            locate_model(name, base=tmp_path)
        assert "Secret" not in str(caught.value)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert hub.token not in repr(locate_model("org/gated", base=tmp_path))


def test_a_gguf_file_and_an_adapters_base_come_from_the_hub(hub, model, tmp_path):
    local = gguf_file(tmp_path / "files/sub/a.gguf")
    gguf_file(tmp_path / "files/b.gguf", kind="Q8_0")
    hub.push("org/quants", tmp_path / "files")
    remote = locate_model("org/quants/sub/a.gguf", base=tmp_path)
    assert remote.digest == locate_model(str(local), base=tmp_path).digest
    assert fetched(hub) == {"sub/a.gguf"}
    with pytest.raises(InputError, match="2 GGUF files"):
        locate_model("org/quants", base=tmp_path)
    adapter(tmp_path / "lora", "org/model")
    assert locate_model("lora", base=tmp_path).base.name == "org/model"


def test_wikitext2_is_the_split_for_the_purpose_and_reads_again_without_a_network(hub, wikitext, tmp_path):
    source, tally = locate_source("wikitext2", base=tmp_path), Tally()
    assert len(hub.requests) == 1
    assert (read(pickle.loads(pickle.dumps(source)), tally), tally.null) == (["small/test", ""], 1)
    assert read(locate_source("wikitext2", base=tmp_path, purpose="calibrate"))[0] == "small/train"
    hub.stop()
    again = locate_source("wikitext2", base=tmp_path)
    assert (again.digest, read(again)) == (source.digest, ["small/test", ""])
    assert "could not be reached" in again.notes[0]


def test_hub_data_is_keyed_by_commit_config_and_split_however_it_is_spelled(hub, wikitext, tmp_path):
    first = locate_source("wikitext2", base=tmp_path)
    assert locate_source("hf:Salesforce/wikitext:wikitext-2-raw-v1", base=tmp_path).digest == first.digest
    assert locate_source("hf:Salesforce/wikitext:other", base=tmp_path).digest != first.digest
    hub.push("Salesforce/wikitext", wikitext, kind="dataset")
    assert locate_source("wikitext2", base=tmp_path).digest != first.digest
    assert locate_source(first.location, base=tmp_path).digest == first.digest


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf:Salesforce/wikitext", "has the configs wikitext-2-raw-v1, other"),
        ("hf:Salesforce/wikitext:other:test", "no split test"),
        ("hf:Salesforce/wikitext:nope:test", "nope"),
        ("hf:org/nothing", "does not offer"),
        ("hf:a/b/c", "hf:NAME"),
    ],
)
def test_a_wrong_dataset_config_or_split_is_named(hub, wikitext, tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        read(locate_source(spec, base=tmp_path))


def test_other_hub_data_is_streamed_only_as_far_as_it_is_read_and_survives_a_fault(hub, tmp_path):
    for part in range(3):
        rows = [{"text": f"{part}.{row}", "meta": {"n": row}} for row in range(2)]
        put(tmp_path / f"data/val-{part}.jsonl.gz", gzip.compress(jsonl(rows).encode()))
    hub.push("org/pile", tmp_path / "data", kind="dataset")
    source = locate_source("hf:org/pile:validation", base=tmp_path)
    head = list(itertools.islice(read_documents(source, Reading(), Tally()), 2))
    assert [(document.text, document.meta) for document in head] == [(f"0.{n}", {"meta": {"n": n}}) for n in (0, 1)]
    assert not any(request.startswith("GET") and "val-2" in request for request in hub.requests)
    hub.fail(507, matching="val-2")  # not one that huggingface_hub retries; the step's task does
    with pytest.raises(TransientError, match="status 507"):
        read(source)
    hub.fail(503, DROP, matching="val-2")
    assert read(source) == ["0.0", "0.1", "1.0", "1.1", "2.0", "2.1"]


def test_pileval_is_read_from_its_zstd_file(hub, tmp_path):
    put(tmp_path / "data/val.jsonl.zst", pa.compress(jsonl([{"text": "a"}]).encode(), "zstd", asbytes=True))
    hub.push("mit-han-lab/pile-val-backup", tmp_path / "data", kind="dataset")
    assert read(locate_source("pileval", base=tmp_path, purpose="calibrate")) == ["a"]


@pytest.fixture
def c4(hub, tmp_path):
    for name in ("en/train.0", "en/train.1", "de/train.0"):
        put(tmp_path / f"c4/{name}.json.gz", gzip.compress(jsonl([{"text": name}]).encode()))
    put(tmp_path / "c4/en/README.md", "English.")
    return hub.push("org/c4", tmp_path / "c4", kind="dataset")


def downloads(hub):
    return [request.split("/", 6)[6] for request in hub.requests if request.startswith("GET /datasets/")]


def test_one_file_of_a_hub_dataset_is_read_like_a_local_one_and_again_without_a_network(hub, c4, tmp_path):
    source = locate_source("hf:org/c4/en/train.1.json.gz", base=tmp_path)
    assert (read(source), downloads(hub)) == (["en/train.1"], ["en/train.1.json.gz"])
    for spec in ("c4/en/train.1.json.gz", source.location, f"hf://datasets/org/c4@{c4}/en/train.1.json.gz"):
        assert locate_source(spec, base=tmp_path).digest == source.digest
    for spec, message in [("en/nope.json", "no data file en/nope.json"), ("../x", "does not name files")]:
        with pytest.raises(InputError, match=message):
            locate_source(f"hf:org/c4/{spec}", base=tmp_path)
    hub.stop()
    assert read(locate_source("hf:org/c4/en/train.1.json.gz", base=tmp_path)) == ["en/train.1"]


def test_a_glob_or_a_folder_of_a_hub_dataset_is_fetched_as_far_as_it_is_read(hub, c4, tmp_path):
    source = locate_source("hf:org/c4/en/*.json.gz", base=tmp_path)
    assert next(read_documents(source, Reading(), Tally())).text == "en/train.0"
    assert downloads(hub) == ["en/train.0.json.gz"]
    assert read(pickle.loads(pickle.dumps(source))) == ["en/train.0", "en/train.1"]
    for _ in range(2):  # the second time, the folder is in the cache
        folder = locate_source("hf:org/c4/en", base=tmp_path)
        assert (folder.digest, "1 file as not data (en/README.md)" in folder.notes[0]) == (source.digest, True)
    assert read(locate_source("hf:org/c4/*/train.0.*", base=tmp_path)) == ["de/train.0", "en/train.0"]


def test_a_streamed_parquet_split_keeps_its_types(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_data, "MAX_DOWNLOAD_BYTES", 0)
    table = pa.table({"text": ["a", "b"], "score": pa.array([0.7, 0.5], pa.float32()), "doc": [{"n": 1}, None]})
    pq.write_table(table, put(tmp_path / "data/test.parquet", b""))
    hub.push("org/large", tmp_path / "data", kind="dataset")
    write_rows(locate_source("hf:org/large:test", base=tmp_path), Reading(), lambda _: True, tmp_path / "kept.parquet")
    assert pq.read_table(tmp_path / "kept.parquet").equals(table)


def test_a_csv_split_is_read_as_its_files_would_be(hub, tmp_path):
    put(tmp_path / "data/test.csv", "id,text\n1,NA\n2,007\n")
    put(tmp_path / "data/train.csv", "id,text\n1,a\n2,b,c\n")
    hub.push("org/table", tmp_path / "data", kind="dataset")
    assert read(locate_source("hf:org/table:test", base=tmp_path)) == ["NA", "007"]
    with pytest.raises(InputError, match="line 3: the row has 3 cells"):
        read(locate_source("hf:org/table:train", base=tmp_path))


def test_a_full_hub_cache_serves_another_lossbook_home_offline(hub, model, wikitext, c4, tmp_path, monkeypatch):
    from huggingface_hub import constants

    def used():
        sources = [locate_source(spec, base=tmp_path) for spec in ("wikitext2", "hf:Salesforce/wikitext:other")]
        sources += [locate_source(spec, base=tmp_path) for spec in ("hf:org/c4/en", "hf:org/c4/de/train.0.json.gz")]
        return locate_model("org/model", base=tmp_path).digest, [(one.digest, read(one)) for one in sources]

    online = used()
    hub.requests.clear()
    monkeypatch.setenv("LOSSBOOK_HOME", str(tmp_path / "another"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (used(), hub.requests) == (online, [])
