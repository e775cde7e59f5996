"""Which span a bar's stamp opens, on which calendar, and when the bar is therefore available."""

from itertools import pairwise

import polars as pl
import pytest

import ingest
import replay
from ingest.undo import undo
from replay.backtest import backtest
from replay.errors import InputError
from replay.times import DAY, HOUR, SECOND, to_ns, to_text
from tests.support.helpers import ManualClock, compute_digest, make_bars, read_events
from tests.support.trading import make_orders


@pytest.fixture
def import_bars(lake, tmp_path):
    """Imports a file with a bar at each stamp. The closes count from 100.5."""

    def import_bars(stamps, instrument, **options):
        rows = (f"{stamp},{100 + n},{101 + n},{99 + n},{100.5 + n},10\n" for n, stamp in enumerate(stamps))
        path = tmp_path / "bars.csv"
        path.write_text("time,open,high,low,close,volume\n" + "".join(rows))
        return ingest.import_files(lake, path, instrument=instrument, **options)

    return import_bars


def list_times(lake, **filters):
    """Each bar's UTC date, and its availability to the minute."""
    return [
        (to_text(bar.ts)[5:10], to_text(bar.available_at)[5:16])
        for bar in read_events(lake, kinds="bar", **filters)
    ]


@pytest.mark.parametrize(
    ("spell", "options"),
    [
        (lambda day: to_ns(f"{day}T22:00Z") // SECOND, {}),
        ("{}T17:00:00-05:00".format, {}),
        ("{} 17:00".format, {}),
        ("{} 18:00".format, {"tz": "America/New_York"}),
        ("{} 22:00".format, {"tz": "UTC"}),
        ("{} 19:00".format, {}),
    ],
)
def test_a_daily_bar_stamped_at_the_evening_open_belongs_to_the_next_date(lake, import_bars, spell, options):
    import_bars([spell(f"2024-06-{day:02}") for day in (2, 3, 4, 5, 6, 9)], "CME:ES", **options)
    assert list_times(lake) == [(f"06-{day:02}", f"06-{day:02}T21:00") for day in (3, 4, 5, 6, 7, 10)]


@pytest.mark.parametrize(
    ("instrument", "timeframe", "stamps", "expected"),
    [
        pytest.param(
            "US:A", "1d", ["2024-11-29 16:00"], [("11-29", "11-29T21:00")], id="usual close on a half day"
        ),
        pytest.param("US:A", "1d", ["2024-06-03 23:59:59"], [("06-03", "06-04T03:59")], id="end of day"),
        pytest.param("US:A", "1d", ["2024-06-02 21:00"], [("06-03", "06-04T01:00")], id="overnight session"),
        pytest.param("US:A", "1d", ["2024-06-03 12:00"], [("06-03", "06-04T20:00")], id="mid-session"),
        pytest.param(
            "CFE:VX",
            "1d",
            ["2024-06-02 17:00", "2024-06-03 17:00"],
            [("06-03", "06-03T22:00"), ("06-04", "06-04T22:00")],
            id="open that the calendar lacks",
        ),
        pytest.param(
            "XBOM:R",
            "1d",
            ["2023-11-12 18:15", "2023-11-13 09:15"],
            [("11-11", "11-12T18:30"), ("11-12", "11-13T10:00")],
            id="special evening session",
        ),
        pytest.param(
            "CME:ES",
            "1d",
            ["2024-05-26 17:00", "2024-05-28 17:00"],
            [("05-27", "05-28T21:00"), ("05-29", "05-29T21:00")],
            id="holiday merged with the next day",
        ),
        pytest.param(
            "CME:ES",
            "1d",
            ["2024-05-26 17:00", "2024-05-27 17:00"],
            [("05-27", "05-27T17:00"), ("05-28", "05-28T21:00")],
            id="holiday with its own bar",
        ),
        pytest.param(
            "US:A", "2d", ["2024-06-07"], [("06-07", "06-10T20:00")], id="two sessions over a weekend"
        ),
        pytest.param(
            "X:A", "1mo", ["2024-02-29T16:00Z"], [("02-29", "03-31T16:00")], id="month in Hong Kong"
        ),
        pytest.param(
            "XSHG:A", "4h", ["2024-06-03T09:30+08:00"], [("06-03", "06-03T07:00")], id="trading time"
        ),
    ],
)
def test_a_bar_waits_for_the_latest_end_that_its_stamp_allows(
    lake, import_bars, instrument, timeframe, stamps, expected
):
    import_bars(stamps, instrument, timeframe=timeframe)
    assert list_times(lake) == expected


def test_stamps_after_the_close_are_counted_and_can_be_declared_closes(lake, import_bars):
    report = import_bars(["2024-06-02 20:00"], "US:C", timeframe="1d")
    assert "1 bars stamped after the close filed under the next session (see --stamp close)" in str(report)
    report = import_bars(["2024-06-03 20:00"], "US:A", timeframe="1d")
    assert "1 bars with an ambiguous time delayed to the end of the next session" in str(report)
    import_bars(["2024-06-03 20:00"], "US:B", timeframe="1d", stamp="close")
    assert list_times(lake, instruments="US:B") == [("06-03", "06-04T00:00")]


@pytest.mark.parametrize(
    ("friday_time", "later_stamps"), [("09:15", []), ("15:30", []), ("15:30", ["2023-11-13 15:30"])]
)
def test_a_special_sunday_session_keeps_its_date(lake, import_bars, friday_time, later_stamps):
    import_bars([f"2023-11-10 {friday_time}", "2023-11-12 18:15", *later_stamps], "NSE:A", timeframe="1d")
    assert list_times(lake)[:2] == [("11-09", "11-10T10:00"), ("11-11", "11-12T18:30")]


@pytest.mark.parametrize(
    ("venue", "timeframe", "date", "expected_end"),
    [
        ("NSE", "1d", "1996-01-03", "1996-01-04T00:00+05:30"),
        ("XJPX", "1d", "1990-01-04", "1990-01-05T00:00+09:00"),
        ("XJPX", "1w", "1988-01-04", "1988-01-11T00:00+09:00"),
        ("XJPX", "1d", "1997-01-07", "1997-01-07T15:00+09:00"),
    ],
)
def test_a_bar_before_the_calendars_first_year_ends_with_its_last_day(
    lake, import_bars, venue, timeframe, date, expected_end
):
    import_bars([date], f"{venue}:A", timeframe=timeframe)
    assert [bar.available_at for bar in read_events(lake, kinds="bar")] == [to_ns(expected_end)]


def test_history_across_the_calendars_first_year_has_no_gap(lake, import_bars):
    import_bars(["1996-12-27", "1996-12-30", "1996-12-31", "1997-01-01", "1997-01-02"], "NSE:A")
    ingest.aggregate(lake, "1w")
    assert [bar.close for bar in read_events(lake, kinds="bar", timeframes="1w")] == [100.5, 104.5]
    assert not read_events(lake, kinds="flag")


@pytest.mark.parametrize(
    ("instrument", "stamp", "expected"),
    [
        ("CME:ES", "2024-06-03T17:00-04:00", ("06-04", "06-04T21:00")),
        ("US:A", "2024-06-03T16:00-04:00", ("06-04", "06-04T20:00")),
        ("MOEX:SI", "2024-06-07T19:05+03:00", ("06-09", "06-10T16:05")),
    ],
)
def test_a_declared_open_after_the_close_belongs_to_the_next_session(
    lake, import_bars, instrument, stamp, expected
):
    import_bars([stamp], instrument, timeframe="1d", stamp="open")
    assert list_times(lake) == [expected]


@pytest.mark.parametrize("row_count", [3, 4])
def test_a_day_of_25_hours_is_available_at_its_end(lake, import_bars, row_count):
    stamps = ["2022-11-04T05:00Z", "2022-11-05T05:00Z", "2022-11-06T05:00Z", "2022-11-07T06:00Z"]
    import_bars(stamps[:row_count], "X:BTC")
    expected = ["11-05T05:00", "11-06T05:00", "11-07T06:00", "11-08T06:00"]
    assert [available_at for _, available_at in list_times(lake)] == expected[:row_count]


@pytest.mark.parametrize("stamp", ["open", "close"])
def test_a_date_ends_at_midnight_in_the_given_zone(lake, import_bars, stamp):
    import_bars(["2022-11-05", "2022-11-06"], "X:BTC", tz="America/Chicago", stamp=stamp)
    assert list_times(lake) == [("11-05", "11-06T05:00"), ("11-06", "11-07T06:00")]


def test_a_recorded_bar_that_could_have_run_longer_is_kept(lake):
    clock = ManualClock(to_ns("2024-06-03T12:30:01+08:00"))
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_bars([1], "2024-06-03T11:30+08:00", instrument="XHKG:A"))
        clock.now += 20 * SECOND
        recorder.seal()
    assert list_times(lake) == [("06-03", "06-03T04:30")]


def test_daily_and_weekly_option_bars_are_available_at_17_in_new_york(lake, import_bars):
    import_bars(["2024-01-04", "2024-01-05"], "OPRA:SPY240119C00400000")
    ingest.aggregate(lake, "1w")
    assert list_times(lake) == [("01-04", "01-04T22:00"), ("01-05", "01-05T22:00"), ("01-01", "01-05T22:00")]


@pytest.mark.parametrize("venue", ["XCME", "XCBT", "XNYM", "GLBX"])
def test_hours_of_a_futures_exchange_make_its_sessions(lake, import_bars, venue):
    opens = map(to_ns, ["2024-03-07T17:00-06:00", "2024-03-10T17:00-05:00", "2024-03-11T17:00-05:00"])
    report = import_bars(
        [to_text(start + hour * HOUR) for start in opens for hour in range(23)], f"{venue}:MNQ"
    )
    ingest.aggregate(lake, "1d")
    assert [bar.close for bar in read_events(lake, kinds="bar", timeframes="1d")] == [122.5, 145.5, 168.5]
    assert not report.notes


@pytest.mark.parametrize(("venue", "close"), [("XNSE", "10:00"), ("NSE", "10:00"), ("XSHE", "07:00")])
def test_an_exchange_code_gets_its_calendar(lake, import_bars, venue, close):
    with pytest.raises(InputError, match="--tz"):
        import_bars(["2024-06-03 09:30"], f"{venue}:A", timeframe="1m")
    import_bars(["2024-06-03"], f"{venue}:A", timeframe="1d")
    assert list_times(lake) == [("06-02", f"06-03T{close}")]


def test_a_stored_calendar_outlasts_the_default(lake, import_bars):
    assert not import_bars(["2024-06-03"], "XCME:A", timeframe="1d", calendar="24/7").notes
    import_bars(["2024-06-04"], "XCME:A", timeframe="1d")
    assert list_times(lake) == [("06-03", "06-04T00:00"), ("06-04", "06-05T00:00")]


def test_a_venue_without_a_calendar_is_announced_once(import_bars):
    assert "new venue XNSY: calendar 24/7 UTC" in str(import_bars(["2024-06-03"], "XNSY:A", timeframe="1d"))
    assert not import_bars(["2024-06-04"], "XNSY:A", timeframe="1d").notes


def test_no_constructed_week_overlaps_a_vendors_in_any_order_of_import(tmp_path):
    days, weeks = make_bars(range(1, 47), "2022-02-17", "1d"), make_bars(range(1, 5), "2022-02-24", "1w")
    steps = {
        "d": lambda lake: ingest.append(lake, "bar", days),
        "w": lambda lake: ingest.append(lake, "bar", weeks),
        "a": lambda lake: ingest.aggregate(lake, "1w"),
    }
    digests = set()
    for order in ("dwa", "daw", "wda"):
        for step in order:
            steps[step](tmp_path / order)
        starts = [bar.ts for bar in read_events(tmp_path / order, kinds="bar", timeframes="1w")]
        assert starts == [to_ns("2022-02-14"), *weeks["ts"], to_ns("2022-03-28")]
        assert all(later - earlier >= 7 * DAY for earlier, later in pairwise(starts))
        digests.add(compute_digest(tmp_path / order))
    assert len(digests) == 1

    undo(tmp_path / "daw", 2)
    for step in "da":
        steps[step](tmp_path / "da")
    assert compute_digest(tmp_path / "daw") == compute_digest(tmp_path / "da")


def test_no_constructed_hour_overlaps_a_vendors_hour_on_the_clock(lake):
    ingest.append(lake, "bar", make_bars(range(1, 14), "2024-06-03T13:30", "30m", "US:A"))
    ingest.aggregate(lake, "1h")
    ingest.append(lake, "bar", make_bars([1], "2024-06-03T15:00", "1h", "US:A"))
    starts = [to_text(bar.ts)[11:16] for bar in read_events(lake, kinds="bar", timeframes="1h")]
    assert starts == ["13:30", "15:00", "16:30", "17:30", "18:30", "19:30"]


@pytest.mark.parametrize(
    ("instrument", "timeframe", "first", "second"),
    [
        ("X:A", "1w", "2022-02-24", "2022-02-28"),
        ("X:A", "1d", "2022-02-24", "2022-02-24T16:00"),
        ("US:A", "1w", "2024-06-03", "2024-06-06"),
        ("US:A", "1h", "2024-06-03T13:30", "2024-06-03T14:00"),
    ],
)
def test_bars_that_overlap_stored_ones_are_refused(lake, instrument, timeframe, first, second):
    ingest.append(lake, "bar", make_bars([1, 2, 3], first, timeframe, instrument))
    expected = compute_digest(lake)
    with pytest.raises(InputError, match="overlaps the stored one"):
        ingest.append(lake, "bar", make_bars([4, 5, 6], second, timeframe, instrument))
    assert compute_digest(lake) == expected


@pytest.mark.parametrize(
    ("instrument", "timeframe", "stamps"),
    [
        ("X:A", "1d", ["2024-03-10T06:00Z", "2024-03-11T05:00Z"]),
        ("US:A", "1w", ["2024-05-28", "2024-06-03"]),
        ("US:A", "1mo", ["2024-01-02", "2024-02-01"]),
        ("US:A", "1h", ["2024-06-03T13:00Z", "2024-06-03T13:30Z"]),
    ],
)
def test_a_bar_that_is_cut_short_overlaps_nothing(import_bars, instrument, timeframe, stamps):
    assert [import_bars([stamp], instrument, timeframe=timeframe).added["bar"] for stamp in stamps] == [1, 1]


SPECIAL_WEEK = [f"2023-11-{day:02}" for day in (8, 9, 10, 12, 13, 15)]
"""Bombay traded on Sunday the 12th."""


def test_a_week_includes_a_session_that_the_calendar_lacks(lake, import_bars):
    import_bars(SPECIAL_WEEK, "XBOM:R")
    ingest.aggregate(lake, "1w")
    for as_of, expected in (("2023-11-12T18:29", (102.5, 30)), ("2023-11-12T18:30", (103.5, 40))):
        assert replay.Lake(lake).read("bar", as_of=as_of, timeframe="1w")["close", "volume"].rows() == [
            expected
        ]


@pytest.mark.parametrize("order_time", ["2023-11-10T12:00Z", "2023-11-12T15:00Z"])
def test_a_session_with_unknown_hours_fills_no_order(lake, import_bars, order_time):
    import_bars(SPECIAL_WEEK, "XBOM:R")
    fills = backtest(lake, make_orders((order_time, "XBOM:R", 1)), start="2023-11-08", end="2023-11-16").fills
    assert fills.select(pl.col("fill_time").dt.epoch("ns"), "price").rows() == [
        (to_ns("2023-11-13T03:45"), 104)
    ]


@pytest.mark.parametrize("name", ["A\nB", "A\x1b[2J", "A\x00", "A\x9bB", "A\u2028B"])
def test_names_with_control_characters_are_refused(lake, tmp_path, name):
    path = tmp_path / "bars.jsonl"
    make_bars([1], instrument=name).write_ndjson(path)
    membership = pl.DataFrame({"instrument": "X:A", "ts": "2024-01-01", "universe": name, "member": True})
    for write in (
        lambda: ingest.import_files(lake, path, venue="X"),
        lambda: ingest.append(lake, "bar", make_bars([1], instrument=f"X:{name}")),
        lambda: ingest.append(lake, "bar", make_bars([1]), instrument=f"X:{name}"),
        lambda: ingest.append(lake, "bar", make_bars([1]), venue=name),
        lambda: ingest.append(lake, "bar", make_bars([1]), source=name),
        lambda: ingest.append(lake, "bar", make_bars([1], source=name)),
        lambda: ingest.append(lake, "universe", membership),
    ):
        with pytest.raises(InputError, match="control character"):
            write()
    with ingest.Recorder(lake) as recorder:
        recorder.record("bar", pl.concat([make_bars([1], instrument=f"X:{name}"), make_bars([2])]))
        recorder.record("bar", make_bars([3], instrument="X:B"), source=name)
    assert [bar.close for bar in read_events(lake, kinds="bar")] == [2]


def test_a_line_break_in_a_quoted_symbol_is_refused(lake, tmp_path):
    path = tmp_path / "bars.csv"
    path.write_text('symbol,date,open,high,low,close\n"A\nB",2024-01-02,1,1,1,1\nA,2024-01-03,1,1,1,1\n')
    with pytest.raises(InputError, match=r"line 2, column symbol: 'A\\nB' holds a control character"):
        ingest.import_files(lake, path, venue="US", timeframe="1d")
