"""`push`, `pull` and `--remote`, against a folder."""

import shutil
from pathlib import Path

import pytest

import lossbook
from lossbook.store.remote.files import Remote
from lossbook.tasks.models import loaded

DATA = ("--data", "docs.jsonl", "--protocol", "documents", "--shard-tokens", 100)
EVAL, COMPARE = ("eval", "alpha", *DATA), ("compare", "alpha", "beta", *DATA)
NEW, TEAM = ("--store", "new"), ("--remote", "team")
_made = {}


@pytest.fixture
def team(project, cli, tmp_path_factory):
    """A comparison on docs.jsonl and a score on story.txt, in `.lossbook` and pushed to `team`."""
    if not _made:
        cli(*COMPARE)
        cli("eval", "beta", "--data", "story.txt", "--length", 32, "--name", "reader")
        cli("push", "team")
        _made["project"] = shutil.copytree(project, tmp_path_factory.mktemp("team") / "project")
    shutil.copytree(
        _made["project"], project, dirs_exist_ok=True, copy_function=lambda a, b: Path(b).exists() or shutil.copy(a, b)
    )
    return project / "team"


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(loaded, "engine", lambda *_, **__: pytest.fail("a model was loaded"))


def kinds_in(folder):
    return {path.parts[-3] for path in Path(folder).glob("objects/*/*/*") if len(path.suffixes) == 1}


def test_a_hit_fetches_only_its_sums_and_the_rest_comes_when_it_is_needed(team, cli, no_model, monkeypatch, caplog):
    assert cli.json(*COMPARE, *NEW, *TEAM, "--dry-run")["steps"]["computed"] == 0
    assert not Path("new").exists()
    assert cli.json(*COMPARE, *NEW, *TEAM)["steps"]["computed"] == 0
    assert kinds_in("new") <= {"score", "comparison", "kl_sums", "windows"}
    assert cli.sql("FROM token_nll", *NEW) == [] and "lossbook pull" in caplog.text
    cli("verify", *NEW)
    assert cli.json(*EVAL, *NEW, *TEAM, "--out", "losses.parquet")["steps"]["computed"] == 0
    assert "token_nll" in kinds_in("new")
    monkeypatch.setattr(Remote, "open", lambda *_, **__: pytest.fail("the remote was asked"))
    for more in ([], ["--sums-only"]):
        assert cli.json(*EVAL, *NEW, *TEAM, *more)["steps"]["computed"] == 0


@pytest.mark.usefixtures("in_ci")
def test_a_light_pull_gives_the_leaderboard_and_a_later_pull_the_rest(team, cli, project):
    assert cli.json("pull", "team", *NEW, "--light")["left_out"]
    for query in (
        "SELECT model, score_id, perplexity FROM perplexity",
        "FROM lineage",
        "SELECT kl_mean FROM comparisons",
    ):
        assert cli.sql(f"{query} ORDER BY ALL", *NEW) == cli.sql(f"{query} ORDER BY ALL")
    cli("report", *NEW)
    cli("gc", *NEW, "--older-than", 0)
    assert cli.json("push", "other", *NEW)["records"] and not cli.json("verify", *NEW)["damage"]
    assert lossbook.pull(team, store="new", only="reader").objects
    assert cli.sql("SELECT DISTINCT model FROM token_nll JOIN perplexity USING (score_id)", *NEW) == [
        {"model": "reader"}
    ]


def test_chosen_results_bring_their_lineage_and_no_other_text(team, cli, no_model):
    cli("push", "some", "--only", "alpha")
    everything = b"".join(path.read_bytes() for path in Path("some").rglob("*.json"))
    assert b"story.txt" not in everything and b'"model":"beta"' not in everything and "states" not in kinds_in("some")
    assert cli.json(*EVAL, *NEW, "--remote", "some")["steps"]["computed"] == 0
    assert cli.json("pull", "some")["runs"] == 0
    (row,) = cli.sql("SELECT score_id FROM comparisons")
    cli("pull", "team", "--store", "one", "--only", row["score_id"][:8])
    assert [one["model"] for one in cli.sql("FROM perplexity ORDER BY model", "--store", "one")] == ["alpha", "beta"]
    assert "No result has" in cli.refuses("push", "some", "--only", "gamma")


def test_an_upload_is_a_choice_and_rows_from_two_machines_stay_apart(team, cli, project, monkeypatch):
    import platform

    before = set(team.rglob("*"))
    shutil.rmtree("alpha")
    shutil.copytree("beta", "alpha")  # other weights at the same path
    monkeypatch.setattr(platform, "node", lambda: "rented")
    monkeypatch.setenv("LOSSBOOK_REMOTE", str(team))
    cli(*EVAL, *NEW, "--limit", 5)
    cli(*EVAL, *NEW)
    assert set(team.rglob("*")) == before
    cli(*EVAL, *NEW, "--upload")
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "write", lambda *_, **__: pytest.fail("there was nothing to upload"))
        cli(*EVAL, *NEW, "--upload")
    assert cli.json("pull")["runs"] == 1
    assert len(cli.sql("FROM perplexity WHERE model LIKE '%alpha%'")) == 2


@pytest.mark.parametrize("emptied", ["", "objects", "records", "runs"])
@pytest.mark.usefixtures("in_ci")
def test_an_upload_sends_what_an_emptied_remote_lacks(team, cli, no_model, emptied):
    def held():
        return {folder: len(list(Path("own", folder).rglob("*.*"))) for folder in ("objects", "records", "runs")}

    cli(*EVAL, "--remote", "own", "--upload")
    before = held()
    shutil.rmtree(Path("own", emptied))
    cli(*EVAL, "--remote", "own", "--upload")
    assert held() == before and all(before.values())


def test_a_pull_says_when_it_undoes_forget(team, cli, no_model):
    (row,) = cli.sql("SELECT score_id FROM perplexity WHERE model = 'alpha'")
    cli("forget", row["score_id"])
    assert not cli.json("pull", "team")["notes"] and not cli.sql("FROM perplexity WHERE model = 'alpha'")
    cli(*EVAL, *NEW, *TEAM, "--upload")
    assert row["score_id"] in cli("pull", "team").err


def test_damaged_sums_are_a_miss_that_needs_no_model_and_push_force_repairs_them(team, cli, no_model, caplog):
    for path in team.glob("objects/score/*/*"):
        path.write_bytes(path.read_bytes()[::-1])
    assert "push --force" in cli("pull", "team", "--store", "other", "--light", status=1).err
    assert cli.json(*EVAL, *NEW, *TEAM)["steps"]["computed"] == 1 and "is damaged" in caplog.text
    cli("push", "team", "--force")
    assert cli.json("pull", "team", "--store", "other", "--light")["objects"] == 3


def test_a_pull_names_a_result_whose_record_is_missing_until_it_is_back(team, cli):
    next(path for path in team.glob("records/*/*/*") if b'"step":"summarize_comparison"' in path.read_bytes()).unlink()
    for _ in range(2):
        assert "lack 1 results, such as 'beta on docs.jsonl'" in cli("pull", "team", *NEW).err
    cli("push", "team")
    assert not cli.json("pull", "team", *NEW)["notes"] and cli.sql("FROM comparisons", *NEW)


def test_what_gc_took_before_the_push_is_not_promised_by_a_query(team, cli, caplog):
    cli("gc", "--older-than", 0, "--per-token")
    cli("push", "thin")
    cli("pull", "thin", *NEW, "--light")
    assert "missing from the remote" in cli("pull", "thin", *NEW).err
    assert not cli.sql("FROM token_nll", *NEW) and "gc --per-token" in caplog.text and "pull" not in caplog.text
    assert cli.json("pull", "team", *NEW)["objects"] and cli.sql("FROM token_nll LIMIT 1", *NEW)


def test_an_old_comparison_has_its_intervals_after_a_light_pull(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    cli("push", "team", "--store", shutil.copytree(Path(__file__).parents[2] / "store" / "format-1", "old"))
    cli("pull", "team", *NEW, "--light")
    (row,) = cli.sql("FROM comparisons", *NEW)
    assert row["kl_low"] < row["kl_mean"] < row["kl_high"]


@pytest.mark.parametrize("url", ["s3://me:sesame@team/x", "az://team/x?anon=false&sas_token=sesame"])
def test_credentials_in_the_wrong_place_are_neither_shown_nor_kept(tmp_path, monkeypatch, cli, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOSSBOOK_REMOTE", "team")
    slips = [
        [*EVAL, "--upload", url],
        ["eval", "alpha", f"--data={url}"],
        ["push", "alpha", url],
        ["verify", url],
        [url],
    ]
    for arguments in (*slips, ["pull", "--only", url]):
        assert "sesame" not in cli.refuses(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_project_file_names_the_remote_and_cannot_upload(team, cli, no_model):
    table = '[datasets]\nd = "docs.jsonl"\n[models]\nm = "alpha"\n[[evaluations]]\ndata = "d"\nprotocol = "documents"\n'
    table += 'shard_tokens = 100\n[run]\nremote = "team"\nstore = "new"\n'
    Path("lossbook.toml").write_text(table)
    cli("trust")
    assert cli.json("run")["steps"]["computed"] == 0
    assert cli.json("push")["runs"] == 1
    Path("lossbook.toml").write_text(f"{table}upload = true\n")
    assert "no key 'upload'" in cli.refuses("run")
    assert "no remote to upload to" in cli.refuses(*EVAL, "--upload")


def test_a_remote_that_is_not_there_costs_many_jobs_one_warning(project, cli, caplog):
    ran = cli.json("eval", "alpha", "beta", *DATA, "--limit", 2, "--remote", "unmounted/team", "--upload")
    card = cli(*EVAL, "--limit", 2, "--remote", "s3://me:sesame@team", "--format", "markdown").out  # a local hit
    assert "lossbook eval" in card and "sesame" not in card
    assert len(ran["results"]) == 2 and caplog.text.count("unmounted/team") == 1
    assert "Mount" in cli("push", "unmounted/team", status=1).err
