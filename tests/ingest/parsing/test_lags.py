"""The scope of a remembered lag."""

import polars as pl

import ingest
from ingest.commit.lake_writer import open_writer
from ingest.undo import undo
from replay.times import HOUR, MINUTE
from tests.support.helpers import compute_digest, make_bars, read_events


def get_lags_in_minutes(lake, **filters):
    return {
        (bar.instrument, bar.source, bar.close): (bar.available_at - bar.ts - HOUR) // MINUTE
        for bar in read_events(lake, kinds="bar", timeframes="1h", **filters)
    }


def test_order_of_imports_does_not_spread_a_lag(tmp_path):
    signal = pl.DataFrame({"instrument": ["X:A"], "ts": "2024-01-01T00:00Z", "rate": 0.1})
    imports = [
        ("funding", signal, {"lag": "15m"}),
        ("bar", make_bars([1], instrument="Y:A"), {"lag": "10m"}),
        ("bar", make_bars([1], instrument="X:A"), {}),
        ("bar", make_bars([1], instrument="Y:B"), {"source": "other"}),
    ]
    for name, ordered in (("forward", imports), ("backward", imports[::-1])):
        for kind, frame, options in ordered:
            ingest.append(tmp_path / name, kind, frame, **options)
    assert compute_digest(tmp_path / "forward") == compute_digest(tmp_path / "backward")
    assert get_lags_in_minutes(tmp_path / "forward") == {
        ("X:A", "user", 1): 0,
        ("Y:A", "user", 1): 10,
        ("Y:B", "other", 1): 0,
    }


def test_remembered_lag_is_applied_by_venue_and_reported(cli, lake, tmp_path):
    ingest.append(lake, "bar", make_bars([1], instrument="X:A"), lag="15m")
    path = tmp_path / "bars.csv"
    pl.concat(make_bars([None, 2], instrument=name) for name in ("Y:A", "X:B", "Y:B")).write_csv(path)
    result = cli("ingest", "files", path, "--source", "user", "--lake", lake)
    assert "1 bar rows with a lag of 0:15:00" in result.err
    assert "lag" not in str(ingest.append(lake, "bar", make_bars([3], instrument="X:C"), lag="0"))
    assert get_lags_in_minutes(lake) == {
        ("X:A", "user", 1): 15,
        ("X:B", "user", 2): 15,
        ("X:C", "user", 3): 0,
        ("Y:A", "user", 2): 0,
        ("Y:B", "user", 2): 0,
    }


def test_constructed_bars_wait_only_for_their_own_venues_lag(lake):
    ingest.append(lake, "bar", make_bars([1, 2], instrument="X:A"), lag="15m")
    ingest.append(lake, "bar", make_bars([1, 2], instrument="Y:A"))
    ingest.aggregate(lake, "2h")
    assert [(bar.instrument, bar.available_at - bar.ts) for bar in read_events(lake, timeframes="2h")] == [
        ("Y:A", 2 * HOUR),
        ("X:A", 2 * HOUR + 15 * MINUTE),
    ]


def test_lag_stored_by_source_alone_applies_only_to_kinds_and_venues_that_the_lake_held(lake):
    ingest.append(lake, "bar", make_bars([1], instrument="X:A"))
    with open_writer(lake) as writer:
        writer.commit("append bar", lambda transaction: transaction.settings.lags_ns.update(user=15 * MINUTE))
    for closes in ([None, 2], [None, None, 3]):
        ingest.append(lake, "bar", pl.concat(make_bars(closes, instrument=name) for name in ("X:A", "Y:A")))
    undo(lake, 1)
    ingest.append(lake, "bar", make_bars([None, None, None, 4], instrument="X:A"))
    assert list(get_lags_in_minutes(lake, instruments="X:A").values()) == [0, 15, 15, 0]
    assert list(get_lags_in_minutes(lake, instruments="Y:A").values()) == [0, 0]
