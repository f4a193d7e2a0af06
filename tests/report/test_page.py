"""The report in a real browser."""

import csv
import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from sklearn.datasets import make_blobs

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import read_assignments, skip_unless_ci, write_baskets, write_file
from tests.report.helpers import read_page_data

MARKUP_ITEMS = [
    "</script><script>throw 1</script>",
    "{{x}}",
    "<img src=x onerror=alert(1)>",
    "שלום עולם\u202e",
    "q" * 10_000,
]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
JARGON = r"\bbits\b|lognormal|repulsion|profit|CLOPE"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_unless_ci("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@contextmanager
def open_report(browser, result, width=1200, address="", **options):
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    problems = []
    page.set_default_timeout(10_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto((result / "report.html").as_uri() + address)
    yield page
    assert not problems
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not re.search(r"undefined|NaN|\bnull\b|Infinity|[-−]0\.0+\b", page.inner_text("body"))
    page.close()


def read_column(page, title, section="#clusters"):
    """Return a column of whole numbers, with all of its rows shown."""
    while page.is_visible(f"{section} .more"):
        page.dispatch_event(f"{section} .more", "click")
    cells = page.locator(f"{section} td[data-title='{title}']").all_text_contents()
    return [int(cell.replace(",", "").replace("−", "-") or 0) for cell in cells]


def focus_by_tab(page, selector):
    for _ in range(120):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab never reaches {selector}")


def test_the_first_screen_is_in_plain_words(browser, demo):
    with open_report(browser, demo) as page:
        first, method = page.inner_text("#overview"), page.inner_text("#method")
        assert "clusters cover" in first
        assert "Clear structure" in first
        assert not re.search(JARGON, first)
        assert len(set(re.findall(JARGON, method))) == 5
        assert "Lift" in method
        assert "bigtx run" in method
        assert page.locator("#overview .findings").bounding_box()["y"] < 400


def test_keyboard_navigation(browser, demo):
    clusters = bigtx.load(demo).clusters.to_pandas()
    skiing = clusters[clusters.name.str.contains("ski resorts")].iloc[0]
    with open_report(browser, demo) as page:
        press = page.keyboard.press
        focus_by_tab(page, ".tile")
        press("Enter")
        group = int(page.url.rpartition(".")[2])
        assert sorted(read_column(page, "#")) == clusters[clusters.level_1 == group].cluster.tolist()
        focus_by_tab(page, ".tile")
        press("Enter")
        assert page.is_visible("#panel")
        press("Escape")
        assert not page.is_visible("#panel")
        assert page.evaluate("document.activeElement.matches('.tile')")
        focus_by_tab(page, "#search")
        page.keyboard.type("RESORTS ski")
        focus_by_tab(page, "#clusters tbody a")
        page.evaluate("cancelled = []; addEventListener('keydown', event => cancelled.push(event.defaultPrevented))")
        for key in ("Control+c", "a", "ArrowDown", "Tab", "Shift+Tab", "Enter"):
            press(key)
        assert set(page.evaluate("cancelled")) == {False}
        panel = page.inner_text("#panel")
        assert f"CLUSTER {skiing.cluster}\n" in panel
        assert f"{skiing['size']}\ntransactions" in panel
        assert all(text in panel for text in ("snow report", "Lift is", "▲", "Device", "desktop", "stable", "Examples"))
        focus_by_tab(page, "#panel td a")
        press("Enter")
        assert "Where it is" in page.inner_text("#panel")
        press("Escape")
        assert page.evaluate("document.activeElement.matches('#clusters tbody a')")


def test_a_link_back_and_reload_restore_the_view(browser, demo):
    with open_report(browser, demo) as page:
        page.fill("#search", "recipe")
        page.click("#clusters th:has-text('#') button")
        matches = read_column(page, "#")
        assert matches == sorted(matches)
        assert len(matches) > 1
        page.click("#clusters tbody tr")
        title, address = page.inner_text("#panel-title"), page.url[page.url.index("#") :]
        page.reload()
        assert page.inner_text("#panel-title") == title
        page.go_back()
        page.wait_for_selector("#panel", state="hidden")
        assert page.input_value("#search") == "recipe"
        assert read_column(page, "#") == matches
    with open_report(browser, demo, address=address) as page:
        assert page.inner_text("#panel-title") == title


def test_only_the_planted_trends_are_shown(browser, demo):
    with open_report(browser, demo) as page:
        read_column(page, "#")
        moving = {
            kind: set(page.locator(f"#clusters tr:has(.badge.{kind}) .first").all_inner_texts())
            for kind in ("up", "down")
        }
    assert moving == {"up": {"ski resorts", "christmas tree"}, "down": {"campsites", "charcoal grill"}}


def test_page_follows_the_color_scheme(browser, demo):
    for scheme, dark in (("light", False), ("dark", True)):
        with open_report(browser, demo, color_scheme=scheme) as page:
            colors = page.evaluate("['backgroundColor', 'color'].map(key => getComputedStyle(document.body)[key])")
            assert [int(re.search(r"\d+", color)[0]) < 128 for color in colors] == [dark, not dark]


@pytest.fixture(scope="module")
def retail(data, tmp_path_factory):
    """The result by description, and element entry with its cluster."""
    result, file = tmp_path_factory.mktemp("retail") / "out", data / "online_retail.parquet"
    bigtx.run(file, result, id="InvoiceNo", item="Description", quantity="Quantity", price="UnitPrice")
    rows = pd.read_parquet(file).dropna(subset="Description")
    rows = rows.assign(item=rows.Description.str.strip()).drop_duplicates(["InvoiceNo", "item"])
    return result, rows.join(read_assignments(result).cluster, on="InvoiceNo")


@pytest.mark.parametrize(
    ("query", "item"),
    [
        ("POPCORN HOLDER", "POPCORN HOLDER"),
        ("LUNCH BAG BLACK SKULL", "LUNCH BAG  BLACK SKULL."),
        ("christmas paper chain 50", "PAPER CHAIN KIT 50'S CHRISTMAS"),
    ],
)
def test_search_gives_the_counts_of_the_assignments(browser, retail, query, item):
    result, rows = retail
    expected = rows[(rows["item"] == item) & (rows.cluster >= 0)].cluster.value_counts()
    with open_report(browser, result) as page:
        page.fill("#search", query)
        matches = pd.Series(read_column(page, "Hold it"), read_column(page, "#"))
        matches = matches[matches > 0]
        assert matches.to_dict() == expected[matches.index].to_dict()
        assert matches.is_monotonic_decreasing
        assert matches.sum() > 0.9 * expected.sum()
        assert f"{matches.sum():,} of its {(rows['item'] == item).sum():,} " in page.inner_text("#found")


def test_every_product_that_is_not_rare_can_be_found(browser, retail):
    result, rows = retail
    counts = rows.groupby("item").CustomerID.nunique()
    assert set(read_page_data(result)["items"]["item"]) == set(counts.index[counts >= 5])
    with open_report(browser, result) as page:
        queries = [" ".join(item.split()) for item in counts.index[counts >= 5][::10]]
        assert (
            page.evaluate("queries => queries.filter(query => !searchClusters(query)[0].size).length", queries)
            <= len(queries) / 50
        )
        page.fill("#search", "christmas paper chain")
        assert "PAPER CHAIN KIT VINTAGE CHRISTMAS" in page.inner_text("#found")
        assert read_column(page, "#")
        page.fill("#search", "no such thing")
        assert "fewer than 5 people" in page.inner_text("#found")
    assert not set(re.findall(r'"(C?\d{6})"', (result / "report.html").read_text())) & set(rows.InvoiceNo)


def test_names_wrap_on_a_phone(browser, retail):
    count_clipped = """selector => [...document.querySelectorAll(selector)].filter(element =>
        element.getBoundingClientRect().right > innerWidth || element.scrollWidth > element.clientWidth + 1).length"""
    with open_report(browser, retail[0], 390) as page:
        assert len(read_column(page, "#")) > 60
        assert page.evaluate(count_clipped, "td, td bdi, .tile, .tile bdi") == 0
        page.click("#clusters tbody a")
        assert "in value" in page.inner_text("#panel")
        assert page.evaluate(count_clipped, "#panel, #panel td, #panel bdi") == 0


@pytest.mark.parametrize("width", [1200, 380])
@pytest.mark.parametrize("command", ["run", "utility"])
def test_users_text_stays_text(browser, tmp_path, width, command):
    with (tmp_path / "<b>.csv").open("w", newline="") as file:
        rows = [
            (row, item, "<i>x") for row in range(90) for item in (MARKUP_ITEMS if row % 2 else ["=1+1", "@a", "-b"])
        ]
        csv.writer(file).writerows([("id", "item", "<u>"), *rows])
    options = {"phi": 100} if command == "utility" else {}
    getattr(bigtx, command)(tmp_path / "<b>.csv", tmp_path / "out", id="id", item="item", by="<u>", **options)
    with open_report(browser, tmp_path / "out", width) as page:
        with page.expect_download() as download:
            page.click("#clusters .save")
        saved = pd.read_csv(download.value.path())
        assert saved["size"].tolist() == [45, 45]
        assert saved.name.str.match("'[=@-]").sum() == 1
        page.fill("#search", "<script>")
        page.click("#clusters tbody a")
        assert {*MARKUP_ITEMS[:3], "<u>", "<i>x"} <= set(page.locator("#panel bdi").all_text_contents())
        assert page.locator("img, i, u, h1 b").count() == 0
        assert page.locator("script").count() == 2


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("run", {"min_count": 1}),
        ("run", {"time": "at", "session_gap": "1h"}),
        ("clope", {"repulsion": 4}),
        ("utility", {"phi": 900, "max_length": 2}),
        ("itemsets", {"min_support": 1, "min_confidence": 0.9, "max_length": 2}),
        ("itemsets", {"top": 20}),
    ],
)
def test_page_has_no_id_and_no_rare_item(tmp_path, command, options):
    """Four people share one secret. Another has a secret in element of 20 sessions, and makes the largest order."""
    rows = [
        (f"person{index}", item, 1, 1)
        for index, basket in enumerate(generate_planted_baskets(300)[0])
        for item in basket
    ]
    rows += [(f"person{index}", f"secret{index // 4}-{item}", 1, 1) for index in range(300, 340) for item in range(5)]
    rows += [("person999", item, 500, day) for day in range(1, 21) for item in ("secret-a", "secret-b", "g0-1")]
    lines = (f"{who},{item},{price},2026-03-{day:02},{who}@mail,town-of-{who}\n" for who, item, price, day in rows)
    file = write_file(tmp_path / "in.csv", "id,item,price,at,email,town\n" + "".join(lines))
    names = write_file(tmp_path / "names.csv", "g0-1,tea\nsecret-a,secret name\nsecret75-0,secret too\n")
    read = {"id": "id", "item": "item", "price": "price", "names": names}
    read |= {} if command == "itemsets" else {"by": ["email", "town"]}
    getattr(bigtx, command)(file, tmp_path / "a", where="id!=person7", exclude="secret76-1", **read, **options)
    if command != "itemsets":
        bigtx.assign(tmp_path / "a", file, tmp_path / "assigned")
    if command == "run":
        bigtx.run(file, tmp_path / "next", previous=tmp_path / "a", clusters=2, **read, **options)
    for report in tmp_path.glob("*/report.html"):
        assert "tea" in report.read_text() or "g1-" in report.read_text()
        assert re.findall(r"person\d+|secret.{0,9}", report.read_text()) == [], report


def test_what_changed_and_a_new_cluster_with_a_high_number(browser, tmp_path):
    bigtx.run(generate_planted_baskets(900)[0], tmp_path / "0")
    settings = json.loads((tmp_path / "0/model/model.json").read_text())
    write_file(tmp_path / "0/model/model.json", json.dumps(settings | {"next_cluster": 7000}))
    bigtx.run(
        generate_planted_baskets(900, 3)[0] + generate_planted_baskets(30, 1, prefix="new")[0],
        tmp_path / "1",
        previous=tmp_path / "0",
    )
    with open_report(browser, tmp_path / "1") as page:
        assert "1 new cluster, 1 gone" in page.inner_text("#overview")
        assert "g3-" in page.inner_text("#changes tr:has(.badge:text-is('gone'))")
        page.click("#changes tr:has(.badge:text-is('new'))")
        assert page.url.endswith("#cluster=7000")
        assert page.locator("#panel .examples li").count() == 3
        assert "No other cluster holds these items" in page.inner_text("#panel")


def test_itemsets_can_be_searched_sorted_and_filtered_by_length(browser, tmp_path):
    bigtx.itemsets(generate_planted_baskets(400)[0], tmp_path / "out", top=100)
    mined = bigtx.load(tmp_path / "out").table("itemsets").to_pandas()
    pairs = mined[mined["items"].map(lambda items: len(items) == 2 and items[0].startswith("g3"))]
    with open_report(browser, tmp_path / "out") as page:
        assert read_column(page, "Support", "#listing-1") == mined.support.tolist()
        assert len(mined) >= 100
        page.select_option("#listing-1 select", "2")
        page.fill("#listing-1 input", "G3")
        assert read_column(page, "Support", "#listing-1") == pairs.support.tolist()
        assert len(set(pairs.support)) > 1
        for _ in range(2):
            page.click("#listing-1 th:has-text('Support') button")
        assert read_column(page, "Support", "#listing-1") == sorted(pairs.support)


def test_a_far_outlier_is_drawn_at_the_edge_with_its_values(browser, tmp_path):
    rows = "".join(f"{a},{b},{index % 7 / 9}\n" for index, (a, b) in enumerate(make_blobs(200, 2, random_state=0)[0]))
    bigtx.attractors(write_file(tmp_path / "in.csv", "<u>,b,c\n" + rows + "1,2,90000\n"), tmp_path / "out")
    with open_report(browser, tmp_path / "out") as page:
        chart = page.locator("figure", has_text="seen from above")
        assert "c = 90,000" in chart.locator(".callout").first.text_content()
        get_centers = "dots => dots.map(element => [element.cx.baseVal.value, element.cy.baseVal.value])"
        members = np.array(chart.locator("circle[r='2.5']").evaluate_all(get_centers))
        [outlier] = chart.locator("circle", has_text="90,000").evaluate_all(get_centers)
        assert ((outlier < members.min(axis=0)) | (outlier > members.max(axis=0))).any()
        page.click("#clusters tbody a")
        assert "<u> = " in page.inner_text("#panel")
        assert page.locator("#panel .numbered").count() > 0


def test_many_clusters_with_long_names_stay_small_and_the_page_says_which_it_lacks(browser, tmp_path):
    baskets = ([f"{'<' * 90}{row // 5}-{item}" for item in range(3)] for row in range(60_000))
    file = write_baskets(tmp_path / "in.dat", baskets)
    assert bigtx.clope(file, tmp_path / "out", layout="basket", repulsion=2)["clusters"] == 12_000
    assert 3_000_000 < (tmp_path / "out/report.html").stat().st_size < 5_000_000
    with open_report(browser, tmp_path / "out") as page:
        assert "largest of 12,000 clusters" in page.inner_text("main")
        page.fill("#search", "#1100")
        assert read_column(page, "#") == [1100]
        page.fill("#search", "#11999")
        assert "Cluster 11999 is not among the" in page.inner_text("#found")
