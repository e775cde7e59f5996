import numpy as np
import polars as pl
import pytest

import replay
from ingest.sources.files import import_files
from replay.errors import InputError
from replay.times import to_ns
from tests.support.helpers import read_events

HISTORY = """Date,Open,High,Low,Close,Adj Close,Volume,Dividends,Stock Splits
2024-06-05 00:00:00-04:00,10.100000381469727,11,9,10.5,10.4,6000,0.0,0.0
2024-06-06 00:00:00-04:00,10,11,9,10.5,10.5,6000,0.1,0.0
2024-06-07 00:00:00-04:00,10,11,9,10.5,10.5,6000,0.0,2.0
2024-06-10 00:00:00-04:00,10,11,9,10.5,10.5,6000,0.0,3.0
"""


def test_coinbase_volume_is_in_coins(samples, import_events):
    bars = import_events(samples / "users/Coinbase_BTCUSD_d.csv", venue="COINBASE")
    assert len(bars) == 1770
    last = bars[-1]
    assert (last.instrument, last.timeframe, last.ts) == ("COINBASE:BTCUSD", "1d", to_ns("2019-10-17"))
    assert (last.volume, last.quote_volume) == (1570.08, 12537245.82)


@pytest.mark.parametrize("volumes", ["Volume,Volume XBT", "Volume BTC,Volume USD"])
def test_base_and_quote_volume_are_identified_by_the_price(write_file, import_events, volumes):
    path = write_file(f"date,open,high,low,close,{volumes}\n2024-01-01,100,100,100,100,505,5\n")
    (bar,) = import_events(path, instrument="X:BTCUSD", timeframe="1d")
    assert (bar.volume, bar.quote_volume) == (5, 505)


def test_metatrader_exports_are_imported(samples, import_events, import_error):
    bar = import_events(samples / "users/EURUSD_H1.csv", instrument="FX:EURUSD", tz="Etc/GMT-2")[1]
    assert (bar.ts, bar.timeframe, bar.close, bar.volume) == (to_ns("2024-01-01T23:00"), "1h", 1.10359, 563)

    path, columns = samples / "users/metatrader.csv", "date,time,open,high,low,close,volume"
    assert "--columns" in import_error(path, instrument="XCME:ES")
    assert "--tz" in import_error(path, instrument="US:ES", columns=columns)
    bar = import_events(path, instrument="US:ES", columns=columns, tz="America/Chicago")[0]
    assert (bar.ts, bar.timeframe, bar.high, bar.volume) == (to_ns("2022-05-23T18:00"), "1h", 3980.5, 131081)


def test_tradingview_indicators_are_ignored(samples, import_events):
    bar = import_events(samples / "users/BINANCE_BTCUSDT, 1D.csv", instrument="BINANCE:BTCUSDT")[0]
    assert (bar.ts, bar.close, bar.volume) == (to_ns("2022-09-24"), 18920.5, 239496.56746)


@pytest.mark.parametrize("rest", ["volume", "volume,trades", "-,volume,trades"])
def test_added_kraken_column_raises_at_its_line(samples, import_error, rest):
    message = import_error(
        samples / "users/XBTUSD_1440.csv", instrument="K:XBT", columns=f"ts,open,high,low,close,{rest}"
    )
    assert ("line 1," if rest == "volume" else "line 3728,") in message


def test_kraken_reads_up_to_its_added_column(samples, write_file, import_events):
    lines = (samples / "users/XBTUSD_1440.csv").read_text().splitlines(keepends=True)
    bars = import_events(
        write_file("".join(lines[:3727])), instrument="K:XBT", columns="ts,open,high,low,close,volume,trades"
    )
    assert (len(bars), bars[-1].volume, bars[-1].trades) == (3727, 1509.62365704, 15673)


def test_yfinance_history_gives_bars_and_dividends(samples, import_events):
    daily = import_events(samples / "users/CALM-1d-no-bad-divs.csv", instrument="US:CALM")
    assert (daily[0].available_at, daily[0].close) == (to_ns("2022-01-03T21:00"), 37.7)
    assert sum(event.kind == "corporate_action" for event in daily) == 10
    intraday = import_events(samples / "users/EA-15m-no-bad-divs.csv", instrument="US:EA")
    (dividend,) = (event for event in intraday if event.kind == "corporate_action")
    assert (intraday[0].timeframe, dividend.ts, dividend.amount) == ("15m", to_ns("2026-05-27T04:00"), 0.19)


def test_listed_splits_are_undone(write_file, import_events):
    events = import_events(write_file(HISTORY), instrument="US:X")
    assert [(bar.open, bar.volume) for bar in events if bar.kind == "bar"] == [
        (60.6, 1000),
        (60, 1000),
        (30, 2000),
        (10, 6000),
    ]
    actions = [(event.ratio, event.amount) for event in events if event.kind == "corporate_action"]
    assert actions == [(None, 0.6), (2, None), (3, None)]


@pytest.mark.parametrize("missing", [["Adj Close"], ["Dividends", "Stock Splits"]])
def test_irreversible_adjustments_raise_input_error(write_file, import_error, missing):
    path = write_file(pl.read_csv(HISTORY.encode()).drop(missing).write_csv())
    assert "--preadjusted" in import_error(path, instrument="US:X")


def test_a_preadjusted_series_is_remembered_and_never_mixed(samples, write_file, lake, import_error):
    download = samples / "users/AAPL.csv"
    assert "--preadjusted" in import_error(download, venue="US")
    import_files(lake, download, venue="US", preadjusted=True)
    assert replay.Lake(lake).log.load_latest().state.feature_metadata.preadjusted == ["US:AAPL"]
    bar = read_events(lake)[0]
    assert (bar.instrument, bar.open, bar.close) == ("US:AAPL", 24.778674738802675, 24.3204288482666)

    raw = write_file("date,open,high,low,close\n2025-01-02,1,1,1,1\n2025-01-03,1,1,1,1\n")
    with pytest.raises(InputError, match="holds US:AAPL as preadjusted"):
        import_files(lake, raw, instrument="US:AAPL")
    import_files(lake, raw, instrument="US:RAW")
    with pytest.raises(InputError, match="holds US:RAW as raw"):
        import_files(lake, download, instrument="US:RAW", preadjusted=True)


def test_multi_ticker_download_is_unpivoted(write_file, import_events):
    path = write_file(
        "Price,Close,Close,High,High,Low,Low,Open,Open\nTicker,A,B,A,B,A,B,A,B\nDate,,,,,,,,\n"
        "2024-01-02,1,,1,,1,,1,\n2024-01-03,2,20,2,20,2,20,2,20\n"
    )
    bars = import_events(path, venue="US", preadjusted=True)
    assert [(bar.instrument, bar.close) for bar in bars] == [("US:A", 1), ("US:A", 2), ("US:B", 20)]


def test_quandl_gives_raw_bars_and_actions(samples, import_events):
    events = import_events(samples / "equities/daily/quandl-wiki-2014.zip", venue="US")
    apple = [event for event in events if event.instrument == "US:AAPL"]
    assert [event.close for event in apple if event.ts == to_ns("2014-06-06T04:00")] == [645.57]
    assert [event.ratio for event in apple if event.kind == "corporate_action" and event.ratio] == [7]


def test_exit_is_available_at_its_date_in_both_index_layouts(samples, import_events, import_error):
    intervals, changes = (
        samples / "equities/sp500_ticker_start_end.csv",
        samples / "equities/sp500_changes_since_2019.csv",
    )
    assert "--name" in import_error(changes, kind="universe", venue="US")

    def read_memberships(path, instrument):
        events = import_events(path, kind="universe", name="sp500", venue="US")
        assert all(event.available_at == event.ts and event.universe == "sp500" for event in events)
        return [(event.ts, event.member) for event in events if event.instrument == instrument]

    left_and_returned = [(to_ns("2019-01-18T05:00"), False), (to_ns("2022-10-03T04:00"), True)]
    assert read_memberships(changes, "US:PCG") == left_and_returned
    assert read_memberships(intervals, "US:PCG") == [(to_ns("1996-01-02T05:00"), True), *left_and_returned]


def test_an_intervals_announcement_does_not_reveal_its_end(write_file, import_events, import_error):
    header = "ticker,start_date,end_date,announced\n"
    path = write_file(f"{header}A,2020-02-03,2021-02-01,2020-01-27\nA,2021-02-01,2022-02-01,\n")
    assert [(event.available_at, event.member) for event in import_events(path, name="top", venue="X")] == [
        (to_ns("2020-01-28"), True),
        (to_ns("2021-02-01"), True),
        (to_ns("2022-02-01"), False),
    ]
    assert "line 2" in import_error(write_file(f"{header}A,2020-02-03,2019-02-01,\n"), name="top", venue="X")


def test_a_history_exported_after_a_split_agrees_with_one_from_before(write_file, lake):
    prices = [645.57, 983.38, 0.1234, *np.arange(98_001, 98_018) / 100]

    def write_history(ratio, last=""):
        lines = [
            f"2024-01-{day:02}{f',{float(np.float32(price / ratio))}' * 5},{1000 * ratio},0,0"
            for day, price in enumerate(prices, 1)
        ]
        return write_file("\n".join([HISTORY.splitlines()[0], *lines, last]))

    import_files(lake, write_history(1), instrument="X:A")
    import_files(lake, write_history(7, "2024-01-21,140,140,140,140,140,7000,1,7"), instrument="X:A")
    assert [bar.close for bar in read_events(lake, kinds="bar")] == [*prices, 140]
    assert [action.amount for action in read_events(lake, kinds="corporate_action") if action.amount] == [7]


def test_nasdaq_export_requires_preadjusted(write_file, import_events, import_error):
    path = write_file(
        "Date,Close/Last,Volume,Open,High,Low\n01/17/2024,$2.50,9,$2,$3,$1\n01/16/2024,$2,9,$2,$3,$1\n"
    )
    assert "--preadjusted" in import_error(path, instrument="US:X")
    assert [bar.close for bar in import_events(path, instrument="US:X", preadjusted=True)] == [2, 2.5]
