"""Objects have short forms for notebooks, and tables fit the terminal."""

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns
from tests.support.helpers import make_bars

START = to_ns("2024-01-01")
CLOSES = [12345.678901, 12346.789012, 12347.890123]


@pytest.fixture
def market(lake):
    ingest.append(lake, "bar", make_bars(CLOSES, start=START))
    return lake


def test_public_objects_have_short_forms_with_readable_times(market):
    stream = replay.Lake(market).stream(START, "2024-01-02", kinds="bar", timers=[replay.every("12h")])
    assert repr(stream) == (
        "<Stream from 2024-01-01T00:00:00Z to 2024-01-02T00:00:00Z: "
        "version=0, kinds=['bar'], timers=['every 12h']>"
    )
    items = [*stream, stream.cursor, *stream.closes("1h"), stream.select("close"), stream.where("close > 1")]
    for text in map(repr, [*items, stream.batches()]):
        assert ("2024-01-0" in text, "170" in text, len(text) < 250) == (True, False, True), text


def test_event_shows_a_correction_and_abbreviates_levels():
    levels = [1.0, 2.0, 3.0, 4.0]
    update = replay.BookUpdate(START, "X:A", START, "s", 1, False, 0, True, levels, levels, [], [])
    assert "revision=1, ordinal=0, is_snapshot=True, bid_prices=[1.0, 2.0, 3.0, ... 4 in all]" in repr(update)


@pytest.mark.parametrize("width", [40, 80, 130])
@pytest.mark.parametrize("command", ["read bar --as-of now", "--from 2024-01-01 --to now"])
def test_table_fits_the_terminal_with_whole_numbers(cli, market, monkeypatch, width, command):
    monkeypatch.setenv("COLUMNS", str(width))
    text = cli("replay", *command.split(), "--lake", market, "--format", "table").raw.decode()
    assert pl.Series(text.splitlines()).str.len_chars().max() <= width
    assert all(str(close) in text for close in CLOSES)


def test_stream_table_aligns_the_longest_kind(cli, market):
    split = {"instrument": "X:A", "ts": "2024-01-02", "action": "split", "ratio": 2}
    ingest.append(market, "corporate_action", pl.DataFrame([split]))
    arguments = ["--from", "2024-01-01", "--to", "now", "--lake", market, "--format", "table"]
    header, *lines = cli("replay", *arguments).raw.decode().splitlines()
    assert {line.index(" 2024-") + 1 for line in lines} == {header.index("ts ")}


def test_table_hides_rounding_errors_and_csv_keeps_them(cli, market):
    query = ["sql", "select 0.1::double + 0.2 as a, 3e-12 as b", "--as-of", "now", "--lake", market]
    assert cli("replay", *query, "--format", "table").raw.split()[2:] == [b"0.3", b"3e-12"]
    assert b"0.30000000000000004" in cli("replay", *query, "--format", "csv").raw
