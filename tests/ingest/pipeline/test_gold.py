"""The Qlib dataset, read back from its files."""

import numpy as np
import polars as pl
import pytest

import ingest
import replay
from ingest.pipeline import gold, run_pipeline
from tests.support.helpers import make_bars


def run_export(lake, first="2024-01-01", last="2024-12-31", data_type="stocks_daily", **options):
    return run_pipeline(lake, data_type, first, last, skip_ingest=True, **options)


def append_daily_bars(lake, instrument, closes, start="2024-01-01"):
    ingest.append(lake, "bar", make_bars(closes, start, "1d", instrument))


def append_action(lake, ts, action, instrument="SIM:A", **fields):
    row = {"instrument": instrument, "ts": ts, "action": action, **fields}
    ingest.append(lake, "corporate_action", pl.DataFrame([row]))


def read_field(directory, symbol, name, frequency="day"):
    """Return the index of the first slot, followed by the values."""
    return np.fromfile(directory / "features" / symbol / f"{name}.{frequency}.bin", "<f4").tolist()


def read_listings(directory):
    return [line.split("\t") for line in (directory / "instruments" / "all.txt").read_text().splitlines()]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_real_dataset_round_trips_byte_for_byte(lake, samples):
    real = samples / "qlib"
    names = ["open", "high", "low", "close", "volume"]
    days = (real / "calendars" / "day.txt").read_text().split()
    frame = pl.DataFrame({"ts": days} | {name: read_field(real, "ethusdt", name)[1:] for name in names})
    ingest.append(lake, "bar", frame.head(40), instrument="BINANCE:ETHUSDT", timeframe="1d")
    actual = run_export(lake, days[0], days[-1]).gold
    assert read_listings(actual) == [["ETHUSDT", days[0], days[39]]]
    for path, content in read_files(real).items():
        if path.parts[0] != "instruments":
            assert (actual / path).read_bytes() == content[: 40 * 11 if path.suffix == ".txt" else 41 * 4]


def test_date_ranges_match_the_bars_and_missing_days_are_nan(lake):
    append_daily_bars(lake, "SIM:A", [1, 2, 3, 4, 5])
    append_daily_bars(lake, "SIM:B", [7, None, 9], "2024-01-02")
    directory = run_export(lake).gold
    assert read_listings(directory) == [["A", "2024-01-01", "2024-01-05"], ["B", "2024-01-02", "2024-01-04"]]
    assert read_field(directory, "b", "close") == pytest.approx([1, 7, np.nan, 9], nan_ok=True)
    assert read_field(directory, "b", "return_1")[-1] == pytest.approx(np.log(9 / 7))


def test_factor_recovers_raw_prices_and_matches_an_adjusted_read(lake):
    append_daily_bars(lake, "SIM:A", [100, 102, 50, None, 49, 48])
    append_action(lake, "2024-01-03", "split", ratio=2)
    append_action(lake, "2024-01-04", "dividend", amount=1)
    directory = run_export(lake).gold
    close, factor, volume = (
        np.array(read_field(directory, "a", name)[1:]) for name in ("close", "factor", "volume")
    )
    assert factor == pytest.approx([1, 1, 2, 2 / 0.98, 2 / 0.98])
    assert close / factor == pytest.approx([100, 102, 50, 49, 48])
    assert volume * factor == pytest.approx([10] * 5)
    adjusted = replay.Lake(lake).read("bar", as_of="now", adjust="all")["close"].to_numpy()
    assert close / close[0] == pytest.approx(adjusted / adjusted[0])


def test_split_without_a_price_step_is_reported_and_affects_only_its_instrument(lake):
    append_action(lake, "2024-01-03", "split", ratio=4)
    append_daily_bars(lake, "SIM:A", [100, 101])
    append_daily_bars(lake, "SIM:B", [7, 8, 9])
    assert not run_export(lake).split_errors
    append_daily_bars(lake, "SIM:A", [104], "2024-01-03")
    report = run_export(lake)
    assert "SIM:A has a split" in str(report)
    assert read_field(report.gold, "a", "close") == pytest.approx([0, 100, 101, np.nan], nan_ok=True)
    assert read_field(report.gold, "b", "close") == [0, 7, 8, 9]


def test_features_that_span_a_split_without_a_price_step_are_null(lake):
    def read_feature(name):
        report = run_export(lake, features={"change": pl.col("close").diff()})
        return pl.read_parquet(report.silver).sort("ts")[name].to_list()

    append_action(lake, "2024-01-03", "split", ratio=4)
    append_daily_bars(lake, "SIM:A", [100, 101, 104])
    assert read_feature("return_1") == [None, pytest.approx(np.log(1.01)), None]
    assert read_feature("change") == [None, 1, None]

    # The step follows a stale first price, so the split is valid from the next bar on.
    append_daily_bars(lake, "SIM:A", [26], "2024-01-04")
    assert read_feature("change") == [None, 1, None, 26 - 104]


def test_each_company_and_spelling_gets_a_unique_symbol(lake):
    names = ["SIM:BCPC", "SIM:BCpC", "SIM:BTC/USDT:USDT", "SIM:NA", "SIM:PRN", "SIM:..", "SIM:X", "TWO:X"]
    ingest.append(
        lake, "bar", pl.concat(make_bars([1, 2], timeframe="1d", instrument=name) for name in names)
    )
    append_daily_bars(lake, "SIM:Y", [3], "2024-01-03")
    append_daily_bars(lake, "SIM:X", [9], "2024-01-04")
    rename = {"instrument": "SIM:Y", "ts": "2024-01-03", "state": "renamed", "previous_id": "SIM:X"}
    ingest.append(lake, "instrument", pl.DataFrame([rename]))
    directory = run_export(lake).gold
    assert dict(pl.read_parquet(directory / "symbols.parquet").select("symbol", "instrument").rows()) == dict(
        zip(
            ["BCPC", "BC_70C", "BTC_2FUSDT_3AUSDT", "NA_", "PRN", "_2E.", "X", "X~2", "X~3", "Y"],
            [*names, "SIM:X", "SIM:Y"],
            strict=True,
        )
    )
    assert [read_field(directory, name, "close") for name in ("x", "x~3", "_qlib_prn")] == [
        [0, 1, 2],
        [3, 9],
        [0, 1, 2],
    ]


def test_minute_calendar_uses_venue_local_time(lake):
    ingest.append(lake, "bar", make_bars([1, 2], "2024-03-11T13:30", "1m", "XNAS:A"))
    directory = run_export(lake, data_type="stocks_minute").gold
    assert (directory / "calendars" / "1min.txt").read_text() == "2024-03-11 09:30:00\n2024-03-11 09:31:00\n"
    assert read_field(directory, "a", "vwap", "1min") == [0, 1, 1.5]


def test_incremental_export_rewrites_only_affected_series_and_equals_a_full_export(
    tmp_path, lake, monkeypatch
):
    monkeypatch.setattr(gold, "_CHUNK_ROWS", 5)
    append_daily_bars(lake, "SIM:A", [50, 51, 52], "2024-01-03")
    append_daily_bars(lake, "SIM:B", [10, None, 12], "2024-01-03")
    append_action(lake, "2024-01-06", "split", "SIM:B", ratio=4)
    assert run_export(lake).converted_series == 2
    changes = [
        (lambda: append_daily_bars(lake, "SIM:A", [53], "2024-01-06"), 1),
        (lambda: append_daily_bars(lake, "SIM:B", [3], "2024-01-07"), 1),
        (lambda: append_action(lake, "2024-01-05", "dividend", amount=2), 1),
        (lambda: append_daily_bars(lake, "SIM:A", [40], "2024-01-04"), 1),
        (lambda: append_daily_bars(lake, "SIM:C", [5], "2024-01-01"), 3),
        (lambda: None, 0),
    ]
    for number, (change, symbols) in enumerate(changes):
        change()
        run_export(lake, skip_convert=True)
        report = run_export(lake, skip_enrich=True)
        assert report.converted_series == symbols
        assert read_files(report.gold) == read_files(run_export(lake, out=tmp_path / str(number)).gold)
    assert read_field(report.gold, "a", "factor") == pytest.approx([1, 1, 1, 1 / 0.95, 1 / 0.95])
    assert read_field(report.gold, "b", "factor")[-1] == 4


def test_interrupted_export_is_finished_by_the_next_run(tmp_path, lake):
    for name in "AB":
        append_daily_bars(lake, f"SIM:{name}", [1, 2, 3])
    directory = run_export(lake, last="2024-01-02").gold
    obstacle = directory / "features" / "b" / "close.day.bin"
    obstacle.rename(tmp_path / "kept")
    obstacle.mkdir()
    with pytest.raises(IsADirectoryError):
        run_export(lake)
    obstacle.rmdir()
    (tmp_path / "kept").rename(obstacle)
    assert read_files(run_export(lake).gold) == read_files(run_export(lake, out=tmp_path / "afresh").gold)


def test_directory_with_other_data_is_not_modified(tmp_path, lake):
    for each in (lake, tmp_path / "other"):
        append_daily_bars(each, "SIM:A", [1])
    run_export(lake, out=tmp_path / "out")
    with pytest.raises(replay.InputError, match="made from another lake"):
        run_export(tmp_path / "other", out=tmp_path / "out")
    (tmp_path / "mine/gold/stocks_daily/features").mkdir(parents=True)
    with pytest.raises(replay.InputError, match="holds files that no run"):
        run_export(lake, out=tmp_path / "mine")


def test_overnight_session_shares_a_calendar_with_a_venue_that_never_closes(lake):
    ingest.append(lake, "bar", make_bars([1], "2024-03-11T23:00", "1m", "SIM:A"))
    ingest.append(lake, "bar", make_bars([2], "2024-03-11T23:30", "1m", "CMES:ES"))
    run_export(lake, last="2024-03-11", data_type="stocks_minute")
    directory = run_export(lake, data_type="stocks_minute").gold
    assert [life[:2] for life in read_listings(directory)] == [
        ["A", "2024-03-11 23:00:00"],
        ["ES", "2024-03-11 18:30:00"],
    ]
