"""No market fact is available before its span has ended, and a date means the end of its day."""

import pandas as pd
import polars as pl
import pytest

import ingest
import replay
from ingest.commit.lake_writer import open_writer
from ingest.undo import undo
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import TRADE, PartitionKey
from replay.times import DAY, HOUR, MINUTE, SECOND, to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events

NOON = to_ns("2024-01-02T12:00")
VALUES = {"trade": {"price": 1.0, "size": 1.0}, "funding": {"rate": 0.01}}
STAMP_COLUMNS = ["received", "announced", "available_at"]


def build_row(kind, **columns):
    return pl.DataFrame({"instrument": ["X:A"], "ts": NOON} | VALUES[kind] | columns)


def build_filings(announced):
    periods = ["2023-12-31", "2024-03-31"]
    figures = {"instrument": "US:A", "metric": "Revenue", "unit": "USD", "value": 1.0}
    return pd.DataFrame(figures | {"ts": periods, "announced": announced})


def list_times(lake, **filters):
    return [to_text(event.available_at) for event in read_events(lake, **filters)]


@pytest.mark.parametrize("column", STAMP_COLUMNS)
@pytest.mark.parametrize("kind", VALUES)
def test_time_more_than_five_seconds_before_ts_is_refused(lake, kind, column):
    with pytest.raises(InputError, match=f"row 1, column {column}: .* is more than 5 s before"):
        ingest.append(lake, kind, build_row(kind, **{column: NOON - 5 * SECOND - 1}))
    assert not list(lake.rglob("*.parquet"))


@pytest.mark.parametrize("column", STAMP_COLUMNS)
@pytest.mark.parametrize("kind", VALUES)
def test_clock_skew_is_clamped_to_ts_and_counted(lake, kind, column):
    report = ingest.append(lake, kind, build_row(kind, **{column: NOON - 5 * SECOND}))
    assert "1 rows dated before their ts or close" in str(report)
    delay_ns = 5 * MINUTE if (kind, column) == ("funding", "received") else 0
    assert [event.available_at for event in read_events(lake)] == [NOON + delay_ns]


def test_file_with_a_trade_received_hours_early_is_refused_by_line(cli, lake, tmp_path):
    path = tmp_path / "trades.csv"
    path.write_text("ts,received,price,size\n2024-01-02T12:00:00Z,2024-01-02T07:00:00Z,10,1\n")
    result = cli("ingest", "files", path, "--instrument", "X:A", "--lake", lake)
    assert result.status != 0
    assert "line 2, column received" in result.err


@pytest.mark.parametrize("kind", VALUES)
def test_known_at_cannot_precede_a_market_fact(lake, kind):
    ingest.append(lake, kind, build_row(kind), known_at="2024-01-01")
    assert read_events(lake)[0].available_at >= NOON


def test_trade_ahead_of_the_clock_is_never_stamped_before_its_ts(lake):
    with pytest.raises(InputError, match=r"column ts: .* is in the future"):
        ingest.append(lake, "trade", build_row("trade"), clock=lambda: NOON - MINUTE)
    ingest.append(lake, "trade", build_row("trade"), clock=lambda: NOON - SECOND)
    assert [trade.available_at for trade in read_events(lake)] == [NOON]


def test_funding_before_its_settlement_is_dropped_and_counted(lake):
    report = ingest.append(lake, "funding", build_row("funding"), clock=lambda: NOON - MINUTE)
    assert "1 unsettled funding rates dropped" in str(report)
    ingest.append(lake, "funding", build_row("funding", rate=0.02))
    assert [(event.rate, event.revision) for event in read_events(lake)] == [(0.02, 0)]


@pytest.mark.parametrize("column", STAMP_COLUMNS)
def test_bar_is_available_at_the_later_of_its_close_and_a_given_time(lake, column):
    ingest.append(lake, "bar", make_bars([1, 2], **{column: "2024-01-01T01:30Z"}))
    assert list_times(lake) == ["2024-01-01T01:30:00Z", "2024-01-01T02:00:00Z"]


def test_polygon_daily_bar_is_unfinished_until_after_hours_end(lake):
    bar = make_bars([1], "2024-01-02T05:00", "1d", "US:A", source="polygon", available_at="2024-01-02T21:00Z")
    assert not ingest.append(lake, "bar", bar, clock=lambda: to_ns("2024-01-02T22:00")).added
    ingest.append(lake, "bar", bar)
    assert list_times(lake) == ["2024-01-03T01:00:00Z"]


DATES = pd.to_datetime(["2024-02-01", "2024-05-02"])


@pytest.mark.parametrize("tz", [None, "America/New_York", "UTC"])
@pytest.mark.parametrize(
    "announced",
    [
        DATES,
        DATES.tz_localize("UTC"),
        DATES.tz_localize("Pacific/Auckland"),
        DATES.tz_localize("America/New_York"),
        DATES.tz_localize("America/New_York").tz_convert("UTC"),
        DATES.as_unit("ns").astype("int64"),
        ["2024-02-01 00:00:00", "2024-05-02"],
        ["2024-02-01T00:00:00-05:00", "2024-05-02T00:00:00-04:00"],
    ],
)
def test_announced_midnights_are_read_as_dates(lake, announced, tz):
    report = ingest.append(lake, "fundamental", build_filings(announced), tz=tz)
    assert "announced at midnight read as dates" in str(report)
    assert list_times(lake) == ["2024-02-02T05:00:00Z", "2024-05-03T04:00:00Z"]
    assert replay.Lake(lake).read("fundamental", as_of="2024-02-01T09:00-05:00").is_empty()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_announced_midnights_in_a_file_are_read_as_dates(cli, lake, tmp_path, suffix):
    path = tmp_path / f"filings.{suffix}"
    getattr(build_filings(DATES.tz_localize("UTC")), f"to_{suffix}")(path, index=False)
    result = cli("ingest", "files", path, "--kind", "fundamental", "--lake", lake)
    assert list_times(lake) == ["2024-02-02T05:00:00Z", "2024-05-03T04:00:00Z"]
    assert "announced at midnight read as dates" in result.err


def test_midnight_announcement_on_the_ex_date_is_available_at_its_start(lake):
    split = {"instrument": "US:A", "action": "split", "ratio": 2.0, "ex_date": "2024-02-01"}
    ingest.append(lake, "corporate_action", pd.DataFrame(split | {"announced": DATES[:1]}))
    assert list_times(lake) == ["2024-02-01T05:00:00Z"]


def test_one_midnight_among_other_times_stays_exact(lake):
    times = ["2024-02-01T00:00:00Z", "2024-05-02T20:05:00Z"]
    report = ingest.append(lake, "fundamental", build_filings(pd.to_datetime(times)))
    assert (list_times(lake), "midnight" in str(report)) == (times, False)


def test_available_at_midnights_stay_exact(lake):
    filings = build_filings(DATES.tz_localize("UTC")).rename(columns={"announced": "available_at"})
    ingest.append(lake, "fundamental", filings)
    assert list_times(lake) == ["2024-02-01T00:00:00Z", "2024-05-02T00:00:00Z"]


@pytest.fixture
def early_lake(lake):
    """A lake with a trade stamped five hours before its `ts`, as release 0.2.0 could store it."""
    ingest.append(lake, "trade", build_row("trade", trade_id="0", ts=NOON - DAY))
    trade = build_row("trade", trade_id="1", available_at=NOON - 5 * HOUR, source="user", retracted=False)
    with open_writer(lake) as writer:
        rows = Rows.from_frame(trade).with_constants(revision=0)
        writer.commit("append trade", lambda transaction: transaction.add_rows(PartitionKey(TRADE), rows))
    return lake


@pytest.mark.parametrize("columns", [{"trade_id": "2"}, {"price": 2.0}, {"side": "buy"}])
def test_stored_early_row_keeps_its_digest_through_an_import_and_its_undo(early_lake, columns):
    before = compute_digest(early_lake)
    version = ingest.append(early_lake, "trade", build_row("trade", **{"trade_id": "1"} | columns)).version
    undo(early_lake, version)
    assert compute_digest(early_lake) == before


def test_replace_repairs_an_early_row_and_undo_does_not_restore_the_leak(early_lake):
    version = ingest.append(
        early_lake, "trade", build_row("trade", trade_id="1", price=2.0), replace=True
    ).version
    assert [(trade.price, trade.available_at) for trade in read_events(early_lake)[1:]] == [(2, NOON)]
    assert "1 rows dated before their ts or close" in str(undo(early_lake, version))
    assert [(trade.price, trade.available_at) for trade in read_events(early_lake)[1:]] == [(1, NOON)]
