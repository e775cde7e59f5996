"""Reads the reference events and prices that a broker needs and its stream's filter leaves out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from replay.backtest.broker.matcher_types import MATCHERS
from replay.backtest.ledger import REFERENCE_KINDS
from replay.backtest.rules import find_series_with_volume
from replay.book.order_book import OrderBook
from replay.book.tracker import BookTracker
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.errors import InputError, ReplayError
from replay.kinds import TRADE, PartitionKey
from replay.reference.lookback import iter_lookbacks
from replay.reference.order_expiry import MIN_ORDER_TIMEOUT_NS, compute_order_timeout
from replay.scan.conditions import AndCondition, RegularHoursCondition, get_conditions
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.books import create_book_tracker
from replay.stream.feed import Feed, merge_batches
from replay.stream.query import StreamQuery
from replay.stream.scan import Scan
from replay.stream.source import LakeSource
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, HOUR


class Feeds:
    """Decides which prices come from the stream itself, and reads everything else."""

    def __init__(self, query: StreamQuery, fill_kind: str | None) -> None:
        self._query, selection = query, query.selection
        self.prices = prices = _build_price_selection(selection, fill_kind)
        """The prices that fill orders."""
        self.uses_stream_prices = (
            selection.universe is None
            and len(get_conditions(selection)) == len(get_conditions(prices))
            and (selection.kinds is None or selection.kinds >= (prices.kinds or set()))
        )
        self.snapshot, self.known_until = _open_snapshot(query)
        """The reference events up to `known_until` are in `snapshot`."""
        references = Selection(kinds=frozenset(REFERENCE_KINDS))
        query.source.require_events(replace(references, instruments=selection.instruments))
        self._feed_starts = [(references, self.known_until)] if self.known_until < query.end else []
        self._feeds: list[Feed] = []
        if not self.uses_stream_prices:
            query.source.require_events(prices)
            self._feed_starts.append((prices, query.start))
        if (
            (fill_kind or not self.uses_stream_prices)
            and isinstance(query.source, LakeSource)
            and not query.follow
        ):
            kinds = [fill_kind] if fill_kind else list(MATCHERS)
            if not any(
                key.kind.name in kinds and prices.matches_partition(key)
                for key in query.source.snapshot.partitions
            ):
                raise InputError(f"with fill_kind={fill_kind!r}, the lake needs {' or '.join(kinds)} events")
        self._extra_starts: dict[str, int] = {}
        """When each instrument outside the filter was added."""
        self._extra_feed: Feed | None = None
        self._earlier_trade_times: dict[str, int] = {}
        self._book_tracker: BookTracker | None = None
        self._until = query.start

    @contextmanager
    def open_feeds(self, query: StreamQuery) -> Iterator[None]:
        """Read from `query`, an iteration's copy of the stream, and release the readers afterwards."""
        self._query, self._book_tracker = query, None
        self._feeds = [Feed(query, selection, start, query.end) for selection, start in self._feed_starts]
        try:
            yield
        finally:
            self._feeds, self._extra_feed = [], None

    def read_until(self, until: int) -> list[Batch]:
        """Return the events up to `until` that the stream's filter leaves out. It may block."""
        # A follower's clock is at its start even while the recorder has not reached that time.
        if until <= self._query.start:
            return []
        try:
            return [feed.read_until(until) for feed in self._feeds]
        except ReplayError as error:
            if self.snapshot is not None:
                raise
            raise type(error)(
                "the broker needs all earlier listings and corporate actions, whatever the stream's start. "
                "If the topic lacks them, also give its lake: --lake, or Topic(url, lake=...). "
                f"Reading them from the topic failed: {error}"
            ) from error

    def read_extra_prices(self, until: int) -> list[Batch]:
        """Return the prices up to `until` of the instruments that `add_instruments` has added."""
        start, self._until = self._until, max(self._until, until)
        if not self._extra_starts:
            return []
        if self._extra_feed is None:
            self._extra_feed = Feed(
                self._query, self._select_prices(self._extra_starts), start, self._query.end
            )
        return [self._extra_feed.read_until(until)]

    def add_instruments(self, names: Collection[str], now: int) -> Batch:
        """Also read those of `names` that the filter leaves out. Return their prices after `now` so far."""
        selected = self.prices.instruments
        added = [
            name for name in names if selected and name not in selected and name not in self._extra_starts
        ]
        if not added:
            return Batch({}, self._until)
        self._query.source.require_events(selection := self._select_prices(added))
        self._extra_starts |= dict.fromkeys(added, now)
        self._extra_feed = None
        return Feed(self._query, selection, now, max(self._until, now)).read_until(self._until)

    def compute_books(self, rows: Rows, is_contiguous: bool) -> Iterator[OrderBook]:
        """Return the book after each message. With `is_contiguous`, `rows` are a reader's next ones."""
        tracker = self._book_tracker = self._book_tracker or create_book_tracker(self._query, self.prices)
        has_all_messages = is_contiguous and self.prices.condition is None
        return tracker.apply_messages(rows) if has_all_messages else tracker.find_books(rows)

    def _select_prices(self, names: Collection[str]) -> Selection:
        return replace(self.prices, instruments=InstrumentFilter(names, literal=True))

    def get_snapshot(self, now: int) -> ReadSnapshot | None:
        """Return a snapshot that has the source's events up to `now`, if the source has a lake."""
        source = self._query.source
        if source.history is None:
            return None
        return source.get_lake(now, frozenset(MATCHERS), is_lookup=True).get_snapshot()

    def had_volume(self, name: str, timeframe: str) -> bool:
        """Return whether the bars of `name` had volume before the first one that the broker reads."""
        time = self._extra_starts.get(name, self._query.start)
        snapshot = self.get_snapshot(time)
        return bool(snapshot and find_series_with_volume(snapshot, [name], timeframe, time))

    def find_earlier_trade_time(self, name: str, time: int) -> int:
        """Return the time of the last trade of `name` in the 7 days up to `time`, or `EARLIEST`.

        The first result is reused, since the broker reads the later trades.
        """
        if name not in self._earlier_trade_times:
            selection = replace(self._select_prices([name]), kinds=frozenset([TRADE.name]))
            snapshot = self.get_snapshot(time) if self.prices.matches_partition(PartitionKey(TRADE)) else None
            window = max(time - MIN_ORDER_TIMEOUT_NS, EARLIEST), time
            batches = Scan(snapshot, selection, *window, ()).iter_batches() if snapshot else ()
            self._earlier_trade_times[name] = max(
                (batch.times.item(-1) for batch in batches), default=EARLIEST
            )
        return self._earlier_trade_times[name]

    def iter_last_prices(self, names: Collection[str], now: int) -> Iterator[Batch]:
        """Yield the last prices of `names` up to `now`, newest first, unless they are too old to use."""
        snapshot, missing, end = self.get_snapshot(now), set(names), now
        if snapshot is None:
            return
        timeframes = [key.timeframe for key in filter(self.prices.matches_partition, snapshot.partitions)]
        longest_ns = max((parse_timeframe(name).ns for name in timeframes if name), default=0)
        earliest = max(now - compute_order_timeout(longest_ns) - 1, EARLIEST)
        for lookback_ns in iter_lookbacks(HOUR):
            if not missing or end <= earliest:
                return
            selection, start = (
                replace(self._select_prices(missing), revisions=False),
                max(end - lookback_ns, earliest),
            )
            batch = Batch({}, end)
            for part in Scan(snapshot, selection, start, end).iter_batches():
                batch = merge_batches([batch, part], end).map_rows(_take_latest_rows)
            yield batch
            missing.difference_update(
                *(rows.get_distinct("instrument") for rows in batch.partitions.values())
            )
            end = start


def _take_latest_rows(_: PartitionKey, rows: Rows) -> Rows:
    """Return each instrument's last row among those with its greatest `ts`."""
    newest_first = np.argsort(rows.get_numpy("ts"), kind="stable")[::-1]
    first_indices = np.unique(rows.rank_strings("instrument")[newest_first], return_index=True)[1]
    return rows.take(np.sort(newest_first[first_indices]))


def _build_price_selection(selection: Selection, fill_kind: str | None) -> Selection:
    """Drop `where` and the universe, which choose what a strategy sees and not what the market trades."""
    kinds = frozenset(MATCHERS)
    kinds = kinds.intersection(selection.kinds or kinds) or kinds
    if fill_kind is not None:
        kinds = frozenset([fill_kind]) | (
            kinds & {"trade"} if MATCHERS[fill_kind].has_standing_price else set()
        )
    hours = tuple(each for each in get_conditions(selection) if isinstance(each, RegularHoursCondition))
    return replace(selection, kinds=kinds, universe=None, condition=AndCondition(hours) if hours else None)


def _open_snapshot(query: StreamQuery) -> tuple[ReadSnapshot | None, int]:
    """Return a snapshot of the source's lake, if it has one, and the time up to which that is complete."""
    if (source := query.source).history is None:
        # A split or a multiplier may have been announced at any earlier time.
        return None, EARLIEST
    if not isinstance(source, LakeSource):
        return source.get_lake(query.start, frozenset(REFERENCE_KINDS)).get_snapshot(), query.start
    snapshot = source.snapshot
    watermark_ns = max(snapshot.watermark_ns, snapshot.base.state.commit_watermark_ns)
    return snapshot, min(watermark_ns, query.end) if query.follow else query.end
