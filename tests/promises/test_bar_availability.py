"""No bar is available before its last price could have printed, however its vendor stamps it.

The oracle is a table of trading hours and `zoneinfo`. It shares nothing with `replay.calendars`.
"""

import random
import shutil
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from itertools import batched, groupby, pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

import polars as pl
import pytest

import ingest
from replay.lake.state import Settings
from tests.support.helpers import read_events

NEW_YORK = ZoneInfo("America/New_York")
STEP = timedelta(minutes=30)
PERIODS = [(date(2024, 3, 4), 2), (date(2023, 3, 20), 2), (date(2024, 10, 21), 3)]
"""A Monday and a count of weeks. Each period has a clock change, and no holiday or half day."""


class Market(NamedTuple):
    zone: str
    hours: tuple[tuple[float, float], ...]
    """Trading hours, counted from the local midnight that starts the trade date."""
    weekday_count: int = 5
    calendar: str | None = None


MARKETS = {
    "XNYS": Market("America/New_York", ((9.5, 16),)),
    "XETR": Market("Europe/Berlin", ((9, 17.5),)),
    "XASX": Market("Australia/Sydney", ((10, 16),)),
    "XCME": Market("America/Chicago", ((-7, 16),)),
    "IFUS": Market("America/New_York", ((-4, 18),)),
    "XHKG": Market("Asia/Hong_Kong", ((9.5, 12), (13, 16))),
    "XSHE": Market("Asia/Shanghai", ((9.5, 11.5), (13, 15))),
    "FOREX": Market("America/New_York", ((-7, 17),), calendar="24/5"),
    "CHICAGO": Market("America/Chicago", ((0, 24),), 7),
    "BERLIN": Market("Europe/Berlin", ((0, 24),), 7),
}


class Span(NamedTuple):
    trade_date: date
    start: datetime
    end: datetime


@pytest.fixture(scope="module")
def unchecked_lake(tmp_path_factory):
    """An empty lake without checks, which slow an import and change no bar."""
    path = tmp_path_factory.mktemp("unchecked")
    ingest.configure(path, disable=Settings().checks)
    return path


@pytest.fixture
def lake(lake, unchecked_lake):
    return shutil.copytree(unchecked_lake, lake)


def list_steps(market, day):
    """The half hours in which a trade date trades."""
    zone = ZoneInfo(market.zone)
    midnight = datetime.combine(day, time(), zone)
    for hours in market.hours:
        start, end = ((midnight + timedelta(hours=hour)).astimezone(UTC) for hour in hours)
        edges = [(start + index * STEP).astimezone(zone) for index in range((end - start) // STEP + 1)]
        yield from (Span(day, start, end) for start, end in pairwise(edges))


def group_by_wall_clock(steps, length):
    """Hourly bars repeat with the hour when clocks go back. Longer bars absorb it."""

    def get_key(step):
        return (step.start - steps[0].start) // length, step.start.fold and length == timedelta(hours=1)

    return [list(group) for _, group in groupby(steps, get_key)]


@cache
def list_spans(market, timeframe, monday, week_count, counts_trading_time):
    days = [monday + timedelta(index) for index in range(7 * week_count) if index % 7 < market.weekday_count]
    sessions = [list(list_steps(market, day)) for day in days]
    if timeframe == "1w":
        groups = [[*week[0], *week[-1]] for week in batched(sessions, market.weekday_count, strict=True)]
    elif timeframe == "1d":
        groups = sessions
    elif counts_trading_time:
        groups = [
            group for steps in sessions for group in batched(steps, 2 * int(timeframe[0]), strict=False)
        ]
    else:
        length = timedelta(hours=int(timeframe[0]))
        groups = [group for steps in sessions for group in group_by_wall_clock(steps, length)]
    return [group[0]._replace(end=group[-1].end) for group in groups]


def format_stamp(span, stamp, market, spelling):
    if stamp == "midnight":
        return datetime.combine(span.trade_date, time(), ZoneInfo(market.zone)).isoformat()
    instant = span.start if stamp == "open" else span.end
    return (instant.astimezone(UTC) if spelling == "utc" else instant).isoformat()


CASES = [
    (venue, timeframe, stamp)
    for venue, market in MARKETS.items()
    for timeframe in ("1h", "4h", "1d", "1w")
    for stamp in ("open", "midnight", "close", "undeclared close")
    if stamp != "midnight" or timeframe in ("1d", "1w")
]


@pytest.mark.parametrize(("venue", "timeframe", "stamp"), CASES)
def test_no_bar_is_available_before_its_last_price(lake, venue, timeframe, stamp):
    generator, market = random.Random(f"{venue} {timeframe} {stamp}"), MARKETS[venue]
    rows, expected_ends = [], []
    for series in range(12):
        spans = list_spans(market, timeframe, *PERIODS[series % 3], generator.random() < 0.5)
        if series >= 3:
            # Files end anywhere and have gaps, so the next stamp cannot be relied on.
            spans = generator.sample(spans, generator.randint(1, len(spans)))
        spelling = generator.choice(["utc", "local"])
        for span in spans:
            row = {"close_time" if stamp == "close" else "ts": format_stamp(span, stamp, market, spelling)}
            rows.append(row | {"instrument": f"{venue}:S{series}", "volume": len(rows)})
            expected_ends.append(int(span.end.timestamp()) * 10**9)
    frame = pl.DataFrame(rows).with_columns(open=1.0, high=1.0, low=1.0, close=1.0)
    ingest.append(lake, "bar", frame, timeframe=timeframe, calendar=market.calendar)

    delays = {
        bar.volume: bar.available_at - expected_ends[int(bar.volume)]
        for bar in read_events(lake, kinds="bar")
    }
    assert len(delays) == len(rows)
    assert min(delays.values()) >= 0
    if (
        venue.startswith(("X", "I"))
        and timeframe in ("1d", "1w")
        and (timeframe, stamp) != ("1w", "undeclared close")
    ):
        assert set(delays.values()) == {0}


def append_daily_bars(lake, venue, timestamps):
    """Return the trade date and the availability of each stored bar."""
    frame = pl.DataFrame({"ts": timestamps}).with_columns(open=1.0, high=1.0, low=1.0, close=1.0)
    ingest.append(lake, "bar", frame, instrument=f"{venue}:A", timeframe="1d")
    zone = ZoneInfo(MARKETS.get(venue, MARKETS["XETR"]).zone)
    return [
        (
            datetime.fromtimestamp(bar.ts / 1e9, zone).date(),
            datetime.fromtimestamp(bar.available_at / 1e9, UTC),
        )
        for bar in read_events(lake, kinds="bar")
    ]


@pytest.mark.parametrize("spelling", ["offset", "zone", "utc"])
@pytest.mark.parametrize(
    ("venue", "zone"),
    [
        ("XCME", "Europe/Athens"),
        ("XCME", "Asia/Dubai"),
        ("XETR", "Asia/Singapore"),
        ("XNYS", "Europe/Moscow"),
        ("XNYS", "Asia/Tokyo"),
        ("XHKG", "Australia/Brisbane"),
    ],
)
def test_midnight_in_an_eastern_zone_opens_that_date(tmp_path, unchecked_lake, venue, zone, spelling):
    for index, period in enumerate(PERIODS):
        all_spans = list_spans(MARKETS[venue], "1d", *period, False)
        # Tuesday to Thursday show no weekend, and in UTC they do not show the zone either.
        for spans in (all_spans, all_spans[1:4]):
            midnights = [datetime.combine(span.trade_date, time(), ZoneInfo(zone)) for span in spans]
            timestamps = {
                "offset": [midnight.isoformat() for midnight in midnights],
                "zone": pl.Series(midnights).dt.convert_time_zone(zone),
                "utc": [midnight.astimezone(UTC).isoformat() for midnight in midnights],
            }[spelling]
            is_undecidable = spelling == "utc" and spans is not all_spans
            if is_undecidable and venue == "XNYS" and not midnights[0].astimezone(NEW_YORK).dst():
                continue  # In winter these are the close and the first hour, which mean their own date.
            lake = shutil.copytree(unchecked_lake, tmp_path / f"{index}-{len(spans)}")
            bars = append_daily_bars(lake, venue, timestamps)
            for (trade_date, available_at), span in zip(bars, spans, strict=True):
                assert available_at >= span.end
                assert is_undecidable or trade_date == span.trade_date


@pytest.mark.parametrize(("first", "stop"), [(0, 10), (1, 4), (2, 3)])
def test_a_futures_bar_that_opens_at_the_previous_close_waits_for_its_own(lake, first, stop):
    spans = list_spans(MARKETS["XCME"], "1d", *PERIODS[0], False)[first:stop]
    bars = append_daily_bars(lake, "XCME", [(span.start - timedelta(hours=1)).isoformat() for span in spans])
    assert [available_at for _, available_at in bars] == [span.end for span in spans]
    assert first or [trade_date for trade_date, _ in bars] == [span.trade_date for span in spans]


@pytest.mark.parametrize("days", [(3, 4), (5, 6, 7, 10)])
def test_a_night_session_that_opens_on_friday_too_waits_for_the_next_session(lake, days):
    bars = append_daily_bars(lake, "MOEX", [f"2024-06-{day:02}T19:05+03:00" for day in days])
    expected = [datetime(2024, 6, 10 if day == 7 else day + 1, 16, 5, tzinfo=UTC) for day in days]
    assert [available_at for _, available_at in bars] == expected


@pytest.mark.parametrize("period", PERIODS)
@pytest.mark.parametrize(
    ("venue", "utc_time"),
    [
        ("XNYS", time(21)),
        ("XNYS", time(23, 59, 59)),
        ("XCME", time(22)),
        ("XCME", time(23, 59, 59)),
        ("XETR", time(20)),
        ("XETR", time(23, 59, 59)),
    ],
)
def test_a_fixed_time_after_the_close_on_weekdays_closes_that_date(lake, venue, utc_time, period):
    spans = list_spans(MARKETS[venue], "1d", *period, False)
    expected = [(span.trade_date, datetime.combine(span.trade_date, utc_time, UTC)) for span in spans]
    assert append_daily_bars(lake, venue, [timestamp.isoformat() for _, timestamp in expected]) == expected


def test_earlier_fridays_do_not_make_evening_opens_closes(lake):
    spans = list_spans(MARKETS["XCME"], "1d", *PERIODS[2], False)
    timestamps = [span.end for span in spans[:10]] + [span.start for span in spans[10:]]
    bars = append_daily_bars(lake, "XCME", [timestamp.isoformat() for timestamp in timestamps])
    assert sorted(bars)[10:] == [(span.trade_date, span.end) for span in spans[10:]]
