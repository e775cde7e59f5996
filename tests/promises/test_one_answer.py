"""Reads, checks, universes, the pipeline and the backtest agree on companies and corporate actions.

Each is compared with `CompanyModel` on seeded markets, in both alphabetical orders of the tickers.
"""

import math
import shutil
from collections import defaultdict
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import ingest
import replay
from ingest.pipeline import run_pipeline
from replay.backtest import backtest
from tests.support.company_market import DAY_COUNT, OUTLIER_WINDOW, UNIVERSE, CompanyMarket, get_time
from tests.support.helpers import make_bars as build_bars
from tests.support.helpers import read_events
from tests.support.model import CompanyModel

END = get_time(DAY_COUNT + 10)
READ_TIMES = [get_time(day) for day in (8, 12.75, 16, 19.75, 24, 27.75)] + [END]
MARKETS = [(seed, is_reversed) for seed in range(2) for is_reversed in (False, True)]
MARKETS += [pytest.param((seed, seed % 2 == 1), marks=pytest.mark.slow) for seed in range(2, 12)]


@pytest.fixture(scope="module", params=MARKETS, ids=str)
def market(request, tmp_path_factory):
    path, generated = tmp_path_factory.mktemp("market") / "lake", CompanyMarket(*request.param)
    generated.write(path)
    stream = read_events(path)
    get_model = cache(lambda as_of: CompanyModel(stream, as_of))
    return SimpleNamespace(
        path=path, lake=replay.Lake(path), companies=generated.companies, get_model=get_model
    )


@pytest.fixture(scope="module")
def pipeline_report(market):
    return run_pipeline(market.path, "stocks_daily", "2024-01-01", "2024-03-01", skip_ingest=True)


def index_by_bar(frame, column):
    """Return `column` by (instrument, ts)."""
    rows = frame.select("instrument", pl.col("ts").cast(pl.Int64), column).rows()
    assert len({row[:2] for row in rows}) == len(rows)
    return {row[:2]: row[2] for row in rows}


def find_last_missing_step(model, company):
    """Return the last ex-date of a large split that the next two closes do not show, or 0."""
    bars, ex_dates = model.bars[company], [0]
    for index, (before, after) in enumerate(pairwise(bars)):
        ratio = model.compute_split_factor(company, before.ts, after.ts)
        moves = [first.close / second.close for first, second in pairwise(bars[index : index + 3])]
        if round(max(ratio, 1 / ratio), 2) >= 1.5 and all(math.log(move, ratio) < 1 / 3 for move in moves):
            ex_dates.append(after.ts)
    return ex_dates[-1]


@pytest.mark.parametrize(("adjust", "follow_renames"), [("splits", False), ("all", True)])
def test_adjusted_read_matches_the_model(market, adjust, follow_renames):
    for as_of in READ_TIMES:
        model, expected = market.get_model(as_of), {}
        for company, bars in model.bars.items():
            current_symbol = model.get_symbol(company, as_of)
            valid_from = find_last_missing_step(model, company)
            for bar in bars if current_symbol or not follow_renames else ():
                close = bar.close / model.compute_split_factor(company, bar.ts, as_of)
                if adjust == "all":
                    close *= model.compute_dividend_factor(company, bar.ts, as_of)
                symbol = current_symbol if follow_renames else bar.instrument
                expected[symbol, bar.ts] = close if bar.ts >= valid_from else None
        options = {"as_of": as_of, "adjust": adjust, "follow_renames": follow_renames}
        assert index_by_bar(market.lake.read("bar", **options), "close") == pytest.approx(expected)

        invalid_symbols = {symbol for (symbol, _), close in expected.items() if close is None}
        valid_keys = [key for key in expected if key[0] not in invalid_symbols]
        if not valid_keys:
            continue
        symbol = max(valid_keys, key=lambda key: (key[1], expected[key]))[0]
        actual = index_by_bar(market.lake.read("bar", instruments=symbol, **options), "close")
        assert actual == pytest.approx({key: close for key, close in expected.items() if key[0] == symbol})


def test_outlier_flags_mark_only_the_moves_that_no_known_split_explains(market):
    for as_of in READ_TIMES:
        model, flags = market.get_model(as_of), market.lake.read("flag", as_of=as_of).filter(check="outlier")
        possible, required = set(), set()
        for company, bars in model.bars.items():
            # An ordinary return is 1%.
            is_jump = [abs(model.compute_log_return(company, *pair)) > 0.02 for pair in pairwise(bars)]
            for index, bar in enumerate(bars[1:]):
                if not is_jump[index]:
                    continue
                possible.add((bar.instrument, bar.ts))
                start = index - OUTLIER_WINDOW
                has_one_symbol = len({one.instrument for one in bars[start : index + 2]}) == 1
                is_large = abs(model.compute_log_return(company, bars[index], bar)) > 0.1
                if start >= 0 and is_large and has_one_symbol and not any(is_jump[start:index]):
                    required.add((bar.instrument, bar.ts))
        actual = index_by_bar(flags, "check").keys()
        assert (actual - possible, required - actual) == (set(), set())


def test_universe_members_match_the_model(market):
    for as_of in READ_TIMES:
        actual = sorted(market.lake.universe(UNIVERSE, as_of=as_of)["instrument"])
        assert actual == market.get_model(as_of).list_members()


def test_universe_stream_has_the_bars_of_the_members_at_each_time(market):
    expected = [
        bar
        for bar in read_events(market.path, kinds="bar")
        if bar.instrument in market.get_model(bar.available_at).list_members()
    ]
    assert read_events(market.path, kinds="bar", universe=UNIVERSE) == expected


def test_ranked_universe_follows_the_companies_with_enough_history(market, tmp_path):
    """Only the three original companies get the 30 days of history that make one eligible."""
    path, symbols = (
        shutil.copytree(market.path, tmp_path / "lake"),
        [company.symbols[0] for company in market.companies[:3]],
    )
    ingest.append(
        path, "bar", pl.concat(build_bars([100] * 30, get_time(-30), "1d", symbol) for symbol in symbols)
    )
    ingest.universe(path, "liquid", top=10, every="1d")
    lake = replay.Lake(path)
    for as_of in map(get_time, range(1, DAY_COUNT)):
        model = market.get_model(as_of)
        companies = [model.get_company(symbol, get_time(0)) for symbol in symbols]
        expected = {
            model.get_symbol(company, as_of) for company in companies if not model.is_delisted(company)
        }
        assert set(lake.universe("liquid", as_of=as_of)["instrument"]) == expected - {None}, as_of


@pytest.mark.parametrize("bar_count", [1, 5])
def test_pipeline_returns_use_the_companies_and_splits_known_at_each_bar(market, pipeline_report, bar_count):
    expected = {}
    for bar in read_events(market.path, kinds="bar"):
        model = market.get_model(bar.available_at)
        company = model.get_company(bar.instrument, bar.ts)
        valid_from = find_last_missing_step(model, company)
        if len(bars := [each for each in model.bars[company] if each.ts >= valid_from]) > bar_count:
            expected[bar.instrument, bar.ts] = model.compute_log_return(company, bars[-1 - bar_count], bar)
    silver = pl.read_parquet(pipeline_report.silver).drop_nulls(f"return_{bar_count}")
    assert index_by_bar(silver, f"return_{bar_count}") == pytest.approx(expected)


def test_qlib_factors_match_the_model(market, pipeline_report):
    model, expected, actual = market.get_model(END), {}, {}
    for company, bars in model.bars.items():
        first_ts = bars[0].ts
        for previous, bar in pairwise([bars[0], *bars]):
            first_ts = first_ts if bar.instrument == previous.instrument else bar.ts
            factors = company, first_ts, bar.ts
            expected[bar.instrument, bar.ts] = model.compute_split_factor(
                *factors
            ) / model.compute_dividend_factor(*factors)
    for row in pl.read_parquet(pipeline_report.gold / "symbols.parquet").iter_rows(named=True):
        path = pipeline_report.gold / "features" / row["symbol"].lower() / "factor.day.bin"
        first_day, *factors = np.fromfile(path, "<f4").tolist()
        actual |= {
            (row["instrument"], get_time(day)): factor for day, factor in enumerate(factors, int(first_day))
        }
    assert actual == pytest.approx(expected, rel=1e-5)


def test_backtest_equity_is_the_value_of_the_holdings_as_known_each_day(market):
    """Each company that exists from the start is bought once. The quantities tell their errors apart."""
    bought_at = get_time(1)
    quantities = {company.symbols[1]: 10.0**index for index, company in enumerate(market.companies[:3])}
    orders = pl.DataFrame(
        {"time": bought_at, "instrument": list(quantities), "quantity": quantities.values()}
    )
    result = backtest(market.lake, orders, start=get_time(0), end=END, cash=100_000, fill="next-open")
    cash = 100_000 - (result.fills["quantity"] * result.fills["price"]).head(len(quantities)).sum()
    actual = dict(result.equity.select(pl.col("time").cast(pl.Int64), "equity").rows()[2:])
    expected = defaultdict(lambda: cash)
    for time in actual:
        model = market.get_model(time)
        for symbol, quantity in quantities.items():
            expected[time] += quantity * model.compute_holding_value(
                model.get_company(symbol, bought_at), bought_at
            )
    assert len(actual) > DAY_COUNT
    assert actual == pytest.approx(dict(expected), rel=1e-9)
