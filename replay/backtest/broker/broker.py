"""`SimulatedBroker`: what a strategy calls."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from replay.backtest.broker.config import BrokerConfig
from replay.backtest.broker.exchange import Exchange
from replay.backtest.broker.feeds import Feeds
from replay.backtest.broker.loop import BrokerLoop
from replay.backtest.broker.market import Market
from replay.backtest.broker.orders import (
    Activity,
    Order,
    TimeInForce,
    parse_number,
    validate_terms,
)
from replay.backtest.broker.results import build_broker_result
from replay.backtest.broker.weights import Rebalancer
from replay.backtest.config import DEFAULT_CASH
from replay.backtest.ledger import Position, StreamLedger
from replay.backtest.result import Result
from replay.backtest.rules import can_assume_late_bars
from replay.columnar.batch import Batch
from replay.errors import InputError
from replay.events import Event
from replay.stream.clock import ChunkFactory, Iteration, SyncAsyncIterable
from replay.stream.close_barrier import BarCloseBarrier, Close
from replay.stream.markers import Items, Marker
from replay.stream.query import StreamQuery
from replay.stream.stream import Stream
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, DurationLike, TimeLike, parse_duration, to_ns, to_text


class SimulatedBroker:
    """A stream with an account. Iterate it once, with `for`, `async for` or `closes`.

    It delivers the stream's items, and each `Fill` and `OrderUpdate` just before the event that revealed it.

    `fee_bps` is charged on each fill's value, or `maker_fee_bps` if it rested at its limit, and
    `fee_per_order` on an order's first fill. `slippage_bps` worsens the prices of the other fills. `latency`
    delays orders and cancellations. Orders together take at most `max_volume_fraction` of a trade, quote or
    bar. No fill raises the gross exposure above `max_leverage` times equity. `borrow_rate` is the annual
    cost of borrowing. `fill_kind` is book, quote, trade or bar, by default each instrument's finest.
    Orders before `trading_start` are rejected. `haircut` and `every` are those of `backtest`.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        cash: float = DEFAULT_CASH,
        fee_bps: float = 0.0,
        maker_fee_bps: float | None = None,
        fee_per_order: float = 0.0,
        slippage_bps: float = 0.0,
        latency: DurationLike = "0",
        max_volume_fraction: float | None = 1.0,
        max_leverage: float | None = None,
        borrow_rate: float = 0.0,
        haircut: float = 0.0,
        fill_kind: str | None = None,
        trading_start: TimeLike | None = None,
        every: DurationLike = "1d",
    ) -> None:
        if not isinstance(stream, Stream):
            raise InputError(f"stream must be a stream of events, as `Lake.stream` returns, not {stream!r}")
        if stream.resume_cursor is not None:
            raise InputError("a cursor holds no account, so a broker needs the stream from its start")
        costs = fee_bps, maker_fee_bps, fee_per_order, slippage_bps, latency
        limits = max_volume_fraction, max_leverage, borrow_rate, haircut
        self._config = config = BrokerConfig(cash, *costs, *limits, fill_kind, trading_start, every)
        self._trading_start = max(stream.start, config.trading_start_ns or EARLIEST)
        if self._trading_start > stream.end:
            raise InputError(
                f"trading_start={trading_start!r} is after the stream's end, {to_text(stream.end)}"
            )
        self.stream = stream
        self._feeds = feeds = Feeds(stream, fill_kind)
        account = {"cash": config.cash, "haircut": config.haircut, "borrow_rate": config.borrow_rate}
        self._ledger = StreamLedger(
            feeds.snapshot,
            stream.source,
            feeds.prices,
            self._trading_start,
            feeds.known_until,
            stream.end,
            every_ns=config.every_ns,
            **account,
        )
        self._market = Market(stream, config, feeds, self._ledger)
        self._exchange = Exchange(config, self._ledger, self._market, stream.start, self._trading_start)
        self._rebalancer = Rebalancer(self._exchange, self._ledger)
        self._loop = BrokerLoop(self._exchange, self._market, self._ledger, self._rebalancer)
        self._has_started = self._is_in_listener = False
        self._needs_caller_check = True
        """True before the loop and in a listener. It spares each order of the loop two checks."""
        self._exchange.advance_ledger()

    def __repr__(self) -> str:
        account = (
            f"cash={self.cash:,.2f}, equity={self.equity:,.2f}, open orders={len(self.get_open_orders())}"
        )
        return f"<SimulatedBroker: {account}>"

    @property
    def cash(self) -> float:
        """The cash balance, as known at the clock."""
        return self._ledger.cash

    @property
    def equity(self) -> float:
        """Cash plus the positions at their last known prices."""
        return self._ledger.get_cached_equity(self._exchange.now)

    def get_position(self, instrument: str) -> Position:
        """Return the `quantity` and `average_price` of a position, as known at the clock."""
        return self._ledger.get_position(self._get_security(instrument))

    def get_open_orders(self, instrument: str | None = None) -> list[Order]:
        """Return the orders that can still fill, oldest first."""
        return self._exchange.open_orders.list_orders(
            None if instrument is None else self._get_security(instrument)
        )

    def _get_security(self, instrument: str) -> int:
        if type(instrument) is not str or instrument not in self._market.known_names:
            self._market.require_known([instrument], self._exchange.now)
        return self._ledger.get_security(instrument, now := self._exchange.now, now)

    def _require_no_other_loop(self) -> None:
        """An order from a loop over `stream` would be dated at the start, before the events that it used."""
        if (iteration := self.stream.clock.get_open_iteration()) and iteration.now > self._exchange.now:
            raise InputError(
                "a loop over the stream does not advance the account; iterate the broker instead, as in "
                "`for event in broker`"
            )

    def _require_no_listener(self) -> None:
        """A listener runs in the middle of a change to the orders."""
        if self._is_in_listener:
            raise InputError(
                "a listener cannot submit or cancel orders; do that on the `fill` or `order_update` that the "
                "loop delivers"
            )

    def add_listener(self, listener: Callable[[Activity], object]) -> None:
        """Call `listener` with each `OrderRequest`, `CancelRequest`, `Fill` and `OrderUpdate` at once.

        It must not submit or cancel orders.
        """

        def call_listener(activity: Activity) -> None:
            self._is_in_listener = self._needs_caller_check = True
            try:
                listener(activity)
            finally:
                self._is_in_listener, self._needs_caller_check = False, not self._has_started

        self._exchange.listeners.append(call_listener)

    def submit_order(
        self,
        instrument: str,
        quantity: float,
        *,
        limit_price: float | None = None,
        stop_price: float | None = None,
        stop_loss: float | None = None,
        take_profit: float | None = None,
        time_in_force: TimeInForce = "gtc",
        expires_at: TimeLike | None = None,
    ) -> Order:
        """Buy `quantity` of `instrument`, or sell if it is negative. With both prices it is a stop-limit.

        `stop_loss` and `take_profit` attach exits to each fill, of which one cancels the other.
        """
        if not (size := parse_number(quantity, "quantity")):
            raise InputError(f"quantity must not be 0 in an order for {instrument}")
        if self._needs_caller_check:
            self._require_no_listener()
            self._require_no_other_loop()
        exchange = self._exchange
        if type(instrument) is not str or (security := self._ledger.tradable.get(instrument)) is None:
            security = self._get_security(instrument)
            if instrument not in self._market.finest:
                exchange.load_instruments([instrument])
        if (
            limit_price is stop_price is stop_loss is take_profit is expires_at is None
            and time_in_force == "gtc"
        ):
            order = Order(0, exchange.now, instrument, size, security)
        else:
            order = Order(
                0,
                exchange.now,
                instrument,
                size,
                security,
                None if limit_price is None else parse_number(limit_price, "limit_price"),
                None if stop_price is None else parse_number(stop_price, "stop_price"),
                None if stop_loss is None else parse_number(stop_loss, "stop_loss"),
                None if take_profit is None else parse_number(take_profit, "take_profit"),
                time_in_force,
                None if expires_at is None else to_ns(expires_at, "expires_at"),
            )
            validate_terms(order)
            if time_in_force == "day":
                arrives_at = exchange.now + self._config.latency_ns
                order.expires_at = self._market.sessions.find_next_close(instrument, arrives_at)
        exchange.submit_order(order)
        return order

    def cancel_order(self, order: Order) -> None:
        """Request a cancellation, unless `order` is already closed. It can fill until that takes effect."""
        self._require_no_listener()
        log = self._exchange.order_log
        if not (isinstance(order, Order) and (order.status != "open" or log.by_id.get(order.id) is order)):
            raise InputError(f"order must be one of this broker's orders, not {order!r}")
        self._exchange.cancel_order(order)

    def set_target_weights(self, weights: Mapping[str, float]) -> None:
        """Replace the whole portfolio with `weights`, as fractions of equity, by market orders.

        They are sized on all the prices of this instant. A later call in the same instant replaces this one.
        """
        if self._needs_caller_check:
            self._require_no_listener()
            self._require_no_other_loop()
        if not isinstance(weights, Mapping):
            raise InputError(f"weights must map instruments to fractions of equity, not {weights!r}")
        parsed = {name: parse_number(weight, f"the weight of {name}") for name, weight in weights.items()}
        self._market.require_known(parsed, self._exchange.now)
        self._exchange.load_instruments(names := [name for name, weight in parsed.items() if weight])
        for name in names:
            self._ledger.validate_currency(self._get_security(name))
        self._rebalancer.set_weights(parsed)
        if self._loop.completed_at >= self._exchange.now:
            self._rebalancer.submit_orders()

    def get_result(self) -> Result:
        """Return the result up to the stream's clock. The run can continue afterwards."""
        exchange = self._exchange
        statement = self._ledger.build_statement(max(exchange.now, self._trading_start))
        log, unsized_orders = exchange.order_log, self._rebalancer.list_unsized_orders()
        result = build_broker_result(statement, log, unsized_orders, exchange.fill_details, self._config)
        if not self._market.finest and exchange.now > self.stream.start:
            note = "The stream had no prices that can fill an order: check its window and its filters."
            result = replace(result, notes=(*result.notes, note))
        if self.stream.follow and exchange.now > self._feeds.known_until:
            return replace(result, summary=result.summary | {"recorded_since": True})
        return result

    def __iter__(self) -> Iterator[Event | Marker]:
        return iter(SyncAsyncIterable(self.stream, self.stream.clock, self._generate_event_chunks))

    def __aiter__(self) -> AsyncIterator[Event | Marker]:
        return aiter(SyncAsyncIterable(self.stream, self.stream.clock, self._generate_event_chunks))

    def closes(self, timeframe: str, wait: DurationLike = "5s") -> SyncAsyncIterable[Close]:
        """As `Stream.closes`. The fills and order updates since the last step are among its `events`."""
        parsed_timeframe, wait_ns = parse_timeframe(timeframe), parse_duration(wait, "wait")

        def generate_chunks(iteration: Iteration) -> Iterator[ChunkFactory[Close]]:
            barrier = BarCloseBarrier(iteration.stream, parsed_timeframe, wait_ns, iteration.position)
            iteration.get_barrier_state, messages = barrier.get_state, list[Event | Marker]()
            if can_assume_late_bars(parsed_timeframe.ns):
                self._market.assume_late_bars()
            for item, hidden_batches in self._iter_items(iteration):
                yield partial(self._loop.iter_closes, barrier, messages, item, hidden_batches)

        return SyncAsyncIterable(self.stream, self.stream.clock, generate_chunks)

    def _read_stream(self, query: StreamQuery) -> Items:
        """Return the loop's batches and markers. The next is requested once the strategy has had the last."""
        return query.iter_items()

    def _iter_items(self, iteration: Iteration) -> Iterator[tuple[Batch | Marker, list[Batch]]]:
        if self._has_started:
            raise InputError("a broker runs one loop; create another `SimulatedBroker` to run again")
        self._has_started, self._needs_caller_check = True, False
        with self._feeds.open_feeds(iteration.stream):
            for item in self._read_stream(iteration.stream):
                yield (
                    item,
                    self._feeds.read_until(item.until if isinstance(item, Batch) else item.available_at),
                )

    def _generate_event_chunks(self, iteration: Iteration) -> Iterator[ChunkFactory[Event | Marker]]:
        for item, hidden_batches in self._iter_items(iteration):
            yield partial(self._loop.iter_events, iteration.position, item, hidden_batches)
