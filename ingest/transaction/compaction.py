"""Merges files, so that a replay opens few of them and buffers few time slices. Events never change."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ingest.transaction.transaction import Transaction
from replay.columnar.rows import Rows
from replay.lake.files import DataFile
from replay.lake.writer import SLICE_ROWS, THREAD_COUNT
from replay.scan.merge import iter_file_runs, merge_runs
from replay.scan.selection import Selection
from replay.times import EARLIEST, LATEST

FAN_IN = 8
"""This many files of one tier are merged, so a row is rewritten a logarithmic number of times."""

_SMALL_ROWS = SLICE_ROWS // FAN_IN
_MIN_TIER_ROWS = 512


def auto_compact(transaction: Transaction) -> None:
    """Merge the full tiers of the partitions that `transaction` wrote to."""
    written_paths = set(transaction.written_paths)
    for files in transaction.files.values():
        for written in {file.storage_class for file in files if file.path in written_paths}:
            while group := _select_full_tier([file for file in files if file.storage_class is written]):
                _merge_files(transaction, group)


def compact_files(transaction: Transaction) -> None:
    """Merge every run of files that overlap in `available_at` or are small."""
    for files in transaction.files.values():
        for storage_class in {file.storage_class for file in files}:
            groups: list[list[DataFile]] = []
            last_at, candidates = EARLIEST, [file for file in files if file.storage_class is storage_class]
            for file in sorted(candidates, key=lambda file: file.first_at):
                both_small = groups and max(file.weight, groups[-1][-1].weight) < SLICE_ROWS // 2
                if not (file.first_at < last_at or both_small):
                    groups.append([])
                groups[-1].append(file)
                last_at = max(last_at, file.last_at)
            for group in groups:
                if len(group) > 1:
                    _merge_files(transaction, group)


def _select_full_tier(files: Sequence[DataFile]) -> list[DataFile]:
    """Return small files of similar size, or else larger ones of similar density that share an instant."""
    tiers: dict[tuple[bool, int], list[DataFile]] = defaultdict(list)
    for file in files:
        is_small, duration_ns = file.weight < _SMALL_ROWS, file.last_at - file.first_at
        if is_small or duration_ns:
            size = max(file.weight * FAN_IN / _MIN_TIER_ROWS, 1)
            scale = size if is_small else duration_ns / file.weight
            tiers[is_small, math.floor(math.log(scale, FAN_IN))].append(file)
    for (is_small, _), tier in sorted(tiers.items(), reverse=True):
        if not is_small and len(tier) >= FAN_IN:
            starts, ends = np.sort([(file.first_at, file.last_at) for file in tier], axis=0).T
            depths = np.searchsorted(starts, starts, "right") - np.searchsorted(ends, starts, "right")
            deepest_at = starts[depths.argmax()]
            tier = [file for file in tier if file.first_at <= deepest_at < file.last_at]
        if len(tier) >= FAN_IN:
            return tier
    return []


def _merge_files(transaction: Transaction, files: Sequence[DataFile]) -> None:
    buffered: list[Rows] = []
    runs = iter_file_runs(transaction.storage, files, Selection(), EARLIEST - 1, LATEST)
    for batch in merge_runs(runs, LATEST):
        buffered += batch.partitions.values()
        if sum(rows.weight for rows in buffered) >= 2 * THREAD_COUNT * SLICE_ROWS or batch.until == LATEST:
            transaction.write_files(files[0].partition, files[0].storage_class, Rows.concat(buffered))
            buffered = []
    for file in files:
        transaction.drop_file(file)
