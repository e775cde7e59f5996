import gzip
import io
import json
import sys
import zipfile
from compression import zstd
from datetime import date, time

import polars as pl
import pyarrow.parquet as pq
import pytest
import xlsxwriter

import ingest
from ingest.delivery import Options
from ingest.sources.files import file_reader, import_files, read_files
from replay.kinds import KINDS
from replay.parsing.tables import table
from replay.times import to_ns
from tests.support.helpers import compute_digest, make_bars, read_events, spawn_command

ROWS = "ts,open,high,low,close\n2024-01-01,1,1,1,1\n2024-01-02,2,2,2,2\n"
NAMES = [
    "X:BTC/USDT:USDT",
    "X:BRK.B",
    "X:BCpC",
    "X:NA",
    "X:NaN",
    "X:O'X",
    "X:贵州茅台",
    'X:a,"b"',
    "=X:1",
    "'@X:1",
]
FIELDS_BY_KIND = {
    "instrument": {"state": "listed", "permanent_id": "007", "tick_size": 0.01},
    "status": {"state": "halted"},
    "corporate_action": {"action": "split", "ratio": 2.0, "announced": "2023-12-01"},
    "option_adjustment": {"memo": "51729", "deliverables": "+150 A\n-1 B"},
    "fundamental": {"metric": "eps", "unit": "USD", "value": -0.1, "announced": "2024-02-01"},
    "trade": {"price": 0.1 + 0.2, "size": 1e-9, "side": "buy", "conditions": "12,37"},
    "quote": {"ask": 2.0, "ask_size": 3.0},
    "book": {
        "is_snapshot": True,
        "bid_prices": "[1.5,1]",
        "bid_sizes": "[2,3]",
        "ask_prices": "[]",
        "ask_sizes": "[]",
    },
    "mark_price": {"price": 2.0, "index_price": 2.5},
    "open_interest": {"open_interest": 7.0},
    "bar": {"timeframe": "1d", "open": 1.0, "high": 1.0, "low": 1.0, "close": 1.0, "trades": 3},
    "funding": {"rate": -1e-4, "interval": "8h"},
    "flag": {"timeframe": "1d", "check": "by_hand"},
    "universe": {"universe": "top", "member": True, "rank": 1},
}


def make_zip(**contents):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return output.getvalue()


def make_rows(kind):
    return pl.DataFrame({"instrument": "X:A", "ts": ["2024-01-01"], **FIELDS_BY_KIND[kind]})


@pytest.fixture(scope="module")
def mixed_lake(tmp_path_factory):
    lake = tmp_path_factory.mktemp("mixed")
    for kind in KINDS:
        ingest.append(lake, kind, make_rows(kind))
    ingest.append(lake, "bar", pl.concat(make_bars([1, 2, None, 3], instrument=name) for name in NAMES))
    ingest.append(lake, "bar", make_bars([1.5], instrument="X:NA"), known_at="2024-03-01T00:00:00.000000001Z")
    ingest.append(
        lake,
        "corporate_action",
        make_rows("corporate_action").with_columns(retracted=True, announced=pl.lit("2023-12-15")),
    )
    return lake


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_a_replay_reads_back_to_the_same_digest(cli, mixed_lake, lake, write_file, format):
    output = cli("replay", "--from", "1971-01-01", "--to", "now", "--format", format, "--lake", mixed_lake)
    assert cli("ingest", "files", write_file(output.raw, f"events.{format}"), "--lake", lake).status == 0
    assert read_events(lake) == read_events(mixed_lake)
    assert compute_digest(lake) == compute_digest(mixed_lake)


def test_each_kind_is_inferred_from_its_columns(write_file, import_events):
    files = [write_file(make_rows(kind).write_csv(), f"{number}.csv") for number, kind in enumerate(KINDS)]
    assert [{batch.kind for batch in read_files(file, Options())} for file in files] == [
        {kind} for kind in KINDS
    ]
    assert {event.kind for event in import_events(files)} == set(KINDS) - {"flag"}


def test_kind_option_resolves_ambiguous_columns(write_file, import_events, import_error):
    path = write_file("instrument,ts,rate,price,size\nX:A,2024-01-01,0.1,5,1\n")
    assert "trade or funding rows; give --kind" in import_error(path)
    assert import_events(path, kind="funding")[0].rate == 0.1
    assert "line 2, column kind: 'candle'" in import_error(
        write_file("kind,instrument,ts\ncandle,X:A,2024-01-01\n")
    )


def test_json_lines_and_arrays_are_imported(write_file, import_events, import_error):
    trades = [
        {"symbol": "X:A", "time": 1704067200000000001, "price": 1, "qty": "2.5", "raw": {"a": [1]}},
        {"symbol": "X:A", "time": 1704067200.25, "price": 1.5, "qty": 3, "side": "sell"},
    ]
    lines = "\n\n".join(map(json.dumps, trades))
    read_lines = import_events(write_file(lines, "a.jsonl"))
    assert [(trade.ts - to_ns("2024-01-01"), trade.size, trade.side) for trade in read_lines] == [
        (1, 2.5, None),
        (250_000_000, 3, "sell"),
    ]
    assert import_events(write_file(json.dumps(trades, indent=2), "a.json")) == read_lines
    assert "a.jsonl, line 4" in import_error(write_file(lines + '\n{"price":', "a.jsonl"))
    assert "line 3, column price" in import_error(write_file(lines.replace("1.5", '"x"'), "a.jsonl"))
    assert "line 1" in import_error(write_file('{"a":' + "[" * 200_000 + "]" * 200_000 + "}", "a.jsonl"))
    candles = write_file("[[1704067200000,1,3,1,2,9]]", "a.json")
    assert import_events(candles, instrument="X:A", timeframe="1m", columns="ts,o,h,l,c,v")[0].volume == 9


def test_pandas_index_in_parquet_is_the_time_column(tmp_path, import_events):
    frame = (
        make_bars([1, 2, 3])
        .drop("timeframe")
        .with_columns(pl.col("ts").cast(pl.Datetime("ns", "Asia/Tokyo")))
    )
    frame.to_pandas().set_index("ts").rename_axis(None).to_parquet(tmp_path / "a.parquet")
    bar = import_events(tmp_path / "a.parquet")[0]
    assert (bar.ts, bar.timeframe) == (to_ns("2024-01-01"), "1h")


def test_parquet_with_small_row_groups_and_unused_columns_is_imported(
    tmp_path, import_events, import_error, monkeypatch
):
    monkeypatch.setattr(table, "CHUNK_ROWS", 7)
    plain = make_bars(range(1, 21)).drop("timeframe")
    extras = {f"feature{number}": number for number in range(40)}
    frame = plain.select(pl.struct("open", pl.concat_list("low")).alias("book"), **extras).hstack(plain)
    pq.write_table(frame.to_arrow(), tmp_path / "a.parquet", row_group_size=2)
    assert [(bar.instrument, bar.timeframe, bar.close) for bar in import_events(tmp_path / "a.parquet")] == [
        ("SIM:A", "1h", close) for close in range(1, 21)
    ]
    assert "column book: nested values" in import_error(tmp_path / "a.parquet", columns="volume=book")


def test_brackets_in_json_strings_do_not_count_as_nesting(write_file, import_events):
    row = {"symbol": "X:A", "time": 1704067200, "price": 1, "qty": 2, "conditions": '\\"' + "[" * 200}
    for text in (json.dumps(row), json.dumps([row])):
        assert import_events(write_file(text, "a.json"))[0].conditions == row["conditions"]


def test_companyfacts_without_figures_store_nothing(write_file, lake):
    path = write_file('{"cik": 1, "facts": {}}', "a.json")
    assert str(import_files(lake, path, instrument="US:A")) == "nothing to store"


def test_directories_globs_and_archives_commit_one_version(write_file, tmp_path, lake, import_events):
    write_file(ROWS, "data/A.csv")
    write_file(gzip.compress(ROWS.encode()), "data/deeper/BRK.B.csv.gz")
    write_file(
        make_zip(**{"C.csv": ROWS, "x/D.csv.gz": gzip.compress(ROWS.encode()), "__MACOSX/._C.csv": "?"}),
        "data/z.zip",
    )
    write_file("?", "data/chart.png")
    report = import_files(lake, [tmp_path / "data", tmp_path / "data/A.csv"], venue="X")
    assert str(report).splitlines()[0] == "version 0: 8 bar; 1 files of other types passed over"
    assert {bar.instrument for bar in read_events(lake)} == {"X:A", "X:BRK.B", "X:C", "X:D"}
    assert {bar.instrument for bar in import_events(f"{tmp_path}/data/**/*.gz", venue="X")} == {"X:BRK.B"}


def test_replacing_an_interval_removes_its_old_end(cli, write_file, lake):
    for end, options in (("2021-01-04", []), ("", ["--replace"])):
        path = write_file(f"ticker,start,end\nC,2020-01-02,{end}\n")
        assert (
            cli("ingest", "files", path, "--venue", "X", "--name", "top", *options, "--lake", lake).status
            == 0
        )
    assert [(event.ts, event.member) for event in read_events(lake)] == [(to_ns("2020-01-02"), True)]


def test_one_bad_file_stores_none(write_file, import_error):
    files = [write_file(ROWS, "A.csv"), write_file(ROWS + "2024-01-02,2,2,2,3\n", "B.csv")]
    assert "B.csv, lines 3 and 4, column close" in import_error(files, venue="X")
    assert "no such file" in import_error([files[0], "missing.csv"], venue="X")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(ROWS.encode())[:-9], "truncated or damaged"),
        ("a.zip", make_zip(**{"a.csv": ROWS})[:-30], "truncated or damaged"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.csv", b"", "is empty"),
        ("a.xlsx", make_zip(sheet=""), "cannot be read as a workbook"),
    ],
    ids=range(5),
)
def test_corrupt_file_raises_input_error(write_file, import_error, name, content, message):
    assert message in import_error(write_file(content, name), instrument="X:A")


def test_checksum_mismatch_raises_input_error(write_file, import_error):
    write_file("0" * 64 + "  a.zip", "a.zip.CHECKSUM")
    assert "checksum" in import_error(write_file(make_zip(**{"a.csv": ROWS}), "a.zip"), instrument="X:A")


def test_excessive_expansion_raises_input_error(write_file, import_error, monkeypatch):
    monkeypatch.setattr("replay.parsing.tables.input_files.EXPANSION_ALLOWANCE_BYTES", 1000)
    content = ROWS.encode() + b"\n" * 2**22
    for path in (
        write_file(make_zip(**{"a.csv": content}), "a.zip"),
        write_file(gzip.compress(content), "a.csv.gz"),
    ):
        assert "limit of 200 times" in import_error(path, instrument="X:A")


def test_batch_size_does_not_change_the_events(write_file, import_events, monkeypatch):
    path = write_file(make_bars(range(1, 101)).drop("timeframe").write_csv())
    whole = import_events(path)
    monkeypatch.setattr(table, "BLOCK_CHARS", 2000)
    monkeypatch.setattr(file_reader, "CHUNK_ROWS", 30)
    assert max(len(batch.frame) for batch in read_files(path, Options())) == 30
    assert import_events(path) == whole


def test_dry_run_prints_the_layout_and_stores_nothing(cli, write_file, lake):
    path = write_file("Date;Open;High;Low;Last;Note\n30.01.2024;1,5;2;1;2;\n31.01.2024;1,5;2;1;2;\n")
    output = cli("ingest", "files", path, "--instrument", "US:A", "--dry-run", "--lake", lake).out
    for fact in ("semicolons", "close=Last", "ignored: Note", "date order: dmy", "bar 1d: 2 rows of US:A"):
        assert fact in output
    assert "available_at=2024-01-30T21:00:00Z" in output
    assert not lake.exists()


def test_the_command_reads_a_pipe(lake):
    process = spawn_command("ingest", "files", "/dev/stdin", "--instrument", "X:A", "--lake", lake, stdin=-1)
    output, report = process.communicate(ROWS.encode())
    assert (output, report.splitlines()[0]) == (b"", b"version 0: 2 bar")


def test_feather_and_zstd_give_the_events_of_csv(write_file, import_events):
    frame = pl.read_csv(ROWS.encode(), try_parse_dates=True)
    expected = import_events(write_file(ROWS), instrument="X:A")
    feather = write_file(frame.write_ipc(None, compression="lz4").getvalue(), "a.feather")
    assert import_events(feather, instrument="X:A") == expected
    assert import_events(write_file(zstd.compress(ROWS.encode()), "a.csv.zst"), instrument="X:A") == expected


def test_workbook_keeps_every_digit_and_cites_its_row_numbers(tmp_path, import_events, import_error):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        for name, size in (("Trades", 3), ("Faulty", "three")):
            sheet = workbook.add_worksheet(name)
            sheet.write("B2", "My trades")
            sheet.write_row("B4", ["Date", "Time", "Price", "Size"])
            sheet.write_row("B5", [date(2024, 1, 2), None, 1.234567e-9, size])
            sheet.write("C5", time(9, 30), workbook.add_format({"num_format": "hh:mm"}))
    assert "give --sheet, as it has several: Trades, Faulty" in import_error(path, instrument="X:A")
    (trade,) = import_events(path, instrument="X:A", sheet="Trades")
    assert (trade.ts, trade.price, trade.size) == (to_ns("2024-01-02T09:30"), 1.234567e-9, 3)
    assert "line 5, column Size" in import_error(path, instrument="X:A", sheet="Faulty")


def test_arrow_stream_with_categories_is_read_when_compressed(write_file, import_events):
    frame = pl.read_csv(ROWS.encode(), try_parse_dates=True).with_columns(symbol=pl.lit("A", pl.Categorical))
    path = write_file(zstd.compress(frame.write_ipc_stream(None).getvalue()), "a.arrow.zst")
    assert import_events(path, venue="X") == import_events(write_file(ROWS), instrument="X:A")


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.xls", ROWS.encode()), ("a.csv.zst", b"\x50\x2a\x4d\x18" + bytes(4) + zstd.compress(ROWS.encode()))],
    ids=["text named as a workbook", "skippable zstd frame"],
)
def test_csv_is_recognized_by_its_content(write_file, import_events, name, content):
    expected = import_events(write_file(ROWS), instrument="X:A")
    assert import_events(write_file(content, name), instrument="X:A") == expected


def test_opendocument_times_of_day_are_read(tmp_path, import_events):
    names = "".join(
        f'<table:table-cell office:value-type="string" office:string-value="{name}"/>'
        for name in ("Date", "Time", "Price", "Size")
    )
    values = (
        '<table:table-cell office:value-type="date" office:date-value="2024-01-02"/>'
        '<table:table-cell office:value-type="time" office:time-value="PT09H30M05S"/>'
        '<table:table-cell office:value-type="float" office:value="2.5" table:number-columns-repeated="2"/>'
    )
    rows = "".join(f"<table:table-row>{cells}</table:table-row>" for cells in (names, values))
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Trades">{rows}</table:table>')
    (trade,) = import_events(path, instrument="X:A")
    assert (trade.ts, trade.price) == (to_ns("2024-01-02T09:30:05"), 2.5)


def test_point_of_a_number_cell_is_never_a_thousands_separator(tmp_path, import_error):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["Time", "Price", "Size"])
        sheet.write_row("A2", ["2024-01-02 10:00", "10,5", "2,5"])
        sheet.write_row("A3", ["2024-01-02 10:01", 10.125, 2])
    assert "line 3, column Price" in import_error(path, instrument="X:A")


def write_error_cell(tmp_path, write_file, error):
    """Return a workbook and a CSV file of one bar, whose volume is `error`."""
    header, values = ["Date", "Open", "High", "Low", "Close", "Volume"], ["2024-01-02", 1, 1, 1, 1]
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("B2", header)
        sheet.write_row("B3", values)
        sheet.write_formula("G3", "=A1", None, error)
        workbook.add_worksheet()
    return path, write_file(f"\n{','.join(header)}\n{','.join(map(str, values))},{error}\n")


def test_not_available_cell_is_null_as_in_csv(tmp_path, write_file, import_events):
    for path in write_error_cell(tmp_path, write_file, "#N/A"):
        assert [bar.volume for bar in import_events(path, instrument="X:A", timeframe="1d")] == [None]


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!"])
def test_error_cell_raises_as_in_csv(tmp_path, write_file, import_error, error):
    for path in write_error_cell(tmp_path, write_file, error):
        message = import_error(path, instrument="X:A", timeframe="1d")
        assert f"line 3, column Volume: '{error}' is not a number" in message


def test_dbn_without_its_package_names_the_extra(write_file, import_error, monkeypatch):
    monkeypatch.setitem(sys.modules, "databento_dbn", None)
    assert "[databento]" in import_error(write_file(b"DBN\3" + bytes(4), "a.dbn"), venue="X")
