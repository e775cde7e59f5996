import polars as pl
import pytest

import ingest
import replay
from replay.times import HOUR, MINUTE, to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events


def test_a_bar_is_available_at_its_close_and_so_after_a_trade_inside_it(lake):
    ingest.append(lake, "bar", make_bars([1], "2024-01-01T10:00", "1m"))
    ingest.append(
        lake,
        "trade",
        pl.DataFrame({"instrument": ["SIM:A"], "ts": "2024-01-01T10:00:30Z", "price": 1, "size": 1}),
    )
    assert [(event.kind, to_text(event.available_at)) for event in read_events(lake)] == [
        ("trade", "2024-01-01T10:00:30Z"),
        ("bar", "2024-01-01T10:01:00Z"),
    ]
    assert replay.Lake(lake).read("bar", as_of="2024-01-01T10:00:59.999999999Z").is_empty()


@pytest.mark.parametrize("given", [{"available_at": "2024-01-01T10:00:59.999Z"}, {}])
def test_nothing_releases_a_bar_before_its_close(lake, given):
    ingest.append(
        lake, "bar", make_bars([1], "2024-01-01T10:00", "1m", **given), known_at="2024-01-01T10:00:10"
    )
    assert read_events(lake)[0].available_at == to_ns("2024-01-01T10:01")


def test_ties_do_not_depend_on_the_order_of_ingesting_or_naming(tmp_path):
    frames = {name: make_bars([1, None, 3], instrument=name) for name in ("X:A", "Y:B")}
    for lake, names in (("ab", ["X:A", "Y:B"]), ("ba", ["Y:B", "X:A"]), ("b", ["Y:B"])):
        for name in names:
            ingest.append(tmp_path / lake, "bar", frames[name])
    assert compute_digest(tmp_path / "ab", instruments=["X:A", "Y:B"]) == compute_digest(
        tmp_path / "ba", instruments=["Y:B", "X:A"]
    )
    assert read_events(tmp_path / "ab", instruments="Y:B") == read_events(tmp_path / "b")


def test_bars_that_close_together_come_shortest_first(lake):
    starts = {"4h": "2024-01-01T00:00", "5m": "2024-01-01T03:55", "60min": "2024-01-01T03:00"}
    ingest.append(
        lake, "bar", pl.concat(make_bars([1], start, timeframe) for timeframe, start in starts.items())
    )
    assert [bar.timeframe for bar in read_events(lake)] == ["5m", "1h", "4h"]


def test_an_unfinished_bar_is_dropped_and_later_stored_as_revision_zero(lake):
    report = ingest.append(
        lake,
        "bar",
        make_bars([1, 2, 3], "2024-01-01T12:00", "1m"),
        clock=lambda: to_ns("2024-01-01T12:02:20"),
    )
    assert report.counts["unfinished bars dropped"] == 1
    assert [bar.close for bar in read_events(lake)] == [1, 2]
    ingest.append(
        lake,
        "bar",
        make_bars([1, 2, 4], "2024-01-01T12:00", "1m"),
        clock=lambda: to_ns("2024-01-01T12:03:00"),
    )
    assert [(bar.close, bar.revision) for bar in read_events(lake)] == [(1, 0), (2, 0), (4, 0)]


def test_funding_is_published_five_minutes_after_each_settlement(lake):
    times = [f"2024-01-01T{time}Z" for time in ("00:00", "08:00", "09:00", "10:00:00.020")]
    ingest.append(
        lake, "funding", pl.DataFrame({"instrument": "X:A", "ts": times, "rate": 0.01, "interval": 8})
    )
    again = pl.DataFrame({"instrument": ["X:A"], "ts": "2024-01-01T10:00:00Z", "rate": 0.01})
    assert ingest.append(lake, "funding", again, source="other").version is None
    start = to_ns("2024-01-01")
    assert [
        (event.ts - start, event.available_at - event.ts, event.interval) for event in read_events(lake)
    ] == [(hour * HOUR, 5 * MINUTE, "8h") for hour in (0, 8, 9, 10)]


def test_a_correction_leaves_the_past_as_it_was(lake):
    ingest.append(lake, "bar", make_bars([100]))
    ingest.append(lake, "bar", make_bars([101]), clock=lambda: to_ns("2024-01-05T12:00"))
    ingest.append(lake, "bar", make_bars([100]))
    reader = replay.Lake(lake)
    assert reader.read("bar", as_of="2024-01-04")["close"].to_list() == [100]
    assert reader.read("bar", as_of="now")["close"].to_list() == [101]
    assert [bar.close for bar in read_events(lake, revisions=False)] == [100]


def test_a_fridays_bad_print_waits_for_mondays_bar(lake):
    days = [
        day
        for day in pl.date_range(pl.date(2024, 3, 1), pl.date(2024, 4, 22), eager=True)
        if day.weekday() < 5 and str(day) != "2024-03-29"
    ]
    closes = [100 + at % 2 for at in range(len(days) - 2)] + [150, 100]
    frame = make_bars(
        closes, timeframe="1d", instrument="US:A", volume=[100.0] * (len(days) - 2) + [1.0, 100.0]
    )
    ingest.append(lake, "bar", frame.with_columns(ts=pl.Series(days)))
    assert [
        (flag.check, to_text(flag.ts), to_text(flag.available_at)) for flag in read_events(lake, kinds="flag")
    ] == [
        ("outlier", "2024-04-19T04:00:00Z", "2024-04-19T20:00:00Z"),
        ("bad_print", "2024-04-19T04:00:00Z", "2024-04-22T20:00:00Z"),
    ]


@pytest.mark.parametrize(
    ("announced", "available"),
    [
        ("2024-05-01T16:30:00-04:00", "2024-05-01T20:30:00Z"),
        ("2024-05-01", "2024-05-02T04:00:00Z"),
        ("2024-06-10", "2024-06-10T04:00:00Z"),
        (None, "2024-06-10T04:00:00Z"),
    ],
)
def test_a_corporate_action_is_available_at_its_announcement(lake, announced, available):
    action = {
        "instrument": ["US:A"],
        "action": "split",
        "ex_date": "2024-06-10",
        "ratio": 10,
        "announced": announced,
    }
    ingest.append(lake, "corporate_action", pl.DataFrame(action))
    (split,) = read_events(lake)
    assert (to_text(split.ts), to_text(split.available_at)) == ("2024-06-10T04:00:00Z", available)


def test_a_fact_whose_time_is_still_ahead_is_stamped_now(lake):
    action = pl.DataFrame({"instrument": ["US:A"], "action": "split", "ex_date": "2024-06-10", "ratio": 10})
    ingest.append(lake, "corporate_action", action, clock=lambda: to_ns("2024-06-01"))
    assert ingest.append(lake, "corporate_action", action).version is None
    assert [split.available_at for split in read_events(lake)] == [to_ns("2024-06-01")]


def test_the_lake_remembers_a_sources_lag_and_constructed_bars_wait_for_it(lake):
    ingest.append(lake, "bar", make_bars([1]), source="slow", lag="15m")
    ingest.append(lake, "bar", make_bars([1, 2]), source="slow")
    ingest.aggregate(lake, "2h")
    assert [(bar.timeframe, to_text(bar.available_at)[11:16]) for bar in read_events(lake)] == [
        ("1h", "01:15"),
        ("1h", "02:15"),
        ("2h", "02:15"),
    ]


def test_numeric_trade_ids_sort_as_numbers(lake):
    trades = {
        "instrument": "X:A",
        "ts": "2024-01-01T00:00:00Z",
        "trade_id": ["10", "b", "9", "100"],
        "price": 1,
        "size": 1,
    }
    ingest.append(lake, "trade", pl.DataFrame(trades))
    assert [trade.trade_id for trade in read_events(lake)] == ["9", "10", "100", "b"]


def test_the_digest_depends_on_content_and_position(tmp_path):
    variants = [
        make_bars([1, 2]),
        make_bars([2, 1]),
        make_bars([1, 2], volume=None),
        make_bars([1, 2], volume=0.0),
        make_bars([1, 2], instrument="SIM:B"),
    ]
    for at, frame in enumerate(variants):
        ingest.append(tmp_path / str(at), "bar", frame)
    assert len({compute_digest(tmp_path / str(at)) for at in range(len(variants))}) == len(variants)
