"""Format 2: user-defined kinds, quotes, books and the other columns that release 0.2.0 cannot read.

Every later release must pass these tests on the same fixture. It is unedited, except that `location` in its
first log entry is `file:///lake/`.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns
from tests.support.helpers import ALL_TIME, ManualClock, compute_digest, make_bars, read_events
from tests.support.schedules import simulate_crash

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = ["0 0000000000000000", "2 84ddad918f85370f", "2 84ddad918f85370f", "8 688790cf3eafe7ca"]
IDENTITY = {"instrument": "SIM:A", "ts": "2024-01-01T00:00:00Z"}


def compute_digests(lake, version_count):
    return [str(replay.Lake(lake, version).stream(**ALL_TIME).digest()) for version in range(version_count)]


def get_format(lake):
    return replay.Lake(lake).log.load_latest().state.format


def test_fixture_keeps_its_digests_and_values(lake, cli):
    shutil.copytree(FIXTURES / "format-2", lake)
    assert compute_digests(lake, len(VERSIONS)) == VERSIONS
    assert str(compute_digest(lake)) == "10 09db7409ccc4c2f1"
    news = replay.Lake(lake).read("news", as_of="now")
    assert news.select(
        "instrument", "Headline", "price", "is_final", pl.col("due").dt.month(), "score"
    ).rows() == [
        ("", "rates", None, None, None, None),
        ("SIM:A", "up", 3, False, 2, 0.5),
    ]
    events = {event.kind: event for event in read_events(lake)}
    assert (events["quote"].ask, events["book"].bid_prices, events["instrument"].currency) == (
        2.5,
        [1.5, 1],
        "USD",
    )
    assert cli("replay", "verify", "--lake", lake).status == 0
    ingest.compact(lake)
    assert str(compute_digest(lake)) == "10 09db7409ccc4c2f1"


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("quote", {"bid": 1.0}),
        ("instrument", {"state": "listed", "currency": "USD"}),
        ("news", {"close": "up"}),
    ],
)
def test_format_1_lake_becomes_format_2_only_for_new_content(lake, kind, values):
    shutil.copytree(FIXTURES / "format-1", lake)
    digests = compute_digests(lake, 6)
    ingest.append(lake, "bar", make_bars([1.0], instrument="SIM:OTHER"))
    assert get_format(lake) == 1
    before = read_events(lake)
    if kind == "news":
        ingest.define_kind(lake, kind, {"close": str})
    ingest.append(lake, kind, [IDENTITY | values | {"instrument": "SIM:NEW"}], lag="0s", backdate=True)
    assert get_format(lake) == 2
    assert [event for event in read_events(lake) if event.instrument != "SIM:NEW"] == before
    assert compute_digests(lake, 6) == digests
    assert len(pl.read_delta(str(lake)).filter(instrument="SIM:NEW")) == 1


def test_recorder_raises_the_format_at_its_first_quote(lake):
    resources = ExitStack()
    recorder = resources.enter_context(ingest.Recorder(lake, clock=ManualClock(to_ns("2024-01-02"))))
    recorder.record("quote", [IDENTITY | {"bid": 1.0}])
    simulate_crash(resources)
    assert get_format(lake) == 2
