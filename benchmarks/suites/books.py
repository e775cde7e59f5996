"""Order books: the best prices after each message beside NautilusTrader, and `read_book` at random times."""

import gzip
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import ingest
from benchmarks.bench import Bench
from benchmarks.equality import require_equal
from benchmarks.peers import nautilus
from benchmarks.peers.nautilus_books import NautilusBookCatalog
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, SkippedRow, at_least, at_most, to_duration, to_rate
from benchmarks.timing import make_trial
from replay import Lake
from replay.times import DAY, to_ns

START = to_ns("2024-01-01")
INSTRUMENTS = [f"SIM:B{index:02}" for index in range(20)]
MESSAGES_PER_DAY = 8_640
SNAPSHOT_DEPTH = 500
CHANGES_PER_SIDE = 10
READ_COUNT = 30
CAPTURE = "books/spot_btcusdt_20240808.gz"
PEER = f"Nautilus {nautilus.VERSION}, which also runs a message bus and a venue"


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    message_count = max(int(MESSAGES_PER_DAY * bench.scale), 20)
    inputs = {"a simulated day of 20 instruments": _generate_day(0, message_count)}
    if (samples := os.environ.get("REPLAY_SAMPLES")) and Path(samples, CAPTURE).exists():
        inputs["a Binance capture"] = _read_capture(Path(samples, CAPTURE))
    try:
        nautilus.install_nautilus()
    except ChildProcessError as error:
        yield SkippedRow("Order books beside Nautilus", f"skipped: {error}")
    else:
        for name, messages in inputs.items():
            yield _measure_replay(bench, name, messages)
    yield _measure_reads(bench, message_count)


def _generate_day(day: int, count: int) -> pl.DataFrame:
    """Return `count` messages for each instrument. Only day 0 begins with a snapshot.

    The midpoint moves by a tick with each message, which deletes the level that it reaches.
    """
    rng, frames = np.random.default_rng(day), []
    for index, name in enumerate(INSTRUMENTS):
        # Each day ends at the price at which it began.
        moves = rng.permutation(np.arange(count) % 2 * 2 - 1)
        middles = 100_000 + np.cumsum(moves)[:, None]
        columns = {}
        for side, sign in (("bid", -1), ("ask", 1)):
            distances = rng.geometric(0.02, (count, CHANGES_PER_SIDE))
            sizes = rng.integers(1, 10_000, distances.shape) * (rng.random(distances.shape) > 0.3) / 1_000
            distances[:, 0], sizes[:, 0] = 0, 0
            lists = (
                pl.Series((middles + sign * distances) / 100).arr.to_list(),
                pl.Series(sizes).arr.to_list(),
            )
            if not day:
                prices = (middles[0] + sign * np.arange(1, SNAPSHOT_DEPTH + 1)) / 100
                snapshot = pl.Series([prices.tolist()]), pl.Series([[1.0] * SNAPSHOT_DEPTH])
                lists = snapshot[0].append(lists[0][1:]), snapshot[1].append(lists[1][1:])
            columns[f"{side}_prices"], columns[f"{side}_sizes"] = lists
        numbers = day * count + np.arange(count)
        header = {"instrument": name, "ts": START + numbers * (DAY // count) + index, "sequence": numbers}
        frames.append(pl.DataFrame(header | {"is_snapshot": numbers == 0} | columns))
    return pl.concat(frames)


def _read_capture(path: Path) -> pl.DataFrame:
    """Return the snapshot and the updates that follow it, a millisecond apart."""
    with gzip.open(path) as lines:
        contents = [json.loads(line.partition(b" ")[2]) for line in lines]
    snapshot = next(content for content in contents if "lastUpdateId" in content)
    updates = [content["data"] for content in contents if "@depth" in content.get("stream", "")]
    messages = [(snapshot["lastUpdateId"], snapshot["bids"], snapshot["asks"])]
    messages += [(each["u"], each["b"], each["a"]) for each in updates if each["u"] > messages[0][0]]
    columns = {
        f"{side}_{name}": [[float(level[field]) for level in message[position]] for message in messages]
        for position, side in enumerate(("bid", "ask"), 1)
        for field, name in enumerate(("prices", "sizes"))
    }
    numbers = np.arange(len(messages))
    header = {"instrument": "SIM:BTCUSDT", "ts": START + numbers * 10**6, "is_snapshot": numbers == 0}
    return pl.DataFrame(header | {"sequence": [message[0] for message in messages]} | columns)


def _consume_best_prices(lake: Path) -> None:
    for book in open_full_stream(lake).iter_books():
        _ = book.best_bid, book.best_ask


def _measure_replay(bench: Bench, name: str, messages: pl.DataFrame) -> ResultRow:
    lake, catalog = bench.create_directory() / "lake", NautilusBookCatalog(bench.create_directory(), messages)
    ingest.append(lake, "book", messages)
    catalog.write()
    books = open_full_stream(lake).iter_books()
    best_prices = [(book.available_at, book.instrument, book.best_bid, book.best_ask) for book in books]
    require_equal(best_prices, catalog.read_best_prices(), "best prices")
    ours, peer = bench.time_trials(make_trial(partial(_consume_best_prices, lake)), catalog.time_replay)
    level_count = messages.select(
        (pl.col("bid_prices").list.len() + pl.col("ask_prices").list.len()).sum()
    ).item()
    measure = f"Book levels, with the best prices after each message, {name}"
    return ResultRow(measure, to_rate(level_count, ours), at_least(3), to_rate(level_count, peer), PEER)


def _read_books(lake: Lake, days: int) -> None:
    rng = np.random.default_rng(0)
    for time in rng.integers(START + len(INSTRUMENTS), START + days * DAY, READ_COUNT).tolist():
        lake.read_book(INSTRUMENTS[time % len(INSTRUMENTS)], as_of=time)


def _measure_reads(bench: Bench, message_count: int) -> ResultRow:
    short = bench.create_directory() / "lake"
    ingest.append(short, "book", _generate_day(0, message_count))
    long = bench.copy_lake(short)
    for day in range(1, 10):
        ingest.append(long, "book", _generate_day(day, message_count))
    trials = (make_trial(partial(_read_books, Lake(lake), days)) for lake, days in ((long, 10), (short, 1)))
    long_time, short_time = (to_duration(seconds / READ_COUNT) for seconds in bench.time_trials(*trials))
    measure = "`read_book` at a random time, in 10 days after one snapshot"
    return ResultRow(measure, long_time, at_most(1.5), short_time, "the same in 1 day")
