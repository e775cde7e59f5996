import zipfile

import polars as pl
import pytest

import ingest
from replay import InputError, Lake
from replay.times import to_ns
from tests.support.books import build_message, store_messages
from tests.support.helpers import make_bars, read_events
from tests.support.reference_rows import append_rows, make_dividend, make_split, to_tuples


def append_daily_bars(lake, closes, start="2024-01-02", **columns):
    ingest.append(lake, "bar", make_bars(closes, start, "1d", "US:A", **columns))


def read_closes(lake, adjust="all", as_of="now", **filters):
    return Lake(lake).read("bar", as_of=as_of, adjust=adjust, **filters)["close"].to_list()


def test_split_scales_earlier_bars_from_its_ex_date(lake):
    append_daily_bars(lake, [500, 505, 102], volume=19e6, quote_volume=7.0)
    append_rows(lake, "corporate_action", make_split("US:A", "2024-01-04", 5, announced="2023-12-01"))
    frame = Lake(lake).read("bar", as_of="now", adjust="splits")
    assert to_tuples(frame, "open", "high", "low", "close", "volume", "quote_volume") == [
        (100, 100, 100, 100, 95e6, 7),
        (101, 101, 101, 101, 95e6, 7),
        (102, 102, 102, 102, 19e6, 7),
    ]
    assert read_closes(lake, "splits", "2024-01-04T04:59:59") == [500, 505]
    assert read_closes(lake, "splits", "2024-01-04T05:00") == [100, 101]
    assert read_closes(lake, None) == [500, 505, 102]


def test_late_split_applies_once_available(lake):
    append_daily_bars(lake, [500, 100])
    append_rows(lake, "corporate_action", make_split("US:A", "2024-01-03", 5), known_at="2024-02-01")
    assert [read_closes(lake, as_of=day) for day in ("2024-01-31", "2024-02-01")] == [[500, 100], [100, 100]]


def test_split_scales_trades(lake):
    append_rows(lake, "trade", {"instrument": "US:A", "ts": "2024-01-02T15:00Z", "price": 30.0, "size": 10.0})
    append_rows(lake, "corporate_action", make_split("US:A", "2024-01-03", 0.1))
    assert to_tuples(Lake(lake).read("trade", as_of="now", adjust="splits"), "price", "size") == [(300, 1)]


@pytest.mark.parametrize(("kind", "field"), [("trade", "price"), ("quote", "ask"), ("mark_price", "price")])
def test_dividend_without_bars_uses_the_last_regular_price(lake, kind, field):
    times = ["2024-01-02T15:00Z", "2024-01-02T20:59Z", "2024-01-02T23:00Z", "2024-01-10T15:00Z"]
    rows = pl.DataFrame({"instrument": "US:A", "ts": times, field: [50.0, 100, 200, 90]})
    ingest.append(lake, kind, rows.with_columns(size=1) if kind == "trade" else rows)
    append_rows(lake, "corporate_action", make_dividend("US:A", "2024-01-10", 10))
    assert Lake(lake).read(kind, as_of="now", adjust="all")[field].to_list() == [45, 90, 180, 90]
    queries = pl.DataFrame({"time": ["2024-01-03T00:00Z", "2024-01-10T14:00Z"], "instrument": "US:A"})
    assert Lake(lake).join_as_of(queries, kind, adjust="all")[field].to_list() == [200, 180]


@pytest.mark.parametrize("has_gap", [False, True])
def test_dividend_without_bars_uses_the_last_regular_best_bid_of_a_book(lake, has_gap):
    def build_at(time, bids, **fields):
        return build_message(0, bids, instrument="US:A", **fields) | {"ts": to_ns(time)}

    messages = [
        build_at("2024-01-02T15:00Z", {100: 1, 120: 1}, is_snapshot=True),
        build_at("2024-01-03T20:58Z", {120: 0, 10: 1}),
        build_at("2024-01-03T20:59Z", {20: 1} if not has_gap else {}, is_snapshot=has_gap),
        build_at("2024-01-03T23:00Z", {200: 1}, is_snapshot=True),
        build_at("2024-01-10T15:00Z", {90: 1}, is_snapshot=True),
    ]
    store_messages(lake, messages)
    append_rows(lake, "corporate_action", make_dividend("US:A", "2024-01-10", 10))
    store_messages(
        lake, [build_at("2024-01-03T20:58Z", {120: 0, 100: 0, 50: 1}, ordinal=0)], known_at="2024-01-20"
    )

    for as_of, factor in (("2024-01-15", 0.9), ("now", 0.8)):
        prices = Lake(lake).read("book", as_of=as_of, adjust="all")["bid_prices"].list.first()
        assert prices.gather([0, 3, 4]).to_list() == [100 * factor, 200 * factor, 90]
    queries = pl.DataFrame({"time": ["2024-01-04T00:00Z", "2024-01-10T14:00Z"], "instrument": "US:A"})
    assert Lake(lake).join_as_of(queries, "book", adjust="all")["bid_prices"].to_list() == [[200], [180]]


def test_dividend_before_a_split_keeps_its_amount(lake):
    append_daily_bars(lake, [410, 400, 100])
    append_rows(
        lake,
        "corporate_action",
        make_dividend("US:A", "2024-01-03", 0.82),
        make_split("US:A", "2024-01-04", 4),
    )
    assert read_events(lake, kinds="corporate_action")[0].amount == 0.82
    assert read_closes(lake) == pytest.approx([(410 - 0.82) / 4, 100, 100])
    assert read_closes(lake, "splits") == [102.5, 100, 100]


def test_actions_that_share_an_ex_date_all_apply_until_one_is_cancelled(lake):
    append_daily_bars(lake, [100, 45])
    special = make_dividend("US:A", "2024-01-03", 10, subtype="special")
    append_rows(
        lake,
        "corporate_action",
        make_split("US:A", "2024-01-03", 2),
        make_dividend("US:A", "2024-01-03", 1),
        special,
    )
    append_rows(lake, "corporate_action", special | {"retracted": True}, known_at="2024-02-01")
    assert [len(Lake(lake).read("corporate_action", as_of=day)) for day in ("2024-01-15", "now")] == [3, 2]
    assert read_closes(lake, as_of="2024-01-15") == pytest.approx([50 * 0.89, 45])
    assert read_closes(lake) == pytest.approx([50 * 0.99, 45])


def test_dividend_uses_the_last_regular_close_of_any_timeframe(lake):
    ingest.append(lake, "bar", make_bars([80, 100, 200], "2024-01-05T20:58", "1m", "US:A"))
    append_daily_bars(lake, [50], "2024-01-04")
    append_rows(lake, "corporate_action", make_dividend("US:A", "2024-01-08", 10))
    assert read_closes(lake) == pytest.approx([45, 72, 90, 180])
    assert read_closes(lake, timeframe="1d") == pytest.approx([45])
    assert read_closes(lake, timeframe="1m", last=1) == pytest.approx([180])


def test_dividend_after_a_gap_ignores_the_close_before_an_earlier_dividend(lake):
    append_daily_bars(lake, [100, 80, 50])
    append_rows(
        lake,
        "corporate_action",
        make_dividend("US:A", "2024-01-03", 1),
        make_dividend("US:A", "2024-04-03", 5),
    )
    assert read_closes(lake) == pytest.approx([100 * 0.99 * 0.9, 80 * 0.9, 45])
    queries = pl.DataFrame({"time": ["2024-04-04T00:00Z"], "instrument": "US:A"})
    assert Lake(lake).join_as_of(queries, "bar", adjust="all", offset=2)["close"][0] == pytest.approx(89.1)


def test_dividend_adjusts_an_old_close_for_later_splits(lake):
    append_daily_bars(lake, [100], "2023-01-03")
    append_rows(
        lake, "corporate_action", make_split("US:A", "2023-06-01", 10), make_dividend("US:A", "2024-01-08", 1)
    )
    assert read_closes(lake) == pytest.approx([9])


@pytest.mark.parametrize("amount", [5, 6])
def test_dividend_not_below_the_price_raises_input_error(lake, amount):
    append_daily_bars(lake, [50, 4])
    append_rows(lake, "corporate_action", make_dividend("US:A", "2024-01-03", amount))
    ingest.append(lake, "bar", make_bars([5], "2024-01-02", "1d", "US:A"), known_at="2024-02-01")
    with pytest.raises(
        InputError, match=f"US:A's dividend of {amount} with ex-date 2024-01-03.*last close of 5"
    ):
        read_closes(lake)
    assert read_closes(lake, "splits") == [5, 4]
    assert read_closes(lake, start="2024-01-03") == [4]


def test_week_with_a_split_aggregates_its_adjusted_days(lake):
    append_daily_bars(lake, [100, 120, 45, 55, 50], "2024-01-08")
    ingest.append(
        lake, "bar", make_bars([50], "2024-01-08", "1w", "US:B").with_columns(open=100.0, high=120.0)
    )
    append_rows(
        lake, "corporate_action", make_split("US:A", "2024-01-10", 2), make_split("US:B", "2024-01-10", 2)
    )
    ingest.aggregate(lake, "1w")
    weeks = Lake(lake).read("bar", as_of="now", timeframe="1w", adjust="splits")
    assert to_tuples(weeks, "open", "high", "low", "close", "volume") == [
        (50, 60, 45, 50, 70),
        (50, None, None, 50, None),
    ]


def test_preadjusted_prices_are_returned_as_stored(lake, get_warnings):
    for name, preadjusted in (("X:A", True), ("X:B", False)):
        ingest.append(
            lake, "bar", make_bars([10, 5], timeframe="1d", instrument=name), preadjusted=preadjusted
        )
    append_rows(
        lake, "corporate_action", make_split("X:A", "2024-01-02", 2), make_split("X:B", "2024-01-02", 2)
    )
    assert read_closes(lake) == [10, 5, 5, 5]
    assert "'X:A'" in get_warnings()


@pytest.mark.parametrize(("file", "timeframe"), [("CALM-1d", "1d"), ("EA-15m", "15m")])
def test_adjusted_closes_match_yfinance(lake, samples, file, timeframe):
    vendor_rows = pl.read_csv(samples / "users" / f"{file}-no-bad-divs.csv", infer_schema_length=None)
    prices = vendor_rows.select("Open", "High", "Low", "Close", "Volume", ts="Datetime")
    dividends = vendor_rows.filter(pl.col("Dividends") > 0).select(
        ts=pl.col("Datetime").str.head(10), action=pl.lit("dividend"), amount="Dividends"
    )
    ingest.append(lake, "bar", prices, instrument="US:A", timeframe=timeframe)
    ingest.append(lake, "corporate_action", dividends, instrument="US:A")
    assert read_closes(lake) == pytest.approx(vendor_rows["Adj Close"].to_list(), rel=1e-5)


def test_adjusted_closes_match_quandl_across_a_split(lake, samples):
    with zipfile.ZipFile(samples / "equities/daily/quandl-wiki-2014.zip") as archive:
        vendor_rows = pl.read_csv(archive.read("QUANDL_SAMPLE_TABLE.csv")).filter(ticker="AAPL")
    ingest.append(lake, "bar", vendor_rows.rename({"date": "ts"}), instrument="US:AAPL", timeframe="1d")
    ingest.append(lake, "corporate_action", pl.read_csv(samples / "actions.csv").filter(instrument="US:AAPL"))
    actual, expected = pl.Series(read_closes(lake, as_of="2015-01-01")), vendor_rows["adj_close"]
    assert (actual / actual[-1]).to_list() == pytest.approx((expected / expected[-1]).to_list(), rel=5e-4)
    assert read_closes(lake, as_of="2014-06-07")[-1] == 645.57
