"""The docs' examples run, with tiny models on a stand-in for the Hub under the names that the docs use.

Blocks marked sh, python and sql are run in order. Those marked bash or py need more, such as a cluster.
The walk-throughs are run by test_walkthroughs.py.
"""

import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lossbook
import lossbook.flows
from lossbook.cli.main import COMMANDS
from lossbook.flows.options.declare import declared
from lossbook.flows.options.groups import TraceOptions

import tiny
from hub_standin import HubStandIn

pytestmark = pytest.mark.usefixtures("as_flow")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = [page for page in PAGES if not (ROOT / "examples" / page.stem / "make_data.py").exists()]
SMOL = "HuggingFaceTB/SmolLM2-135M"
HUB_MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m", "openai-community/gpt2", SMOL, f"{SMOL}-Instruct")


def blocks_of(page):
    return re.findall(r"^```(sh|python|sql|toml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("world"), tiny.make_tokenizer()
    files, chat = folder / "files", [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "a dog"}]
    tiny.make_model(files / "smol-w4", seed=9, tokenizer=tokenizer, context=2048)
    for step in (100, 200):
        tiny.make_model(files / "run" / f"checkpoint-{step}", seed=step, tokenizer=tokenizer, context=2048)
    (files / "notes.txt").write_text(tiny.prose(1000))
    tiny.write_jsonl(files / "corpus.jsonl", [{"domain": "ab"[n % 2], "text": tiny.prose(150, n)} for n in range(30)])
    tiny.write_jsonl(files / "chat.jsonl", [{"messages": chat}] * 2)
    tiny.write_jsonl(files / "feedback.jsonl", [{"input": "a cat", "output": "sat", "reward": 1.0}])
    (wiki := folder / "wikitext" / "wikitext-2-raw-v1").mkdir(parents=True)
    pq.write_table(
        pa.table({"text": [tiny.prose(100, -n) for n in range(1, 30)]}), wiki / "test-00000-of-00001.parquet"
    )
    card = (
        "configs:\n- config_name: wikitext-2-raw-v1\n  data_files:\n  - split: test\n    path: wikitext-2-raw-v1/test-*"
    )
    (wiki.parent / "README.md").write_text(f"---\n{card}\n---\n")
    with HubStandIn(folder / "hub") as hub:
        for seed, name in enumerate(HUB_MODELS):
            hub.push(name, tiny.make_model(folder / str(seed), seed=seed, tokenizer=tokenizer, context=2048))
        hub.push("Salesforce/wikitext", wiki.parent, kind="dataset")
        yield hub, files


@pytest.mark.parametrize("page", [page for page in REFERENCE if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, world, tmp_path, monkeypatch, cli, request):
    if page.name != "README.md":
        request.getfixturevalue("in_ci")
    hub, files = world
    hub.use(monkeypatch)
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "project"))
    names = {}
    for language, code in blocks_of(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sql":
            assert cli.sql(code) or "overlaps" in code, code
        elif language == "toml" and "[models]" in code:
            Path("lossbook.toml").write_text(code)
        elif language == "toml":
            from lossbook.tasks.calibration.recipe_file import parse_recipe

            assert parse_recipe(code, page.name).parts
        else:
            for line in code.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                assert program in ("lossbook", ".venv/bin/lossbook"), line
                if ">" in words:
                    Path(words[-1]).write_text(cli(*words[:-2]).out)
                else:
                    cli(*words)


def test_the_demo_ends_with_a_query_and_its_answer(world, tmp_path, monkeypatch, cli):
    world[0].use(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lossbook.flows.pipelines.demo.DOCUMENTS_OF_EACH_KIND", 2)
    query, answer = cli("demo").out.split('$ lossbook sql "')[1].split('"\n\n')
    assert cli("sql", query).out == answer
    assert len(cli.sql(query)) == 4
    assert cli.json("demo")["steps"]["computed"] == 0


def test_every_command_shared_option_and_public_name_is_documented():
    commands, api = ((ROOT / "docs" / name).read_text() for name in ("cli.md", "api.md"))
    flags = [f"--{option.flag or name}`".replace("_", "-") for name, (_, option) in declared(TraceOptions).items()]
    assert [name for name in [*COMMANDS, *flags] if f"`{name}" not in commands] == []
    assert [name for name in [*lossbook.__all__, *lossbook.flows.__all__] if f"`{name}" not in api] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
