"""The whole pipeline through its command, from an S3 server on loopback."""

import numpy as np
import polars as pl
import pytest

import ingest
from replay.times import to_ns, to_text
from tests.support.helpers import make_bars, read_events
from tests.support.polygon_server import make_aggregate_row, serve_flat_files

DAILY = "us_stocks_sip/day_aggs_v1"


@pytest.fixture
def vendor(monkeypatch):
    with serve_flat_files(monkeypatch) as flat:
        yield flat


def publish_file(vendor, directory, time, closes):
    return vendor.publish_day(
        time[:10], [make_aggregate_row(ticker, time, close) for ticker, close in closes.items()], directory
    )


@pytest.fixture
def pipeline(cli, lake, vendor):
    def run(*options, data_type="stocks_daily", days=("2024-01-12", "2024-01-16")):
        given = [
            "--data-type",
            data_type,
            "--from",
            days[0],
            "--to",
            days[1],
            "--endpoint",
            vendor.environment["POLYGON_S3_ENDPOINT"],
        ]
        return cli("ingest", "pipeline", *given, "--lake", lake, *options)

    return run


def read_closes(lake, symbol, data_type="stocks_daily", frequency="day"):
    return np.fromfile(lake / f"_research/gold/{data_type}/features/{symbol}/close.{frequency}.bin", "<f4")[
        1:
    ].tolist()


def test_one_command_fills_every_stage_and_skips_holidays_and_finished_work(lake, vendor, pipeline):
    key = publish_file(vendor, DAILY, "2024-01-12", {"AAPL": 10, "NA": 3})
    publish_file(vendor, DAILY, "2024-01-16", {"AAPL": 20})
    result = pipeline()
    assert result.status == 0, result.err
    assert vendor.pop_downloads() == ["2024-01-12", "2024-01-16"]
    assert pl.read_csv(lake / "_research/landing" / key)["volume"].to_list() == [100, 100]
    assert [event.instrument for event in read_events(lake, kinds="bar")] == ["US:AAPL", "US:NA", "US:AAPL"]
    row = pl.read_parquet(lake / "_research/silver/stocks_daily").row(-1, named=True)
    assert (to_text(to_ns(row["available_at"])), row["mean_trade_size"]) == (
        "2024-01-17T01:00:00Z",
        pytest.approx(100 / 3),
    )
    assert read_closes(lake, "aapl") == [10, 20]

    assert pipeline().err.count("nothing to") == 3
    assert vendor.pop_downloads() == []

    publish_file(vendor, DAILY, "2024-01-16", {"AAPL": 21})
    assert "wrote 1 symbol" in pipeline("--overlap", "1d").err
    assert read_closes(lake, "aapl") == [10, 21]


def test_late_day_is_inserted_and_bad_file_fails_only_its_day(lake, vendor, pipeline):
    assert "the vendor has no file" in pipeline().err
    publish_file(vendor, DAILY, "2024-01-16", {"AAPL": 20})
    vendor.publish_day("2024-01-12", [make_aggregate_row("AAPL", "2024-01-12").replace("10.0", "ten")])
    result = pipeline()
    assert (result.status, read_closes(lake, "aapl")) == (1, [20])
    assert "2024-01-12.csv.gz" in result.err
    publish_file(vendor, DAILY, "2024-01-12", {"AAPL": 10})
    assert (pipeline().status, read_closes(lake, "aapl")) == (0, [10, 20])


def test_option_minutes_use_stock_minute_closes(lake, vendor, pipeline):
    publish_file(vendor, "us_stocks_sip/minute_aggs_v1", "2024-01-12T09:30", {"SPY": 480})
    publish_file(vendor, "us_options_opra/minute_aggs_v1", "2024-01-12T09:35", {"O:SPY240119C00400000": 80})
    for data_type in ("stocks_minute", "options_minute"):
        assert pipeline(data_type=data_type, days=["2024-01-12"] * 2).status == 0
    assert pl.read_parquet(lake / "_research/silver/options_minute")["moneyness"].to_list() == [1.2]
    assert read_closes(lake, "spy240119c00400000", "options_minute", "1min") == [80]


def test_remote_lake_accepts_a_features_file(tmp_path, cli, vendor):
    remote = f"s3://{vendor.bucket}/lake"
    ingest.append(remote, "bar", make_bars([1, 2, 4], timeframe="1d"))
    (tmp_path / "mine.py").write_text('import polars as pl\nFEATURES = {"change": pl.col("close").diff()}')
    command = [
        "pipeline",
        "--data-type",
        "stocks_daily",
        "--from",
        "2024-01-01",
        "--to",
        "now",
        "--skip-ingest",
        "--lake",
        remote,
    ]
    assert "give one with --out" in cli("ingest", *command).err
    for extra in ([], ["--features", tmp_path / "mine.py"]):
        assert cli("ingest", *command, "--out", tmp_path / "out", *extra).status == 0
    assert pl.read_parquet(tmp_path / "out/silver/stocks_daily")["change"].to_list() == [None, 1, 2]
    assert (tmp_path / "out/gold/stocks_daily/features/a/change.day.bin").exists()


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ([], {"data_type": "stock_daily"}, "did you mean 'stocks_daily'"),
        ([], {"days": ["2024-02-01", "2024-01-01"]}, "the range is reversed"),
        ([], {"days": ["2024-13-01", "now"]}, "--from '2024-13-01' is not a date"),
        ([], {"data_type": "stocks_minute"}, "has no 1m bars"),
        (["--skip-enrich"], {}, "run without --skip-enrich"),
        (["--features", "absent.py"], {}, "cannot run absent.py"),
    ],
)
def test_invalid_arguments_print_a_one_line_error(lake, pipeline, options, keywords, message):
    ingest.append(lake, "bar", make_bars([1], timeframe="1d"))
    result = pipeline("--skip-ingest", *options, **keywords)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert message in result.err
