"""Loads books as of a time: the last usable checkpoint, then the later messages in their latest revisions."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask, mark_run_starts
from replay.book.checkpoints import BOOKS, Checkpoint, find_checkpoints, list_snapshot_changes
from replay.book.continuity import Continuity
from replay.book.invalidations import InvalidationCache
from replay.book.late_snapshots import extend_recent_messages, get_lookback_start
from replay.book.order_book import BookHistory, BookState
from replay.columnar.rows import Rows
from replay.kinds import BOOK, PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.reference.validity import select_latest_revisions
from replay.scan import fold
from replay.scan.merge import merge_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST, LATEST

NO_CHECKPOINT = Checkpoint(EARLIEST - 1, BookState())


def split_by_instrument(rows: Rows) -> tuple[dict[str, Rows], Ints]:
    """Return each instrument's `rows`, and for each row the index of its instrument in that dictionary."""
    ranks = rows.rank_strings("instrument")
    order = np.argsort(ranks, kind="stable")
    is_start = mark_run_starts(ranks.take(order))
    starts = np.flatnonzero(is_start)
    grouped = rows.take(order) if len(starts) > 1 else rows
    names = grouped.select(["instrument"]).take(starts).iter_values("instrument")
    parts = (grouped.slice(start, stop) for start, stop in pairwise([*starts, len(rows)]))
    return dict(zip(names, parts, strict=True)), np.searchsorted(ranks.take(order[starts]), ranks)


@dataclass(frozen=True)
class _StartCondition:
    """Keeps each instrument's messages after its own `starts`, and skips the files that have none."""

    starts: Mapping[str, int]
    ts_bounds: Mapping[str, tuple[int, int]]

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        return any(
            bounds.first_instrument <= name <= bounds.last_instrument
            and first_ts <= bounds.last_ts
            and last_ts >= bounds.first_ts
            and (isinstance(bounds, RowGroup) or bounds.last_at > self.starts[name])
            for name, (first_ts, last_ts) in self.ts_bounds.items()
        )

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        starts = rows.map_strings("instrument", lambda name: self.starts.get(name, 0), np.int64)
        mask: Mask = rows.get_numpy("available_at") > starts
        return mask


class BookLoader:
    """Reads the books of the instruments `names`. Of `selection`, it uses the filters that choose a feed."""

    def __init__(self, snapshot: ReadSnapshot, names: Collection[str], selection: Selection) -> None:
        self._snapshot, self._names = snapshot, names
        self._selection = Selection(
            frozenset([BOOK.name]),
            InstrumentFilter(names, literal=True),
            sources=selection.sources,
            revisions=selection.revisions,
            as_recorded=selection.as_recorded,
        )
        series = snapshot.catalog.filter(pl.col("instrument").is_in(list(names)), kind=BOOK.name)
        rows = series.select("instrument", "first_ts", "last_ts").iter_rows()
        self._ts_bounds = {name: (first_ts, last_ts) for name, first_ts, last_ts in rows}

    def iter_messages(self, starts: Mapping[str, int], end: int, last_ts: int = LATEST) -> Iterator[Rows]:
        """Yield the events of each instrument after its time in `starts` and up to `end`, in stream order."""
        selection = replace(
            self._selection, last_ts=last_ts, condition=_StartCondition(starts, self._ts_bounds)
        )
        for batch in merge_runs(self._snapshot.iter_runs(selection, min(starts.values()), end), end):
            if BOOKS in batch.partitions:
                yield batch.partitions[BOOKS]

    def find_checkpoints(
        self, end: int, corrections: pl.DataFrame | None = None, as_of: int | None = None
    ) -> dict[str, Checkpoint]:
        """Return each instrument's last checkpoint up to `end` that none of `corrections` changes.

        `corrections` are those up to `as_of`.
        """

        def is_usable(name: str, time: int, continuity: Continuity) -> bool:
            if corrections is None:
                return True
            is_included = pl.col("ts").is_between(continuity.first_ts, continuity.last_ts)
            return corrections.filter(is_included, pl.col("available_at") > time, instrument=name).is_empty()

        # No instrument has a checkpoint much before its first `ts`, so the search can end there.
        earliest = {name: first_ts - 1 for name, (first_ts, _) in self._ts_bounds.items()}
        changes = list_snapshot_changes(self._snapshot, self._selection)
        found = find_checkpoints(self._snapshot.latest, earliest, end, changes, is_usable) if earliest else {}
        self._add_recent_messages(found, None if corrections is None else as_of)
        return dict.fromkeys(self._names, NO_CHECKPOINT) | found

    def _add_recent_messages(self, checkpoints: dict[str, Checkpoint], as_of: int | None) -> None:
        """Set `BookState.recent` in `checkpoints`, with the corrections up to `as_of` or each one's time."""
        names_by_time = defaultdict[int, list[str]](list)
        for name, (time, state) in checkpoints.items():
            if state.continuity.sequence is not None:
                names_by_time[time].append(name)
        for time, names in names_by_time.items():
            loader = BookLoader(self._snapshot, names, self._selection)
            for rows in loader.iter_messages(dict.fromkeys(names, get_lookback_start(time) - 1), time):
                messages = loader._apply_corrections(rows, time if as_of is None else as_of)
                for name, part in split_by_instrument(messages)[0].items():
                    state = checkpoints[name].state
                    recent = extend_recent_messages(state.recent, part)
                    checkpoints[name] = Checkpoint(time, state._replace(recent=recent))

    def load_states(self, as_of: int) -> dict[str, BookState]:
        states: dict[str, BookState] = {}
        deque(self.iter_histories(states, as_of, as_of), maxlen=0)
        return states

    def iter_histories(
        self, states: dict[str, BookState], start: int, as_of: int, last_ts: int = LATEST
    ) -> Iterator[tuple[str, Rows, BookHistory]]:
        """Yield each instrument's runs of messages from its last checkpoint up to `start`. Update `states`.

        The messages are in their latest revisions at `as_of`, and end at `last_ts`.
        """
        revised = fold.read_revised_rows(self._snapshot, BOOK, self._selection, as_of, ()).get(BOOKS)
        corrections = revised.to_frame([*BOOK.primary_key, "available_at"]) if revised else None
        checkpoints = self.find_checkpoints(start, corrections, as_of)
        states |= {name: checkpoint.state for name, checkpoint in checkpoints.items()}
        starts = {name: checkpoint.available_at for name, checkpoint in checkpoints.items()}
        for rows in self.iter_messages(starts, as_of, last_ts):
            messages = self._apply_corrections(rows, as_of) if revised else rows
            for name, part in split_by_instrument(messages)[0].items():
                history = BookHistory(states[name], part)
                states[name] = history.get_final_state()
                yield name, part, history

    def _apply_corrections(self, rows: Rows, as_of: int) -> Rows:
        """Return the first revisions among `rows`, each with the values of its latest revision."""
        if not len(rows := rows.filter(rows.get_numpy("revision") == 0)):
            return rows
        ts = rows.get_numpy("ts")
        selection = replace(self._selection, first_ts=int(ts.min()), last_ts=int(ts.max()))
        if not (revised := fold.read_revised_rows(self._snapshot, BOOK, selection, as_of, None).get(BOOKS)):
            return rows
        key = BOOK.primary_key
        latest = select_latest_revisions(
            revised.to_frame([*key, "revision"]).with_row_index(offset=len(rows)), key
        )
        joined = rows.to_frame(key).join(latest, key, how="left", maintain_order="left")
        indices = (
            joined.select(pl.col("index").fill_null(pl.row_index())).to_series().cast(pl.Int64).to_numpy()
        )
        return (
            Rows.concat([rows, revised]).take(indices).with_numpy(available_at=rows.get_numpy("available_at"))
        )


def iter_best_prices(snapshot: ReadSnapshot, as_of: int, windows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield `instrument`, `ts`, and as `close` the best bid, else the best ask, after each message.

    The messages cover `windows`, which are rows of `instrument`, `first_ts` and `last_ts`.
    """
    invalidations = InvalidationCache().get_invalidations(snapshot)
    for name, first_ts, last_ts in windows.select("instrument", "first_ts", "last_ts").iter_rows():
        loader = BookLoader(snapshot, [name], Selection())
        for _, rows, history in loader.iter_histories({}, min(first_ts - 1, as_of), as_of, last_ts):
            _, bids, asks = history.compute_best_prices(invalidations.get(name, []))
            closes = pl.Series(np.where(np.isnan(bids), asks, bids)[1:], nan_to_null=True)
            yield rows.to_frame(["instrument", "ts"]).with_columns(close=closes)
