import zipfile
from collections import defaultdict
from fractions import Fraction

import polars as pl
import pytest

import ingest
import replay
from replay.backtest import backtest
from replay.times import HOUR, MINUTE, SECOND, to_ns
from tests.support.helpers import make_bars
from tests.support.trading import (
    TAPE_WINDOW,
    generate_orders,
    generate_tape,
    make_orders,
    store_trades,
    store_tuples,
    to_text_rows,
)

BAR = "instrument timeframe ts open high low close volume"
DAY = {"start": "2024-01-01", "end": "2024-01-02"}


def compute_expected_fills(trades, orders, latency=0, hold=None, span=None, get_next_open=lambda time: time):
    """The rules in plain Python, over trades in stream order."""
    tapes = defaultdict(list)
    for trade in trades:
        tapes[trade["instrument"]].append(trade)

    def find_fill(name, after):
        if span is None:
            return next(((t["ts"], t["price"]) for t in tapes[name] if t["ts"] > after), None)
        within = [t for t in tapes[name] if after < t["ts"] <= after + span]
        value = sum(Fraction(t["price"]) * Fraction(t["size"]) for t in within)
        return (after + span, float(value / sum(Fraction(t["size"]) for t in within))) if within else None

    fills = []
    for time, name, quantity in orders.iter_rows():
        if fill := find_fill(name, time + latency):
            fills.append((time, name, quantity, *fill))
            if hold:
                arrival = fill[0] + hold + latency
                opening = get_next_open(arrival)
                if closing := find_fill(name, arrival if opening == arrival else opening - 1):
                    fills.append((fill[0] + hold, name, -quantity, *closing))
    return sorted(fills)


def get_actual_fills(result):
    columns = (
        pl.col("order_time").dt.epoch("ns"),
        "instrument",
        "quantity",
        pl.col("fill_time").dt.epoch("ns"),
    )
    return sorted(result.fills.select(*columns, "price").rows())


@pytest.fixture(scope="module")
def unordered_tape(tmp_path_factory):
    """Late prints and ties, in files that overlap."""
    lake, tape = tmp_path_factory.mktemp("messy") / "lake", generate_tape(3000, late_share=0.1)
    for part in (tape.gather_every(2), tape.gather_every(2, 1)):
        ingest.append(lake, "trade", part)
    in_order = tape.sort("available_at", "instrument", "ts", maintain_order=True)
    return lake, in_order.to_dicts(), generate_orders(tape, 300)


@pytest.fixture(params=[False, True], ids=["one batch", "many batches"])
def batching(request, monkeypatch):
    if request.param:
        iter_batches = replay.stream.scan.Scan.iter_batches

        def iter_small_batches(scan):
            for batch in iter_batches(scan):
                boundaries = [scan.start, *batch.times[::97].tolist(), scan.end]
                yield from filter(len, map(batch.slice_window, boundaries, boundaries[1:]))

        monkeypatch.setattr(replay.stream.scan.Scan, "iter_batches", iter_small_batches)


@pytest.mark.usefixtures("batching")
def test_next_trade_fills_and_equity_equal_a_plain_model(unordered_tape):
    lake, trades, orders = unordered_tape
    result = backtest(lake, orders, **TAPE_WINDOW, latency="2s", hold="5h", every="1h", fee_bps=3)
    expected = compute_expected_fills(trades, orders, 2 * SECOND, 5 * HOUR)
    assert get_actual_fills(result) == expected
    assert len(result.fills) + len(result.unfilled) == len(orders) + result.fills["origin"].eq("order").sum()

    printed = {(t["instrument"], t["ts"], t["price"]): t["available_at"] for t in reversed(trades)}
    for time, equity in result.equity.select(pl.col("time").dt.epoch("ns"), "equity").rows():
        known_fills = [fill for fill in expected if printed[fill[1], *fill[3:]] <= time]
        known_trades = [(t["ts"], t["instrument"], t["price"]) for t in trades if t["available_at"] <= time]
        prices = {name: price for _, name, price in sorted(known_trades, key=lambda row: row[0])}
        gain = sum(q * (prices[name] - price) - abs(q) * price * 3e-4 for _, name, q, _, price in known_fills)
        assert equity == pytest.approx(1e6 + gain, abs=1e-6)


@pytest.mark.usefixtures("batching")
def test_vwap_fills_equal_a_plain_model(unordered_tape):
    lake, trades, orders = unordered_tape
    result = backtest(lake, orders, **TAPE_WINDOW, fill="vwap", span="30m", hold="2h")
    expected = compute_expected_fills(trades, orders, hold=2 * HOUR, span=30 * MINUTE)
    assert [fill[:4] for fill in get_actual_fills(result)] == [fill[:4] for fill in expected]
    assert [fill[4] for fill in get_actual_fills(result)] == pytest.approx(
        [fill[4] for fill in expected], rel=1e-13
    )
    assert set(result.unfilled["reason"]) == {"no trade in the span"}


def test_fills_on_real_ticks_equal_a_plain_model(samples, lake):
    trades = []
    for path in sorted((samples / "equities/ticks/ibm").glob("*.zip")):
        midnight = to_ns(path.name[:8], tz="America/New_York")
        with zipfile.ZipFile(path) as archive:
            rows = [line.split(",") for line in archive.read(archive.namelist()[0]).decode().splitlines()]
        trades += [
            {
                "instrument": "XNYS:IBM",
                "ts": midnight + int(ms) * 10**6,
                "price": int(price) / 1e4,
                "size": float(size),
            }
            for ms, price, size, *_ in rows
        ]
    trades.sort(key=lambda trade: trade["ts"])
    ingest.append(lake, "trade", pl.DataFrame(trades))
    orders, window = generate_orders(pl.DataFrame(trades), 60), {"start": "2013-10-07", "end": "2013-10-10"}
    opens = [to_ns(f"2013-10-{day:02}T13:30") for day in (7, 8, 9)]

    def get_next_open(time):
        return next(max(time, session_open) for session_open in opens if time < session_open + 390 * MINUTE)

    with_hold = backtest(lake, orders, **window, hold="5h", latency="50ms")
    assert get_actual_fills(with_hold) == compute_expected_fills(
        trades, orders, 50 * 10**6, 5 * HOUR, get_next_open=get_next_open
    )
    selected = [
        trade for trade in trades if trade["size"] >= 200 and get_next_open(trade["ts"]) == trade["ts"]
    ]
    filtered = backtest(lake, orders, **window, where="size >= 200", regular_hours=True)
    assert get_actual_fills(filtered) == compute_expected_fills(selected, orders)
    assert len(with_hold.fills) > 60 > len(filtered.fills) > 40


def test_an_order_fills_at_the_next_open_and_never_on_a_longer_bar(lake):
    store_tuples(
        lake,
        "bar",
        BAR,
        ("SIM:A", "1h", "2024-01-01T00:00", 99.0, 100.0, 99.0, 100.0, 1.0),
        ("SIM:A", "1h", "2024-01-01T01:00", 103.0, 107.0, 103.0, 107.0, 1.0),
        ("SIM:A", "2h", "2024-01-01T00:00", 99.0, 107.0, 99.0, 107.0, 2.0),
    )
    signal = make_orders(("2024-01-01T01:00", "SIM:A", 10))
    result = backtest(lake, signal, **DAY, cash=2000)
    assert to_text_rows(result.fills, "fill_time", "price") == [("2024-01-01T01:00:00Z", 103)]
    assert result.summary["final_equity"] == 2040
    assert backtest(lake, signal, **DAY, timeframes="2h").fills.is_empty()
    assert backtest(lake, signal, **DAY, latency="1ns").fills.is_empty()


def test_a_daily_bar_starts_at_its_sessions_open(lake):
    store_tuples(
        lake, "bar", BAR, *[("XNYS:A", "1d", f"2024-01-0{d}", d, 9.0, 1.0, 8.0, 1.0) for d in (4, 5, 8)]
    )
    times = ["2024-01-04T14:30:00Z", "2024-01-04T14:30:01Z", "2024-01-05T21:00:00Z"]
    result = backtest(
        lake, make_orders(*[(time, "XNYS:A", 1) for time in times]), start="2024-01-01", end="2024-01-10"
    )
    assert to_text_rows(result.fills, "fill_time", "price") == [
        (f"2024-01-0{d}T14:30:00Z", d) for d in (4, 5, 8)
    ]


def test_a_correction_never_fills_an_order_but_prices_the_position(lake):
    ingest.append(lake, "bar", make_bars([10, 11]))
    ingest.append(lake, "bar", make_bars([12], start="2024-01-01T01:00"), known_at="2024-01-01T05:00")
    result = backtest(
        lake, make_orders(("2024-01-01T01:00", "SIM:A", 1), ("2024-01-01T03:00", "SIM:A", 1)), **DAY
    )
    assert result.fills["price"].to_list() == [11]
    assert result.equity["positions"][-1] == 12
    assert result.unfilled["reason"].to_list() == ["no later bar in the window"]


def test_a_hold_that_ends_outside_the_session_fills_at_the_next_open(lake):
    times = ["2024-01-05T18:00:00Z", "2024-01-05T23:30:00Z", "2024-01-08T13:00:00Z", "2024-01-08T14:30:00Z"]
    store_trades(lake, *[("XNYS:A", time, 10.0 + index) for index, time in enumerate(times)])
    result = backtest(
        lake, make_orders(("2024-01-05T17:00", "XNYS:A", 3)), start="2024-01-05", end="2024-01-09", hold="5h"
    )
    assert to_text_rows(result.fills, "order_time", "quantity", "fill_time", "price", "origin") == [
        ("2024-01-05T17:00:00Z", 3, times[0], 10, "order"),
        ("2024-01-05T23:00:00Z", -3, times[3], 13, "hold"),
    ]


@pytest.mark.parametrize("fill", ["next-trade", "vwap"])
def test_every_order_that_does_not_fill_is_reported(lake, fill):
    store_trades(lake, ("SIM:A", "2024-01-01T10:00", 5.0))
    orders = make_orders(
        ("2023-12-31T00:00", "SIM:A", 1),
        ("2024-01-01T09:00", "SIM:TYPO", 2),
        ("2024-01-01T10:00", "SIM:A", 3),
        ("2024-01-03T00:00", "SIM:A", 4),
    )
    result = backtest(lake, orders, **DAY, fill=fill)
    assert result.unfilled.select("quantity", "reason").rows() == [
        (1, "outside the window"),
        (2, "unknown instrument"),
        (3, "no trade in the span" if fill == "vwap" else "no later trade in the window"),
        (4, "outside the window"),
    ]
    assert result.equity["equity"].to_list() == [1e6, 1e6]
    for unfillable in (orders.clear(), orders.slice(1, 1)):
        assert backtest(lake, unfillable, **DAY, fill=fill, hold="1h").summary["unfilled"] == len(unfillable)
