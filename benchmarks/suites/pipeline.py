"""A day's pipeline run, from the download to Qlib, with five years stored beside the same with one."""

import gzip
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import polars as pl

import ingest
from benchmarks.bench import Bench
from benchmarks.equality import require_equal, require_same_rows
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.timing import make_trial_with_setup
from benchmarks.workloads import RandomWalk
from ingest.pipeline import PipelineReport, run_pipeline
from ingest.sources.polygon import Bucket
from replay.calendars import load_calendar
from replay.times import to_ns

TICKERS = 10_000
SESSIONS_PER_YEAR = 252
SESSIONS_PER_QUARTER = 63
SHARE_OF_THIN_TICKERS = 0.05
"""These trade on one day in ten, so that their windows reach far back."""


class _QuietFileHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *arguments: object) -> None:
        pass


@contextmanager
def _serve_bucket(directory: Path) -> Iterator[Bucket]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietFileHandler, directory=directory)) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield Bucket(f"http://127.0.0.1:{server.server_port}", "benchmark", "benchmark", "us-east-1")
        finally:
            server.shutdown()
            thread.join()


class DailyBarGenerator:
    """Daily bars of US stocks, session after session. A third of them pay quarterly dividends."""

    def __init__(self, tickers: int) -> None:
        calendar = load_calendar("XNYS")
        self._days = calendar.get_sessions(to_ns("2015-01-01"), to_ns("2025-01-01")).day
        self._days = self._days[self._days >= np.datetime64("2015-01-01").astype(int)]
        self._midnights = calendar.to_midnight(self._days)
        self._tickers, self._walk, self._random = tickers, RandomWalk(tickers, "1h"), np.random.default_rng(2)
        self.session = 0

    def get_date(self, session: int) -> date:
        return np.datetime64(int(self._days[session]), "D").item()

    def generate_sessions(self, count: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the bars and the dividends of the next `count` sessions."""
        ticker = np.arange(self._tickers).repeat(count)
        session = np.tile(self.session + np.arange(count), self._tickers)
        self.session += count
        bars = self._walk.generate_bars(count).with_columns(
            pl.col("instrument").str.replace("SIM:", "US:"),
            timeframe=pl.lit("1d"),
            ts=self._midnights[session],
            trades=10,
        )
        pays = (ticker % 3 == 0) & (session % SESSIONS_PER_QUARTER == ticker // 3 % SESSIONS_PER_QUARTER)
        dividends = bars.filter(pays).select("instrument", "ts", action=pl.lit("dividend"), amount=0.25)
        is_thin = ticker % round(1 / SHARE_OF_THIN_TICKERS) == 1
        return bars.filter(~is_thin | (self._random.random(len(bars)) < 0.1)), dividends


def _publish_day(directory: Path, day: date, bars: pl.DataFrame) -> None:
    path = directory / f"flatfiles/us_stocks_sip/day_aggs_v1/{day:%Y/%m}/{day}.csv.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    ticker = pl.col("instrument").str.strip_prefix("US:").alias("ticker")
    table = bars.select(
        ticker, "volume", "open", "close", "high", "low", window_start="ts", transactions="trades"
    )
    path.write_bytes(gzip.compress(table.write_csv().encode()))


def _warm_page_cache(lake: Path) -> Path:
    """Read the Qlib files. A host that reclaims idle pages drops one lake's files while the other runs."""
    for path in lake.rglob("*.bin"):
        path.read_bytes()
    return lake


def run(bench: Bench) -> Iterator[ResultRow]:
    factor = math.sqrt(bench.scale)
    tickers, year = max(3, round(TICKERS * factor)), max(3, round(SESSIONS_PER_YEAR * factor))
    exchange, files = DailyBarGenerator(tickers), bench.create_directory()
    five_years, one_year = (bench.create_directory() / "lake" for _ in range(2))
    for number in range(5):
        bars, dividends = exchange.generate_sessions(year)
        for lake in (five_years, one_year) if number == 4 else (five_years,):
            ingest.append(lake, "bar", bars, source="polygon")
            ingest.append(lake, "corporate_action", dividends, source="polygon")
    for lake in (five_years, one_year):
        run_pipeline(
            lake, "stocks_daily", exchange.get_date(0), exchange.get_date(5 * year - 1), skip_ingest=True
        )

    days = [exchange.get_date(exchange.session + number) for number in range(2 * (bench.repeats + 1))]
    for day in days:
        bars, dividends = exchange.generate_sessions(1)
        _publish_day(files, day, bars)
        for lake in (five_years, one_year):
            ingest.append(lake, "corporate_action", dividends, source="polygon")

    reports: dict[Path, PipelineReport] = {}
    remaining = {lake: iter(days) for lake in (five_years, one_year)}
    with _serve_bucket(files) as bucket:

        def run_next_day(lake: Path, skip: bool) -> None:
            day = next(remaining[lake])
            reports[lake] = run_pipeline(lake, "stocks_daily", day, day, bucket=bucket, skip_convert=skip)
            require_equal(reports[lake].enriched_days, 1, "the days that a run enriched")

        # Qlib's many small files take most of a run, and could hide growth in the other stages.
        times = {
            case: bench.time_trials(
                *(
                    make_trial_with_setup(partial(_warm_page_cache, lake), partial(run_next_day, skip=skip))
                    for lake in (five_years, one_year)
                )
            )
            for case, skip in (("", False), (" without Qlib", True))
        }

    # Only a window that reaches back more than a year can tell the two lakes apart.
    longer, shorter = (
        pl.read_parquet(reports[lake].silver / f"{days[-1]}.parquet") for lake in (five_years, one_year)
    )
    require_equal((len(longer), len(shorter)), (len(bars), len(bars)), "the last day's rows")
    is_full = shorter["return_20"].is_not_null()
    require_same_rows(longer.filter(is_full), shorter.filter(is_full))
    for case, (ours, peer) in times.items():
        measure = f"a day's pipeline run{case} for {tickers:,} tickers, five years stored"
        yield ResultRow(measure, to_duration(ours), at_most(1.5), to_duration(peer), "one year stored")
