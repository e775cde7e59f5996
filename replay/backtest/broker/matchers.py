"""One matcher for each kind of price. It decides whether an order trades, and at what price.

Rules are written for a buy. Multiplying prices by the order's side gives the mirror image for a sell.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
import polars as pl
from msgspec import Struct

from replay.arrays import Ints, Mask, is_sorted
from replay.backtest.broker.orders import Order
from replay.backtest.broker.sessions import SessionTimes
from replay.columnar.rows import Rows
from replay.events import Event, Quote, Trade
from replay.kinds import PartitionKey
from replay.reference.order_expiry import compute_order_timeout
from replay.reference.trade_conditions import can_fill
from replay.times import DAY, EARLIEST, HOUR


class Print[E: Event](Struct, gc=False):
    """A bar, trade or quote that can fill orders."""

    event: E
    time: int
    """When it took place: for a bar, its start."""
    size: float
    """What orders may still take from it. Buys and sells share that of a trade or a bar."""
    previous: Event | None = None

    def get_size(self, side: int) -> float:
        return self.size

    def consume_size(self, side: int, size: float) -> None:
        self.size -= size

    def is_exceeded_by(self, quantity: float) -> bool:
        """Return whether `quantity` is larger than the event's own size."""
        field = {"bar": "volume", "trade": "size"}.get(
            self.event.kind, "ask_size" if quantity > 0 else "bid_size"
        )
        return abs(quantity) > (getattr(self.event, field, None) or math.inf)


class QuotePrint(Print[Quote]):
    """Buys take from `size`, and sells from `bid_size`."""

    bid_size: float = math.inf

    def get_size(self, side: int) -> float:
        return self.size if side > 0 else self.bid_size

    def consume_size(self, side: int, size: float) -> None:
        if side > 0:
            self.size -= size
        else:
            self.bid_size -= size


class BarTimes(Struct, gc=False):
    """All that matching needs of an earlier intraday bar that had volume."""

    ts: int
    available_at: int


class Match(Struct, gc=False):
    price: float
    is_maker: bool = False
    is_at_open: bool = False
    """Whether the rest of a bar follows it."""
    is_ambiguous: bool = False
    size: float = math.inf
    """A limit besides the print's: a book's level, or the part of a trade that is past the queue."""
    later_price: float | None = None
    """For a match within a bar, the worst price that is known to have followed it."""


@dataclass(slots=True)
class MatchSettings:
    sessions: SessionTimes
    latency_ns: int
    max_volume_fraction: float | None
    had_volume: Callable[[str, str], bool]
    """Whether an instrument's bars of a timeframe had volume before the broker began to read them."""
    has_trades: Callable[[str, int], bool]
    """Whether an instrument has trades at a time, which then trigger its stops in place of quotes."""
    assumes_late_bars: bool = False


class Matcher[E: Event](ABC):
    """Matches orders against the events of one partition."""

    has_standing_price: ClassVar[bool] = False
    """Whether an order can fill on arrival. Such a matcher also gets the instrument's trades."""

    def __init__(self, partition: PartitionKey, settings: MatchSettings) -> None:
        self.kind, self.name = partition.kind.name, f"{partition.kind.name} {partition.timeframe}".strip()
        self.settings = settings
        self.bar_ns, self.timeout_ns = 0, compute_order_timeout()
        self._min_wait_ns = 1
        """How long after an order's arrival a print must be. A bar may start at the arrival."""
        self.latest: dict[str, E] = {}
        """Each instrument's last event, without corrections and late ones. A bar may be its `BarTimes`."""
        self._greatest_ts = EARLIEST

    def prepare_rows(self, rows: Rows) -> Mask:
        """Return which of a batch's `rows` must reach `accept_event` even if they can change no order.

        The broker's loop only stores the others in `latest`. So it returns at least the corrections, the
        late rows, and each instrument's first.
        """
        ts, is_initial = rows.get_numpy("ts"), rows.get_numpy("revision") == 0
        greatest = ts if is_sorted(ts) else np.maximum.accumulate(ts)
        is_irregular: Mask = ~is_initial | (ts < greatest) | (ts < self._greatest_ts)
        self._greatest_ts = max(self._greatest_ts, int(greatest[-1]))
        is_new = ~rows.map_strings("instrument", self.latest.__contains__, np.bool_)
        is_irregular[find_first_rows(rows, is_new & is_initial)] = True
        return is_irregular

    def find_shared_times(self, rows: Rows) -> tuple[list[BarTimes], Ints] | None:
        """Return records that `latest` can keep in place of `rows`, and each row's index in them, or -1."""
        return None

    @abstractmethod
    def accept_event(self, event: E) -> Print[E] | None:
        """Record `event`, which is no correction. Return None if it cannot fill an order."""

    @abstractmethod
    def match_order(self, order: Order, source: Print[E]) -> Match | None:
        """Return the price at which `order` trades. It may trigger the order."""

    def get_standing_print(self, instrument: str, time: int) -> Print[E] | None:
        """Return the price in force at `time`, for an order that arrives then."""
        return None

    def find_coverage_end(self, instrument: str) -> int:
        """Return the time after which a print of a coarser kind shows that this kind has stopped."""
        event = self.latest[instrument]
        return min(event.ts, event.available_at)

    def has_print_after(self, instrument: str, time: int) -> bool:
        """Return whether the last event of `instrument` shows trading that began after `time`."""
        event = self.latest.get(instrument)
        return event is not None and min(event.ts, event.available_at) > time

    def is_eligible(self, order: Order, source: Print[E]) -> bool:
        """Return whether `source` is between the arrival and the end of `order`."""
        waited_ns = source.time - order.arrives_at
        # `get_end_time` needs the calendar, and can differ only once the timeout has passed.
        ends_at = order.ends_at if waited_ns <= self.timeout_ns else self.get_end_time(order)
        return waited_ns >= self._min_wait_ns and source.time < ends_at

    def get_end_time(self, order: Order) -> int:
        """Return the time from which no print fills `order`."""
        if not order.is_market:
            return order.ends_at
        arrives_at = order.submitted_at + self.settings.latency_ns
        earliest_timeout_at = self.settings.sessions.find_earliest_timeout(order.instrument, arrives_at)
        return min(order.ends_at, max(order.arrives_at + self.timeout_ns, earliest_timeout_at) + 1)

    def find_final_time(self, order: Order) -> int:
        """Return when the prints before the order's end time have all arrived, given the feed's lag."""
        event = self.latest.get(order.instrument)
        return self.get_end_time(order) + (max(event.available_at - event.ts, 0) if event else 0)

    def _limit_size(self, size: float | None) -> float:
        fraction = self.settings.max_volume_fraction
        return math.inf if size is None or fraction is None else size * fraction

    def _accept_tick(self, event: E) -> int | None:
        """Record a trade or a quote and return its time, or None if it is older than the previous one."""
        # An exchange's clock can run ahead, but nothing takes place after it was seen.
        time, previous = min(event.ts, event.available_at), self.latest.get(event.instrument)
        if previous is not None and time < min(previous.ts, previous.available_at):
            return None
        self.latest[event.instrument] = event
        return time


def find_first_rows(rows: Rows, mask: Mask) -> Ints:
    """Return the index of each instrument's first row in `mask`."""
    indices = np.flatnonzero(mask)
    return indices[pl.Series(rows.rank_strings("instrument")[mask]).arg_unique()] if len(indices) else indices


def is_waiting_for_stop(order: Order) -> bool:
    return order.stop_price is not None and not order.is_triggered


def trigger_stop(order: Order, price: float) -> bool:
    order.is_triggered = order.side * (price - cast(float, order.stop_price)) >= 0
    return order.is_triggered


def is_marketable(order: Order, price: float) -> bool:
    return order.limit_price is None or order.side * (price - order.limit_price) <= 0


def match_resting(order: Order, price: float) -> Match | None:
    """Fill at the limit if `price` is through it. A touch is no fill."""
    limit = order.limit_price
    return Match(limit, is_maker=True) if limit is not None and order.side * (price - limit) < 0 else None


class TradeMatcher(Matcher[Trade]):
    def accept_event(self, event: Trade) -> Print[Trade] | None:
        if (time := self._accept_tick(event)) is None or not can_fill(event.source, event.conditions):
            return None
        return Print(event, time, self._limit_size(event.size))

    def match_order(self, order: Order, source: Print[Trade]) -> Match | None:
        price = source.event.price
        if is_waiting_for_stop(order):
            return Match(price) if trigger_stop(order, price) and is_marketable(order, price) else None
        return Match(price) if order.limit_price is None else match_resting(order, price)


class StandingPriceMatcher[E: Event](Matcher[E]):
    """Matches on prices that stay in force until the next event: quotes and books."""

    has_standing_price = True

    @abstractmethod
    def _get_print(self, event: E) -> Print[E]:
        """Return the same object for the same event, since all the orders that meet it share its sizes."""

    @abstractmethod
    def _match_resting_trade(self, order: Order, source: Print[Trade]) -> Match | None: ...

    def get_standing_print(self, instrument: str, time: int) -> Print[E] | None:
        source = self._get_print(event) if (event := self.latest.get(instrument)) else None
        return source if source and self._is_in_force(source, time) else None

    def find_coverage_end(self, instrument: str) -> int:
        """An unchanged price may be repeated only daily, and the first of a session may follow its trades."""
        last_time = super().find_coverage_end(instrument)
        return self.settings.sessions.find_next_open(instrument, last_time + DAY) + HOUR

    def _is_in_force(self, source: Print[E], time: int) -> bool:
        closes_at = self.settings.sessions.find_next_halt(source.event.instrument, source.time)
        return time < closes_at and time - source.time <= self.timeout_ns

    def is_eligible(self, order: Order, source: Print[E]) -> bool:
        if type(source.event) is not Trade and source.time <= order.arrives_at:
            # An event that was delayed by the feed may be the one in force at the arrival.
            return order.has_arrived and self._is_in_force(source, order.arrives_at)
        return super().is_eligible(order, source)

    def _match_trade(self, order: Order, source: Print[Trade]) -> Match | None:
        if not is_waiting_for_stop(order):
            return self._match_resting_trade(order, source) if order.time_in_force != "ioc" else None
        if trigger_stop(order, source.event.price):
            # It meets the price that is in force once this instant's other events have followed the trade.
            order.arrives_at, order.has_arrived = source.event.available_at, False
        return None

    def _awaits_trigger(self, order: Order, instrument: str, price: float | None) -> bool:
        """Return whether `order` still waits for its stop. `price` triggers it where there are no trades."""
        return is_waiting_for_stop(order) and (
            price is None
            or self.settings.has_trades(instrument, self.latest[instrument].available_at)
            or not trigger_stop(order, price)
        )


class QuoteMatcher(StandingPriceMatcher[Quote]):
    def __init__(self, partition: PartitionKey, settings: MatchSettings) -> None:
        super().__init__(partition, settings)
        self._prints: dict[str, Print[Quote]] = {}

    def accept_event(self, event: Quote) -> Print[Quote] | None:
        return None if self._accept_tick(event) is None else self._get_print(event)

    def _get_print(self, event: Quote) -> Print[Quote]:
        source = self._prints.get(event.instrument)
        if source is None or source.event is not event:
            ask_size, bid_size = self._limit_size(event.ask_size), self._limit_size(event.bid_size)
            time = min(event.ts, event.available_at)
            source = self._prints[event.instrument] = QuotePrint(event, time, ask_size, None, bid_size)
        return source

    def _match_resting_trade(self, order: Order, source: Print[Trade]) -> Match | None:
        return match_resting(order, source.event.price)

    def match_order(self, order: Order, source: Print[Quote] | Print[Trade]) -> Match | None:
        event = source.event
        if isinstance(event, Trade):
            return self._match_trade(order, cast("Print[Trade]", source))
        price = event.ask if order.side > 0 else event.bid
        if self._awaits_trigger(order, event.instrument, price):
            return None
        was_resting, order.is_resting = order.is_resting, order.limit_price is not None
        if price is None:
            return None
        if was_resting:
            return match_resting(order, price)
        return Match(price) if is_marketable(order, price) else None
