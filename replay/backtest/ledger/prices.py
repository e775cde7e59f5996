"""Prices: the latest of each security, and those that a batch of events contains."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints, Mask, is_sorted, resize_array
from replay.backtest.ledger.time_queue import TimeQueue
from replay.backtest.securities import Securities
from replay.columnar.rows import Rows
from replay.kinds import PartitionKey
from replay.reference.event_prices import extract_prices
from replay.reference.timeline import KeyedTimeline
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.scan import Scan
from replay.times import DAY, EARLIEST, MINUTE

_MAX_HISTORY_ROWS = 50_000
_MAX_HISTORY_PARTS = 500


class Marks(NamedTuple):
    """Share prices in the order of `known_at`. A bar's close has the last time within the bar."""

    known_at: Ints
    securities: Ints
    times: Ints
    prices: Floats

    def take(self, rows: Mask | Ints | slice) -> Marks:
        return Marks(*(column[rows] for column in self))  # type: ignore[arg-type]


NO_MARKS = Marks(*np.zeros((3, 0), np.int64), np.zeros(0))  # type: ignore[call-arg]


def merge_marks(parts: Iterable[Marks]) -> Marks:
    parts = [part for part in parts if len(part.known_at)] or [NO_MARKS]
    marks = parts[0] if len(parts) == 1 else Marks(*map(np.concatenate, zip(*parts, strict=True)))
    return marks if is_sorted(marks.known_at) else marks.take(np.argsort(marks.known_at, kind="stable"))


def extract_marks(
    partition: PartitionKey, rows: Rows, securities: Securities, at_open: bool = False
) -> Marks:
    """With `at_open`, return the opens of bars at their starts, in place of their closes."""
    rows = rows.with_numpy(close=rows.get_numpy("open")) if at_open else rows
    rows, ts, times, prices, is_invalid = extract_prices(partition, rows, securities.reference.get_calendar)
    known_at = rows.get_numpy("available_at")
    symbols = rows.find_indices("instrument", securities.keys).astype(np.int64)
    owners = securities.apply_remaps(securities.resolve_securities(symbols, ts), ts, known_at)
    marks = Marks(known_at, owners, ts if at_open else times, prices)
    return marks.take(~is_invalid) if is_invalid.any() else marks


def read_marks(
    securities: Securities, selected: Ints, kinds: Iterable[str], start: int, end: int
) -> Iterator[Marks]:
    """Yield the marks of the `selected` securities that became available in (`start`, `end`], by batch."""
    if (snapshot := securities.reference.snapshot) and len(selected):
        instruments = InstrumentFilter(securities.list_symbols(selected), literal=True)
        for batch in Scan(snapshot, Selection(frozenset(kinds), instruments), start, end).iter_batches():
            yield merge_marks(extract_marks(*item, securities) for item in batch.partitions.items())


def read_funding_mark_prices(securities: Securities, end: int) -> Marks:
    """Return each funded security's last mark price before each funding time, and before `end`."""
    funding = securities.reference.revisions["funding"].filter(pl.col("instrument").is_in(securities.symbols))
    times, parts = funding["ts"].to_numpy(), []
    funded = np.unique(securities.resolve_securities(securities.to_indices(funding["instrument"]), times))
    times = np.unique(times)
    for marks in map(
        drop_superseded, read_marks(securities, funded, ["mark_price"], securities.start - DAY, end)
    ):
        keys = pl.Series(marks.securities * (len(times) + 1) + times.searchsorted(marks.known_at))
        parts.append(marks.take(keys.is_last_distinct().to_numpy()))
    return merge_marks(parts)


def drop_superseded(marks: Marks) -> Marks:
    """Drop each mark that is older than an earlier one of its security."""
    if is_sorted(marks.times):
        return marks
    frame = pl.DataFrame({"security": marks.securities, "time": marks.times})
    is_latest = frame.select(pl.col("time") == pl.col("time").cum_max().over("security"))
    return marks.take(is_latest.to_series().to_numpy())


def find_last_marks(marks: Marks, periods: Ints) -> Mask:
    """Return which of `marks` are the last of their security among those with the same value of `periods`."""
    keys = pl.DataFrame({"security": marks.securities, "period": periods})
    return keys.select(pl.struct(pl.all()).is_last_distinct()).to_series().to_numpy()


def find_latest_prices(marks: Marks, securities: Ints, times: Ints) -> tuple[Ints, Floats]:
    """Return the time and the price of each security's latest mark known at `times`, or `EARLIEST` and 0."""
    marks = drop_superseded(marks)
    timeline = KeyedTimeline(marks.securities, marks.known_at, np.arange(len(marks.known_at)))
    rows = timeline.lookup_values(securities, times, np.full(len(times), -1))
    return np.append(marks.times, EARLIEST)[rows], np.append(marks.prices, 0.0)[rows]


class PriceTable:
    """Each security's latest price. Marks are added ahead of the clock, and applied when they are needed."""

    def __init__(self) -> None:
        self.prices, self.unit_prices = np.zeros((2, 0))
        self.priced_at = np.zeros(0, np.int64)
        self.pending = TimeQueue.create_empty(np.int64, np.int64, np.float64, np.float64)
        """The columns of `Marks`, and the unit prices."""
        self.changes = TimeQueue.create_empty(np.int64, np.float64, np.int64)
        """The security, the unit price and its time, of each applied change."""

    def resize(self, count: int) -> None:
        self.prices, self.unit_prices = (
            resize_array(self.prices, count),
            resize_array(self.unit_prices, count),
        )
        self.priced_at = resize_array(self.priced_at, count, EARLIEST)

    def add_marks(self, marks: Marks, securities: Securities, now: int) -> None:
        """Queue `marks`, in any order relative to earlier calls. Those known before `now` apply at `now`."""
        self.apply_marks(now)
        if len(marks.known_at):
            marks = marks._replace(known_at=marks.known_at.clip(now)) if marks.known_at[0] < now else marks
            marks = drop_superseded(merge_marks([Marks(*self.pending.get_columns()[:-1]), marks]))
            unit_prices = securities.compute_unit_prices(
                marks.securities, marks.prices, marks.times, marks.known_at
            )
            self.pending = TimeQueue(*marks, unit_prices)

    def apply_marks(self, now: int) -> None:
        """Apply the marks that are known at `now`."""
        if not (due := self.pending.pop_until(now)):
            return
        if due[2].min() < self.priced_at.max():
            is_newer = due[2] >= self.priced_at[due[1]]
            due = due if is_newer.all() else [column[is_newer] for column in due]
        self.set_prices(*due)

    def set_prices(
        self, known_at: Ints, securities: Ints, times: Ints, prices: Floats, unit_prices: Floats
    ) -> None:
        self.priced_at[securities], self.prices[securities] = times, prices
        self.unit_prices[securities] = unit_prices
        self.changes.extend(known_at, securities, unit_prices, times)

    def copy_if_newer(self, source: int, target: int, since: int) -> None:
        """Give `target` the price of `source`, if that is from `since` or later."""
        if self.priced_at.item(source) >= max(since, self.priced_at.item(target)):
            self.priced_at[target], self.prices[target] = self.priced_at[source], self.prices[source]


class PriceHistory:
    """A bounded history of marks: all recent ones, and the last of each minute for older ones."""

    def __init__(self) -> None:
        self._parts: list[Marks] = []
        self._added_rows = 0

    def add_marks(self, marks: Marks) -> None:
        if self._added_rows > _MAX_HISTORY_ROWS:
            self._downsample_older_marks()
        elif len(self._parts) > _MAX_HISTORY_PARTS:
            self.get_marks()
        self._parts.append(marks)
        self._added_rows += len(marks.known_at)

    def get_marks(self) -> Marks:
        self._parts = [merge_marks(self._parts)]
        return self._parts[0]

    def _downsample_older_marks(self) -> None:
        marks = self.get_marks()
        is_last = find_last_marks(marks, -(-marks.known_at // MINUTE))
        is_kept = is_last | (np.arange(len(is_last)) >= len(is_last) - _MAX_HISTORY_ROWS)
        self._parts, self._added_rows = [marks.take(np.flatnonzero(is_kept)[-3 * _MAX_HISTORY_ROWS :])], 0
