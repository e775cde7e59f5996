"""The seeded markets that are measured: deep, wide and mixed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from replay.times import to_ns

MINUTE_NS = 60 * 10**9
HOUR_NS = 60 * MINUTE_NS
LENGTHS_NS = {"1m": MINUTE_NS, "15m": 15 * MINUTE_NS, "1h": HOUR_NS}

START_NS = 978_307_200 * 10**9
"""2001-01-01T00:00Z: early enough that ten times the deep workload still ends in the past."""


@dataclass(frozen=True)
class WorkloadShape:
    instruments: int
    bars_per_instrument: int
    timeframe: str

    @property
    def bar_count(self) -> int:
        return self.instruments * self.bars_per_instrument

    @property
    def bar_ns(self) -> int:
        return LENGTHS_NS[self.timeframe]

    def with_scale(self, scale: float) -> Self:
        """Scale both dimensions equally, so that the aspect ratio is preserved."""
        factor = math.sqrt(scale)
        instruments, bars_per_instrument = (
            max(2, round(n * factor)) for n in (self.instruments, self.bars_per_instrument)
        )
        return replace(self, instruments=instruments, bars_per_instrument=bars_per_instrument)


DEEP = WorkloadShape(instruments=50, bars_per_instrument=20_000, timeframe="1h")
WIDE = WorkloadShape(instruments=2_000, bars_per_instrument=1_000, timeframe="1m")


def make_instrument_names(count: int) -> pl.Series:
    return pl.Series("instrument", [f"SIM:S{number:04}" for number in range(count)])


class RandomWalk:
    """A random walk per instrument, with prices to 2 decimals and volumes to 3."""

    def __init__(self, instruments: int, timeframe: str, seed: int = 0) -> None:
        self.timeframe = timeframe
        self.end_ns = START_NS
        self._names = make_instrument_names(instruments)
        self._random = np.random.default_rng(seed)
        self._last_prices = np.full((instruments, 1), 100.0)

    def generate_bars(self, bars_per_instrument: int) -> pl.DataFrame:
        """Return the next bars of every instrument, sorted by instrument as in vendors' files."""
        count, bar_ns = len(self._names), LENGTHS_NS[self.timeframe]
        size = (count, bars_per_instrument)
        closes = self._last_prices * np.exp(self._random.normal(0, 0.002, size).cumsum(axis=1))
        opens = np.hstack([self._last_prices, closes[:, :-1]])
        wicks = np.abs(self._random.normal(0, 0.001, (2, *size)))
        frame = pl.DataFrame(
            {
                "instrument": self._names.gather(np.arange(count).repeat(bars_per_instrument)),
                "timeframe": self.timeframe,
                "ts": np.tile(self.end_ns + bar_ns * np.arange(bars_per_instrument), count),
                "open": opens.round(2).ravel(),
                "high": (np.maximum(opens, closes) * (1 + wicks[0])).round(2).ravel(),
                "low": (np.minimum(opens, closes) * (1 - wicks[1])).round(2).ravel(),
                "close": closes.round(2).ravel(),
                "volume": self._random.lognormal(3, 1, size).round(3).ravel(),
            }
        )
        self._last_prices = closes[:, -1:].copy()
        self.end_ns += bar_ns * bars_per_instrument
        return frame


def generate_option_bars(contracts: int, days: int) -> pl.DataFrame:
    """Return daily bars from a Monday on, with 200 strikes per root."""
    number = pl.col("instrument").str.slice(len("SIM:S")).cast(pl.Int64)
    strike = ((number % 200 + 1) * 1000).cast(pl.String).str.zfill(8)
    return (
        RandomWalk(contracts, "1h")
        .generate_bars(days)
        .with_columns(
            instrument=pl.format("OPRA:R{}A240315C{}", number // 200, strike),
            timeframe=pl.lit("1d"),
            ts=to_ns("2024-01-08", tz="America/New_York") + (pl.col("ts") - START_NS) * 24,
        )
    )


@dataclass(frozen=True)
class Commit:
    kind: str
    rows: pl.DataFrame
    known_at: int | None = None


MIXED_INSTRUMENTS = 100
ROUNDS = 125
"""Each round commits trades, bars, funding and corrections: 500 commits in all."""
ROUND_NS = 8 * HOUR_NS
TRADES_PER_ROUND = 5_000
SHARE_OF_BARS_KEPT = {"1m": 0.05, "15m": 0.25, "1h": 0.5}
BARS_PER_BURST = 8


def generate_mixed_commits(scale: float) -> Iterator[Commit]:
    """Yield irregular trades, sparse bars, funding and corrections; the bars' gaps raise the flags.

    Each instrument's feed trails by its own delay of up to three rounds, so commits overlap in time.
    """
    random = np.random.default_rng(1)
    rounds = max(2, round(ROUNDS * scale))
    span_ns = rounds * ROUND_NS
    names = make_instrument_names(MIXED_INSTRUMENTS)
    delay_ns = pl.col("instrument").replace_strict(names, random.integers(0, 3 * ROUND_NS, len(names)))
    arrival = ((pl.col("ts") - START_NS + delay_ns) // ROUND_NS).clip(upper_bound=rounds - 1)
    feeds = {
        "trade": _generate_trades(random, names, span_ns, rounds * TRADES_PER_ROUND),
        "bar": pl.concat(
            _generate_sparse_bars(random, timeframe, span_ns) for timeframe in SHARE_OF_BARS_KEPT
        ),
        "funding": _generate_funding(random, names, span_ns),
    }
    deliveries = {
        kind: rows.with_columns(round=arrival).partition_by("round", as_dict=True, include_key=False)
        for kind, rows in feeds.items()
    }
    for number in range(rounds):
        for kind, by_round in deliveries.items():
            if (rows := by_round.get((number,))) is None:
                continue
            yield Commit(kind, rows)
            if kind == "bar":
                corrected = rows.gather_every(100).with_columns(volume=(pl.col("volume") + 1).round(3))
                yield Commit(kind, corrected, known_at=START_NS + (number + 1) * ROUND_NS + 2 * HOUR_NS)


def _generate_trades(random: np.random.Generator, names: pl.Series, span_ns: int, count: int) -> pl.DataFrame:
    activity = 1 / np.arange(1, len(names) + 1)
    return pl.DataFrame(
        {
            "instrument": names.gather(random.choice(len(names), count, p=activity / activity.sum())),
            "ts": START_NS + np.sort(random.integers(1, span_ns, count)),
            "trade_id": pl.int_range(count, eager=True).cast(pl.String),
            "price": random.normal(0, 0.0002, count),
            "size": random.lognormal(1, 1, count).round(3),
        }
    ).with_columns(price=(100 * pl.col("price").cum_sum().over("instrument").exp()).round(2))


def _generate_sparse_bars(random: np.random.Generator, timeframe: str, span_ns: int) -> pl.DataFrame:
    walk = RandomWalk(MIXED_INSTRUMENTS, timeframe, seed=int(random.integers(2**32)))
    bars = walk.generate_bars(span_ns // LENGTHS_NS[timeframe])
    bursts = random.random(bars.height // BARS_PER_BURST) < SHARE_OF_BARS_KEPT[timeframe]
    return bars.filter(bursts.repeat(BARS_PER_BURST))


def _generate_funding(random: np.random.Generator, names: pl.Series, span_ns: int) -> pl.DataFrame:
    settlements = pl.DataFrame({"ts": START_NS + np.arange(0, span_ns, 8 * HOUR_NS)})
    rows = names.to_frame().join(settlements, how="cross", maintain_order="left_right")
    return rows.with_columns(rate=random.normal(1e-4, 1e-4, rows.height).round(8))
