import random

import polars as pl
import pytest

import ingest
import replay
from ingest.undo import undo
from ingest.upkeep import prune
from replay.errors import InputError, LakeError
from replay.times import HOUR, to_ns
from tests.support.helpers import make_bars, read_events
from tests.support.hourly_recording import record_bars


def build_clock_options(day):
    return {"clock": lambda: to_ns(f"2024-06-{day:02}")}


@pytest.mark.parametrize("seed", range(3))
def test_stream_after_undo_equals_that_of_a_lake_without_the_import(lake, tmp_path, seed):
    rng = random.Random(seed)
    # Enough small imports that one of their commits also merges files.
    imports = [
        make_bars(
            [100 + rng.random() * (50 if rng.random() < 0.05 else 1) for _ in range(10)],
            to_ns("2024-01-01") + 10 * HOUR * index,
        )
        for index in range(9)
    ]
    rng.shuffle(imports)
    mistake = (7, 0, 8)[seed]
    for lake_path in (lake, tmp_path / "never"):
        ingest.aggregate(lake_path, "4h")
    versions = [ingest.append(lake, "bar", frame).version for frame in imports]
    ingest.append(tmp_path / "never", "bar", pl.concat(imports[:mistake] + imports[mistake + 1 :]))
    before = read_events(lake)

    undone = undo(lake, versions[mistake])
    assert read_events(lake) == read_events(tmp_path / "never")
    undo(lake, undone.version)
    assert read_events(lake) == before


def test_later_revisions_are_renumbered(lake):
    for day, close in enumerate([1.0, 2.0, 3.0], 1):
        ingest.append(lake, "bar", make_bars([close]), **build_clock_options(day))
    undo(lake, 1)
    assert [(bar.close, bar.revision) for bar in read_events(lake)] == [(1, 0), (3, 1)]
    assert read_events(lake)[1].available_at == to_ns("2024-06-03")


def test_repeated_row_replaces_the_undone_row(lake):
    for known_at in ("2024-02-01", "2024-03-01"):
        ingest.append(lake, "bar", make_bars([1.0]), known_at=known_at)
    undo(lake, 0)
    assert [(bar.available_at, bar.revision) for bar in read_events(lake)] == [(to_ns("2024-03-01"), 0)]


@pytest.mark.parametrize(
    ("frame", "options"), [(make_bars([5.0, 6.0]), {"replace": True}), (make_bars([1.0], trades=4), {})]
)
def test_undo_restores_replaced_and_filled_rows(lake, frame, options):
    ingest.append(lake, "bar", make_bars([1.0, 2.0, 3.0]))
    before = read_events(lake)
    undo(lake, ingest.append(lake, "bar", frame, **options).version)
    assert read_events(lake) == before


def test_undo_keeps_rows_that_were_replaced_later(lake):
    ingest.append(lake, "bar", make_bars([1.0, 2.0, 3.0]))
    ingest.append(lake, "bar", make_bars([5.0, 6.0]), replace=True)
    undo(lake, 0)
    assert [bar.close for bar in read_events(lake)] == [5, 6]


def test_undo_reverts_the_calendar_and_lag_of_the_import(lake):
    ingest.append(lake, "bar", make_bars([1.0], "2024-01-02", "1d", "X:A"), calendar="XTKS", lag="1h")
    undo(lake, 0)
    assert read_events(lake) == []
    ingest.append(lake, "bar", make_bars([1.0], "2024-01-02", "1d", "X:A"), calendar="XNYS")
    assert [bar.available_at for bar in read_events(lake)] == [to_ns("2024-01-02T21:00")]
    with pytest.raises(InputError, match="no longer XTKS"):
        undo(lake, 1)


def test_undo_of_a_split_restores_the_outlier_flag(lake):
    ingest.append(lake, "bar", make_bars([100 + index % 2 for index in range(48)] + [50.0, 50.5]))
    before = read_events(lake)
    split = pl.DataFrame({"instrument": ["SIM:A"], "ts": "2024-01-03", "action": "split", "ratio": 2.0})
    version = ingest.append(lake, "corporate_action", split).version
    assert read_events(lake, kinds="flag") == []
    undo(lake, version)
    assert read_events(lake) == before
    assert [flag.check for flag in read_events(lake, kinds="flag")] == ["outlier"]


def test_fact_that_was_revised_live_is_kept(lake):
    ingest.append(lake, "bar", make_bars([1.0, 2.0]), clock=lambda: to_ns("2024-01-01T02:00"))
    record_bars(lake, make_bars([2.5], "2024-01-01T01:00"), late_ns=HOUR)
    assert "1 rows kept" in str(undo(lake, 0))
    assert [(bar.close, bar.revision) for bar in read_events(lake, kinds="bar")] == [(2, 0), (2.5, 1)]


def test_only_an_import_can_be_undone_and_only_once(lake):
    with pytest.raises(LakeError, match="no lake"):
        undo(lake, 0)
    ingest.append(lake, "bar", make_bars([1.0] * 8))
    ingest.aggregate(lake, "4h")
    with pytest.raises(InputError, match=r"no import \(aggregate 4h\)"):
        undo(lake, 1)
    with pytest.raises(LakeError, match="no version 9"):
        undo(lake, 9)
    undo(lake, 0)
    with pytest.raises(InputError, match="already undone, by version 2"):
        undo(lake, 0)
    assert (read_events(lake), replay.Lake(lake).version) == ([], 2)


def test_ranked_universe_is_rebuilt(lake):
    for name, volume in (("SIM:A", 1.0), ("SIM:B", 9.0)):
        ingest.append(
            lake,
            "bar",
            make_bars([1.0] * 40, timeframe="1d", instrument=name, volume=volume),
            **build_clock_options(1),
        )
    ingest.universe(lake, "top", 1, **build_clock_options(1))
    assert read_events(lake, kinds="universe")[0].instrument == "SIM:B"
    undo(lake, 1, **build_clock_options(2))
    assert {event.instrument for event in read_events(lake)} == {"SIM:A"}
    assert read_events(lake, kinds="universe")[0].member


def test_undo_promotes_a_correction_to_the_initial_revision(cli, lake, tmp_path):
    for location in (lake, tmp_path / "never"):
        ingest.aggregate(location, "2h")
    wrong_version = ingest.append(lake, "bar", make_bars([1.0, 2.0])).version
    right_version = ingest.append(lake, "bar", make_bars([5.0, 6.0])).version
    ingest.append(tmp_path / "never", "bar", make_bars([5.0, 6.0]))
    before = read_events(lake)

    assert cli("ingest", "undo", wrong_version, "--lake", lake).status == 0
    assert read_events(lake) == read_events(tmp_path / "never")
    assert cli("replay", "verify", "--lake", lake).status == 0
    undo(lake, right_version + 1)
    assert read_events(lake) == before


def test_promoted_correction_has_its_own_received_time_and_can_be_undone(lake):
    trade = {"instrument": ["X:A"], "ts": "2024-01-01T00:00:00Z", "trade_id": "1", "size": 1.0}
    for price, received in ((1.0, "2024-01-01T00:00:01Z"), (2.0, "2024-01-01T00:00:09Z")):
        ingest.append(lake, "trade", pl.DataFrame(trade | {"price": price, "received": received}))
    undo(lake, 0)
    assert [(trade.price, trade.available_at, trade.revision) for trade in read_events(lake)] == [
        (2, to_ns("2024-01-01T00:00:09Z"), 0)
    ]
    undo(lake, 1)
    assert read_events(lake) == []


def test_revision_with_known_at_keeps_its_time_when_it_becomes_the_first(lake):
    ingest.append(lake, "bar", make_bars([1.0]))
    ingest.append(lake, "bar", make_bars([2.0]), known_at="2024-03-01", **build_clock_options(1))
    undo(lake, 0)
    assert [(bar.close, bar.available_at) for bar in read_events(lake)] == [(2, to_ns("2024-03-01"))]


@pytest.mark.parametrize("kind", ["bar", "funding"])
def test_undo_restores_nothing_in_pruned_time(lake, kind):
    ingest.append(lake, kind, make_bars([1.0, 2.0, 3.0, 4.0], rate=0.1))
    ingest.append(lake, kind, make_bars([5.0, None, None, 8.0], rate=0.2), replace=True)
    prune(lake, kind, before="2024-01-01T02:00", apply=True)
    assert "2 rows not restored, as their time has been pruned" in str(undo(lake, 1))
    assert [event.ts - to_ns("2024-01-01") for event in read_events(lake, kinds=kind)] == [2 * HOUR, 3 * HOUR]


def test_undo_restores_rows_that_were_imported_after_a_prune(lake):
    ingest.append(lake, "bar", make_bars([1.0, 2.0]))
    prune(lake, "bar", before="2024-02-01", apply=True)
    ingest.append(lake, "bar", make_bars([3.0, 4.0]))
    undo(lake, ingest.append(lake, "bar", make_bars([5.0, 6.0]), replace=True).version)
    assert [bar.close for bar in read_events(lake)] == [3, 4]


def test_undo_restores_rows_of_a_source_that_a_prune_spared(lake):
    ingest.append(lake, "bar", make_bars([1.0, 2.0], instrument="SIM:B"), source="other")
    ingest.append(lake, "bar", make_bars([3.0, 4.0]))
    version = ingest.append(lake, "bar", make_bars([5.0, 6.0]), replace=True).version
    prune(lake, "bar", before="2024-02-01", sources="other", apply=True)
    undo(lake, version)
    assert [bar.close for bar in read_events(lake)] == [3, 4]
