"""Bytes on disk for each bar, with the log and the flags included."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.report import Measurement, ResultRow, at_most


def run(bench: Bench) -> Iterator[ResultRow]:
    deep = bench.deep
    ours, script = (
        Measurement(_sum_file_sizes(path) / deep.shape.bar_count, "B/bar")
        for path in (deep.lake, deep.plain_files)
    )
    yield ResultRow("size, deep", ours, at_most(12, absolute=True), script, "Polars script")


def _sum_file_sizes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
