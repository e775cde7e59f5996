"""Quotes and a user-defined kind beside deep's bars, with the same instruments and times."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial, make_trial_with_setup

SIGNAL_FIELDS = {"score": float, "weight": float, "count": int, "is_active": bool, "note": str}


def run(bench: Bench) -> Iterator[ResultRow]:
    bars, column = bench.deep.bars, pl.col
    quotes = bars.select(
        "instrument", "ts", bid="low", ask="high", bid_size="volume", ask_size=column("volume").reverse()
    )
    signals = bars.select(
        "instrument",
        "ts",
        available_at=column("ts") + bench.deep.shape.bar_ns,
        score="close",
        weight="volume",
        count=column("volume").cast(pl.Int64),
        is_active=column("close") > column("open"),
        note=pl.format("note {}", pl.int_range(pl.len())),
    )
    frames, lakes = {"bar": bars, "quote": quotes, "signal": signals}, dict[str, Path]()

    def create_lake(kind: str) -> Path:
        lakes[kind] = bench.create_directory() / "lake"
        ingest.define_kind(lakes[kind], "signal", fields=SIGNAL_FIELDS)
        return lakes[kind]

    appends = [
        make_trial_with_setup(partial(create_lake, kind), partial(ingest.append, kind=kind, frame=frame))
        for kind, frame in frames.items()
    ]
    times = {"`append`": bench.time_trials(*appends)}
    for kind, frame in frames.items():
        require_same_rows(replay.Lake(lakes[kind]).read(kind, as_of="now"), frame.sort("ts", "instrument"))
    for measure, replay_lake in {"`for`": _replay_events, "`batches()`": _replay_tables}.items():
        times[measure] = bench.time_trials(
            *(make_trial(partial(replay_lake, lake)) for lake in lakes.values())
        )
    for measure, seconds in times.items():
        bar_rate, *rates = (to_rate(len(bars), one) for one in seconds)
        for name, rate in zip(("quotes", "a user's five fields, one of unique text"), rates, strict=True):
            yield ResultRow(f"{measure}, {name}", rate, at_least(0.7), bar_rate, "bars")


def _replay_events(lake: Path) -> None:
    consume_events(open_full_stream(lake))


def _replay_tables(lake: Path) -> None:
    consume_events(batch.table(kind) for batch in open_full_stream(lake).batches() for kind in batch.kinds)
