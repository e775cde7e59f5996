"""The page in a real browser."""

import re
import shutil
import signal
import time
from urllib.parse import urlsplit

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

import ingest
from tests.support.helpers import make_bars, spawn_command
from tests.support.monitor_server import MARKUP, add_other_kinds, build_sample_lake, serve_lake, spawn_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def lake_path(tmp_path_factory):
    path = build_sample_lake(tmp_path_factory.mktemp("page"))
    add_other_kinds(path)
    names = [f"ZZ:S{index:02}" for index in range(25)]
    ingest.append(
        path, "bar", pl.concat(make_bars([3], "2023-12-31T20:00", instrument=name) for name in names)
    )
    return path


@pytest.fixture(scope="module")
def address(lake_path):
    with serve_lake(lake_path) as address:
        yield address


@pytest.fixture(scope="module")
def browser_context():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=BROWSER_FLAGS)
        yield browser.new_context(timezone_id="Asia/Tokyo")


@pytest.fixture
def page(browser_context):
    """Fail on a request to another host, or on an error other than a failed API request."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and "/api/" not in message.location["url"]:
            errors.append(message.text)

    with browser_context.new_page() as page:
        page.on(
            "request",
            lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url),
        )
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
    assert errors == []


def wait_until_rendered(page):
    expect(page.locator("[aria-busy=false]")).to_have_count(4)


def get_closes(page):
    wait_until_rendered(page)
    return page.evaluate("() => document.getElementById('chart').data?.[0].close ?? []")


def enter_text(page, selector, text):
    page.locator(selector).fill(text)
    page.locator(selector).press("Enter")


def get_event_rows(page):
    return page.locator("#events tr:has(td)")


def test_the_as_of_time_selects_what_was_known(page, address):
    page.goto(f"{address}?instrument=SIM:A")
    marks, series = page.locator("#marks li"), page.locator("#series tr", has_text="SIM:Abar")
    expect(marks).to_contain_text(
        ["split 2 for 1", "close 14 → 14.5", "flagged: downtime, gap", "flagged: gap"]
    )
    expect(page.locator("#chart .annotation")).to_have_text(["split 2 for 1", "announced: split 2 for 1"])
    expect(page.locator("#chart .scatterlayer .point")).to_have_count(3)
    expect(series.locator("td")).to_have_text(["SIM:A", "bar 1h", "29", "3", "1", ""])
    expect(series.locator("i.gap")).to_have_count(1)

    enter_text(page, "#as-of", "2024-01-01T06:00")
    assert get_closes(page) == [10, 11, 13, 14, 15]
    expect(marks).to_have_count(2)
    expect(get_event_rows(page).first).to_contain_text("1h 05:00 close 15")

    page.get_by_label("One bar later").click()
    expect(page.locator("#as-of")).to_have_value("2024-01-01T07:00:00Z")
    assert get_closes(page) == [10, 11, 13, 14.5, 15, 16]

    enter_text(page, "#as-of", "soon")
    expect(page.locator(".failed .notice")).to_contain_text(["not an ISO 8601 time"] * 4)
    assert get_closes(page) == []
    expect(page.locator("#events tr, #series tr, #marks li, #gap-list li")).to_have_count(0)


def test_back_and_forward_restore_each_view(page, address):
    page.goto(f"{address}?instrument=SIM:A")
    all_closes = get_closes(page)
    enter_text(page, "#end", "2024-01-01T02:00")
    assert get_closes(page) == [10, 11]
    page.get_by_role("button", name="ZZ:S00").click()
    assert get_closes(page) == [3]

    page.go_back()
    expect(page.locator("#end")).to_have_value("2024-01-01T02:00")
    assert get_closes(page) == [10, 11]
    page.go_back()
    expect(page.locator("#end")).to_have_value("")
    assert get_closes(page) == all_closes
    page.go_forward()
    expect(page.locator("#now")).to_have_attribute("aria-pressed", "false")
    assert get_closes(page) == [10, 11]
    page.locator("#now").click()
    assert get_closes(page) == all_closes

    box = page.locator("#chart").bounding_box()
    page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 150)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 150, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("zoom="))
    zoomed_closes = get_closes(page)
    assert 3 < len(zoomed_closes) < 15
    enter_text(page, "#as-of", "2024-01-02T03:00")
    page.get_by_label("One bar earlier").click()
    assert get_closes(page) == zoomed_closes
    page.get_by_role("button", name="Reset zoom").click()
    assert get_closes(page) == all_closes[:25]


def test_every_kind_is_in_the_stream_and_the_coverage(page, address):
    page.goto(f"{address}?instrument=SIM:TICKS&as_of=2023-12-31T23:30&limit=x")
    expect(page.locator("#chart-message")).to_contain_text("SIM:TICKS has no bars")
    expect(get_event_rows(page)).to_contain_text(
        [
            "market-widegapheadline <img src=x> rates rise, story_id 9007199254740993",
            "open_interest70",
            "mark_price10.5, index 10.25",
            "booksnapshot: 2 bids, 1 ask",
            "quotebid 9 \N{MULTIPLICATION SIGN} 2, no ask",
            "trade0.3 at 10",
        ]
    )
    kinds = ["trade", "quote", "book", "mark_price", "open_interest"]
    expect(page.locator("#series tr")).to_contain_text(
        ["market-widegap1", "SIM:Anothing was known", *(f"SIM:TICKS{kind}1" for kind in kinds)]
    )
    assert page.locator("img").count() == 0

    page.goto(f"{address}?instrument=SIM:Z")
    expect(page.locator("#candles .notice")).to_contain_text("never held")


def test_instruments_and_gaps_are_reachable_by_keyboard_on_a_phone(page, address):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(address)
    wait_until_rendered(page)
    page.get_by_label("Next page of instruments").press("Enter")
    expect(page.locator("#series tr").last).to_contain_text("ZZ:S24")
    page.locator("#search").press_sequentially(" sim:a ")
    expect(page.locator("#matches")).to_have_text("1 instrument")
    assert page.locator(".strip").first.bounding_box()["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#gap-list li")).to_have_text(["2024-01-01 02:00 to 2024-01-01 03:001 missing"])
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#end")).to_have_value("2024-01-02T19:00:00Z")


def test_a_failed_request_clears_its_panel_and_is_retried(page, address):
    page.goto(f"{address}?instrument=SIM:A")
    wait_until_rendered(page)
    page.route("**/api/chart?*", lambda route: route.abort())
    page.get_by_role("button", name="ZZ:S00").click()
    expect(page.locator("#candles .notice")).to_have_text("The server cannot be reached. Retrying…")
    expect(page.locator("#chart .boxlayer path, #marks li")).to_have_count(0)
    page.unroute_all()
    assert get_closes(page) == [3]


@pytest.mark.slow
def test_the_page_recovers_from_a_hang_an_outage_and_a_rebuilt_lake(page, lake):
    badge, banner, candles = map(page.locator, ("#recorder", "#error", "#chart .boxlayer path"))
    ingest.append(lake, "bar", make_bars([1, 2, 3]))
    with spawn_server(lake) as (server, address):
        page.goto(address)
        expect(candles).to_have_count(3)
        server.send_signal(signal.SIGSTOP)
        enter_text(page, "#as-of", "2024-01-01T02:00")
        expect(banner).to_contain_text("did not respond")
        expect(badge).to_have_text("server unavailable")
        assert page.locator("#chart .boxlayer path, #events tr, #series tr").count() == 0
        server.send_signal(signal.SIGCONT)
        assert get_closes(page) == [1, 2]
        expect(banner).to_be_hidden()

    expect(banner).to_contain_text("cannot be reached")
    page.get_by_label("One bar earlier").click()
    expect(candles).to_have_count(0)
    with spawn_server(lake, urlsplit(address).port):
        assert get_closes(page) == [1]
        expect(badge).to_have_text("not recording")

        shutil.rmtree(lake)
        expect(badge).to_have_text("lake unavailable")
        expect(candles).to_have_count(0)
        ingest.append(lake, "bar", make_bars([9]))
        expect(candles).to_have_count(1)
        assert get_closes(page) == [9]


@pytest.mark.slow
def test_recording_onto_the_demo_lake_collapses_the_hole(page, lake, cli):
    assert cli("ingest", "demo", "--lake", lake).status == 0
    ingest.append(lake, "bar", make_bars([97.0] * 30, "2024-01-03T23:59:30", "1s", "SIM:ACME"))
    with (
        serve_lake(lake) as address,
        spawn_command("ingest", "live", "--simulate", "--timeframe", "1s", "--lake", lake) as recorder,
    ):
        try:
            page.goto(address)
            expect(page.locator("#recorder")).to_contain_text("events/s")
            expect(page.locator("#simulated")).to_be_visible()
            expect(page.locator("#chart .annotation")).to_contain_text([re.compile(r"[\d,]{10,} missing")])
            assert page.locator("#chart .boxlayer path").first.bounding_box()["width"] > 3
            expect(page.locator("#holes .hole")).to_have_count(1)
            expect(page.locator(".strip").first.locator(".hole")).to_have_count(1)
            page.locator("#slider").fill("400")
            expect(page.locator("#as-of")).to_have_value(re.compile("^2024-01-02"))
            expect(page.locator("#events th").first).to_have_text("2024-01-02")
        finally:
            recorder.terminate()


def test_the_page_shows_names_as_text_and_follows_the_lake(page, address, lake_path):
    page.goto(f"{address}?as_of=2024-01-04")
    wait_until_rendered(page)
    ingest.append(lake_path, "bar", make_bars([5], "2023-12-27T15:00", "1d", "XTKS:A"))
    expect(page.locator("#series")).to_contain_text("XTKS:Abar 1d1")
    enter_text(page, "#as-of", "2023-12-29")
    # Tokyo's session of the 28th must not be shown as that of the 27th.
    expect(get_event_rows(page).first).to_contain_text("1d 2023-12-27 15:00 close 5")

    page.locator("#now").click()
    page.get_by_role("button", name=MARKUP).click()
    expect(page.locator("#name")).to_have_text(MARKUP)
    expect(page.locator("#chart .boxlayer path")).to_have_count(2)
    page.locator("#chart .boxlayer path").first.hover(force=True)
    expect(page.locator("#chart .hovertext")).to_contain_text("from <b>x</b>")

    with ingest.Recorder(lake_path) as recorder:
        recorder.record("trade", [{"instrument": MARKUP, "ts": time.time_ns(), "price": 7.5, "size": 2.0}])
        expect(get_event_rows(page).first).to_contain_text(f"{MARKUP}trade2 at 7.5")
    assert page.locator("img").count() == 0
