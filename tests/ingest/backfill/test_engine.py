import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ingest
from ingest import Options
from ingest.backfill import BackfillConfig, Fetched, Series, Span, TransientError, backfill
from ingest.backfill.fetcher import RateLimiter
from ingest.backfill.http import parse_retry_after
from ingest.backfill.series import split_by_session_day
from ingest.delivery import Delivery
from ingest.transaction.coverage import subtract_spans
from ingest.undo import undo
from replay.errors import InputError
from replay.lake.storage import Storage
from replay.times import DAY, HOUR, MINUTE, to_ns
from tests.support.helpers import make_bars, read_events
from tests.support.hourly_recording import record_bars

HISTORY = make_bars([float(hour) for hour in range(1, 73)])


@dataclass(frozen=True, kw_only=True)
class HourlySeries(Series):
    on_request: Callable

    def pieces(self, span, calendar):
        return split_by_session_day(span, calendar)

    def fetch(self, span, fetcher):
        fetcher.call(lambda: self.on_request(span))
        return Fetched(lambda: [Delivery("bar", HISTORY)])


def run_backfill(lake, on_request=lambda span: None, end="2024-01-04", options=None, **config):
    series = HourlySeries(
        source="test", kind="bar", venue="SIM", symbol="A", timeframe="1h", on_request=on_request
    )
    return backfill(lake, [series], "2024-01-01", end, BackfillConfig(**({"overlap": "0"} | config)), options)


spans = st.lists(st.builds(Span, st.integers(0, 20), st.integers(0, 20)), max_size=6)


@given(spans, spans)
def test_span_subtraction_matches_set_difference(left, right):
    def collect_points(spans):
        return {point for span in spans for point in range(*span)}

    assert collect_points(subtract_spans(left, right)) == collect_points(left) - collect_points(right)


def test_spans_are_fetched_concurrently_without_the_write_lock(lake):
    barrier, lock_results = threading.Barrier(3, timeout=30), []

    def on_request(span):
        if barrier.wait() == 0:
            with Storage(lake).acquire_write_lock(wait=False) as is_acquired:
                lock_results.append(is_acquired)
        barrier.wait()

    assert run_backfill(lake, on_request, workers=3).added == {"bar": 72}
    assert lock_results == [True]


def test_a_bar_that_closes_between_the_request_and_the_commit_is_left_to_the_next_run(lake):
    now = to_ns("2024-01-01T02:59")

    def advance_clock(span):
        nonlocal now
        now += 5 * MINUTE

    assert (
        run_backfill(lake, advance_clock, options=Options(clock=lambda: now)).counts[
            "unfinished bars dropped"
        ]
        == 1
    )
    assert len(read_events(lake)) == 2
    run_backfill(lake)
    assert [(bar.close, bar.revision) for bar in read_events(lake, kinds="bar")] == [
        (n, 0) for n in range(1, 73)
    ]


def test_retry_after_pauses_the_shared_rate_limiter(lake, monkeypatch):
    pauses, errors = [], iter([TransientError("slow down", 7.0)])
    monkeypatch.setattr(RateLimiter, "pause_requests", lambda self, seconds: pauses.append(seconds))

    def raise_once(span):
        if error := next(errors, None):
            raise error

    assert (run_backfill(lake, raise_once).failures, pauses) == ([], [7.0])


def test_requests_are_spaced_and_paused(monkeypatch):
    now, rate_limiter, request_times = 100.0, RateLimiter(per_second=4), []

    def advance_time(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(rate_limiter.stop_event, "wait", advance_time)
    for pause in (0, 0, 3, 0):
        rate_limiter.pause_requests(pause)
        rate_limiter.acquire()
        request_times.append(now)
    assert request_times == [100, 100.25, 103.25, 103.5]


def test_series_is_aborted_only_after_adjacent_failures(lake):
    def list_requested_days(is_bad):
        requested = []

        def on_request(span):
            requested.append(day := (span.start - to_ns("2024-01-01")) // DAY)
            if is_bad(day):
                raise TransientError("down")

        run_backfill(lake, on_request, "2024-02-10", retries=0, workers=1)
        return requested

    assert list_requested_days(lambda day: True) == [0, 1, 2, 3, 4]
    assert list_requested_days(lambda day: day % 6 == 0) == list(range(40))
    assert list_requested_days(lambda day: True) == list(range(0, 40, 6))


def test_a_pause_of_hours_ends_the_run(lake):
    requested = []

    def raise_ban(span):
        requested.append(span)
        raise TransientError("banned", 86_400)

    assert "a pause of 86,400 s" in run_backfill(lake, raise_ban, workers=1).failures[0]
    assert len(requested) == 1


@pytest.mark.parametrize(
    ("header", "seconds"), [("2", 2), ("-1", 0), ("nan", None), ("soon", None), (None, None)]
)
def test_retry_after_header_is_parsed_as_seconds(header, seconds):
    assert parse_retry_after(header) == seconds


def test_undoing_rows_that_a_backfill_relied_on_makes_it_fetch_them(lake):
    ingest.append(lake, "bar", HISTORY[24:48])
    run_backfill(lake)
    undo(lake, 0)
    assert run_backfill(lake).added["bar"] == 24
    assert len(read_events(lake, kinds="bar")) == 72


def test_rows_that_were_held_back_are_fetched_again_by_a_run_that_backdates(lake):
    record_bars(lake, HISTORY[[0, 2]])
    later = {"clock": lambda: to_ns("2024-01-01") + 4 * HOUR}
    run_backfill(lake, end="2024-01-01T03:00", options=Options(**later))
    assert len(read_events(lake, kinds="bar")) == 2
    run_backfill(lake, end="2024-01-01T03:00", options=Options(backdate=True, **later))
    assert len(read_events(lake, kinds="bar")) == 3


def test_raw_bars_do_not_join_a_preadjusted_series(cli, lake, tmp_path):
    HISTORY[:2].write_parquet(tmp_path / "a.parquet")
    assert cli("ingest", "files", tmp_path / "a.parquet", "--preadjusted", "--lake", lake).status == 0
    assert "preadjusted" in run_backfill(lake).failures[0]
    assert len(read_events(lake, kinds="bar")) == 2


def test_empty_range_raises_input_error(lake):
    with pytest.raises(InputError, match="is not before --to"):
        run_backfill(lake, end="2024-01-01")
