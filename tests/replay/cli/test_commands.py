import csv
import io
import shlex

import msgspec
import polars as pl
import pytest

import ingest
from replay.times import to_text
from tests.support.helpers import compute_digest, make_bars, read_events, spawn_command

WINDOW = "--from", "2024-01-01", "--to", "2024-02-01"
NAMES = ["BTC/USDT:USDT", "BTCUSDT", "BRK.B", "BRKB", "BCpC", "BCPC", "NA", "NaN", "O'X", "币安人生"]


@pytest.fixture
def market(lake):
    ingest.append(lake, "bar", pl.concat(make_bars([1.5, None, 3], instrument=f"X:{name}") for name in NAMES))
    trade = {
        "instrument": ["X:NA"],
        "ts": "2024-01-01T01:00:00.000000001Z",
        "price": 0.1,
        "size": 3,
        "exchange": "=1+1\x1b",
    }
    ingest.append(lake, "trade", pl.DataFrame(trade))
    return lake


def test_json_lines_are_the_events_and_the_default_in_a_pipe(cli, market):
    expected = [
        msgspec.to_builtins(event) | {"available_at": to_text(event.available_at), "ts": to_text(event.ts)}
        for event in read_events(market)
    ]
    assert cli("replay", *WINDOW, "--lake", market).rows == expected
    assert cli("replay", *WINDOW, "--lake", market, "--kind", "bar").rows == [
        row for row in expected if row["kind"] == "bar"
    ]


def test_special_characters_in_names_round_trip_in_every_format(cli, market):
    expected = [(event.kind, event.instrument) for event in read_events(market)]
    assert len({name for _, name in expected}) == 10
    out = {
        format: cli("replay", *WINDOW, "--lake", market, "--format", format)
        for format in ("csv", "parquet", "table", "digest")
    }
    assert [
        (row["kind"], row["instrument"]) for row in csv.DictReader(io.StringIO(out["csv"].out))
    ] == expected
    assert pl.read_parquet(out["parquet"].raw).select("kind", "instrument").rows() == expected
    assert [tuple(line.split()[1:3]) for line in out["table"].out.splitlines()[1:]] == expected
    assert out["digest"].out == f"{compute_digest(market)}\n"
    for name in NAMES:
        assert {event.instrument for event in read_events(market, instruments=f"X:{name}")} == {f"X:{name}"}


def test_output_escapes_formulas_and_control_characters(cli, market):
    assert ",'=1+1" in cli("replay", *WINDOW, "--lake", market, "--format", "csv").out
    assert "\x1b" not in cli("replay", *WINDOW, "--lake", market, "--format", "table").out


def test_filters_repeat_and_take_globs_zones_and_versions(cli, market, monkeypatch):
    monkeypatch.setenv("REPLAY_LAKE", str(market))
    rows = cli(
        "replay",
        *WINDOW,
        "--instrument",
        "X:BRK*",
        "--instrument",
        "X:NA",
        "--kind",
        "bar",
        "--kind",
        "trade",
    ).rows
    assert {row["instrument"] for row in rows} == {"X:BRK.B", "X:BRKB", "X:NA"}
    assert cli("replay", *WINDOW, "--kind", "trade", "--version", 0).rows == []
    assert (
        len(
            cli("replay", "--from", "2024-01-01T09:00", "--to", "2024-01-01T10:00", "--tz", "Asia/Tokyo").rows
        )
        == 10
    )
    assert [row["version"] for row in cli("replay", "versions").rows] == [0, 1]


def test_options_come_from_a_toml_file(cli, market, monkeypatch):
    monkeypatch.chdir(market.parent)
    (market.parent / "pit-replay.toml").write_text(
        '[replay]\nformat = "digest"\n[replay.read]\nas-of = "2024-01-01T01:00"\n'
    )
    assert cli("replay", *WINDOW).out == f"{compute_digest(market)}\n"
    assert len(cli("replay", "read", "bar").rows) == 10


@pytest.mark.parametrize("text", ['lake = "{}"', 'replay.lake = "{0}"\ningest.lake = "{0}"'])
def test_a_lake_named_in_an_outer_table_serves_every_command(cli, market, monkeypatch, tmp_path, text):
    (directory := tmp_path / "elsewhere").mkdir()
    (directory / "pit-replay.toml").write_text(text.format(market))
    monkeypatch.chdir(directory)
    monkeypatch.delenv("REPLAY_LAKE", raising=False)
    assert cli("ingest", "tag", "mine").status == 0
    assert ["mine"] in [row["tags"] for row in cli("replay", "versions").rows]
    assert cli("replay", *WINDOW, "--format", "digest").out == f"{compute_digest(market)}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('replay.versions.fromat = "csv"', "fromat"),
        ('replay.version.format = "csv"', "did you mean 'versions'"),
        ('format = "csv"', "'format' at its top"),
        ("replay = 1", "must be a table"),
    ],
)
def test_a_misspelt_key_in_the_toml_file_is_refused(cli, market, monkeypatch, text, cause):
    monkeypatch.chdir(market.parent)
    (market.parent / "pit-replay.toml").write_text(text)
    result = cli("replay", "versions")
    assert (result.status, cause in result.err) == (2, True), result.err


def test_a_timeframe_that_the_lake_lacks_is_named(market, get_warnings):
    assert read_events(market, timeframes="4h", kinds="bar") == []
    assert "the lake has no 4h bars yet" in get_warnings()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*WINDOW, "--lake", "nowhere"], "no lake at nowhere"),
        ([*WINDOW, "--kind", "bars"], "did you mean 'bar'"),
        (["--from", "2024-02-01", "--to", "2024-01-01"], "reversed"),
        (["--from", "2024-02-01"], "--to"),
        (["read", "bar"], "--as-of"),
        (["reed", "bar", "--as-of", "now"], "did you mean 'read'"),
        ([*WINDOW, "--instrument", "X:BTCUSD"], "did you mean 'X:BTCUSDT'"),
        ([*WINDOW, "--instrument", "BRKB"], "did you mean 'X:BRKB'"),
        ([*WINDOW, "--timeframe", "1M"], "ambiguous"),
        ([*WINDOW, "--tz", "Mars/Olympus"], "unknown time zone"),
        ([*WINDOW, "--format", "xml"], "xml"),
        (["--cursor", "nothing.json"], "nothing.json"),
    ],
)
def test_bad_input_gets_one_line(cli, market, monkeypatch, arguments, cause):
    monkeypatch.setenv("REPLAY_LAKE", str(market))
    result = cli("replay", *arguments)
    assert (result.status > 0, result.out, result.err.count("\n")) == (True, "", 1)
    assert cause in result.err


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_a_closed_pipe_ends_the_command_quietly(lake, format):
    ingest.append(
        lake, "bar", make_bars([index * index % 9973 + 10_000 for index in range(40_000)], timeframe="1m")
    )
    with spawn_command("replay", *WINDOW, "--lake", lake, "--format", format) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_demo_prints_events_in_order_and_valid_suggestions(cli, lake):
    result = cli("ingest", "demo", "--lake", lake, "--format", "jsonl")
    sequence = [
        (row["kind"], row.get("check"), row["revision"])
        for row in result.rows
        if row["kind"] != "bar" or row["revision"]
    ]
    expected = [
        ("quote", None, 0),
        ("sim_news", None, 0),
        ("flag", "bad_print", 0),
        ("corporate_action", None, 0),
        ("funding", None, 0),
        ("bar", None, 1),
        ("flag", "bad_print", 1),
    ]
    assert [step for step in dict.fromkeys(sequence) if step in expected] == expected
    assert {row["source"] for row in result.rows} == {"simulated", "check"}
    suggestions = result.err.partition("Try next:\n")[2].partition("\n\n")[0].replace("\\\n", "")
    assert [cli(*shlex.split(line)).status for line in suggestions.splitlines()] == [0] * 5
    assert cli("ingest", "demo", "--lake", lake).status == 0


def test_demo_does_not_modify_a_lake_with_other_data(cli, market):
    before = sorted(market.rglob("*.*"))
    result = cli("ingest", "demo", "--lake", market)
    assert (result.status, "other data" in result.err, sorted(market.rglob("*.*"))) == (1, True, before)
