"""Input at and past each limit in docs/limits.md, given to the real command under a cap on its memory."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile
import zlib
from compression import zstd
from datetime import date
from functools import cache
from itertools import count
from types import SimpleNamespace

import databento_dbn as dbn
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tests.support.helpers import read_events
from tests.support.polygon_server import API_KEY
from tests.support.web_server import MockResponse, WebServer

MIB = 2**20
CAP_BYTES = 1_500 * 10**6
# Each command gets a fork of one process, since the imports take longer than an error exit.
RUNNER = f"""
import json, os, resource, sys
import exchange_calendars, ingest.cli.files, ingest.cli.vendors
for order in sys.stdin:
    if not os.fork():
        directory, stdin, arguments = json.loads(order)
        os.chdir(directory)
        os.dup2(os.open(stdin, os.O_RDONLY), 0)
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        resource.setrlimit(resource.RLIMIT_DATA, ({CAP_BYTES}, {CAP_BYTES}))
        os._exit(ingest.cli.main(arguments))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
# The cap counts what threads and allocators reserve, which grows with the machine's cores.
FRUGAL = {"POLARS_MAX_THREADS": "2", "OMP_NUM_THREADS": "2", "ARROW_DEFAULT_MEMORY_POOL": "system"}

HEADER, ROW = b"ts,price,size", b"1704067200,1,1"
TRADE = b'"ts":1704067200,"price":1,"size":1'
FACTS = b'{"cik":1,"facts":{},"x":'
PLAIN = {"use_dictionary": False, "write_statistics": False}
DEEP = b"[" * 200_000 + b"]" * 200_000


@pytest.fixture(scope="module")
def capped():
    environment = os.environ | FRUGAL | {"POLYGON_API_KEY": API_KEY, "SEC_USER_AGENT": "A a@example.com"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUNNER], env=environment, text=True, **pipes) as process:
        yield process


@pytest.fixture
def ingest(capped, tmp_path, lake):
    """Return a function that runs `ingest` and returns its exit status and stderr."""

    def run(*arguments, stdin=os.devnull):
        order = [str(tmp_path), str(stdin), [*map(str, arguments), "--lake", str(lake)]]
        print(json.dumps(order), file=capped.stdin, flush=True)
        return int(capped.stdout.readline()), (tmp_path / "output").read_text()

    return run


@pytest.fixture
def get_error(ingest, lake):
    def get_error(*arguments):
        status, output = ingest(*arguments)
        assert status in (1, 2), output
        assert not (lake / "_delta_log").exists() or read_events(lake) == []
        (line,) = (line for line in output.splitlines() if line != "nothing to store")
        assert len(line) < 400
        return line

    return get_error


def build_gzip(start, repeated, mebibytes):
    """Members of a gzip follow one another, so a huge one is quick to make."""
    return gzip.compress(start) + gzip.compress(repeated * (MIB // len(repeated))) * mebibytes


def build_zip(contents, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(
        out := io.BytesIO(), "w", compression, compresslevel=1 if compression else None
    ) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return out.getvalue()


def build_parquet(rows=3, options=None, **columns):
    times = 1_704_067_200 + np.arange(rows)
    table = pa.table({"ts": times, "price": np.ones(rows), "size": np.ones(rows)} | columns)
    pq.write_table(table, out := io.BytesIO(), store_schema=False, **(options or {}))
    return out.getvalue()


def repeat_text(text, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


def build_nested_array(levels):
    dtype = pa.int8()
    for _ in range(levels):
        dtype = pa.struct([("a", dtype)])
    return pa.nulls(3, dtype)


def build_json_keys(number):
    return b",".join(b'"k%d":1' % key for key in range(number))


def build_feather(rows, batch_count=1, **columns):
    batch = pa.record_batch({"price": np.zeros(rows)} | columns)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(out := io.BytesIO(), batch.schema, options=options) as writer:
        for _ in range(batch_count):
            writer.write_batch(batch)
    return out.getvalue()


def build_workbook(cells):
    with xlsxwriter.Workbook(out := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        for address, value in cells.items():
            sheet.write(address, value)
    return out.getvalue()


def build_dbn_metadata(symbol_count):
    interval = SimpleNamespace(start_date=date(1970, 1, 1), end_date=date(9999, 1, 1), symbol="1")
    mappings = [SimpleNamespace(raw_symbol=str(index), intervals=[interval]) for index in range(symbol_count)]
    symbol_types = dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID
    return bytes(dbn.Metadata("TEST", 0, *symbol_types, dbn.Schema.TRADES, mappings=mappings))


OVERSIZED_FILES = {
    "expands.json.zst": (lambda: zstd.compress(b"[[") + zstd.compress(b" " * MIB) * 4_000, "200 times"),
    "expands.feather": (lambda: build_feather(MIB, 8), "200 times"),
    "batch.feather": (lambda: build_feather(150 * MIB), "1 GiB of memory"),
    "corners.xlsx": (lambda: build_workbook({"A1": 1, "XFD1048576": 2}), "1 GiB of memory"),
    "metadata.dbn": (lambda: b"DBN\3" + (65 * MIB).to_bytes(4, "little"), "64 MiB"),
    "mappings.dbn": (lambda: build_dbn_metadata(100), "10,000,000 days"),
    "line.csv": (
        lambda: HEADER + b"\n" + (ROW + b"\n") * 10_000 + b"1" * 2 * MIB + b"\n",
        "1,048,576 characters",
    ),
    "line.jsonl.gz": (lambda: build_gzip(b'{"a":"', b"a", 4_000), "1,048,576 characters"),
    "columns.csv": (lambda: HEADER + b";,1" * 300_000 + b"\n" + ROW, "10,000 columns"),
    "cell.csv": (lambda: HEADER + b",note\n" + ROW + b"," + b"a" * 900_000, "131,072 characters"),
    "text.csv": (lambda: HEADER + b",conditions\n" + ROW + b"," + b"a" * 1_001, "1,000 bytes"),
    "number.csv": (lambda: HEADER + b"\n" + ROW + b"0" * 100_000, "limit of 1e+30"),
    "keys.jsonl": (lambda: b"{" + build_json_keys(251) + b"}", "250 different keys"),
    "deep.jsonl": (lambda: b'{"a":1}\n{"a":' + DEEP + b"}", "line 2: JSON is nested past the limit of 100"),
    "deep.json": (lambda: b"[" * 101 + b"]" * 101, "100 levels"),
    "row.json": (lambda: b"[[" + b"{}," * MIB + b"1]]", "1,048,576 bytes"),
    "values.json": (lambda: b"[" + b"[]," * 10_000_000 + b"[]]", "10,000,000 values"),
    "large.json": (lambda: b"[[" + b" " * 128 * MIB, "128 MiB"),
    "deep-facts.json": (lambda: FACTS + DEEP + b"}", "100 levels"),
    "large-facts.json": (lambda: FACTS + b" " * 64 * MIB + b"1}", "64 MiB"),
    "expands.json.gz": (lambda: build_gzip(b"[[", b" ", 4_000), "200 times"),
    "expands.zip": (lambda: build_zip({"a.csv": bytes(40 * MIB)}, zipfile.ZIP_ZSTANDARD), "200 times"),
    "gzips.zip": (
        lambda: build_zip(dict.fromkeys(map("{}.csv.gz".format, range(200)), build_gzip(HEADER, b"\n", 8))),
        "200 times",
    ),
    "members.zip": (lambda: build_zip({f"{index:01000}.csv": "" for index in range(17_000)}, 0), "16 MiB"),
    "zips.zip": (lambda: build_zip({"a.zip": build_zip({"a.csv": HEADER})}), "an archive in an archive"),
    "other.tar.xz": (lambda: b"\xfd7zXZ\0", "unpack it"),
    "footer.parquet": (lambda: build_parquet()[:-8] + (65 * MIB).to_bytes(4, "little") + b"PAR1", "64 MiB"),
    "columns.parquet": (
        lambda: build_parquet(1, **{f"c{at}": [1] for at in range(10_000)}),
        "10,000 columns",
    ),
    "deep.parquet": (lambda: build_parquet(note=build_nested_array(200)), "limit is 100"),
    "expands.parquet": (
        lambda: build_parquet(1, PLAIN | {"compression": "zstd"}, note=["a" * 40 * MIB]),
        "200 times",
    ),
    "text.parquet": (
        lambda: build_parquet(50_000, conditions=repeat_text("a" * 500_000, 50_000)),
        "1,000 bytes",
    ),
    "group.parquet": (
        lambda: build_parquet(1, PLAIN, conditions=["a" * 129 * MIB]),
        "128 MiB plus 64 bytes a row",
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_a_file_past_a_limit_is_refused(get_error, tmp_path, name):
    content, limit = OVERSIZED_FILES[name]
    (path := tmp_path / name).write_bytes(content())
    output = get_error("files", name, "--instrument", "X:A")
    path.unlink()
    assert name in output
    assert limit in output


WITHIN_THE_LIMITS = {
    "columns.csv": (lambda: HEADER + b",c" * 9_997 + (b"\n" + ROW + b"," * 9_997) * 2, 2),
    "sparse.jsonl": (lambda: b"{%s,%s}\n" % (TRADE, build_json_keys(247)) + b"{}\n" * 400_000, 1),
    "deep.jsonl": (lambda: b'{%s,"a":%s}' % (TRADE, b"[" * 99 + b"]" * 99), 1),
    "text.parquet": (lambda: build_parquet(4_000, note=repeat_text("a" * 500_000, 4_000)), 4_000),
}


@pytest.mark.parametrize("name", WITHIN_THE_LIMITS)
def test_a_small_file_that_expands_to_gigabytes_of_cells_is_stored(ingest, tmp_path, lake, name):
    content, trades = WITHIN_THE_LIMITS[name]
    (tmp_path / name).write_bytes(content())
    status, output = ingest("files", name, "--instrument", "X:A")
    assert status == 0, output
    assert [trade.price for trade in read_events(lake)] == [1] * trades


def test_a_stream_without_end_is_refused(get_error):
    assert "line past the limit of 128 MiB" in get_error("files", "/dev/zero", "--instrument", "X:A")
    memo = ("--instrument", "US:A", "--memo", "1", "--effective", "2024-01-02")
    assert "limit of 64 MiB" in get_error("memo", "/dev/zero", *memo)


@pytest.mark.parametrize(
    ("value", "message"), [(b"1" * MIB, "64 KiB"), (b"[" * 30_000, "")], ids=["large", "deep"]
)
def test_options_past_a_limit_are_refused(get_error, tmp_path, value, message):
    (tmp_path / "pit-replay.toml").write_bytes(b"a = " + value)
    output = get_error("files", "a.csv")
    assert "pit-replay.toml" in output
    assert message in output


def test_live_lines_past_a_limit_are_rejected_and_the_next_is_recorded(ingest, tmp_path, lake):
    trade = b'{"kind":"trade","instrument":"X:A","ts":"2024-01-01T00:00Z","price":1,"size":1'
    with (path := tmp_path / "lines").open("wb") as lines:
        lines.seek(64 * MIB)
        lines.writelines([b"\n", trade, b',"a":', DEEP, b"}\n", trade, b"}\n"])
    status, output = ingest("live", "--stdin", stdin=path)
    assert status == 0, output
    assert "longer than 1,048,576 bytes" in output
    assert len((lake / "_journal/rejected.jsonl").read_text().splitlines()) == 2
    assert [trade.price for trade in read_events(lake)] == [1]


RANGE = ("--from", "2024-01-02", "--to", "2024-01-03")
VENDORS = {
    "sec": ("sec", "--symbol", "A=1"),
    "polygon": ("polygon", "splits", *RANGE),
    "binance": ("binance", "--symbol", "A", "--timeframe", "1m", *RANGE),
    "ccxt": ("ccxt", "binance", "--symbol", "BTC/USDT", *RANGE),
    "live": ("live", "--ccxt", "binance", "--symbol", "BTC/USDT"),
}


@pytest.fixture
def vendor():
    with WebServer().run_in_thread() as server:
        yield server


@pytest.mark.parametrize("name", VENDORS)
def test_a_reply_that_expands_past_the_limit_is_refused(get_error, vendor, name):
    vendor.intercept = lambda request: MockResponse(
        generate_endless_gzip(), headers={"Content-Encoding": "gzip"}
    )
    assert "limit of 64 MiB" in get_error(*VENDORS[name], "--endpoint", vendor.url)


@cache
def generate_endless_gzip():
    """2 GB of spaces, without an end. After a full flush, each further block is the same."""
    packer = zlib.compressobj(wbits=31)
    first, next_ = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + next_ * 2_000


@pytest.mark.parametrize(
    ("name", "reply", "limit"),
    [
        ("sec", MockResponse(FACTS + DEEP + b"}"), "100 levels"),
        ("polygon", MockResponse(b'{"x":' + DEEP + b"}"), "100 levels"),
        (
            "polygon",
            MockResponse(gzip.compress(gzip.compress(b"{}")), headers={"Content-Encoding": "gzip, gzip"}),
            "encoding",
        ),
        ("binance", MockResponse(b"0" * 64, headers={"Content-Length": 65 * 2**30}), "65,536 MiB"),
    ],
    ids=range(4),
)
def test_other_replies_past_a_limit_are_refused(get_error, vendor, name, reply, limit):
    vendor.enqueue_responses(*[MockResponse(b"0" * 64)] * (name == "binance"), reply)
    assert limit in get_error(*VENDORS[name], "--endpoint", vendor.url)


@pytest.mark.parametrize(("rows", "padding", "limit"), [(50_000, 0, "250,000 rows"), (0, 8 * MIB, "64 MiB")])
def test_pages_without_end_are_refused(get_error, vendor, rows, padding, limit):
    split = {"ticker": "A", "execution_date": "2024-01-02", "split_from": 1, "split_to": 2}
    start, pages = json.dumps([split] * rows).encode() + b" " * padding, count()
    vendor.intercept = lambda request: MockResponse(
        b'{"results":%s,"next_url":"/more?page=%d"}' % (start, next(pages))
    )
    assert limit in get_error(*VENDORS["polygon"], "--endpoint", vendor.url)
