"""The stray rows of one download. A few are rejected and kept in a file, and many fail the download."""

import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import msgspec
import polars as pl
import pyarrow as pa

from ingest.backfill.fetcher import RejectedRow
from ingest.backfill.series import Fetched
from ingest.commit.validation import DividendError
from ingest.delivery import Delivery, Report
from replay.errors import InputError, RowError
from replay.lake.storage import Storage

REJECTED = "invalid rows rejected"
DIRECTORY = "_rejected"
ALLOWED_ROWS = 10
ALLOWED_FRACTION = 0.001
"""A download may have `ALLOWED_ROWS` invalid rows, or this fraction of its rows if that is more."""
MAX_ROWS = 10_000

_MAX_PASSES = 2 * ALLOWED_ROWS
"""Each error makes the engine read the download again."""


class RowFilter:
    """Reads `fetched` without the rows that validation has rejected."""

    def __init__(self, fetched: Fetched, rejected: list[RejectedRow], label: str) -> None:
        self._fetched, self._rejected, self._label = fetched, rejected, label
        self._excluded_lines: set[int] = set()
        self._stored_path: str | None = None
        self._pass_count = 0

    def reject_lines(self, error: InputError) -> bool:
        """Exclude the rows that caused `error` from later reads. Return false if the download must fail."""
        self._pass_count += 1
        invalid = self._find_lines(error)
        is_too_many = len(self._rejected) + len(invalid) > MAX_ROWS or self._pass_count > _MAX_PASSES
        if is_too_many or not (lines := set(invalid) - self._excluded_lines):
            return False
        texts = (self._fetched.remove_lines or self._format_rows)(lines)
        self._excluded_lines |= lines
        self._rejected += [RejectedRow(text, str(error), line) for line, text in sorted(texts.items())]
        return texts.keys() == lines

    def _find_lines(self, error: InputError) -> Collection[int]:
        if isinstance(error, DividendError) and error.dividends is not None:
            ex_dates = error.dividends.with_columns(pl.col("ts").cast(pl.Datetime("ns")).dt.date())
            frames = (
                frame
                for frame in map(_add_line_column, self._iter_numbered())
                if frame["ts"].dtype == pl.Date
            )
            return [
                line
                for frame in frames
                for line in frame.join(ex_dates, ex_dates.columns, how="semi")["line"]
            ]
        return error.lines if isinstance(error, RowError) else ()

    def _iter_numbered(self) -> Iterator[Delivery]:
        first_row = 1
        for delivery in self._fetched.read():
            yield replace(delivery, first_row=first_row)
            first_row += len(delivery.frame)

    def _format_rows(self, lines: set[int]) -> dict[int, str]:
        frames = (_add_line_column(delivery) for delivery in self._iter_numbered())
        rows = (row for frame in frames for row in frame.filter(pl.col("line").is_in(lines)).to_dicts())
        return {row.pop("line"): msgspec.json.encode(row).decode() for row in rows}

    def iter_deliveries(self) -> Iterator[Delivery]:
        """Yield the remaining rows. Then raise `InputError` if the rejected rows are too many."""
        row_count = 0
        for delivery in self._iter_numbered():
            if self._excluded_lines and not self._fetched.remove_lines:
                frame = _add_line_column(delivery).filter(~pl.col("line").is_in(self._excluded_lines))
                delivery = replace(delivery, frame=frame)
            row_count += len(delivery.frame)
            yield delivery
        row_count, rejected_count = max(row_count, self._fetched.record_count), len(self._rejected)
        is_minority = rejected_count < row_count or rejected_count == row_count == 1
        limit = min(max(ALLOWED_ROWS, ALLOWED_FRACTION * row_count), MAX_ROWS)
        if rejected_count and (not is_minority or rejected_count > limit):
            raise InputError(f"{rejected_count:,} of {rejected_count + row_count:,} rows are invalid")

    def describe_failure(self, error: InputError) -> str:
        """Return `error` after the first rejection's reason, which is the first cause."""
        return "; ".join(dict.fromkeys([*(row.reason for row in self._rejected[:1]), str(error)]))

    def store_rejected_rows(self, storage: Storage, report: Report) -> None:
        """Write the rejected rows to a JSON Lines file in the lake, and add them to `report`."""
        if not self._rejected:
            return
        content = msgspec.json.Encoder().encode_lines(self._rejected)
        stem = re.sub(r"[^A-Za-z0-9.]+", "-", self._label)[:150]
        path = f"{DIRECTORY}/{stem}-{hashlib.sha256(content).hexdigest()[:8]}.jsonl"
        # A refetch has written the same file, and a commit that failed validation a shorter one.
        for stale_path in {path, self._stored_path or path}:
            storage.delete(stale_path)
        self._stored_path = path
        storage.write(path, pa.py_buffer(content))
        report.counts[REJECTED] += len(self._rejected)
        report.notes.append(f"rejected, and kept in {storage.name}/{path}: {self._rejected[0].reason}")


def _add_line_column(delivery: Delivery) -> pl.DataFrame:
    if "line" in delivery.frame:
        return delivery.frame
    return delivery.frame.with_columns(line=pl.int_range(pl.len()) + delivery.first_row)
