import csv
import io
import shutil
import sys

import duckdb
import pytest

import lossbook

from processes import started

DOCUMENTS = ("--data", "docs.jsonl", "--protocol", "documents")
VIEWS = ("perplexity", "perplexity_history", "document_nll", "token_nll", "artifacts", "lineage", "models", "runs")
HOLD = """
import duckdb, sys
connection = duckdb.connect('.lossbook/catalog.duckdb', read_only=sys.argv[1] == 'True')
for line in sys.stdin:
    print(connection.execute(line).fetchall(), flush=True)
"""


@pytest.fixture(scope="module")
def scored(tmp_path_factory, saved_models):
    folder = tmp_path_factory.mktemp("scored")
    (folder / "docs.jsonl").write_text('{"text": "=the cat sat", "note": "\\u001b[31m[red]"}\n{"text": "a dog ran"}\n')
    models = [saved_models / "alpha", saved_models / "beta"]
    lossbook.evaluate(models, folder / "docs.jsonl", protocol="documents", name=["alpha", "b'; --"], store=folder / "s")
    return folder / "s"


@pytest.fixture
def store(project, scored):
    return shutil.copytree(scored, project / ".lossbook")


def everything(cli, *arguments):
    return {view: cli.sql(f"FROM {view} ORDER BY ALL", *arguments) for view in VIEWS}


@pytest.mark.parametrize("harm", ["delete", "garble", "edit", "stray log", "delete derived"])
@pytest.mark.usefixtures("in_ci")
def test_the_catalog_comes_back_with_the_same_rows(store, cli, harm):
    before = everything(cli)
    assert all(before.values())
    catalog = store / "catalog.duckdb"
    if harm == "delete":
        catalog.unlink()
    elif harm == "garble":
        catalog.write_bytes(b"not a database")
    elif harm == "edit":
        with duckdb.connect(catalog) as connection:
            connection.execute("DROP VIEW perplexity; DELETE FROM internal.runs")
    elif harm == "stray log":
        (store / "catalog.duckdb.wal").write_bytes(b"left by another file")
    else:
        shutil.rmtree(store / "derived")
    assert everything(cli) == before
    assert not (store / "catalog.duckdb.wal").exists()


@pytest.mark.parametrize("read_only", [True, False])
def test_a_run_is_recorded_while_another_process_holds_the_catalog(store, cli, read_only):
    cli.sql("FROM runs")
    with started([sys.executable, "-c", HOLD, read_only], stdin=-1) as holder:

        def ask(query):
            print(query, file=holder.stdin, flush=True)
            return holder.stdout.readline().strip()

        assert ask("SELECT count(*) FROM perplexity") == "[(2,)]"
        assert len(cli.sql("FROM perplexity")) == 2
        if not read_only:
            ask("CREATE TABLE mine AS SELECT 1")
        cli("eval", "alpha", *DOCUMENTS)
        assert len(cli.sql("FROM perplexity")) == 3
        assert ask("SELECT count(*) FROM perplexity") == "[(2,)]"
    assert len(cli.sql("FROM perplexity")) == 3


def test_connecting_again_sees_new_results_while_the_old_connection_stays_open(store):
    old = lossbook.connect()
    lossbook.evaluate("alpha", "story.txt")
    counts = [one.execute("SELECT count(*) FROM perplexity").fetchall() for one in (old, lossbook.connect())]
    assert counts == [[(2,)], [(3,)]]


def test_a_moved_store_opens_whole_in_a_bare_client_from_any_folder(store, cli, tmp_path):
    before = everything(cli)
    moved = shutil.move(store, tmp_path / "it's [moved] a=b*")
    with duckdb.connect(moved / "catalog.duckdb", read_only=True) as connection:
        counts = {view: connection.execute(f"SELECT count(*) FROM {view}").fetchall()[0][0] for view in VIEWS}
    assert counts == {view: len(rows) for view, rows in before.items()}
    assert everything(cli, "--store", moved) == before


def test_a_query_about_one_model_opens_no_other_models_tokens(store, cli, monkeypatch):
    monkeypatch.setattr("lossbook.catalog.objects.set_damaged_aside", lambda *_: None)  # as if it came after the check
    query = "FROM token_nll JOIN perplexity USING (score_id) WHERE model = 'alpha' ORDER BY nll DESC LIMIT 20"
    worst = cli.sql(query)
    files = "SELECT file FROM artifacts JOIN perplexity USING (score_id) WHERE kind = 'token_nll' AND model <> 'alpha'"
    (other,) = (store / row["file"] for row in cli.sql(files))
    other.unlink()
    other.write_bytes(b"no longer parquet")
    assert cli.sql(query) == worst
    assert "lossbook verify" in cli("sql", "SELECT max(nll) FROM token_nll", status=1).err


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM internal.runs",
        "DROP VIEW perplexity",
        "SELECT 1; COPY (SELECT 1) TO '{store}/x.csv'",
        "COPY (SELECT 1) TO '{store}/store.json'",
        "WITH x AS (COPY (SELECT 1) TO '{store}/x.csv') SELECT 1",
        "WITH x AS (COPY (SELECT 1) TO '{store}/x.csv') FROM x",
        "FROM query('COPY (SELECT 1) TO ''{store}/x.csv''')",
        "WITH x AS (COPY (SELECT 1) TO '{store}/x.csv') PIVOT perplexity ON model",
        "COPY (PIVOT perplexity ON model) TO '{store}/x.csv'",
        "CREATE TABLE memory.x AS PIVOT perplexity ON model",
        "PIVOT perplexity ON model; SELECT 1",
        "PIVOT read_text('story.txt') ON content",
        "ATTACH '{store}/other.duckdb'",
        "FROM enable_logging(storage = 'file', storage_path = '{store}/log.csv')",
        "FROM enable_profiling(format = 'json', save_location = '{store}/profile.json')",
        "FROM read_text('story.txt')",
        "FROM nothing",
        "",
    ],
)
def test_sql_cannot_change_the_store_or_read_outside_it(store, cli, query):
    cli.sql("FROM runs")

    def files():
        return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}

    before = files()
    cli.refuses("sql", query.format(store=store))
    assert files() == before


def test_a_plain_pivot_finds_its_own_columns(store, cli):
    query = "PIVOT (FROM perplexity WHERE 'é;' <> '') ON model USING min(loss) GROUP BY dataset; -- wide"
    losses = {row["model"]: row["loss"] for row in cli.sql("FROM perplexity")}
    (row,) = cli.sql(query)
    assert row == {"dataset": row["dataset"], **losses} and lossbook.sql(query) == [row]


def test_users_text_stays_text_in_every_format(store, cli):
    query = "SELECT '=1+1' AS \"@a\", -1.5 AS n, meta ->> 'note' AS note, 'inf'::DOUBLE AS x FROM document_nll LIMIT 1;"
    assert cli.sql(query) == [{"@a": "=1+1", "n": -1.5, "note": "\x1b[31m[red]", "x": None}]
    rows = list(csv.reader(io.StringIO(cli("sql", query, "--format", "csv").out)))
    assert [row[:2] for row in rows] == [["'@a", "n"], ["'=1+1", "-1.5"]]
    assert "\n=1+1," in cli("sql", query, "--format", "csv", "--exact").out
    assert r"\x1b[31m[red]" in cli("sql", query).out
    assert "b'; --" in cli("sql", "SELECT model FROM perplexity").out


def test_sql_without_a_store_says_how_to_get_one(project, cli):
    assert "lossbook eval" in cli.refuses("sql", "FROM perplexity")
    assert not (project / ".lossbook").exists()
