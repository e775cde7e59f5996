"""Each joined row equals a read at its own time."""

from functools import cache
from random import Random
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
from replay import Lake
from replay.kinds import UTC_NS
from replay.read.joins import adjust, as_of
from replay.read.joins.search import MISSING, Grouping, find_versions
from replay.times import DAY, to_ns
from tests.support.company_market import DAY_COUNT, UNIVERSE, CompanyMarket, get_time
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_dividend, make_split

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


def write_market(lake, seed):
    """Write a `CompanyMarket` with late, corrected and retracted bars, trades and figures."""
    market, random = CompanyMarket(seed), Random(seed)
    bars, trades, figures = market.rows["bar"], [], []
    for bar in list(bars):
        change, delay = random.random(), random.choice([DAY // 4, 2 * DAY, 6 * DAY])
        prices = dict.fromkeys(["open", "high", "low", "close"], bar["close"] * 1.01)
        later = bar | {"available_at": bar["available_at"] + delay}
        if change < 0.1:
            bar["available_at"] += delay
        elif change < 0.2:
            bars.append(later | prices)
        elif change < 0.3:
            bars.append(later | {"retracted": True})
            if change < 0.25:
                bars.append(later | prices | {"available_at": later["available_at"] + DAY})
        common = {name: bar[name] for name in ("instrument", "ts", "available_at", "retracted")}
        trades += [common | {"trade_id": str(id), "price": bar["close"], "size": id} for id in (9, 10)]
        if change > 0.7:
            quarter = random.randrange(8)
            first = random.choice([quarter, quarter, quarter - quarter % 4])
            start, end = (get_time(91 * index - 800) for index in (first, quarter + 1))
            period = {"period_start": start, "ts": end - DAY, "metric": "eps", "unit": "USD/shares"}
            figures.append(common | period | {"value": random.random(), "available_at": bar["ts"] + DAY})
            if change > 0.95:
                figures.append(figures[-1] | {"retracted": True, "available_at": bar["ts"] + 3 * DAY // 2})
    market.rows |= {"trade": trades, "fundamental": figures}
    market.write(lake)
    return Lake(lake)


@pytest.fixture(scope="module")
def get_lake(tmp_path_factory):
    return cache(lambda seed: write_market(tmp_path_factory.mktemp("market") / "lake", seed))


def make_rows(lake, seed, time_count):
    times = [get_time(step / 4) for step in Random(seed).sample(range(4 * DAY_COUNT + 40), time_count)]
    symbols = lake.get_snapshot().catalog.select(pl.col("instrument").unique().sort())
    rows = pl.DataFrame({"time": pl.Series(times).cast(UTC_NS)}).join(symbols, how="cross")
    return rows.sample(fraction=1, shuffle=True, seed=seed)


def join_by_reads(lake, rows, kind, offset=0, max_age=None, **options):
    parts = []
    for time in rows["time"].cast(pl.Int64).unique():
        facts = lake.read(kind, as_of=time, last=offset + 1, **options)
        facts = facts.filter(pl.len().over("instrument") > offset).unique("instrument", keep="first")
        if max_age:
            facts = facts.filter(pl.col("ts").cast(pl.Int64) >= time - int(max_age[:-1]) * DAY)
        parts.append(facts.with_columns(time=pl.lit(time).cast(UTC_NS)))
    return rows.join(pl.concat(parts), ["time", "instrument"], how="left", maintain_order="left")


CASES = [
    ("bar", {}),
    ("bar", {"offset": 3}),
    ("bar", {"offset": 1, "max_age": "3d"}),
    ("bar", {"offset": 4, "adjust": "all"}),
    ("bar", {"adjust": "splits"}),
    ("trade", {"offset": 2}),
    ("corporate_action", {}),
    ("corporate_action", {"offset": 1, "sources": "a"}),
    ("instrument", {}),
    ("universe", {}),
    ("fundamental", {"metric": "eps", "period": "quarter", "offset": 1, "adjust": "splits"}),
    ("fundamental", {"period": "ttm"}),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_each_row_equals_a_read_at_its_time(get_lake, monkeypatch, seed, kind, options):
    lake = get_lake(seed)
    rows = make_rows(lake, seed, 8)
    if seed % 2:
        monkeypatch.setattr(as_of, "MAX_CHUNK_ROWS", 16)
        monkeypatch.setattr(as_of, "_MIN_SHARD_ROWS", 16)
    expected = join_by_reads(lake, rows, kind, **options)
    assert_frame_equal(lake.join_as_of(rows, kind, columns=expected.columns[2:], **options), expected)


@pytest.mark.parametrize("column", ["close", "volume", "flags"])
def test_adjusted_column_does_not_depend_on_the_others(get_lake, column):
    lake, options = get_lake(0), {"offset": 4, "adjust": "all"}
    rows = make_rows(lake, 0, 8)
    expected = lake.join_as_of(rows, "bar", columns=["open", "close", "volume", "flags"], **options)
    assert_frame_equal(
        lake.join_as_of(rows, "bar", columns=column, **options), expected[*rows.columns, column]
    )


def write_regular_actions(lake, split_days):
    """Write daily bars with a dividend every third day. SIM:B's prices fall on each of `split_days`."""
    start, actions = to_ns("2024-01-01"), []
    for index, name in enumerate(["SIM:A", "SIM:B"]):
        ratios = [2 ** (day >= split_days[0]) * 3 ** (day >= split_days[1]) for day in range(14)]
        closes = [(100 + day) / ratio**index for day, ratio in enumerate(ratios)]
        ingest.append(lake, "bar", make_bars(closes, timeframe="1d", instrument=name))
        actions += [make_dividend(name, start + day * DAY, 1) for day in range(1 + index, 14, 3)]
    actions += [make_split("SIM:B", start + day * DAY, ratio) for day, ratio in ((5, 2), (9, 3))]
    append_rows(lake, "corporate_action", *actions)
    return Lake(lake).build_panel("2024-01-04", "2024-01-15", every="1d", instruments=["SIM:A", "SIM:B"])


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
@pytest.mark.parametrize("split_days", [(5, 9), (6, 9)], ids=["confirmed", "stale first price"])
def test_actions_that_are_known_on_time_share_one_adjustment(lake, monkeypatch, split_days):
    rows = write_regular_actions(lake, split_days)
    monkeypatch.setattr(adjust, "adjust_rows", adjust_rows := Mock(wraps=adjust.adjust_rows))
    expected = join_by_reads(Lake(lake), rows, "bar", offset=3, adjust="all")
    joined = Lake(lake).join_as_of(rows, "bar", columns=expected.columns[2:], offset=3, adjust="all")
    assert_frame_equal(joined, expected, check_exact=True)
    is_confirmed = split_days == (5, 9)
    assert (adjust_rows.call_count == 1) == is_confirmed
    assert joined["close"].null_count() == (0 if is_confirmed else 1)


def test_panel_has_the_members_at_each_time(get_lake):
    lake = get_lake(0)
    panel = lake.build_panel(get_time(2), get_time(DAY_COUNT), every="2d", universe=UNIVERSE)
    times = [time for day in range(3, DAY_COUNT + 1) if (time := get_time(day)) % (2 * DAY) == 0]
    expected = [(time, name) for time in times for name in lake.universe(UNIVERSE, as_of=time)["instrument"]]
    assert expected
    assert panel.cast({"time": pl.Int64}).rows() == expected


@pytest.mark.parametrize("offset", [0, 1, 7, 100])
def test_version_search_equals_a_linear_search(offset):
    random = np.random.default_rng(offset)
    groups, since = random.integers(0, 4, 200), random.integers(0, 60, 200)
    until = since + random.choice([1, 10, 1000], 200)
    query_groups, times = random.integers(0, 5, 300), random.integers(-2, 80, 300)
    expected = []
    for group, time in zip(query_groups, times, strict=True):
        valid = np.flatnonzero((groups == group) & (since <= time) & (time < until))
        expected.append(valid[-1 - offset] if len(valid) > offset else MISSING)
    found = find_versions(Grouping(groups, 5), since, until, Grouping(query_groups, 5), times, offset)
    assert found.tolist() == expected
