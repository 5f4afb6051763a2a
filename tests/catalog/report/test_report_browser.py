"""The report in Chromium: on results of real runs, and on a store made of awkward cases."""

import contextlib
import shutil

import pytest
from report_stores import MARKUP, busy, crowded

import lossbook
from lossbook.catalog.queries import connect, select
from lossbook.catalog.report.page import write_report
from lossbook.store.folder import Store

import tiny

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MODEL = "</title></svg><script>window.ran=1</script>'); DROP TABLE runs; --{{ 7 * 7 }}"
DATASET = '"><img src=x onerror=window.ran=1>.jsonl'
TEXTS = ["a <script>ran=1</script>", "a 猫 ran 🐈 far\u202e", "a <img src=x> & dog"]
COLLISIONS = """() => [...document.querySelectorAll('svg:not(svg svg)')].flatMap(svg => {
    const texts = [...svg.querySelectorAll('text')].map(text => [text.textContent, text.getBoundingClientRect()]);
    const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return texts.flatMap(([name, box], index) =>
        texts.slice(0, index).filter(([, other]) => touch(box, other)).map(([other]) => [name, other]));
})"""
CLIPPED = """() => [...document.querySelectorAll('text')].filter(text => {
    const box = text.getBoundingClientRect(), card = text.closest('article').getBoundingClientRect();
    return box.width && (box.left < card.left || box.right > card.right);
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def real(tmp_path_factory, saved_models):
    folder = tmp_path_factory.mktemp("real")
    data = tiny.write_jsonl(folder / DATASET, [{"text": text} for text in TEXTS])
    models = [saved_models / "alpha", saved_models / "beta"]
    lossbook.compare(*models, data, protocol="documents", name=MODEL, store=folder / "store")
    return Store(folder / "store")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return crowded(tmp_path_factory.mktemp("awkward")).store


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    return busy(tmp_path_factory.mktemp("team")).store


@pytest.fixture(scope="module")
def opened(real, awkward, team):
    """Opens a store's report, and fails if the page asks for anything or the browser complains about it.

    The stores come first, because Prefect cannot start a flow under Playwright's event loop.
    """
    for store in (real, awkward, team):
        write_report(store, store.root.parent / "report.html")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)

        @contextlib.contextmanager
        def open_page(store, width=1200, **options):
            address, requests, complaints = (store.root.parent / "report.html").as_uri(), [], []
            with browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options) as page:
                page.on("request", lambda request: requests.append(request.url))
                page.on("console", lambda message: complaints.append(message.text))
                page.goto(address)
                assert not complaints  # such as a style that the policy refuses, or NaN in a chart
                yield page
            assert requests == [address]

        yield open_page
        browser.close()


def rows_of(store, query):
    with connect(store) as connection:
        return select(connection, query)


def numbers(page, selector):
    return [float(text.replace(",", "")) for text in page.locator(selector).all_inner_texts()]


def test_markup_in_names_and_text_stays_text_and_split_characters_read(opened, real):
    with opened(real) as page:
        assert page.locator("script, img").count() == 0 and page.evaluate("window.ran") is None
        assert MODEL in page.locator(".board tbody .model").all_inner_texts()
        assert page.locator(".board h3").inner_text().endswith(DATASET)
        expected = sorted(text[1:].replace("\u202e", r"\u202e") for text in TEXTS)
        for kind in ("kl", "loss"):
            assert sorted(page.locator(f".{kind} .text").all_text_contents()) == expected


def test_the_policy_would_stop_a_script_that_got_into_the_page(opened, real):
    with opened(real) as page:
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran=1'}))")
        assert page.evaluate("window.ran") is None


def test_the_numbers_are_those_of_the_views_and_the_dots_lie_where_the_axis_says(opened, real):
    scores, (comparison,) = rows_of(real, "FROM perplexity ORDER BY perplexity"), rows_of(real, "FROM comparisons")
    with opened(real) as page:
        assert numbers(page, ".board .main") == pytest.approx([row["perplexity"] for row in scores], rel=1e-4)
        shown = [float(end.replace(",", "")) for end in page.inner_text(".board [data-label='95%']").split(" to ")]
        assert shown == pytest.approx([scores[0]["ci_low"], scores[0]["ci_high"]], rel=1e-3)
        assert page.inner_text(".verdicts .verdict") == comparison["verdict"]
        assert page.inner_text(".verdicts .main").replace("−", "-") == f"{comparison['ratio'] - 1:+.2%}"
        shown = [float(word) for word in page.inner_text(".divergences .main").split() if word != "to"]
        assert shown == pytest.approx([comparison[name] for name in ("kl_mean", "kl_low", "kl_high")], rel=5e-3)

        def middle(element):
            box = element.bounding_box()
            return box["x"] + box["width"] / 2

        dot = middle(page.locator(".board .dot").first)
        for tick in page.locator(".board .ruler text").all():
            distance, value = middle(tick) - dot, float(tick.text_content().replace(",", ""))
            assert abs(distance) < 2 or (distance > 0) == (value > scores[0]["perplexity"])


def test_pointing_at_a_character_shows_the_loss_of_each_of_its_tokens(opened, real):
    query = r"""SELECT nll FROM token_nll WHERE score_id = (SELECT arg_min(score_id, perplexity) FROM perplexity)
        AND document = 1 AND token LIKE '%\x%' ORDER BY position LIMIT 3"""
    with opened(real) as page:
        cat = page.locator(".loss .text span", has_text="猫")
        cat.hover()
        shown = cat.evaluate("span => getComputedStyle(span, '::after').content")
    values = [float(value) for value in shown.split("loss ")[1].split(" nats")[0].split(" + ")]
    assert values == pytest.approx([row["nll"] for row in rows_of(real, query)], rel=5e-3)


def test_a_long_table_unfolds_and_odd_results_are_spelled_out(opened, awkward):
    with opened(awkward) as page:
        board = page.locator(".board", has_text="checkpoint-500")
        assert board.locator("tbody tr:visible").count() == 12
        board.locator("summary").click()
        assert board.locator("tbody tr:visible").count() == 65
        assert page.locator(".board tr", has_text="overflowing").locator(".main").inner_text() == "∞"
        assert "no interval" in page.locator(".board tr", has_text="alone").inner_text()
        assert page.locator(".verdicts .verdict").all_inner_texts() == ["identical", "worse", "worse", "worse"]


def test_a_curve_runs_through_its_dots_and_values_and_recipes_stay_text(opened, team):
    with opened(team) as page:
        assert page.locator("script, img").count() == 0
        assert MARKUP in page.inner_text("#training") and MARKUP in page.inner_text("#sweeps")
        curve = page.locator(".training .tall g.s1")
        end = "line => { const at = [...line.points].at(-1).matrixTransform(line.getScreenCTM()); return [at.x, at.y] }"
        box = curve.locator(".dot").last.bounding_box()
        middle = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
        assert curve.locator("polyline").evaluate(end) == pytest.approx(middle, abs=1)


@pytest.mark.parametrize(
    ("store", "width", "scheme"),
    [
        *(("awkward", *view) for view in [(360, "dark"), (500, "light"), (1100, "light"), (1400, "dark")]),
        *(("team", *view) for view in [(360, "light"), (1100, "dark")]),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_no_labels_collide_and_nothing_runs_off_the_screen(opened, request, store, width, scheme):
    with opened(request.getfixturevalue(store), width, color_scheme=scheme) as page:
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate(CLIPPED) == []
        assert page.evaluate(COLLISIONS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        spilling = "cards => cards.filter(card => card.scrollWidth > card.clientWidth).map(card => card.innerText)"
        assert page.locator("article").evaluate_all(spilling) == []
