"""The broker's view of the market: the matchers, and the prices that they and the ledger receive."""

from collections import deque
from collections.abc import Collection, Iterator
from functools import cache
from heapq import merge
from operator import attrgetter
from typing import Any, cast

import numpy as np
import polars as pl

from replay.arrays import Ints
from replay.backtest.broker.book_matcher import BookMatcher
from replay.backtest.broker.config import BrokerConfig
from replay.backtest.broker.feeds import Feeds
from replay.backtest.broker.matcher_types import MATCHERS
from replay.backtest.broker.matchers import BarTimes, Matcher, MatchSettings, Print
from replay.backtest.broker.sessions import SessionTimes
from replay.backtest.ledger import StreamLedger
from replay.book.checkpoints import BOOKS
from replay.columnar.batch import Batch
from replay.errors import InputError
from replay.events import Bar, Event
from replay.kinds import TRADE, PartitionKey
from replay.reference.order_expiry import MIN_ORDER_TIMEOUT_NS
from replay.reference.validity import NEVER
from replay.scan.selection import InstrumentFilter
from replay.stream.feed import merge_batches
from replay.stream.query import StreamQuery
from replay.times import EARLIEST

type Route = tuple[dict[str, Any] | None, BarTimes | None]
"""The dictionary that stores an event which changes no order, or None if it must always be processed, and
any record to store in its place."""

_get_time = attrgetter("available_at")


class Market:
    def __init__(self, query: StreamQuery, config: BrokerConfig, feeds: Feeds, ledger: StreamLedger) -> None:
        self._query, self._fill_kind, self._feeds, self._ledger = query, config.fill_kind, feeds, ledger
        has_extended_bars = feeds.snapshot is not None and feeds.snapshot.latest.state.settings.extended_hours
        self.sessions = SessionTimes(query.source.get_calendar, has_extended_bars)
        self._settings = MatchSettings(
            self.sessions,
            config.latency_ns,
            config.max_volume_fraction,
            cache(feeds.had_volume),
            self._has_trades,
        )
        self._matchers: dict[str, Matcher[Any]] = {}
        """By timeframe for bars, and else by kind."""
        self._ranks: dict[Matcher[Any], tuple[int, int]] = {}
        self._coarser: dict[Matcher[Any], list[Matcher[Any]]] = {}
        """By each matcher in `_ranks`, those that follow it."""
        self._trades = self._get_matcher(PartitionKey(TRADE))
        self.finest: dict[str, Matcher[Any]] = {}
        """The finest matcher that has had a price of each instrument."""
        self._covered_until: dict[str, int] = {}
        """By instrument, the end of the last bar that was used for lack of a finer kind, until that resumes.

        A late print from before this time fills nothing, since the bar has already met the orders."""
        self.unused_events: dict[str, Event] = {}
        """The route of the events that fill no orders."""
        self.known_names: set[str] = set()
        self._loaded_names: set[str] = set()
        self._batches: list[Batch] = []
        """The prices of the current batch's time range, delivered or not."""
        self._hidden_events: Iterator[Event] = iter(())
        self._next_hidden: Event | None = None
        self.next_hidden_time = NEVER
        """When the next price that the stream does not deliver becomes available."""

    def _get_matcher(self, partition: PartitionKey) -> Matcher[Any]:
        kind = partition.kind.name
        if (matcher := self._matchers.get(key := partition.timeframe or kind)) is None:
            matcher = self._matchers[key] = MATCHERS[kind](partition, self._settings)
            if self._fill_kind in (None, kind):
                self._ranks[matcher] = list(MATCHERS).index(kind), matcher.bar_ns
                ranked = sorted(self._ranks, key=self._ranks.__getitem__)
                self._coarser = {each: ranked[index + 1 :] for index, each in enumerate(ranked)}
        return matcher

    def find_matcher(self, instrument: str) -> Matcher[Any] | None:
        """Return the matcher of the finest kind that `instrument` has had and that has not stopped."""
        if (matcher := self.finest.get(instrument)) is not None:
            for coarser in self._coarser[matcher]:
                if coarser.has_print_after(instrument, matcher.find_coverage_end(instrument)):
                    matcher = coarser
        return matcher

    def _has_trades(self, instrument: str, time: int) -> bool:
        if instrument in self._trades.latest:
            return self._trades.has_print_after(instrument, time - MIN_ORDER_TIMEOUT_NS)
        return self._feeds.find_earlier_trade_time(instrument, time) > time - MIN_ORDER_TIMEOUT_NS

    def assume_late_bars(self) -> None:
        """Apply the rule for late bars to all bars, since a step of `closes` can wait for a missing one."""
        self._settings.assumes_late_bars = True

    def get_fallback_matcher(self) -> Matcher[Any]:
        """Return the matcher whose timeouts apply to an instrument that has had no price."""
        return self._trades

    def _add_books(self, batch: Batch, is_contiguous: bool = True) -> Batch:
        """Give the matcher the book after each message. Return `batch` with their best `bid` and `ask`."""
        if (rows := batch.partitions.get(BOOKS)) is None:
            return batch
        books = list(self._feeds.compute_books(rows, is_contiguous))
        cast(BookMatcher, self._get_matcher(BOOKS)).add_books(rows, books)
        bids, asks = np.array(list(map(attrgetter("best_bid", "best_ask"), books)), np.float64).T
        return Batch(batch.partitions | {BOOKS: rows.with_numpy(bid=bids, ask=asks)}, batch.until)

    def _add_prices(self, batch: Batch, now: int, is_contiguous: bool = True) -> Batch:
        """Pass an undelivered `batch` to the ledger and the matchers, and return its prices."""
        self._ledger.add_batch(self._add_books(batch, is_contiguous), now)
        prices = {key: rows for key, rows in batch.partitions.items() if key.kind.name in MATCHERS}
        for key, rows in prices.items():
            self._get_matcher(key).prepare_rows(rows)
        return Batch(prices, batch.until)

    def start_batch(self, batch: Batch, hidden_batches: list[Batch], now: int) -> tuple[list[Route], Ints]:
        """Prepare the stream's `batch`, and return the routes with the index of each event's."""
        feeds, used, parts = self._feeds, {}, [np.zeros(0, np.int64)]
        routes: list[Route] = [(None, None), (self.unused_events, None)]
        for key, rows in batch.partitions.items():
            if feeds.uses_stream_prices and feeds.prices.matches_partition(key):
                used[key], matcher = rows, self._get_matcher(key)
                records, indices = matcher.find_shared_times(rows) or ([], -1)
                parts.append(np.where(matcher.prepare_rows(rows), 0, len(routes) + 1 + indices))
                routes += [(matcher.latest, record) for record in (None, *records)]
            else:
                parts.append(np.ones(len(rows), np.int64))
        hidden_batches = [*hidden_batches, *feeds.read_extra_prices(batch.until)]
        hidden = self._add_prices(merge_batches(hidden_batches, batch.until), now)
        self._batches = [Batch(used, batch.until), hidden]
        self._ledger.add_batch(self._add_books(self._batches[0]), now)
        self._queue_hidden_events(hidden)
        return routes, np.concatenate(parts)[slice(None) if batch.order is None else batch.order]

    def _queue_hidden_events(self, batch: Batch) -> None:
        if not len(batch):
            return
        if self._next_hidden is None:
            self._hidden_events = iter(batch)
        else:
            pending = deque([self._next_hidden, *self._hidden_events])
            self._hidden_events = iter(merge(pending, batch, key=_get_time))
        self._next_hidden = event = next(self._hidden_events)
        self.next_hidden_time = event.available_at

    def pop_hidden_events(self, time: int) -> list[Event]:
        """Remove and return the prices up to `time` that the stream does not deliver."""
        events, event = [], self._next_hidden
        while event is not None and event.available_at <= time:
            events.append(event)
            event = next(self._hidden_events, None)
        self._next_hidden, self.next_hidden_time = event, NEVER if event is None else event.available_at
        return events

    def list_instant_bars(self, time: int) -> list[Bar]:
        """Return the bars that become available at `time`, including those not yet delivered."""
        events = (event for batch in self._batches for event in batch.slice_window(time - 1, time))
        return [event for event in events if type(event) is Bar and not event.revision]

    def accept_event(self, event: Event) -> tuple[Matcher[Any] | None, Print[Any] | None]:
        """Record a price. Return the instrument's matcher if it uses it, and the print if it can fill."""
        if event.revision:
            return None, None
        own = self._matchers[event.timeframe if type(event) is Bar else event.kind]
        source, name = own.accept_event(event), event.instrument
        if self.finest.get(name) is own and name not in self._covered_until:
            return own, source
        matcher = self._select_matcher(own, name)
        if matcher is None or source is None or source.time <= self._covered_until.get(name, EARLIEST):
            return matcher, None
        if own is self.finest[name]:
            self._covered_until.pop(name, None)
        elif own.bar_ns:
            self._covered_until[name] = own.find_coverage_end(name)
        return matcher, source

    def _select_matcher(self, own: Matcher[Any], instrument: str) -> Matcher[Any] | None:
        """Update `finest`, and return the matcher that uses the price which `own` has just accepted."""
        finest = self.finest.get(instrument)
        if own in self._ranks and (finest is None or self._ranks[own] < self._ranks[finest]):
            self.finest[instrument] = own
            if finest is not None and finest.bar_ns:
                self._covered_until[instrument] = finest.find_coverage_end(instrument)
        matcher = self.find_matcher(instrument)
        is_used = matcher is own or (
            own is self._trades and matcher is not None and matcher.has_standing_price
        )
        return matcher if is_used else None

    def require_known(self, names: Collection[str], now: int) -> None:
        """Raise `InputError` for a name that the source has never had and the stream does not name."""
        selected = self._query.selection.instruments
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"instrument must be a name such as 'US:AAPL', not {name!r}")
        unknown = {name for name in names if name not in self.finest and name not in self.known_names}
        if unknown and selected:
            self.known_names.update(set(selected.patterns).difference(selected.globs))
        if unknown := unknown - self.known_names:
            snapshot = self._feeds.get_snapshot(now)
            stored = (
                snapshot.catalog["instrument"] if snapshot else pl.Series(list(self.finest), dtype=pl.String)
            )
            self.known_names.update(stored)
            for batch in self._batches:
                self.known_names.update(
                    *(rows.get_distinct("instrument") for rows in batch.partitions.values())
                )
            InstrumentFilter(unknown - self.known_names, literal=True).require_known(stored)
        self.known_names.update(names)

    def load_instruments(self, names: Collection[str], now: int) -> None:
        """Read the last prices of those of `names` that have had none, and their later ones from now on."""
        if not (
            names := [name for name in names if name not in self.finest and name not in self._loaded_names]
        ):
            return
        self._batches.append(later := self._feeds.add_instruments(names, now))
        self._loaded_names.update(names)
        # The stream itself has, or is about to deliver, the prices since its start.
        selected = self._feeds.prices.instruments
        streamed = {name for name in names if selected is None or name in selected}
        for group, end in ((streamed, self._query.start), (set(names) - streamed, now)):
            for batch in self._feeds.iter_last_prices(group, end) if group and end > EARLIEST else ():
                for event in self._add_prices(batch, now, is_contiguous=False):
                    self.accept_event(event)
        self._queue_hidden_events(self._add_prices(later, now))
