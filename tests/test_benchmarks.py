"""The benchmarks still run and their sides still agree. No test here asserts a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
import pytest

from benchmarks import __main__ as command
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.peers import environment
from benchmarks.processes import with_peak_memory
from benchmarks.report import Measurement, ResultRow, SkippedRow, at_least, at_most
from benchmarks.suites import list_suites, load_suite
from benchmarks.timing import measure_best_times
from benchmarks.workloads import RandomWalk, generate_mixed_commits

TINY = 0.002
ROW_COUNTS = {
    "aggregate": 1,
    "append": 4,
    "batches": 2,
    "cli": 6,
    "events": 4,
    "memory": 4,
    "mixed": 1,
    "reads": 6,
    "size": 1,
    "startup": 3,
}
"""A suite that is not listed runs too, and must report at least one row."""
PEER_SUITES = {"arcticdb", "arcticdb_tail", "books", "csp", "nautilus"}
"""These install their peer."""


@pytest.fixture(scope="module")
def bench(tmp_path_factory: pytest.TempPathFactory) -> Bench:
    return Bench(tmp_path_factory.mktemp("bench"), TINY, repeats=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*list_suites(), *ROW_COUNTS} - PEER_SUITES))
def test_a_suite_reports_its_rows(bench: Bench, name: str) -> None:
    rows = list(load_suite(name)(bench))
    assert rows
    assert len({row.measure for row in rows}) == ROW_COUNTS.get(name, len(rows))
    for row in rows:
        if isinstance(row, SkippedRow):
            pytest.skip(row.reason)
        assert row.ours.value > 0
        assert row.to_markdown().endswith(("| met |", "| MISSED |"))


@pytest.mark.parametrize("name", ["arcticdb", "arcticdb_tail", "csp", "nautilus"])
def test_a_peer_is_skipped_without_uv(bench: Bench, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(environment, "find_uv", lambda: None)
    [row] = load_suite(name)(bench)
    assert "skipped: uv is neither" in row.to_markdown()


def test_the_command_prints_the_hardware_and_a_table(capsys: pytest.CaptureFixture[str]) -> None:
    assert command.main("size", scale=TINY) == 0
    hardware, _, header, _, row = capsys.readouterr().out.splitlines()
    assert "cores" in hardware
    assert header == "| Measure | Ours | Peer | Ratio | Target | Result |"
    assert row.startswith("| size, deep |")


def test_a_broken_suite_fails_the_run_and_the_next_still_runs(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    def run_broken_suite(bench: Bench) -> Iterator[ResultRow]:
        raise AssertionError("the sides differ")

    monkeypatch.setattr(
        command, "load_suite", lambda name: run_broken_suite if name == "events" else load_suite(name)
    )
    assert command.main("events", "size", scale=TINY) == 1
    *_, failure, row = capsys.readouterr().out.splitlines()
    assert "FAILED" in failure
    assert row.startswith("| size, deep |")


def test_unknown_suite_exits_with_its_name() -> None:
    with pytest.raises(SystemExit, match="unknown suite 'event'"):
        command.main("event")


def test_a_target_bounds_the_ratio_unless_it_is_absolute() -> None:
    targets = at_least(2), at_least(2.1), at_most(2), at_most(1.9), at_most(5, absolute=True)
    rows = [ResultRow("", Measurement(6, "ms"), target, Measurement(3, "ms")) for target in targets]
    assert [row.is_met for row in rows] == [True, False, True, False, False]


def test_the_warm_up_round_does_not_count() -> None:
    assert measure_best_times(
        [iter([1.0, 3.0, 2.0]).__next__, iter([9.0, 4.0, 5.0]).__next__], repeats=2
    ) == [2, 4]


def test_different_values_or_order_fail_the_equality_check() -> None:
    bars = RandomWalk(2, "1h").generate_bars(3)
    for other in (bars.reverse(), bars.head(5), bars.with_columns(pl.col("close") + 1e-9)):
        with pytest.raises(AssertionError):
            require_same_rows(bars, other)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="the inherited peak is a Linux trap")
def test_peak_memory_is_the_childs_own() -> None:
    ballast = b"x" * 200_000_000
    result, peak_bytes = with_peak_memory(partial(abs, -1))
    assert result == 1
    assert 0 < peak_bytes < len(ballast)


def test_mixed_is_seeded_and_its_commits_overlap() -> None:
    commits, again = list(generate_mixed_commits(0.04)), generate_mixed_commits(0.04)
    assert all(one.rows.equals(other.rows) for one, other in zip(commits, again, strict=True))
    first, second, *_ = (commit.rows["ts"] for commit in commits if commit.kind == "trade")
    assert second.min() < first.max()
