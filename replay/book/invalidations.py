"""The splits, renames and delistings after which a book needs a new snapshot."""

from collections import defaultdict
from collections.abc import Callable

import polars as pl

from replay.book.order_book import Invalidation
from replay.calendars import get_trade_date_start
from replay.columnar.batch import Batch
from replay.kinds import ACTION, PartitionKey
from replay.reference.corporate_actions import ACTION_FIELDS, build_action_history, read_action_intervals
from replay.reference.listings import read_listing_intervals
from replay.reference.symbol_intervals import LISTING_FIELDS, qualify_previous_ids
from replay.reference.symbols import INSTRUMENT
from replay.reference.validity import compute_validity_intervals, get_revision_columns
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import LATEST

type Invalidations = dict[str, list[Invalidation]]
"""By instrument."""

REFERENCE_KINDS = frozenset([ACTION.name, INSTRUMENT.name])


class InvalidationCache:
    """Reads the reference events again only when a snapshot has other ones."""

    def __init__(self) -> None:
        self._key: object = ([], [0, 0])
        self._by_instrument: Invalidations = {}

    def get_invalidations(self, snapshot: ReadSnapshot) -> Invalidations:
        unflushed_counts = [
            len(snapshot.unflushed.get(PartitionKey(kind), ())) for kind in (ACTION, INSTRUMENT)
        ]
        if (key := (snapshot.select_files(Selection(REFERENCE_KINDS)), unflushed_counts)) != self._key:
            intervals = read_action_intervals(snapshot, LATEST), read_listing_intervals(snapshot, LATEST)
            self._key, self._by_instrument = key, _build_invalidations(*intervals)
        return self._by_instrument


class InvalidationFeed:
    """Collects the reference events of a source without a lake. `read_until` returns the next ones."""

    def __init__(self, read_until: Callable[[int], Batch]) -> None:
        self._read_until = read_until
        self._revisions = {
            kind: pl.DataFrame(schema=kind.polars_schema).select(get_revision_columns(kind, fields))
            for kind, fields in ((ACTION, ACTION_FIELDS), (INSTRUMENT, LISTING_FIELDS))
        }
        self._by_instrument: Invalidations = {}

    def get_invalidations(self, time: int) -> Invalidations:
        """Return the invalidations that apply up to `time`, which the source must have reached."""
        if len(batch := self._read_until(time)):
            for (kind, _), rows in batch.partitions.items():
                earlier = self._revisions[kind]
                self._revisions[kind] = pl.concat([earlier, rows.to_frame(earlier.columns)], rechunk=True)
            actions, listings = (compute_validity_intervals(*item) for item in self._revisions.items())
            self._by_instrument = _build_invalidations(actions, qualify_previous_ids(listings))
        return self._by_instrument


def _build_invalidations(actions: pl.DataFrame, listings: pl.DataFrame) -> Invalidations:
    """`actions` and `listings` are validity intervals."""
    splits = build_action_history(actions.filter(action="split"), listings)
    renames = listings.filter(state="renamed")
    causes = [
        ("split", splits.with_columns(ts=get_trade_date_start(pl.col("ts")))),
        ("delisting", listings.filter(state="delisted")),
        ("rename", renames),
        ("rename", renames.with_columns(instrument="previous_id")),
    ]
    by_instrument = defaultdict[str, list[Invalidation]](list)
    for cause, frame in causes:
        for instrument, since, until, ts in frame.select("instrument", "since", "until", "ts").iter_rows():
            by_instrument[instrument].append(Invalidation(since, until, ts, cause))
    return by_instrument
