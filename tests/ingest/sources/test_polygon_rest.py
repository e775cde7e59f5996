import json
import signal
import time

import polars as pl
import pytest

import ingest
import replay
from replay.times import DAY, to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events
from tests.support.polygon_server import API_KEY, serve_rest_api
from tests.support.web_server import MockResponse, WebServer

AAPL = ("--symbol", "AAPL")


@pytest.fixture
def api(monkeypatch):
    with serve_rest_api(monkeypatch) as server:
        yield server


@pytest.fixture
def run_polygon(cli, lake, api):
    def run(data, *extra, start="2022-01-01", end="2023-01-01", lake=lake):
        return cli(
            "ingest", "polygon", data, "--from", start, "--to", end, "--lake", lake, "--rate", 1e4, *extra
        )

    return run


@pytest.fixture
def load_sample(samples):
    return lambda name: json.loads((samples / f"polygon/rest/{name}.json").read_bytes())["results"]


def to_new_york_ns(text):
    return to_ns(text, tz="America/New_York")


def make_daily_bars(*days):
    return [
        {"t": to_new_york_ns(day) // 10**6, "o": 1, "h": 3, "l": 1, "c": 2, "v": 2.5e6, "n": 9}
        for day in days
    ]


def make_dividend(ex_date, amount=0.5, **extra):
    return {"ticker": "AAPL", "ex_dividend_date": ex_date, "cash_amount": amount, **extra}


def test_raw_bars_come_through_throttling_empty_pages_and_links_to_another_host(api, run_polygon, lake):
    days = [f"2022-03-{day:02}" for day in (7, 8, 9, 10, 11)]
    api.tables["/v2/aggs/ticker/AAPL/range/1/day"] = make_daily_bars(*days)
    api.enqueue_responses(MockResponse(status=429, headers={"Retry-After": "Mon, 01 Jan 2024 00:00:00 GMT"}))
    with WebServer().run_in_thread() as other_server:
        api.links_to = other_server.url
        result = run_polygon("bars", *AAPL, "--symbol", "GONE", "--timeframe", "1d")
    assert (result.status, other_server.requests) == (1, [])
    assert "failed: US:GONE 1d bar" in result.err
    assert [(bar.ts, bar.available_at, bar.volume, bar.trades) for bar in read_events(lake)] == [
        (to_new_york_ns(day), to_new_york_ns(f"{day}T20:00"), 2.5e6, 9) for day in days
    ]
    assert not any(API_KEY.encode() in path.read_bytes() for path in lake.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"<html>", "cannot be read"),
        (b'{"results": [{"t": 1}]}', "cannot be read"),
        (
            b'{"results": [{"t": 100000000000000000000000000000000000000000, "o":1,"h":1,"l":1,"c":1}]}',
            "cannot be read",
        ),
        (b'{"adjusted": true}', "adjusted prices"),
        (b'{"status": "ERROR", "error": "no such plan"}', "no such plan"),
        (b'{"next_url": "/v2/again"}', "never end"),
    ],
)
def test_invalid_response_fails_with_its_cause(api, run_polygon, lake, body, cause):
    api.intercept = lambda request: MockResponse(body)
    result = run_polygon("bars", *AAPL, "--timeframe", "1d")
    assert (result.status, list(lake.glob("_delta_log"))) == (1, [])
    assert cause in result.err


@pytest.mark.parametrize("key", ["wrong-secret", "two\nlines-secret"])
def test_a_bad_key_is_not_shown(run_polygon, monkeypatch, key):
    monkeypatch.setenv("POLYGON_API_KEY", key)
    result = run_polygon("splits")
    assert (result.status, "secret" in result.err) == (1, False)


def test_relisted_future_split_has_one_current_revision(api, run_polygon, lake):
    days = [to_text(time.time_ns() + ahead * DAY)[:10] for ahead in (10, 17)]
    listings = [{"ticker": "A", "execution_date": day, "split_from": 1, "split_to": 10} for day in days]
    for listed, expected_index in ((listings[:1], 0), (listings, 1), (listings, 1), (listings[:1], 0)):
        api.tables["/stocks/v1/splits"] = listed
        assert run_polygon("splits", end="now").status == 0
        current = replay.Lake(lake).read("corporate_action", as_of="now")
        assert current["ts"].to_physical().to_list() == [to_new_york_ns(days[expected_index])]


@pytest.mark.parametrize("path", ["/stocks/v1/splits", "/v3/reference/splits"])
def test_a_split_that_is_listed_twice_applies_once(api, run_polygon, lake, load_sample, path):
    api.tables[path] = load_sample("v3/reference/splits")
    result = run_polygon("splits")
    assert "US:SHOP by 10 is listed twice, for 2022-06-22 and 2022-06-29; the later is kept" in result.err
    assert [(split.ts, split.ratio) for split in read_events(lake, instruments="US:SHOP")] == [
        (to_new_york_ns("2022-06-29"), 10)
    ]
    assert [split.ratio for split in read_events(lake, instruments="US:BRW")] == [0.5]
    assert run_polygon("splits", "--overlap", "365d").err.startswith("nothing to store")

    ingest.append(lake, "bar", make_bars([350.0], "2022-06-21", "1d", "US:SHOP"))
    assert replay.Lake(lake).read("bar", as_of="now", adjust="splits")["close"].to_list() == [35]


def test_the_two_listings_of_a_split_may_come_in_any_order(lake, tmp_path):
    def make_split(ex_date, **extra):
        return pl.DataFrame(
            {"instrument": ["US:SHOP"], "ts": ex_date, "action": "split", "ratio": 10.0, **extra}
        )

    for target_lake, dates in ((lake, ["06-22", "06-29"]), (tmp_path / "other", ["06-29", "06-22"])):
        for day in dates:
            ingest.append(target_lake, "corporate_action", make_split(f"2022-{day}"))
    assert (len(read_events(lake)), compute_digest(lake)) == (1, compute_digest(tmp_path / "other"))
    ingest.append(lake, "corporate_action", make_split("2022-07-05", announced="2022-07-01"))
    ingest.append(lake, "corporate_action", make_split("2022-08-01"))
    assert len(read_events(lake)) == 3


def test_dividends_are_known_from_their_declaration_and_may_share_an_ex_date(api, run_polygon, lake):
    declared = {"declaration_date": "2022-01-27", "pay_date": "2022-02-10", "split_adjusted_cash_amount": 9}
    api.tables["/stocks/v1/dividends"] = [
        *[make_dividend("2022-02-04", 0.22, distribution_type="recurring", **declared)] * 2,
        make_dividend("2022-02-04", 0.3, distribution_type="recurring"),
        make_dividend("2022-02-04", 2, distribution_type="special"),
        make_dividend("2022-05-06", currency="CAD"),
    ]
    assert "1 dividends skipped, as they are not in dollars" in run_polygon("dividends").err
    assert [(event.available_at, event.subtype, event.amount) for event in read_events(lake)] == [
        (to_new_york_ns("2022-01-28"), "regular", 0.22),
        (to_new_york_ns("2022-02-04"), "regular", 0.3),
        (to_new_york_ns("2022-02-04"), "special", 2),
    ]
    by_hand = pl.DataFrame(
        {"instrument": ["US:AAPL"], "ts": "2022-02-04", "action": "dividend", "amount": 0.22}
    )
    assert ingest.append(lake, "corporate_action", by_hand).version is None


def test_a_dividend_that_the_vendor_drops_is_retracted(api, run_polygon, lake):
    past, ahead = (to_text(time.time_ns() + days * DAY)[:10] for days in (-10, 20))
    both = [make_dividend(past), make_dividend(ahead, 0.7, declaration_date=past)]
    for listed, amounts in ((both, [0.5, 0.7]), (both[:1], [0.5]), ([], [0.5]), (both, [0.5, 0.7])):
        api.tables["/stocks/v1/dividends"] = listed
        assert run_polygon("dividends", *AAPL, end="now").status == 0
        assert replay.Lake(lake).read("corporate_action", as_of="now")["amount"].to_list() == amounts
    assert [event.retracted for event in read_events(lake) if event.amount == 0.7] == [False, True, False]


def test_zero_ratio_error_names_the_split(api, run_polygon):
    api.tables["/stocks/v1/splits"] = [
        {"ticker": "X", "execution_date": "2022-03-01", "split_from": 0, "split_to": 2}
    ]
    assert "the split of X on 2022-03-01 is 2 for 0" in run_polygon("splits").err


def test_ticker_history_is_backdated_but_current_types_are_not(api, cli, lake, load_sample):
    def make_delisted_ticker(ticker, day, figi):
        return {"ticker": ticker, "active": False, "delisted_utc": f"{day}T04:00:00Z", "composite_figi": figi}

    api.tables["/v3/reference/tickers"] = [
        *load_sample("v3/reference/tickers"),
        {"ticker": "META", "active": True, "type": "CS", "composite_figi": "BBG000MM2P62"},
        make_delisted_ticker("FB", "2022-06-11", "BBG000MM2P62"),
        make_delisted_ticker("META", "2022-01-31", "FUND"),
        make_delisted_ticker("AA", "2016-10-31", "OLD"),
    ]
    history = load_sample("vX/reference/tickers/META/events&types=ticker_change")
    api.documents["/vX/reference/tickers/BBG000MM2P62/events"] = {"results": history}
    started = time.time_ns()
    assert cli("ingest", "polygon", "tickers", "--lake", lake).status == 0
    assert [
        (event.instrument, event.state, event.previous_id) for event in read_events(lake, end=started)
    ] == [
        ("US:FB", "listed", None),
        ("US:AA", "delisted", None),
        ("US:META", "delisted", None),
        ("US:META", "renamed", "US:FB"),
    ]
    today = {event.instrument: event.type for event in read_events(lake, start=started)}
    assert today == {"US:A": "CS", "US:AA": "CS", "US:META": "CS"}
    assert cli("ingest", "polygon", "tickers", "--lake", lake).err.startswith("nothing to store")

    for close, name, day in ((1, "AA", "2016"), (2, "AA", "2018"), (3, "META", "2021"), (4, "FB", "2021")):
        ingest.append(lake, "bar", make_bars([close], f"{day}-03-01", "1d", f"US:{name}"))
    followed = replay.Lake(lake).read(
        "bar", as_of="now", instruments=["US:AA", "US:META"], follow_renames=True
    )
    assert followed.select("instrument", "close").sort("close").rows() == [("US:AA", 2), ("US:META", 4)]


@pytest.mark.parametrize(
    "old_records", [[], [{"ticker": "OLD", "active": False, "delisted_utc": "2022-06-08"}]]
)
def test_rename_is_found_although_the_list_of_tickers_does_not_show_it(api, cli, lake, old_records):
    api.tables["/v3/reference/tickers"] = [
        {"ticker": "NEW", "active": True, "composite_figi": "F"},
        {"ticker": "OLD", "active": False, "delisted_utc": "2005-03-01"},
        *old_records,
    ]
    dates = {"OLD": "2012-05-18", "NEW": "2022-06-09"}
    events = [{"date": day, "ticker_change": {"ticker": ticker}} for ticker, day in dates.items()]
    api.documents["/vX/reference/tickers/F/events"] = {"results": {"events": events}}
    assert cli("ingest", "polygon", "tickers", "--lake", lake).status == 0
    assert [(event.instrument, event.state, event.previous_id) for event in read_events(lake)] == [
        ("US:OLD", "delisted", None),
        ("US:OLD", "listed", None),
        ("US:NEW", "renamed", "US:OLD"),
    ]


def test_a_long_fetch_of_renames_warns_and_can_be_interrupted(api, lake, start_command):
    records = [{"ticker": f"T{index}", "active": True} for index in range(1_500)]
    api.documents["/v3/reference/tickers"] = {"results": records}
    arguments = "ingest", "polygon", "tickers", "--rate", 5, "--lake", lake
    process = start_command(*arguments, text=True)
    assert "1,500 requests, which take at least 0:05:00" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130


def test_overnight_bars_include_sunday_evening_and_precede_no_split(api, run_polygon, lake):
    closes = {"2026-12-11T15:59": 100, "2026-12-13T21:00": 25, "2026-12-14T09:30": 25}
    api.tables["/v2/aggs/ticker/AAPL/range/1/minute"] = [
        {"t": to_new_york_ns(time) // 10**6, "v": 1} | dict.fromkeys("ohlc", close)
        for time, close in closes.items()
    ]
    split = {"ticker": "AAPL", "execution_date": "2026-12-14", "split_from": 1, "split_to": 4}
    api.tables["/stocks/v1/splits"] = [split]
    for start, end in (("2026-12-11", "2026-12-12"), ("2026-12-12", "2026-12-15")):
        assert run_polygon("bars", *AAPL, "--timeframe", "1m", start=start, end=end).status == 0
    assert run_polygon("splits", start="2026-12-01", end="2026-12-20").status == 0
    for as_of, expected in (
        ("2026-12-13T20:59", [100]),
        ("2026-12-13T21:01", [25] * 2),
        ("2026-12-15", [25] * 3),
    ):
        bars = replay.Lake(lake).read("bar", as_of=to_new_york_ns(as_of), adjust="splits")
        assert bars["close"].to_list() == expected


def test_stray_records_are_rejected_and_retract_nothing(api, run_polygon, lake):
    ingest.append(lake, "bar", make_bars([20.0], "2022-02-01", "1d", "US:DEAR"))
    valid = [make_dividend("2022-02-04", ticker=f"T{number}") for number in range(5)]
    api.tables["/stocks/v1/dividends"] = [*valid, make_dividend("2022-02-04")]
    run_polygon("dividends", end="2022-03-01")
    strays = [("AAPL", None), ("ZERO", 0), ("DEAR", 25)]
    api.tables["/stocks/v1/dividends"] = valid + [
        make_dividend("2022-02-04", amount, ticker=ticker) for ticker, amount in strays
    ]
    result = run_polygon("dividends", "--overlap", "365d", end="2022-03-01")
    assert (result.status, "3 invalid rows rejected" in result.err) == (0, True)
    assert len(replay.Lake(lake).read("corporate_action", as_of="now")) == 6
    [path] = lake.glob("_rejected/*")
    rows = [json.loads(json.loads(line)["row"]) for line in path.read_text().splitlines()]
    assert [row.get("ticker") or row["instrument"] for row in rows] == ["AAPL", "ZERO", "US:DEAR"]


def test_tickers_have_their_currency(api, cli, lake):
    api.tables["/v3/reference/tickers"] = [{"ticker": "A", "active": True, "currency_name": "usd"}]
    for _ in range(2):
        assert cli("ingest", "polygon", "tickers", "--lake", lake).status == 0
    assert [event.currency for event in read_events(lake)] == ["USD"]


def test_filings_are_not_offered(api, run_polygon, cli):
    assert (run_polygon("filings", *AAPL).status != 0, api.requests) == (True, [])
    assert "For filings, use" in cli("ingest", "polygon", "--help").out
