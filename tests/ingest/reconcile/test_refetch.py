"""A value that returns after a correction."""

from dataclasses import dataclass

import polars as pl
import pytest

import ingest
import replay
from ingest import Options
from ingest.backfill import Fetched, Series, backfill
from ingest.delivery import Delivery
from replay.times import HOUR, to_ns
from tests.support.binance_archive import BinanceArchive, make_kline_rows
from tests.support.helpers import make_bars, read_events
from tests.support.hourly_recording import record_bars


@dataclass(frozen=True, kw_only=True, eq=False)
class FixedReply(Series):
    frame: pl.DataFrame

    def fetch(self, span, fetcher):
        return Fetched(lambda: [Delivery(self.kind, self.frame, source=self.source)])


def fetch_frame(lake, kind, frame, source="vendor"):
    timeframe = "1h" if kind == "bar" else ""
    series = FixedReply(
        source=source, kind=kind, venue="SIM", symbol="A", timeframe=timeframe, is_snapshot=True, frame=frame
    )
    result = backfill(lake, [series], "2024-01-01", "2024-01-02", options=Options())
    assert not result.failures
    return result


def list_closes(lake):
    return [bar.close for bar in read_events(lake, kinds="bar")]


def test_vendor_that_returns_to_its_first_value_corrects_the_bar_again(cli, lake):
    with BinanceArchive().run_in_thread() as archive:
        for bump in (0, -90, 0, 0):
            archive.publish_file("2024-01-01", make_kline_rows("2024-01-01", 1, bump))
            arguments = ["--symbol=BTCUSDT", "--timeframe=1h", "--from=2024-01-01", "--to=2024-01-02"]
            assert cli("ingest", "binance", *arguments, "--endpoint", archive.url, "--lake", lake).status == 0
    first, second, third = read_events(lake, kinds="bar")
    assert (second.close, third.close) == (pytest.approx(first.close - 90), first.close)
    assert first.available_at < second.available_at < third.available_at
    assert replay.Lake(lake).read("bar", as_of="now")["close"].to_list() == [first.close]


def test_two_sources_that_disagree_do_not_alternate(lake):
    for source, close in [("a", 100), ("b", 10)] * 2 + [("a", 100)]:
        fetch_frame(lake, "bar", make_bars([close]), source)
    assert list_closes(lake) == [100, 10]


def test_announced_amount_that_returns_is_a_new_correction(lake):
    dividend = {"instrument": ["SIM:A"], "action": "dividend", "ts": "2024-03-01", "announced": "2024-01-02"}
    for amount in (1.0, 2.0, 1.0, 1.0, 2.0, 2.0):
        fetch_frame(lake, "corporate_action", pl.DataFrame(dividend | {"amount": amount}))
    assert [action.amount for action in read_events(lake)] == [1, 2, 1, 2]


@pytest.mark.parametrize("first_time", [None, "2024-01-01T01:30Z"])
def test_fetching_a_history_of_revisions_again_stores_nothing(lake, first_time):
    history = pl.concat([make_bars([100]), make_bars([10])]).with_columns(
        available_at=pl.Series([first_time, "2024-01-05T12:00Z"])
    )
    fetch_frame(lake, "bar", history)
    assert fetch_frame(lake, "bar", history).versions == []
    assert list_closes(lake) == [100, 10]


def test_fresh_fetch_corrects_a_recorded_revision_back(lake):
    record_bars(lake, make_bars([100], source="vendor"))
    record_bars(lake, make_bars([10], source="vendor"), late_ns=HOUR)
    for _ in range(2):
        fetch_frame(lake, "bar", make_bars([100]))
    assert list_closes(lake) == [100, 10, 100]


def test_file_with_a_superseded_value_is_reported_and_known_at_stores_it(cli, lake, tmp_path):
    path = tmp_path / "bars.csv"
    make_bars([100]).write_csv(path)
    ingest.append(lake, "bar", make_bars([100]))
    ingest.append(lake, "bar", make_bars([10]), clock=lambda: to_ns("2024-02-01"))
    report = cli("ingest", "files", path, "--lake", lake).err
    assert "1 rows equal a superseded revision (--known-at" in report
    assert list_closes(lake) == [100, 10]
    assert "superseded" not in str(ingest.append(lake, "bar", make_bars([10])))

    assert cli("ingest", "files", path, "--lake", lake, "--known-at", "2024-03-01").status == 0
    assert list_closes(lake) == [100, 10, 100]
