import random

import polars as pl
import pytest

import ingest
import replay
from ingest.commit.imports import store_batches
from ingest.delivery import Delivery
from ingest.transaction import spool
from replay.errors import InputError
from replay.times import DAY, HOUR, to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events
from tests.support.hourly_recording import record_bars


def generate_prices(count, seed=0):
    return [round(100 + value / 1000, 3) for value in random.Random(seed).sample(range(5000), count)]


def shift_times(frame, hours):
    return frame.with_columns(pl.col("ts") + int(hours * HOUR))


def read_closes(lake, **filters):
    return replay.Lake(lake).read("bar", as_of="now", **filters)["close"].to_list()


@pytest.mark.parametrize(
    ("zone", "count"),
    [("America/New_York", 14), ("America/New_York", 58), ("Asia/Tokyo", 100), ("Asia/Kolkata", 30)],
)
def test_replace_fixes_a_file_imported_in_the_wrong_zone(cli, lake, tmp_path, zone, count):
    lines = [
        f"{to_text(to_ns('2024-03-08') + hour * HOUR)[:16]},{price},{price},{price},{price},5"
        for hour, price in enumerate(generate_prices(count))
        if hour != 50
    ]
    (path := tmp_path / "btc.csv").write_text("\n".join(["time,open,high,low,close,volume", *lines]))

    def import_rows(lake, *extra_arguments):
        return cli(
            "ingest",
            "files",
            path,
            "--instrument",
            "X:BTC",
            "--timeframe",
            "1h",
            "--lake",
            lake,
            *extra_arguments,
        )

    for location, tz in ((lake, zone), (tmp_path / "right", "UTC")):
        assert import_rows(location, "--tz", tz).status == 0
        ingest.aggregate(location, "4h")
    wrong = compute_digest(lake)
    rejected = import_rows(lake, "--tz", "UTC")
    assert (rejected.status, compute_digest(lake)) == (1, wrong)
    assert "btc.csv " in rejected.err
    assert "--replace" in rejected.err

    assert import_rows(lake, "--tz", "UTC", "--replace").status == 0
    assert read_events(lake) == read_events(tmp_path / "right")
    assert replay.Lake(lake, 1).stream("1971-01-01", "2200-01-01").digest() == wrong


@pytest.mark.parametrize("hours", [-5, 5])
def test_replace_keeps_correct_bars_at_the_times_of_shifted_ones(lake, tmp_path, hours):
    complete = make_bars(generate_prices(216))
    ingest.append(lake, "bar", pl.concat([complete[:72], complete[144:]]))
    ingest.append(lake, "bar", shift_times(complete[72:144], hours))
    ingest.append(lake, "bar", complete[72:144], replace=True)
    ingest.append(tmp_path / "right", "bar", complete)
    assert read_events(lake) == read_events(tmp_path / "right")


def test_session_bars_that_barely_overlap_shifted_copies_raise_input_error(lake):
    values = generate_prices(3 * 390)
    days = [
        make_bars(values[day * 390 :][:390], f"2024-01-0{day + 2}T14:30", "1m", "US:A") for day in range(3)
    ]
    ingest.append(lake, "bar", shift_times(right := pl.concat(days), -5))
    with pytest.raises(InputError, match="270 of the 270"):
        ingest.append(lake, "bar", right)
    ingest.append(lake, "bar", right, replace=True)
    assert [(bar.ts, bar.close) for bar in read_events(lake, kinds="bar")] == right.select(
        "ts", "close"
    ).rows()


def test_chunked_replace_removes_shifted_trades(lake, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFERED_ROWS", 200)
    monkeypatch.setattr(spool, "_SAMPLE_INTERVAL_ROWS", 50)
    monkeypatch.setattr("ingest.commit.imports.MAX_BUFFERED_ROWS", 200)
    monkeypatch.setattr("ingest.transaction.transaction.CHUNK_ROWS", 200)
    monkeypatch.setattr("ingest.transaction.transaction._SAMPLES_PER_CHUNK", 50)
    right = make_bars(generate_prices(600), timeframe="1m").select(
        "instrument", "ts", price="close", size="volume"
    )
    ingest.append(lake, "trade", shift_times(right, 5.5))
    ingest.append(lake, "trade", right, replace=True)
    assert [(trade.ts, trade.price) for trade in read_events(lake)] == right.select("ts", "price").rows()


def test_replace_changes_only_its_own_span_and_series(lake):
    flat = [7.0] * 72
    ingest.append(
        lake,
        "bar",
        pl.concat([make_bars(flat), make_bars(flat, instrument="SIM:B"), make_bars([7.0], timeframe="1d")]),
    )
    report = ingest.append(lake, "bar", make_bars([8.0, None, 7.0], "2024-01-02"), replace=True)
    assert "3 stored rows replaced" in str(report)
    assert read_closes(lake, instruments="SIM:A", timeframe="1h") == [*flat[:24], 8.0, *flat[26:]]
    assert (read_closes(lake, instruments="SIM:B"), read_closes(lake, timeframe="1d")) == (flat, [7.0])
    assert {bar.revision for bar in read_events(lake, kinds="bar")} == {0}


def test_replace_keeps_rows_between_two_files(cli, lake, tmp_path):
    ingest.append(lake, "bar", make_bars([1.0] * 6))
    for name, start in (("a", "2024-01-01T00:00"), ("b", "2024-01-01T04:00")):
        make_bars([2.0, 2.0], start).write_parquet(tmp_path / f"{name}.parquet")
    cli("ingest", "files", tmp_path / "a.parquet", tmp_path / "b.parquet", "--replace", "--lake", lake)
    assert read_closes(lake) == [2, 2, 1, 1, 2, 2]


def test_replacing_splits_keeps_dividends(lake):
    def build_actions(action, dates, **values):
        return pl.DataFrame({"instrument": "US:A", "ts": dates, "action": action, **values})

    ingest.append(lake, "corporate_action", build_actions("dividend", ["2024-03-01"], amount=1.0))
    ingest.append(
        lake, "corporate_action", build_actions("split", ["2024-01-02", "2024-04-01"], ratio=[2.0, 3.0])
    )
    ingest.append(
        lake,
        "corporate_action",
        build_actions("split", ["2024-01-02", "2024-06-03"], ratio=4.0),
        replace=True,
    )
    assert [(event.ratio, event.amount) for event in read_events(lake)] == [(4, None), (None, 1), (4, None)]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (slice(40, 50), {}),
        (slice(0, 100, 4), {}),
        (slice(0, 100), {"known_at": "2024-02-01"}),
    ],
)
def test_few_scattered_or_dated_corrections_are_accepted(lake, rows, options):
    stored = make_bars(list(range(100, 200)))
    ingest.append(lake, "bar", stored)
    corrected = stored[rows].with_columns(pl.col("open", "high", "low", "close") + 1)
    assert ingest.append(lake, "bar", corrected, **options).added["bar"] == len(corrected)


def test_file_with_a_minority_of_corrections_is_accepted(lake):
    ingest.append(lake, "bar", make_bars([1.0] * 100))
    assert ingest.append(lake, "bar", make_bars([2.0] * 40 + [1.0] * 60)).added["bar"] == 40


def test_revising_most_of_one_series_or_one_day_raises_input_error(lake):
    def build_market(**wrong):
        return pl.concat(
            make_bars([wrong.get(f"S{index}", 1.0)] * 20, instrument=f"SIM:S{index}") for index in range(30)
        )

    ingest.append(lake, "bar", build_market())
    with pytest.raises(InputError, match=r"20 of the 20 .* of SIM:S7"):
        ingest.append(lake, "bar", build_market(S7=2.0))
    with pytest.raises(InputError, match="of 30 instruments"):
        ingest.append(lake, "bar", build_market().filter(ts=to_ns("2024-01-01")).with_columns(volume=3.0))


def test_recorded_events_are_never_replaced(lake):
    history = make_bars(generate_prices(24))
    ingest.append(lake, "bar", history[:20], clock=lambda: to_ns("2024-01-01T20:00"))
    record_bars(lake, history[20:])
    recorded = read_events(lake, as_recorded=True, kinds="bar")
    later = {"clock": lambda: to_ns("2024-01-01") + 2 * DAY}
    report = ingest.append(lake, "bar", history.with_columns(volume=99.0), replace=True, **later)
    assert "4 rows skipped, as their facts were recorded live" in str(report)
    assert read_events(lake, as_recorded=True, kinds="bar") == recorded
    assert [bar.volume for bar in read_events(lake, kinds="bar")] == [99] * 20 + [10] * 4


@pytest.mark.parametrize("zones", [("UTC", "Asia/Tokyo"), ("UTC", "America/New_York"), ("Asia/Tokyo", "UTC")])
@pytest.mark.parametrize("kind", ["bar", "trade"])
def test_another_zone_raises_input_error_without_a_shared_ts(lake, tmp_path, kind, zones):
    def build_session(day):
        frame = make_bars(generate_prices(120, seed=day), f"2024-01-{day}T10:00", "1m")
        frame = frame.with_columns(pl.col("ts").cast(pl.Datetime("ns")).dt.to_string("%F %T"))
        return frame if kind == "bar" else frame.select("instrument", "ts", price="close", size="volume")

    wrong, right = zones
    for days in ([10], [10, 11, 12]):
        location, rows = lake / str(len(days)), pl.concat(map(build_session, days))
        ingest.append(location, kind, rows, tz=wrong)
        with pytest.raises(InputError, match=r"stored [59] h .* --replace"):
            ingest.append(location, kind, rows, tz=right)
        ingest.append(location, kind, rows, tz=right, replace=True)
        ingest.append(tmp_path / "right", kind, rows, tz=right)
        assert read_events(location) == read_events(tmp_path / "right")
    assert ingest.append(location, kind, build_session(13), tz=right).added[kind] == 120


@pytest.mark.parametrize(("hours", "count"), [(5, 4), (-9, 30), (5.5, 30)])
def test_replace_removes_the_copy_of_a_file_stored_in_two_zones(lake, monkeypatch, hours, count):
    # Lakes of 0.2.0 can hold overlapping bars.
    monkeypatch.setattr("ingest.commit.imports.validate_no_overlap", lambda *arguments: None)
    right = make_bars(generate_prices(count))
    ingest.append(lake, "bar", shift_times(right, hours))
    ingest.append(lake, "bar", right, known_at="2024-02-01")
    ingest.append(lake, "bar", right, replace=True)
    assert [(bar.ts, bar.close) for bar in read_events(lake, kinds="bar")] == right.select(
        "ts", "close"
    ).rows()


@pytest.mark.parametrize(("period", "timeframe"), [(24, "1h"), (60, "1m")])
def test_replace_keeps_periodic_prices_outside_its_span(lake, period, timeframe):
    complete = make_bars(generate_prices(period) * 5, timeframe=timeframe)
    ingest.append(lake, "bar", complete)
    ingest.append(lake, "bar", complete[2 * period : 3 * period], replace=True)
    assert read_closes(lake) == complete["close"].to_list()


@pytest.mark.parametrize(
    ("interval", "expected_dates"),
    [
        ([("2020-01-02", True)], ["2020-01-02"]),
        ([("2020-01-02", True), ("2020-06-01", False)], ["2020-01-02", "2020-06-01", "2022-01-03"]),
    ],
)
def test_replacing_a_membership_interval_removes_its_wrong_exit(lake, interval, expected_dates):
    def import_rows(rows, name="US:C", **options):
        frame = pl.DataFrame(rows, ["ts", "member"], orient="row").with_columns(universe=pl.lit("index"))
        delivery = Delivery("universe", frame, has_intervals=True)
        store_batches(lake, [delivery], ingest.Options(instrument=name, **options), "files")

    for name in ("US:C", "US:D"):
        import_rows([("2020-01-02", True), ("2021-01-04", False), ("2022-01-03", True)], name)
    import_rows(interval, replace=True)
    assert [to_text(event.ts)[:10] for event in read_events(lake, instruments="US:C")] == expected_dates
    assert len(read_events(lake, instruments="US:D")) == 3
