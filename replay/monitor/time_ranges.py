"""The ranges of time in which a lake has events, so that the page can collapse the holes between them."""

from heapq import nlargest
from itertools import pairwise

from replay.columnar.rows import Rows
from replay.kinds import FLAG
from replay.lake.files import DataFile, StorageClass
from replay.scan.read_snapshot import ReadSnapshot
from replay.times import HOUR, to_text

MAX_HOLES = 6

type TimeRange = tuple[int, int]


def list_event_files(snapshot: ReadSnapshot) -> list[DataFile]:
    files = (file for partition in snapshot.base.files.values() for file in partition)
    return [file for file in files if file.storage_class is not StorageClass.REPEATED]


def find_availability_ranges(snapshot: ReadSnapshot) -> list[tuple[str, str]]:
    """Return the ranges of `available_at`, from the file statistics and the unflushed rows."""
    ranges = []
    for file in list_event_files(snapshot):
        # A file's last event may be a correction that came years after its last `ts`.
        end = max(file.first_at, min(file.last_at, file.last_ts))
        ranges += [(file.first_at, end), (file.last_at, file.last_at)]
    ranges += (_get_column_range(rows, "available_at") for rows in snapshot.unflushed.values())
    return _merge_ranges(ranges)


def find_ts_ranges(snapshot: ReadSnapshot) -> list[tuple[str, str]]:
    """Return the ranges of `ts`. Flags are excluded, because the two flags of a gap span it."""
    files = (file for file in list_event_files(snapshot) if file.partition.kind is not FLAG)
    ranges = [(file.first_ts, file.last_ts) for file in files]
    ranges += (
        _get_column_range(rows, "ts") for key, rows in snapshot.unflushed.items() if key.kind is not FLAG
    )
    return _merge_ranges(ranges)


def _get_column_range(rows: Rows, column: str) -> TimeRange:
    times = rows.get_numpy(column)
    return int(times.min()), int(times.max())


def _merge_ranges(ranges: list[TimeRange]) -> list[tuple[str, str]]:
    """Join `ranges`, except across the longest holes above both 1 hour and 25% of the covered time."""
    if not ranges:
        return []
    holes, first = [], min(ranges)[0]
    last = first
    for start, end in sorted(ranges):
        if start - last > HOUR:
            holes.append((last, start))
        last = max(last, end)
    covered_ns = last - first - sum(end - start for start, end in holes)
    long_holes = (hole for hole in holes if hole[1] - hole[0] > covered_ns / 4)
    kept = sorted(nlargest(MAX_HOLES, long_holes, key=lambda hole: hole[1] - hole[0]))
    bounds = pairwise([(first, first), *kept, (last, last)])
    return [(to_text(before[1]), to_text(after[0])) for before, after in bounds]
