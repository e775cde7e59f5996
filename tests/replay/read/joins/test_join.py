import csv
import io
import json
import zipfile
from bisect import bisect_right
from datetime import UTC, date, datetime

import polars as pl
import pytest

import ingest
import replay
from replay import InputError, Lake
from replay.times import to_ns, to_text
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_dividend, make_split, to_tuples
from tests.support.s3_server import serve_s3

TIMES = [datetime(2024, 1, 1, *time, tzinfo=UTC) for time in ((11, 45), (10, 30), (9, 59), (10, 30))]
ROWS = pl.DataFrame({"time": TIMES, "instrument": "SIM:A", "row": [1, 2, 3, 2]})
CLOSES = [105, 100, None, 100]


def write_corrected_bars(lake):
    ingest.append(lake, "bar", make_bars([100, 105], start="2024-01-01T09:00"))
    ingest.append(lake, "bar", make_bars([99], start="2024-01-01T09:00"), known_at="2024-01-01T11:30")
    return Lake(lake)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return write_corrected_bars(tmp_path_factory.mktemp("join") / "lake")


def test_correction_of_an_earlier_bar_does_not_replace_the_latest(reader):
    joined = reader.join_as_of(ROWS, "bar")
    assert joined.select(ROWS.columns).equals(ROWS)
    assert joined.columns[3:8] == ["open", "high", "low", "close", "volume"]
    assert joined["close"].to_list() == CLOSES
    previous = reader.join_as_of(joined, "bar", columns={"close": "previous"}, offset=1)
    assert previous["previous"].to_list() == [99, None, None, None]
    recent = reader.join_as_of(ROWS, "bar", columns="close", max_age="90m")
    assert recent["close"].to_list() == [None, 100, None, 100]


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.to_arrow,
        pl.DataFrame.to_pandas,
        pl.DataFrame.lazy,
        lambda rows: rows.to_pandas().set_index(["time", "instrument"]),
        lambda rows: rows.cast({"time": pl.Datetime("ms", "Asia/Tokyo"), "instrument": pl.Categorical}),
        lambda rows: rows.with_columns(pl.col("time").dt.epoch("ns")),
        lambda rows: rows.with_columns(pl.col("time").dt.to_string("%+")),
    ],
)
def test_frame_types_and_time_types_agree(reader, convert):
    assert reader.join_as_of(convert(ROWS), "bar", columns="close")["close"].to_list() == CLOSES


def test_date_is_midnight_in_tz(reader):
    rows = pl.DataFrame({"time": [date(2024, 1, 2)], "instrument": "SIM:A"})
    assert reader.join_as_of(rows, "bar")["close"].item() == 105
    assert reader.join_as_of(rows, "bar", tz="Pacific/Kiritimati")["close"].item() == 100


def test_rows_without_a_match_get_nulls(reader, get_warnings):
    rows = pl.DataFrame(
        {"time": [TIMES[0], None, *TIMES[:2]], "instrument": ["SIM:A", "SIM:A", None, "SIM:*"]}
    )
    joined = reader.join_as_of(rows, "bar", columns=["close", "ts", "flags"], adjust="all")
    assert joined["close"].to_list() == [105, None, None, None]
    assert "never held the instrument 'SIM:*'" in get_warnings()
    assert reader.join_as_of(rows.clear(), "bar", columns=["close", "ts", "flags"]).schema == joined.schema
    for kind in replay.kinds.KINDS.keys() - {"bar"}:
        assert set(reader.join_as_of(rows, kind).drop(rows.columns).null_count().row(0)) == {4}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS.with_columns(pl.col("time").dt.replace_time_zone(None)), {}, "naive datetimes"),
        (ROWS.with_columns(time=pl.lit("2024-01-01 10:00")), {}, "row 1, column time: .* is a naive time"),
        (ROWS.with_columns(time=pl.lit("2024-01-01 10:00", pl.Categorical)), {}, "is a naive time"),
        (ROWS.with_columns(pl.col("time").dt.epoch("s")), {}, "looks like seconds"),
        (ROWS.rename({"time": "Time"}), {}, "no column 'time'; did you mean 'Time'"),
        (ROWS.with_columns(instrument=1), {}, "instruments are text"),
        (ROWS.with_columns(instrument=pl.lit("A")), {}, "did you mean 'SIM:A'"),
        (ROWS.with_columns(close=1), {}, "already have a column 'close'"),
        (42, {}, "must be a Polars, pandas or Arrow frame"),
        (ROWS, {"columns": ["clse"]}, "did you mean 'close'"),
        (ROWS, {"columns": {"open": "x", "close": "x"}}, "'x' twice"),
        (ROWS, {"offset": -1}, "offset must be"),
        (ROWS, {"max_age": "soon"}, "max_age 'soon'"),
        (ROWS, {"series": {"unit": "USD"}}, "cannot select by 'unit'"),
        (ROWS, {"series": "USD"}, "series must map"),
        (ROWS, {"columns": {"close": 1}}, "must map 'close' to a name"),
        (ROWS, {"metric": "eps"}, "select fundamentals"),
    ],
)
def test_invalid_input_is_named(reader, rows, options, message):
    with pytest.raises(InputError, match=message):
        reader.join_as_of(rows, "bar", **options)


def test_several_timeframes_are_ambiguous(lake):
    reader = write_corrected_bars(lake)
    ingest.append(lake, "bar", make_bars([1], start="2020-01-01", timeframe="1d"))
    with pytest.raises(InputError, match=r"SIM:A has several series, which differ in timeframe \(1d, 1h\)"):
        reader.join_as_of(ROWS, "bar")
    with pytest.raises(InputError, match="ambiguous"):
        reader.join_forward_returns(ROWS, horizon="1h", as_of="now")
    assert reader.join_as_of(ROWS, "bar", timeframe="1d")["close"].to_list() == [1] * 4


def test_dividend_factor_follows_the_close_as_known_at_each_time(lake):
    ingest.append(lake, "bar", make_bars([80, 100], timeframe="1d"))
    append_rows(lake, "corporate_action", make_dividend("SIM:A", "2024-01-03", 10))
    for close, known_at in ((50, "2024-01-05"), (100, "2024-01-07")):
        ingest.append(lake, "bar", make_bars([close], start="2024-01-02", timeframe="1d"), known_at=known_at)
    rows = pl.DataFrame({"time": ["2024-01-04", "2024-01-06", "2024-01-08"], "instrument": "SIM:A"})
    assert Lake(lake).join_as_of(rows, "bar", offset=1, adjust="all")["close"].to_list() == [72, 64, 72]


def test_week_that_contains_a_split_is_adjusted_in_every_row(lake):
    ingest.append(lake, "bar", make_bars([100, 120, 50, 50, 50, 50, 50], timeframe="1d"))
    week = make_bars([50], timeframe="1w").with_columns(open=100.0, high=120.0)
    ingest.append(lake, "bar", week)
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-01-03", 2))
    rows = pl.DataFrame({"time": ["2024-01-09", "2024-01-10"], "instrument": "SIM:A"})
    assert Lake(lake).join_as_of(rows, "bar", timeframe="1w", adjust="splits")["high"].to_list() == [60, 60]


def test_split_is_checked_against_the_prices_known_at_each_time(lake):
    for name in ("SIM:A", "SIM:B"):
        ingest.append(lake, "bar", make_bars([100, 100, 100, 25], timeframe="1d", instrument=name))
    append_rows(lake, "corporate_action", *(make_split(name, "2024-01-03", 4) for name in ("SIM:A", "SIM:B")))
    rows = Lake(lake).build_panel("2024-01-02", "2024-01-05", every="1d", instruments=["SIM:A", "SIM:B"])
    closes = Lake(lake).join_as_of(rows, "bar", offset=1, adjust="splits").filter(instrument="SIM:A")["close"]
    assert closes.to_list() == [25, None, 100]
    with pytest.raises(InputError, match="has a split of ratio 4"):
        Lake(lake).join_as_of(rows.filter(instrument="SIM:A"), "bar", offset=1, adjust="splits")


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("quote", {"bid": 100.0, "bid_size": 5.0}, {"bid": 50.0, "bid_size": 10.0}),
        ("mark_price", {"price": 100.0, "index_price": 90.0}, {"price": 50.0, "index_price": 45.0}),
        ("open_interest", {"quantity": 5.0, "value": 500.0}, {"quantity": 10.0, "value": 500.0}),
        ("book", {"bid_prices": [100.0], "bid_sizes": [5.0]}, {"bid_prices": [50.0], "bid_sizes": [10.0]}),
    ],
)
def test_market_kinds_are_adjusted_for_splits(lake, kind, before, after):
    common = {"is_snapshot": True, "ask_prices": [200.0], "ask_sizes": [1.0]} if kind == "book" else {}
    facts = before | {"ts": "2024-01-01T12:00Z"} | common, after | {"ts": "2024-01-02T12:00Z"} | common
    append_rows(lake, kind, *facts, instrument="SIM:A")
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-01-02", 2))
    assert Lake(lake).read(kind, as_of="now", adjust="splits").select(*after).to_dicts() == [after, after]
    rows = pl.DataFrame(
        {"time": ["2024-01-01T13:00Z", "2024-01-02T01:00Z", "2024-01-03"], "instrument": "SIM:A"}
    )
    joined = Lake(lake).join_as_of(rows, kind, adjust="splits")
    assert joined.select(*after).to_dicts() == [before, after, after]


def test_market_wide_facts_join_to_every_row(lake):
    ingest.define_kind(lake, "news", fields={"row": int, "due": datetime | None})
    rows = pl.DataFrame({"time": "2024-01-09", "instrument": ["SIM:A", "SIM:B", "SIM:OTHER"]})

    def append_news(*stories):
        times = {day: {"ts": f"2024-01-0{day}", "available_at": f"2024-01-0{day}"} for _, day, _ in stories}
        append_rows(
            lake, "news", *({"instrument": name, "row": id} | times[day] for name, day, id in stories)
        )

    append_news((None, 2, 1), (None, 4, 2))
    assert Lake(lake).join_as_of(rows, "news")["row"].to_list() == [2, 2, 2]
    append_news(("SIM:A", 3, 3), ("SIM:B", 4, 4))
    for offset, expected in enumerate([[2, 4, 2], [3, 2, 1], [1, 1, None]]):
        joined = Lake(lake).join_as_of(rows, "news", offset=offset)
        assert joined["row"].to_list() == expected
        assert joined.schema["due"] == pl.Datetime("ns", "UTC")


@pytest.mark.parametrize(
    ("every", "end", "expected"),
    [
        ("1mo", "2024-03-01", ["2024-02-01T00", "2024-03-01T00"]),
        ("1q", "2024-08-01", ["2024-04-01T00", "2024-07-01T00"]),
        ("1y", "2025-06-01", ["2025-01-01T00"]),
        ("1w", "2024-01-16", ["2024-01-08T00", "2024-01-15T00"]),
        (replay.every("1mo", offset="-3h"), "2024-03-01", ["2024-01-31T21", "2024-02-29T21"]),
        (replay.session_close("XNYS"), "2024-01-04", ["2024-01-02T21", "2024-01-03T21"]),
    ],
)
def test_panel_times_are_those_of_the_timer(reader, every, end, expected):
    panel = reader.build_panel("2024-01-01", end, every=every, instruments="SIM:A")
    assert [time[:13] for (time,) in to_tuples(panel, "time")] == expected
    timer = replay.every(every) if isinstance(every, str) else every
    stream = reader.stream("2024-01-01", end, kinds="funding", timers=[timer])
    assert [to_text(stream.now)[:13] for _ in stream] == expected


def test_panel_needs_a_universe_or_names(reader):
    with pytest.raises(InputError, match="needs a universe"):
        reader.build_panel("2024-01-01", "2024-02-01", every="1d", instruments="SIM:*")


def test_command_keeps_the_columns_of_the_file(reader, cli, tmp_path):
    path, lake = tmp_path / "rows.csv", reader.log.storage.name
    path.write_text("Time;instrument;line\n2024-01-01 11:30;SIM:A;007\n")
    arguments = "replay", "join", path, "bar", "--column", "close=price", "--lake", lake
    assert "line 2, column Time: '2024-01-01 11:30' is a naive time" in cli(*arguments).err
    expected = {"time": "2024-01-01T10:30:00Z", "instrument": "SIM:A", "line": "007", "price": 100}
    assert json.loads(cli(*arguments, "--tz", "Europe/Paris").out) == expected


def test_joins_read_a_lake_on_s3(monkeypatch):
    with serve_s3(monkeypatch) as s3:
        lake = write_corrected_bars(s3.create_lake_uri())
        assert lake.join_as_of(ROWS, "bar")["close"].to_list() == CLOSES
        rows = pl.DataFrame({"time": ["2024-01-01T09:00Z"], "instrument": "SIM:A"})
        assert lake.join_forward_returns(rows, horizon="1h", as_of="now")["forward_return"][0] == 105 / 99 - 1


def test_effective_spreads_of_ibm_equal_a_plain_calculation(lake, samples, tmp_path):
    def read_ticks(path):
        """Return the time and the next four cells of each line. Prices are in hundredths of a cent."""
        with zipfile.ZipFile(samples / path) as archive:
            lines = csv.reader(io.StringIO(archive.read(archive.namelist()[0]).decode()))
        return [(to_ns("2013-10-07T04:00Z") + int(line[0]) * 10**6, *line[1:5]) for line in lines]

    ticks = read_ticks("quotes/lean-ibm-20131007_quote.zip")
    # Each row has one side, and zeros on the other.
    lines = (
        f"{time},{int(bid) / 1e4},{bid_size},{int(ask) / 1e4},{ask_size}\n"
        for time, bid, bid_size, ask, ask_size in ticks
    )
    (path := tmp_path / "quotes.csv").write_text("ts,bid,bid_size,ask,ask_size\n" + "".join(lines))
    ingest.import_files(lake, path, instrument="US:IBM", empty_side="unchanged")
    quotes, bid, ask = [], None, None
    for time, new_bid, _, new_ask, _ in ticks:
        bid, ask = int(new_bid) / 1e4 or bid, int(new_ask) / 1e4 or ask
        quotes.append((time, bid, ask))
    ticks = read_ticks("equities/ticks/ibm/20131007_trade.zip")
    trades = [(time, int(price) / 1e4, float(size)) for time, price, size, *_ in ticks]
    ingest.append(
        lake, "trade", pl.DataFrame(trades, ["ts", "price", "size"], orient="row"), instrument="US:IBM"
    )

    rows = Lake(lake).read("trade", as_of="now").rename({"ts": "time"})
    joined = Lake(lake).join_as_of(rows, "quote", columns=["bid", "ask"])
    spreads = joined.select(abs(2 * pl.col("price") - pl.col("bid") - pl.col("ask"))).to_series()
    expected = []
    for time, price, _ in trades:
        _, bid, ask = quotes[bisect_right(quotes, time, key=lambda quote: quote[0]) - 1]
        expected.append(abs(2 * price - bid - ask))
    assert len(expected) > 24_000
    assert spreads.to_list() == expected
