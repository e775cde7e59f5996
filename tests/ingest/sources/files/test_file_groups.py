"""Small files that are read as a group give the same lake, report and error as when each is read alone."""

import random
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from ingest.delivery import Options
from ingest.sources.files import ParseOptions, file_groups, import_files, read_files
from replay.errors import InputError
from replay.times import to_ns
from tests.support.helpers import compute_digest

DAILY = {"step": timedelta(days=1), "time_format": "%Y-%m-%d"}
STYLES = {
    "hourly": {},
    "epochs": {"time_format": "%s"},
    "daily": DAILY,
    "named by file": DAILY | {"symbol_count": 0},
    "several symbols": {"symbol_count": 2},
    "two columns": {"time_format": "%Y%m%d,%H%M%S", "time_header": "date,time"},
    "day first": DAILY | {"time_format": "%d/%m/%Y", "day": 10},
    "four hours": {"step": timedelta(hours=4), "hour": 1},
    "trades": {"value_header": "price,size"},
}
VARIATIONS = [
    {"step": timedelta(minutes=5)},
    {"step": timedelta(days=7)},
    {"row_count": 1},
    {"row_count": 0},
    {"time_format": "%m/%d/%Y", "day": 10},
    {"time_format": "%d/%m/%Y", "day": 2},
    {"time_format": "%s000"},
    {"price": '"10,5"'},
    {"price": '"1,050"'},
    {"price": '"1,050.5"'},
    {"price": "null"},
    {"price": "null", "step": timedelta(days=2)},
    {"last_price": "null"},
    {"last_price": "ten"},
    {"last_price": "1e40"},
    {"last_price": "1,2"},
    {"title": "Prices of the day\n\n"},
    {"symbol": "A"},
    {"symbol": "A", "last_price": "11"},
    {"symbol": "A", "day": 3, "hour": 9},
    {"year": 2031},
    {"footer": "Data provided by the vendor\n\n"},
    {"footer": "1,2\n"},
    {"note": '"two\nlines"'},
]
IMPORT_OPTIONS = [{}, {}, {"venue": "US"}, {"tz": "Europe/Paris"}, {"lag": "15m"}, {"date_order": "dmy"}]


def format_file(
    symbol,
    *,
    symbol_count=1,
    row_count=5,
    year=2024,
    day=2,
    hour=0,
    step=timedelta(hours=1),
    time_format="%Y-%m-%dT%H:%M:%SZ",
    time_header="ts",
    value_header="open,high,low,close",
    price="10.5",
    last_price=None,
    title="",
    footer="",
    note="",
):
    lines = [f"{title}{'symbol,' * bool(symbol_count)}{time_header},{value_header},note"]
    for index in range(row_count):
        time = (datetime(year, 1, day, hour, tzinfo=UTC) + index * step).strftime(time_format)
        prices = [last_price if last_price and index == row_count - 1 else price]
        values = ",".join(prices * len(value_header.split(",")))
        prefixes = [f"{symbol * (count + 1)}," for count in range(symbol_count)] or [""]
        lines += [f"{prefix}{time},{values},{note}" for prefix in prefixes]
    return "\n".join([*lines, footer])


def write_files(directory, style, variations):
    """Write the files A.csv, B.csv and so on, one for each of `variations`."""
    directory.mkdir()
    for symbol, variation in zip("ABCDEFG", variations, strict=False):
        (directory / f"{symbol}.csv").write_text(format_file(**({"symbol": symbol} | style | variation)))
    return directory


def assert_same_when_alone(tmp_path, monkeypatch, imports):
    """Run `imports`, which are pairs of a path and options, with groups and without. Return the results."""

    def run_import(lake, path, options):
        try:
            report = import_files(lake, path, clock=lambda: to_ns("2030-01-01"), **({"venue": "X"} | options))
        except InputError as error:
            return str(error)
        return report, report.version is not None and compute_digest(lake)

    together = [run_import(tmp_path / "together", *arguments) for arguments in imports]
    monkeypatch.setattr(file_groups, "MAX_GROUP_FILES", 1)
    assert together == [run_import(tmp_path / "alone", *arguments) for arguments in imports]
    return together


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 8)) for seed in range(40)]
)
def test_random_files_import_as_when_read_alone(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    style, options = generator.choice(list(STYLES.values())), generator.choice(IMPORT_OPTIONS)
    imports = []
    for index in range(2):
        variations = [generator.choice(VARIATIONS) if generator.random() < 0.3 else {} for _ in range(4)]
        path = write_files(tmp_path / str(index), style, variations)
        path = shutil.make_archive(path, "zip", path) if generator.random() < 0.3 else path
        imports.append((path, options | {"replace": generator.random() < 0.3}))
    assert_same_when_alone(tmp_path, monkeypatch, imports)


@pytest.mark.slow
@pytest.mark.parametrize("variation", VARIATIONS, ids=str)
def test_one_different_file_imports_as_when_read_alone(tmp_path, monkeypatch, variation):
    path = write_files(tmp_path / "files", {}, [{}, {}, variation, {}])
    assert_same_when_alone(tmp_path, monkeypatch, [(path, {})])


@pytest.mark.parametrize("style", [name for name in STYLES if name != "day first"])
def test_similar_files_are_one_batch(tmp_path, style):
    path = write_files(tmp_path / "files", STYLES[style], [{}] * 3)
    [batch] = read_files(path, Options(venue="X"), ParseOptions(), allows_groups=True)
    alone = list(read_files(path, Options(venue="X")))
    assert [(part.origin, part.frame.rows()) for part in batch.split_group()] == [
        (part.origin, part.frame.rows()) for part in alone
    ]


def test_stooq_files_are_one_batch(tmp_path, write_file):
    header = "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>,<OPENINT>"
    for symbol in "AB":
        write_file(f"{header}\n{symbol}.US,D,20240102,000000,1,1,1,1,5,0\n", f"{symbol.lower()}.us.txt")
    [batch] = read_files(tmp_path, Options(venue="US"), ParseOptions(preadjusted=True), allows_groups=True)
    assert batch.frame["instrument", "timeframe"].rows() == [("A", "1d"), ("B", "1d")]


def test_a_decimal_mark_does_not_carry_over_to_another_file(tmp_path, monkeypatch):
    path = write_files(tmp_path / "files", {}, [{"price": '"10,5"'}, {"price": '"1,050"'}])
    [message] = assert_same_when_alone(tmp_path, monkeypatch, [(path, {})])
    assert "B.csv, line 2" in message
    assert "--decimal" in message


def test_a_bar_does_not_end_at_a_bar_of_another_file(tmp_path, monkeypatch):
    # Clocks go back on 27 October, so the last bar of A.csv may last an hour longer.
    style = {"symbol": "A", "step": timedelta(hours=4), "time_format": "%Y-10-%dT%H:%M:%SZ"}
    path = write_files(tmp_path / "files", style, [{"day": 26, "hour": 6}, {"day": 27, "hour": 2}])
    [(report, _)] = assert_same_when_alone(tmp_path, monkeypatch, [(path, {})])
    assert report.added["bar"] == 10


def test_the_first_invalid_file_is_reported(tmp_path, monkeypatch):
    path = write_files(tmp_path / "files", {}, [{}, {"last_price": "1e40"}, {"last_price": "1,2"}])
    [message] = assert_same_when_alone(tmp_path, monkeypatch, [(path, {})])
    assert "B.csv, line 6" in message


@pytest.mark.parametrize("variation", [{"note": '"two\nlines"'}, {"title": "Prices of the day\n\n"}], ids=str)
def test_an_error_cites_the_line_within_its_own_file(tmp_path, monkeypatch, variation):
    path = write_files(tmp_path / "files", {}, [variation, {"last_price": "ten"}])
    [message] = assert_same_when_alone(tmp_path, monkeypatch, [(path, {})])
    assert "B.csv, line 6" in message


def test_an_unclosed_quotation_mark_does_not_extend_into_the_next_file(tmp_path, monkeypatch):
    variations = [{"row_count": 1, "note": '"open'}, {"row_count": 1, "note": 'closed"'}, {}]
    path = write_files(tmp_path / "files", {}, variations)
    [(report, _)] = assert_same_when_alone(tmp_path, monkeypatch, [(path, {"timeframe": "1h"})])
    assert report.added["bar"] == 7


def test_each_footer_is_counted_once(tmp_path, monkeypatch):
    path = write_files(tmp_path / "files", {"footer": "Data provided by the vendor\n"}, [{}] * 3)
    [(report, _)] = assert_same_when_alone(tmp_path, monkeypatch, [(path, {})])
    assert report.counts["lines of notes skipped"] == 3


def test_replace_clears_the_range_of_each_file(tmp_path, monkeypatch):
    stored = write_files(tmp_path / "stored", {}, [{"row_count": 60}])
    new = write_files(tmp_path / "new", {"symbol": "A", "price": "11"}, [{}, {"day": 4}])
    _, (report, _) = assert_same_when_alone(tmp_path, monkeypatch, [(stored, {}), (new, {"replace": True})])
    assert report.counts["stored rows replaced"] == 10
