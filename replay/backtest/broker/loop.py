"""Delivers a stream's items to a strategy, each after the fills and order updates that it revealed."""

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from replay.arrays import Ints, mark_run_starts
from replay.backtest.broker.exchange import Exchange
from replay.backtest.broker.market import Market, Route
from replay.backtest.broker.open_orders import is_idle
from replay.backtest.broker.orders import Fill, OrderUpdate
from replay.backtest.broker.weights import Rebalancer
from replay.backtest.ledger import StreamLedger
from replay.columnar.batch import Batch
from replay.events import Event
from replay.stream.close_barrier import BarCloseBarrier, Close
from replay.stream.cursor import StreamPosition
from replay.stream.markers import Marker
from replay.times import EARLIEST

type _Runs = Iterator[tuple[Iterable[Event], Route]]
"""Consecutive events that share a route."""


class BrokerLoop:
    """In the arguments, `hidden_batches` are the events up to `item` that the stream's filter leaves out."""

    def __init__(
        self, exchange: Exchange, market: Market, ledger: StreamLedger, rebalancer: Rebalancer
    ) -> None:
        self._exchange, self._market, self._ledger, self._rebalancer = exchange, market, ledger, rebalancer
        self.completed_at = exchange.now
        """Every event up to this time has been processed."""

    def _start_item(
        self, item: Batch | Marker, hidden_batches: list[Batch], splits_instants: bool
    ) -> tuple[Batch, _Runs, Ints]:
        """Return the item's events as a batch and as runs, and the time of each run's first event."""
        batch = item if isinstance(item, Batch) else Batch({}, item.available_at)
        self._exchange.due_at = EARLIEST
        routes, indices = self._market.start_batch(batch, hidden_batches, self._exchange.now)
        starts = np.flatnonzero(mark_run_starts(indices) | (splits_instants and mark_run_starts(batch.times)))
        slices = map(islice, repeat(iter(batch)), np.diff(starts, append=len(batch)).data)
        return (
            batch,
            zip(slices, map(routes.__getitem__, indices[starts].data), strict=True),
            batch.times[starts],
        )

    def iter_events(
        self, position: StreamPosition, item: Batch | Marker, hidden_batches: list[Batch]
    ) -> Iterator[Event | Marker]:
        batch, runs, _ = self._start_item(item, hidden_batches, splits_instants=False)
        counter = position.start_batch(batch)
        return self._iter_runs(position, runs, counter, batch.until, None if batch is item else item)

    def _iter_runs(
        self,
        position: StreamPosition | None,
        runs: _Runs,
        counter: Iterator[bool],
        until: int,
        marker: Any = None,
    ) -> Iterator[Event | Marker]:
        """Yield the events and the broker's messages up to `until`, then `marker`. This is the hot loop."""
        exchange, messages, time = self._exchange, self._exchange.messages, EARLIEST - 1
        watched, idle_ranges = exchange.open_orders.watched, exchange.open_orders.idle_ranges
        for events, (route, record) in runs:
            for event in events:
                if event.available_at is not time and event.available_at != time:
                    if (time := event.available_at) > exchange.due_at or messages:
                        yield from self._iter_due_messages(position, time, is_complete=False)
                    exchange.now, first_event = time, event
                name = event.instrument
                if route is not None and (
                    name not in watched or (name in idle_ranges and is_idle(event, idle_ranges[name]))
                ):
                    route[name] = event if record is None else record
                elif route is not self._market.unused_events:
                    message_count = len(messages)
                    exchange.process_price(event)
                    if len(messages) > message_count:
                        if event is first_event and position is not None:
                            position.advance_clock(time)
                        while messages:
                            yield messages.popleft()
                        if time > exchange.due_at:
                            yield from self._iter_due_messages(position, time, is_complete=False)
                for _ in counter:  # Faster than `next`.
                    yield event
                    break
                else:
                    return
        yield from self._iter_due_messages(position, until, is_complete=True)
        if position is not None and marker is not None:
            yield position.track_marker(marker)

    def iter_closes(
        self,
        barrier: BarCloseBarrier,
        messages: list[Event | Marker],
        item: Batch | Marker,
        hidden_batches: list[Batch],
    ) -> Iterator[Close]:
        """The barrier moves the clock, and the account follows it to each step."""
        batch, runs, run_times = self._start_item(item, hidden_batches, splits_instants=True)
        run_count = 0

        def process_until(time: int) -> None:
            nonlocal run_count
            first, run_count = run_count, max(int(run_times.searchsorted(time, "right")), run_count)
            items = self._iter_runs(None, islice(runs, run_count - first), repeat(True), time)
            messages.extend(item for item in items if type(item) in (Fill, OrderUpdate))

        for close in barrier.iter_closes(item):
            process_until(close.available_at)
            if messages:
                close.events = sorted([*messages, *close.events], key=attrgetter("available_at"))
                messages.clear()
            yield close
        process_until(batch.until)

    def _iter_due_messages(
        self, position: StreamPosition | None, until: int, is_complete: bool
    ) -> Iterable[Marker]:
        """Do the scheduled work before the events of `until`, or with `is_complete` after them.

        Each instant has the same phases wherever batches are cut: the ledger's changes, the prices that the
        stream leaves out, the stream's events, weights, and then the orders that arrive or end.
        """
        exchange, market, rebalancer = self._exchange, self._market, self._rebalancer
        while True:
            if exchange.messages:
                message = exchange.messages.popleft()
                if position is not None:
                    position.advance_clock(message.available_at)
                yield message
                continue
            start_time = min(self._ledger.next_time, market.next_hidden_time)
            end_time = exchange.reviews[0][0] if rebalancer.weights is None else rebalancer.time
            if start_time <= end_time and start_time <= until:
                exchange.now = max(exchange.now, start_time)
                exchange.advance_ledger()
                for event in market.pop_hidden_events(exchange.now):
                    exchange.process_price(event)
            elif end_time < until + is_complete:
                exchange.now = self.completed_at = max(exchange.now, end_time)
                if rebalancer.weights is None:
                    exchange.run_review()
                else:
                    rebalancer.submit_orders()
            else:
                break
        exchange.due_at = min(start_time - 1, end_time)
        if is_complete:
            exchange.now = self.completed_at = max(exchange.now, until)
