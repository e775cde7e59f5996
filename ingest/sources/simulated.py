"""A seeded simulated market for the demo and the live commands. Its events have the source `simulated`."""

import asyncio
import time
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ingest.commit.kind_definitions import define_kind
from ingest.commit.lake_writer import load_settings, open_writer
from ingest.delivery import Delivery
from ingest.live.feed import Feed, Inbox
from ingest.parsing.coercion import with_stored_names
from ingest.transaction.transaction import Transaction
from replay.api import Lake
from replay.kinds import Kind
from replay.lake.log import Snapshot
from replay.lake.storage import Location
from replay.timeframes import parse_timeframe
from replay.times import DAY, HOUR, MINUTE, SECOND, to_ns

SOURCE = "simulated"
PRICES = {"SIM:ACME": 500.0, "SIM:BTC": 42_000.0, "SIM:ETH": 2_300.0}
PERPETUALS = ("SIM:BTC", "SIM:ETH")
FUNDING_NS = 8 * HOUR
MINUTE_VOLATILITY = 0.0006
HALF_SPREAD = 0.00005
BOOK_DEPTH = 20
NEWS = "sim_news"
"""A user-defined kind. Its name leaves `news` to the user."""

START = to_ns("2024-01-01")
MINUTES = 3 * DAY // MINUTE
BAD_PRINT_TS = to_ns("2024-01-02T07:58")
SPLIT_RATIO, SPLIT_ANNOUNCED, SPLIT_EX_DATE = 5.0, to_ns("2024-01-02T08:02:30"), to_ns("2024-01-03")
CORRECTED_AT = to_ns("2024-01-02T08:06:20")

_TICK_NS = SECOND // 4
_LIVE_NEWS_INTERVAL_NS = 5 * SECOND


def define_news_kind(lake: Location) -> Kind:
    define_kind(lake, NEWS, {"headline": str, "sentiment": float})
    with Lake(lake) as reader:
        return reader.get_snapshot().get_kind(NEWS)


def mark_simulated(transaction: Transaction) -> None:
    """Record that the lake holds simulated events. The page and the backtest report then say so."""
    transaction.settings.simulated = True


def has_history(snapshot: Snapshot) -> bool:
    """Return whether `snapshot` holds the events of `generate_history`."""
    if not snapshot.state.settings.simulated:
        return False
    return not snapshot.catalog.filter(instrument="SIM:BTC", first_ts=START).is_empty()


def generate_history(news_kind: Kind, seed: int = 7) -> Iterator[Delivery]:
    """Yield three days of minute bars, ETH's quotes, funding, news, a split, and a corrected bad print."""
    rng = np.random.default_rng(seed)
    ts = START + np.arange(MINUTES) * MINUTE
    for instrument, price in PRICES.items():
        log_returns = rng.normal(0, MINUTE_VOLATILITY / 2, MINUTES * 4)
        path = price * np.exp(np.cumsum(log_returns)).reshape(-1, 4)
        scale = np.where((ts >= SPLIT_EX_DATE) & (instrument == "SIM:ACME"), SPLIT_RATIO, 1.0)
        path = np.round(path / scale[:, None], 2)
        volume = np.round(rng.lognormal(3, 0.4, MINUTES) * scale, 3)
        bars = _build_bars(path, instrument=instrument, timeframe="1m", ts=ts, volume=volume)
        if instrument == "SIM:BTC":
            is_bad_print = pl.col("ts") == BAD_PRINT_TS
            bad_prices = (pl.col("low", "close") * 0.9).round(2)
            wrong = bars.filter(is_bad_print).with_columns(bad_prices, volume=0.004)
            corrected = bars.filter(is_bad_print).with_columns(available_at=pl.lit(CORRECTED_AT))
            bars = pl.concat([bars.filter(~is_bad_print), wrong, corrected], how="diagonal")
        yield Delivery("bar", bars, instrument, SOURCE)
        if instrument == "SIM:ETH":
            quotes = _build_quotes(path[:, -1], volume, instrument=instrument, ts=ts + MINUTE - SECOND)
            yield Delivery("quote", quotes, instrument, SOURCE)
    for settlement in range(START + FUNDING_NS, START + MINUTES * MINUTE, FUNDING_NS):
        yield Delivery("funding", _generate_funding(rng, settlement), "funding", SOURCE)
    split = {"instrument": "SIM:ACME", "action": "split", "ts": SPLIT_EX_DATE, "ratio": SPLIT_RATIO}
    actions = pl.DataFrame([split | {"announced": SPLIT_ANNOUNCED}])
    yield Delivery("corporate_action", actions, "actions", SOURCE)
    news = pl.concat(_generate_news(rng, hour) for hour in range(START, START + MINUTES * MINUTE, HOUR))
    news = news.with_columns(available_at=pl.col("ts") + 20 * SECOND)
    yield Delivery(NEWS, with_stored_names(news, news_kind, "news"), "news", SOURCE)


def _build_bars(path: np.ndarray, **columns: object) -> pl.DataFrame:
    """Return one bar for each row of the price matrix `path`, with the other `columns`."""
    prices = {"open": path[:, 0], "high": path.max(axis=1), "low": path.min(axis=1), "close": path[:, -1]}
    return pl.DataFrame(columns | prices)


def _build_quotes(prices: np.ndarray, sizes: np.ndarray, **columns: object) -> pl.DataFrame:
    sides = {"bid": (prices * (1 - HALF_SPREAD)).round(2), "ask": (prices * (1 + HALF_SPREAD)).round(2)}
    return pl.DataFrame(columns | sides | {"bid_size": sizes, "ask_size": sizes})


def _generate_book_message(
    rng: np.random.Generator, price: float, sides: dict[str, dict[float, float]]
) -> dict[str, object]:
    """Move `sides`, which map prices to sizes, to around `price`. Return the fields of that message.

    The first message is a snapshot.
    """
    tick = 10.0 ** np.floor(np.log10(price * 2 * HALF_SPREAD))
    message: dict[str, object] = {"is_snapshot": not sides}
    for name, sign in (("bid", -1), ("ask", 1)):
        prices = ((price // tick + (sign > 0) + sign * np.arange(BOOK_DEPTH)) * tick).round(4).tolist()
        old, sizes = sides.get(name, {}), rng.lognormal(1, 0.5, BOOK_DEPTH).round(3).tolist()
        kept = {level: size for level, size in old.items() if rng.random() < 0.8}
        sides[name] = new = {level: kept.get(level, size) for level, size in zip(prices, sizes, strict=True)}
        changes = dict.fromkeys(old.keys() - new, 0.0) | dict(new.items() - old.items())
        message |= {f"{name}_prices": list(changes), f"{name}_sizes": list(changes.values())}
    return message


def _generate_news(rng: np.random.Generator, ts: int) -> pl.DataFrame:
    sentiment, instrument = round(rng.uniform(-1, 1), 2), str(rng.choice(list(PRICES)))
    headline = "upgrade" if sentiment > 0 else "downgrade"
    return pl.DataFrame({"instrument": instrument, "ts": ts, "headline": headline, "sentiment": sentiment})


def _generate_funding(rng: np.random.Generator, settlement: int) -> pl.DataFrame:
    rates = np.round(rng.normal(0.0001, 0.00005, len(PERPETUALS)), 8)
    return pl.DataFrame({"instrument": PERPETUALS, "ts": settlement, "rate": rates, "interval": "8h"})


def create_live_feed(
    lake: Location, timeframes: Sequence[str] = ("1m",), seed: int = 7, book: bool = False
) -> Feed:
    """Return a real-time feed of the same market: four trades and quotes a second, bars, funding and news.

    It marks `lake` as simulated, and continues from the last simulated closes that `lake` holds.
    With `book`, each quote has a book message.
    """
    periods = [parse_timeframe(name) for name in timeframes]
    # The first commit, since a follower that waits for a new lake takes its label from that version.
    if not load_settings(lake).simulated:
        with open_writer(lake) as writer:
            writer.commit("simulate", mark_simulated)
    define_news_kind(lake)
    start_prices = dict(PRICES)
    with Lake(lake) as reader:
        snapshot = reader.get_snapshot()
        if stored_names := sorted(set(PRICES).intersection(snapshot.catalog["instrument"])):
            last_bars = reader.latest("bar", as_of="now", instruments=stored_names).sort("available_at")
            start_prices.update(last_bars.select("instrument", "close").iter_rows())

    async def run_feed(inbox: Inbox) -> None:
        rng = np.random.default_rng(seed)
        names, prices = list(PRICES), np.array(list(start_prices.values()))
        open_bars = {period: list[tuple[int, np.ndarray, np.ndarray]]() for period in periods}
        books: dict[str, dict[str, dict[float, float]]] = {name: {} for name in names}
        tick = time.time_ns() // _TICK_NS * _TICK_NS
        while True:
            tick += _TICK_NS
            await asyncio.sleep((tick - time.time_ns()) / SECOND)
            for period, ticks in open_bars.items():
                if ticks and ticks[0][0] // period.ns != tick // period.ns:
                    times, path, sizes = map(np.array, zip(*ticks, strict=True))
                    ts, volume = int(times[0]) // period.ns * period.ns, sizes.sum(axis=0).round(3)
                    bars = _build_bars(path.T, instrument=names, timeframe=period.name, ts=ts, volume=volume)
                    await inbox.put("bar", bars, SOURCE)
                    ticks.clear()
            if tick % FUNDING_NS == 0:
                await inbox.put("funding", _generate_funding(rng, tick), SOURCE)
            prices *= np.exp(rng.normal(0, MINUTE_VOLATILITY * (_TICK_NS / MINUTE) ** 0.5, len(prices)))
            price, size = prices.round(2), np.round(rng.lognormal(-2.5, 0.5, len(prices)), 3)
            trades = pl.DataFrame({"instrument": names, "ts": tick, "price": price, "size": size})
            await inbox.put("trade", trades, SOURCE)
            await inbox.put("quote", _build_quotes(price, 100 * size, instrument=names, ts=tick), SOURCE)
            if book:
                messages = [
                    {"instrument": name, "ts": tick} | _generate_book_message(rng, middle, sides)
                    for (name, sides), middle in zip(books.items(), price, strict=True)
                ]
                await inbox.put("book", messages, SOURCE)
            if tick % _LIVE_NEWS_INTERVAL_NS == 0:
                await inbox.put(NEWS, _generate_news(rng, tick), SOURCE)
            for ticks in open_bars.values():
                ticks.append((tick, price, size))

    return run_feed
