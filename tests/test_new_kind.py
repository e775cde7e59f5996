"""A kind that is added as docs/code.md says, by one class in a copy of the source, works everywhere."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import replay

pytestmark = pytest.mark.slow

AUCTION_CLASS = """
class Auction(Event, frozen=True, tag="auction"):
    kind = "auction"
    spec = KindSpec(
        availability=traits.ON_RECEIPT,
        primary_key=("ts", "auction_id"),
        series_key=(),
        sequence_field="auction_id",
        price_fields=("clearing_price",),
        size_fields=("paired_size",),
        choices={"phase": ("opening", "closing")},
        ts_type="tick",
        is_market_data=True,
        is_prunable=True,
    )

    auction_id: Id
    clearing_price: float
    paired_size: float
    phase: str | None = None


"""
AUCTIONS_CSV = """instrument,ts,received,clearing_price,paired_size,phase
US:A,2024-01-02T14:30:00Z,2024-01-02T14:30:01Z,101,10,Opening
US:A,2024-01-02T14:30:00Z,2024-01-02T14:30:01Z,100,20,opening
US:A,2024-01-02T22:00:00Z,2024-01-02T21:59:59Z,102,30,closing
"""
ALL_AUCTIONS = ("--from", "2024-01-01", "--to", "now", "--kind", "auction")


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    for package in ("replay", "ingest"):
        shutil.copytree(Path(replay.__file__).parent.parent / package, directory / package)
    module = directory / "replay" / "events.py"
    module.write_text(module.read_text().replace("class Bar(", AUCTION_CLASS + "class Bar("))
    return directory


@pytest.fixture
def run_command(source_directory, lake):
    """Import the auctions into a released lake. Return a function that runs a command and parses its rows."""

    def run_command(*arguments, stdin=""):
        process = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=source_directory,
            env=os.environ | {"REPLAY_LAKE": str(lake)},
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]

    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", lake)
    (path := lake.parent / "auctions.csv").write_text(AUCTIONS_CSV)
    run_command("ingest", "files", path)
    return run_command


def get_values(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_new_kind_is_stamped_imported_read_and_pruned(run_command, lake):
    run_command("ingest", "files", lake.parent / "auctions.csv")
    events = run_command("replay", *ALL_AUCTIONS)
    assert [
        (row["available_at"][11:19], row["auction_id"], row["clearing_price"], row["phase"]) for row in events
    ] == [
        ("14:30:01", "0", 101, "opening"),
        ("14:30:01", "1", 100, "opening"),
        ("22:00:00", "0", 102, "closing"),
    ]
    assert pl.scan_delta(str(lake)).filter(kind="auction").collect()["paired_size"].sum() == 60
    assert run_command("replay", "read", "auction", "--as-of", "2024-01-02T14:30") == []

    (split_path := lake.parent / "split.csv").write_text(
        "instrument,ex_date,action,ratio\nUS:A,2024-01-03,split,2\n"
    )
    run_command("ingest", "files", split_path)
    adjusted = run_command("replay", "read", "auction", "--as-of", "now", "--adjust", "splits", "--last", "1")
    assert get_values(adjusted, "clearing_price", "paired_size") == [(51, 60)]

    run_command("ingest", "prune", "--kind", "auction", "--before", "2024-01-02T20:00", "--yes")
    assert run_command("replay", *ALL_AUCTIONS) == events[2:]


def test_new_kind_is_recorded_and_published(run_command, topic):
    row = {
        "kind": "auction",
        "instrument": "US:A",
        "ts": "2024-01-03T14:30:00Z",
        "clearing_price": 99,
        "paired_size": 5,
    }
    run_command("ingest", "live", "--stdin", stdin=json.dumps(row) + "\n")
    events = run_command("replay", *ALL_AUCTIONS)
    assert get_values(events, "clearing_price") == [(101,), (100,), (102,), (99,)]
    assert events[-1]["available_at"] > "2025"

    window = ("--from", "2024-01-01", "--to", events[-1]["available_at"], "--kind", "auction")
    run_command("replay", "publish", topic.url, *window)
    assert run_command("replay", *window, "--kafka", topic.url) == events
