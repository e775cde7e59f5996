"""The write side on unusual shapes, beside our own time on an ordinary one."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_equal, require_same_rows
from benchmarks.processes import with_peak_memory
from benchmarks.report import Measurement, ResultRow, at_least, at_most, to_duration, to_memory, to_rate
from benchmarks.timing import Trial, make_trial, make_trial_with_setup, measure_best_times, time_call
from benchmarks.workloads import START_NS, RandomWalk, generate_option_bars
from ingest.commit.lake_writer import open_writer
from ingest.transaction.transaction import Transaction
from ingest.undo import undo
from replay.lake.verify import verify
from replay.times import HOUR, LATEST

LONG_BARS = 3_000_000
CONTRACTS = 100_000
COMMITS = 2_000
CORRECTED_EVERY = 37
CORRECTING_COMMITS = 200
MAX_REPEATS = 2

_FIRST = "the first `append`"


def run(bench: Bench) -> Iterator[ResultRow]:
    yield from _measure_overwrites(bench)
    yield from _measure_unusual_shapes(bench)
    yield from _measure_corrections(bench)
    yield from _measure_long_log(bench)
    yield from _measure_memory(bench)


def _time_trials(bench: Bench, *trials: Trial) -> list[Measurement]:
    return [to_duration(seconds) for seconds in measure_best_times(trials, min(bench.repeats, MAX_REPEATS))]


def _build_append_trial(bench: Bench, bars: pl.DataFrame) -> Trial:
    return make_trial_with_setup(
        bench.create_directory, lambda directory: ingest.append(directory / "lake", "bar", bars)
    )


def _increment_volume(bars: pl.DataFrame) -> pl.DataFrame:
    return bars.with_columns(pl.col("volume") + 1)


def _measure_overwrites(bench: Bench) -> Iterator[ResultRow]:
    bars, stored = bench.deep.bars, bench.deep.lake
    restated, corrections = _increment_volume(bars), _increment_volume(bars.gather_every(CORRECTED_EVERY))
    append = partial(ingest.append, kind="bar")
    cases: dict[str, tuple[Callable[[Path], object], pl.DataFrame, float]] = {
        "`append` of deep again": (partial(append, frame=bars), bars, 1),
        "`append` with `replace`, deep": (partial(append, frame=restated, replace=True), restated, 3),
        "`undo`, deep": (partial(undo, version=0), bars.clear(), 2),
        f"`append` of {len(corrections):,} corrections to deep": (
            partial(append, frame=corrections),
            bars.update(corrections, on=["instrument", "ts"]),
            2,
        ),
        "`append` of deep restated": (partial(append, frame=restated, known_at="now"), restated, 8),
    }
    lakes: dict[str, Path] = {}

    def copy_lake(case: str) -> Path:
        lakes[case] = bench.copy_lake(stored)
        return lakes[case]

    trials = (make_trial_with_setup(partial(copy_lake, case), work) for case, (work, _, _) in cases.items())
    first, *times = _time_trials(bench, _build_append_trial(bench, bars), *trials)
    for (case, (_, expected, bound)), time in zip(cases.items(), times, strict=True):
        require_same_rows(
            replay.Lake(lakes[case]).read("bar", as_of=LATEST), expected.sort("ts", "instrument")
        )
        yield ResultRow(case, time, at_most(bound), first, _FIRST)


def _measure_unusual_shapes(bench: Bench) -> Iterator[ResultRow]:
    deep, contracts = bench.deep.bars, max(round(CONTRACTS * bench.scale), 10)
    shapes = {
        "one instrument": (RandomWalk(1, "1m").generate_bars(round(LONG_BARS * bench.scale)), 0.5),
        f"{contracts:,} option contracts": (generate_option_bars(contracts, days=4), 0.15),
    }
    baseline, *times = _time_trials(
        bench,
        _build_append_trial(bench, deep),
        *(_build_append_trial(bench, bars) for bars, _ in shapes.values()),
    )
    for (shape, (bars, bound)), time in zip(shapes.items(), times, strict=True):
        ours, peer = to_rate(len(bars), time.value / 1e3), to_rate(len(deep), baseline.value / 1e3)
        yield ResultRow(f"`append` of {len(bars):,} bars of {shape}", ours, at_least(bound), peer, "deep")

    chain = bench.create_directory() / "lake"
    ingest.append(chain, "bar", generate_option_bars(contracts, days=4))
    walk = bench.deep.create_walk()
    walk.generate_bars(bench.deep.shape.bars_per_instrument)
    next_bar = generate_option_bars(1, days=5).tail(1)
    plain, among_many = _time_trials(
        bench,
        make_trial_with_setup(
            partial(bench.copy_lake, bench.deep.lake), partial(_append_bars, walk.generate_bars(1).head(1))
        ),
        make_trial_with_setup(partial(bench.copy_lake, chain), partial(_append_bars, next_bar)),
    )
    yield ResultRow(
        f"`append` of one bar among {contracts:,} contracts", among_many, at_most(4), plain, "deep"
    )


def _append_bars(bars: pl.DataFrame, lake: Path) -> None:
    require_equal(ingest.append(lake, "bar", bars).added["bar"], len(bars), "the number of bars added")


def _build_median_trial(work: Callable[[], object]) -> Trial:
    return lambda: median(time_call(work) for _ in range(5))


def _measure_corrections(bench: Bench) -> Iterator[ResultRow]:
    bars, commits = bench.deep.bars, max(round(CORRECTING_COMMITS * bench.scale), 1)
    indices = count(step=7_919)

    def append_correction(lake: Path) -> None:
        _append_bars(_increment_volume(bars.slice(next(indices) % len(bars), 1)), lake)

    fresh, aged = (bench.copy_lake(bench.deep.lake) for _ in range(2))
    for _ in range(commits):
        append_correction(aged)
    first, later = _time_trials(
        bench, *(_build_median_trial(partial(append_correction, lake)) for lake in (fresh, aged))
    )
    yield ResultRow(f"a correction after {commits} others", later, at_most(1.5), first, "the first ones")


def _measure_long_log(bench: Bench) -> Iterator[ResultRow]:
    """Measure the costs that must be constant, and those that must be linear in the number of versions."""
    commits = max(round(COMMITS * bench.scale), 20)
    (young, young_walk), (old, old_walk) = (
        _build_long_log(bench, number) for number in (commits // 10, commits)
    )
    constant_cost_trials: dict[str, list[Trial]] = {
        "`append`": [
            _build_median_trial(lambda: _append_bars(young_walk.generate_bars(1), young)),
            _build_median_trial(lambda: _append_bars(old_walk.generate_bars(1), old)),
        ],
        "opening": [_build_median_trial(partial(replay.Lake, lake)) for lake in (young, old)],
    }
    for name, trials in constant_cost_trials.items():
        before, after = _time_trials(bench, *trials)
        yield ResultRow(f"{name} after {commits:,} commits", after, at_most(1.5), before, "after a tenth")
    for lake in (young, old):
        ingest.vacuum(lake, keep="0")
    maintenance_tasks: dict[str, Callable[[Path], object]] = {
        "`versions`": lambda lake: replay.Lake(lake).versions(),
        "`vacuum`": partial(ingest.vacuum, keep="0"),
        "`verify`": verify,
    }
    for name, work in maintenance_tasks.items():
        before, after = _time_trials(bench, *(make_trial(partial(work, lake)) for lake in (young, old)))
        yield ResultRow(f"{name} after {commits:,} commits", after, at_most(12), before, "after a tenth")
    small, large = (
        to_memory(sum(file.stat().st_size for file in lake.glob("_delta_log/*"))) for lake in (young, old)
    )
    yield ResultRow("the size of that log, vacuumed", large, at_most(12), small, "after a tenth")


def _increment_grace(transaction: Transaction) -> None:
    transaction.settings.grace_ns += 1


def _build_long_log(bench: Bench, commits: int) -> tuple[Path, RandomWalk]:
    """Return a small lake with a long log. Each commit only changes a setting, as appends are too slow."""
    lake, walk = bench.create_directory() / "lake", bench.deep.create_walk()
    ingest.append(lake, "bar", walk.generate_bars(200))
    with open_writer(lake) as writer:
        for _ in range(commits):
            writer.commit("count", _increment_grace)
    return lake, walk


def _measure_memory(bench: Bench) -> Iterator[ResultRow]:
    directory, bars_per_instrument = bench.create_directory(), max(round(LONG_BARS * bench.scale) // 50, 10)
    lake, bars = directory / "lake", RandomWalk(50, "1h").generate_bars(bars_per_instrument)
    # Two imports over the same time leave compaction something to merge.
    for half in bars.with_columns(odd=pl.col("instrument").rle_id() % 2).partition_by("odd"):
        ingest.append(lake, "bar", half)
    _increment_volume(bars).write_parquet(directory / "bars.parquet")
    halfway = START_NS + bars_per_instrument * HOUR // 2
    peak = to_memory(with_peak_memory(partial(_run_rewrites, lake, directory / "bars.parquet", halfway))[1])
    require_same_rows(
        replay.Lake(lake).read("bar", as_of=LATEST),
        bars.filter(pl.col("ts") >= halfway).sort("ts", "instrument"),
    )
    shutil.rmtree(directory)
    measure = f"memory of `compact`, `--replace`, `undo` and `prune` in one process, {len(bars):,} bars"
    yield ResultRow(measure, peak, at_most(1_500, absolute=True))


def _run_rewrites(lake: Path, file: Path, halfway: int) -> None:
    ingest.compact(lake)
    ingest.import_files(lake, file, replace=True)
    undo(lake, replay.Lake(lake).version)
    ingest.prune(lake, "bar", before=halfway, apply=True)
