"""Matches the open orders against prices, and books their fills in the ledger."""

import heapq
from functools import partial
from typing import Any

from msgspec import structs

from replay.backtest.broker.config import BrokerConfig
from replay.backtest.broker.leverage import LeverageLimit
from replay.backtest.broker.market import Market
from replay.backtest.broker.matchers import Match, Matcher, Print
from replay.backtest.broker.open_orders import OrderGroup
from replay.backtest.broker.order_manager import OrderManager
from replay.backtest.broker.orders import CancelRequest, Fill, Order, OrderRequest
from replay.backtest.ledger import LIQUIDATED_REASON, Closing, Remap, Rename, Ruin, Split, StreamLedger
from replay.backtest.ledger.holdings import ROUNDING
from replay.backtest.rules import EXPIRED_REASON
from replay.events import Event
from replay.reference.order_expiry import MIN_ORDER_TIMEOUT_NS
from replay.reference.validity import NEVER
from replay.times import DAY, EARLIEST

_MAX_SUPERSEDED_REVIEWS = 1000
_PARTIAL_REASON = "expired: not filled in full within 7 days or two bars"
_CLOSING_REASONS = {
    "delisting": "delisted first",
    "expiry": "the option expired",
    "liquidation": LIQUIDATED_REASON,
}


class Exchange(OrderManager):
    def __init__(
        self, config: BrokerConfig, ledger: StreamLedger, market: Market, start: int, trading_start: int
    ) -> None:
        super().__init__(ledger, start)
        self._config, self._market, self._trading_start = config, market, trading_start
        self._leverage = config.max_leverage and LeverageLimit(
            config.max_leverage, ledger, market, self.open_orders
        )
        self.fill_details: list[int | str] = []
        """The values of `DETAIL_SCHEMA` for each fill in turn. Tuples would set off the garbage collector."""
        self.reviews: list[tuple[int, int, int]] = [(NEVER, 0, -1)]
        """A heap of arrivals and ends: the time, the id of the order that is due, and the security."""
        self._reductions_matched_at = EARLIEST

    def load_instruments(self, names: list[str]) -> None:
        self._market.load_instruments(names, self.now)
        self.due_at = EARLIEST
        self.advance_ledger()

    def submit_order(self, order: Order) -> None:
        """Open or reject an order of the strategy. One without a quantity is a weight that has no price."""
        now, ledger, rejection = order.submitted_at, self._ledger, None
        order.arrives_at = now + self._config.latency_ns
        if order.expires_at:
            order.ends_at = order.expires_at
        if now < self._trading_start:
            rejection = "before trading_start"
        elif order.instrument not in ledger.tradable:
            rejection = ledger.check_instrument(order.instrument, order.security, now)
        if not order.quantity:
            rejection = rejection or ledger.explain_price(order.security, now)
        self._add_order(order, rejection)

    def _add_order(self, order: Order, rejection: str | None = None) -> None:
        """Number `order`, and open it unless there is a `rejection`."""
        self.order_log.add_order(order)
        if self.listeners:
            self._notify_listeners(OrderRequest.from_order(order, self.now))
        if rejection is not None:
            self._report_end(order, "rejected", rejection)
            return
        group, matcher = self.open_orders.add_order(order), self._market.finest.get(order.instrument)
        if order.ends_at < NEVER or (matcher is not None and matcher.has_standing_price):
            self._review_orders(group)
        # No order times out before this, and most have filled by then.
        elif (timeout_at := order.arrives_at + MIN_ORDER_TIMEOUT_NS) < group.review_at and order.is_market:
            self._schedule_review(group, timeout_at, order.id)

    def cancel_order(self, order: Order) -> None:
        if order.status != "open" or order.cancel_requested_at < NEVER:
            return
        self._notify_listeners(CancelRequest(self.now, order.id))
        order.cancel_requested_at = self.now
        order.ends_at = min(order.ends_at, self.now + self._config.latency_ns)
        self.open_orders.clear_idle_ranges(group := self.open_orders.groups[order.security])
        self._review_orders(group)

    def run_review(self) -> None:
        """Do the first of `reviews`. Every event of its instant must have been processed."""
        time, _, security = heapq.heappop(self.reviews)
        if (group := self.open_orders.groups[security]).review_at != time:
            return
        group.review_at = NEVER
        if group.by_id:
            self._review_orders(group, is_instant_complete=True)

    def _review_orders(self, group: OrderGroup, is_instant_complete: bool = False) -> None:
        """Close the orders that can no longer fill, match those that arrive, and schedule the next review."""
        review_at, order_id, now = NEVER, 0, self.now
        for order in list(group.by_id.values()):
            matcher = self._market.find_matcher(order.instrument) or self._market.get_fallback_matcher()
            if order.status != "open":
                continue
            if order.ends_at < NEVER or order.is_market:
                if (final_time := matcher.find_final_time(order)) <= now:
                    self._end_order(order, matcher)
                    continue
                if final_time < review_at:
                    review_at, order_id = final_time, order.id
            if matcher.has_standing_price and not order.has_arrived:
                if not is_instant_complete or order.arrives_at > now:
                    if (arrives_at := max(order.arrives_at, now)) < review_at:
                        review_at, order_id = arrives_at, order.id
                    continue
                order.has_arrived = True
                if source := matcher.get_standing_print(order.instrument, now):
                    self._match_orders([order], matcher, source)
        self._schedule_review(group, review_at, order_id)

    def _schedule_review(self, group: OrderGroup, review_at: int, order_id: int) -> None:
        """Review `group` at `review_at`, unless an earlier review covers that."""
        if review_at < group.review_at:
            group.review_at = review_at
            heapq.heappush(self.reviews, (review_at, order_id, group.security))
            self.due_at = min(self.due_at, review_at)
            if len(self.reviews) > 2 * len(self.open_orders.groups) + _MAX_SUPERSEDED_REVIEWS:
                self._drop_superseded_reviews()

    def _drop_superseded_reviews(self) -> None:
        """Keep one review for each security."""
        times = {security: group.review_at for security, group in self.open_orders.groups.items()}
        current = {review[2]: review for review in self.reviews if review[0] == times.get(review[2], NEVER)}
        self.reviews = sorted(current.values())

    def _end_order(self, order: Order, matcher: Matcher[Any]) -> None:
        if matcher.get_end_time(order) < order.ends_at:
            self.close_order(order, "expired", _PARTIAL_REASON if order.filled_quantity else EXPIRED_REASON)
        elif order.ends_at == order.expires_at or order.cancel_requested_at == NEVER:
            self.close_order(
                order,
                "expired",
                "expired at the day's close" if order.time_in_force == "day" else "expired at expires_at",
            )
        else:
            self.withdraw_order(order, "cancelled by the strategy")

    def process_price(self, event: Event) -> None:
        """Match the instrument's open orders against a bar, trade, quote or book."""
        matcher, source = self._market.accept_event(event)
        if matcher is None or event.instrument not in self.open_orders.watched:
            return
        if (security := self._ledger.tradable.get(event.instrument)) is None:
            time = event.ts if source is None else source.time
            security = self._ledger.get_security(event.instrument, time, self.now)
        group = self.open_orders.groups.get(security)
        if group is not None and group.by_id:
            if source is not None:
                self._match_orders([*group.by_id.values()], matcher, source)
            if group.by_id:
                self._review_orders(group)
                self._update_idle_range(group, matcher, source)

    def _update_idle_range(self, group: OrderGroup, matcher: Matcher[Any], source: Print[Any] | None) -> None:
        self.open_orders.clear_idle_ranges(group)
        if source is None or not (orders := list(group.by_id.values())):
            return
        # A finer kind that has stopped can resume.
        has_standing_price = self._market.finest[source.event.instrument].has_standing_price
        for order in orders:
            is_passive = order.is_resting or (order.stop_price is not None and not order.is_triggered)
            if order.arrives_at >= source.time or (has_standing_price and not is_passive):
                return
            # A daily bar can show that an order will end before the next one starts.
            if order.time_in_force == "ioc" or (order.ends_at < NEVER and matcher.bar_ns >= DAY):
                return
        if self._ledger.lookups.get_split_factor(group.security, source.time, self.now, self.now) == 1:
            self.open_orders.set_idle_range(source.event.instrument, orders)

    def _match_orders(self, orders: list[Order], matcher: Matcher[Any], source: Print[Any]) -> None:
        """`orders` grows by the exits that are live in the rest of a bar."""
        for order in orders:
            if order.status != "open" or not matcher.is_eligible(order, source):
                continue
            factor_now = factor = order.split_factor
            if order.security in self._ledger.lookups.rescaled:
                get_factor = partial(self._ledger.lookups.get_split_factor, order.security, now=self.now)
                # A quote from before a split is not in force after it.
                if source.time < order.arrives_at and get_factor(source.time, order.arrives_at) != 1:
                    continue
                # A bar from before a split can arrive after it.
                self._restate_order(order, factor := get_factor(order.submitted_at, source.time))
            while (match := matcher.match_order(order, source)) is not None:
                filled_quantity = order.filled_quantity
                exits = self._execute_match(order, match, matcher, source, factor_now / factor)
                if exits:
                    if match.is_at_open:
                        orders += exits
                    else:
                        self._match_stop_loss(order, exits[0], match, matcher, source)
                # A book has a match for each level.
                if (
                    order.status != "open"
                    or source.event.kind != "book"
                    or order.filled_quantity == filled_quantity
                ):
                    break
            if order.status == "open":
                if factor != factor_now:
                    self._restate_order(order, factor_now)
                if order.time_in_force == "ioc" and source.event.kind == matcher.kind:
                    self.close_order(order, "cancelled", "not filled immediately (time_in_force='ioc')")

    def _match_stop_loss(
        self, entry: Order, stop: Order, match: Match, matcher: Matcher[Any], source: Print[Any]
    ) -> None:
        """Fill `stop` in the bar of an entry after the open, if the price must have reached it afterwards."""
        if match.later_price is None or entry.stop_loss is None:
            return
        if entry.side * (match.later_price - entry.stop_loss) <= 0:
            remainder = structs.replace(source, event=structs.replace(source.event, open=match.price))
            self._match_orders([stop], matcher, remainder)
            source.size = remainder.size

    def _restate_order(self, order: Order, split_factor: float) -> None:
        order.apply_split_factor(split_factor)
        if order.sibling:
            order.sibling.apply_split_factor(split_factor)

    def _execute_match(
        self, order: Order, match: Match, matcher: Matcher[Any], source: Print[Any], later_split: float
    ) -> list[Order] | None:
        """Fill as much of `order` as the limits allow, and return its new exits.

        One share of `source` has since become `later_split` shares.
        """
        config, side, price = self._config, order.side, match.price
        if config.slippage_bps and not match.is_maker:
            price += side * abs(price) * config.slippage_bps / 10_000
            if order.limit_price is not None and side * (price - order.limit_price) > 0:
                price = order.limit_price
        size = min(abs(order.quantity - order.filled_quantity), source.get_size(side), match.size)
        if size <= ROUNDING * abs(order.quantity):
            return None
        fee_rate = config.maker_fee_rate if match.is_maker else config.taker_fee_rate
        fee = 0.0 if order.filled_quantity else config.fee_per_order
        allowed_size, exits = size, None
        if order.parent_id is not None:
            position = -side * self._ledger.get_position(order.security).quantity / later_split
            allowed_size = size if position >= size * (1 - ROUNDING) else max(position, 0.0)
        elif self._leverage:
            size_now, time = size * later_split, max(source.time, order.arrives_at)
            terms = time, order.security, side * size_now, price / later_split, fee_rate, fee
            limit = self._leverage.limit_size(*terms, self.now)
            if limit < size_now and self._match_reductions(order):
                limit = self._leverage.limit_size(*terms, self.now)
            if order.status != "open":
                return None
            allowed_size = size if limit >= size_now else limit / later_split
        if allowed_size:
            source.consume_size(side, allowed_size)
            if fee_rate:
                fee += fee_rate * self._ledger.get_notional(order.security, allowed_size, price)
            exits = self._record_fill(order, side * allowed_size, price, fee, match, matcher, source)
        if allowed_size < size:
            self._end_limited_order(order)
        return exits

    def _end_limited_order(self, order: Order) -> None:
        """End an entry that `max_leverage` has cut short. A weight waits for the sales that pay for it."""
        is_waiting = order.weight is not None and self.reduction_ids - {order.id}
        if order.status == "open" and order.parent_id is None and not is_waiting:
            limit, unfilled = self._config.max_leverage, abs(order.remaining_quantity)
            reason = f"max_leverage={limit:g} leaves {unfilled:g} unfilled"
            self.close_order(order, "cancelled" if order.filled_quantity else "rejected", reason)

    def _match_reductions(self, increase: Order) -> bool:
        """Match this instant's undelivered bars whose orders reduce a position. Return whether any did."""
        if self._reductions_matched_at == self.now:
            return False
        self._reductions_matched_at, detail_count = self.now, len(self.fill_details)
        for bar in self._market.list_instant_bars(self.now):
            security = self._ledger.get_security(bar.instrument, bar.ts, self.now)
            if security != increase.security and (orders := self.open_orders.list_orders(security)):
                position = self._ledger.get_position(security).quantity
                if any(order.quantity * position < 0 for order in orders):
                    self.process_price(bar)
        return len(self.fill_details) > detail_count

    def _record_fill(
        self,
        order: Order,
        quantity: float,
        price: float,
        fee: float,
        match: Match,
        matcher: Matcher[Any],
        source: Print[Any],
    ) -> list[Order] | None:
        now, time = self.now, source.time if source.time > order.arrives_at else order.arrives_at
        order_id, is_maker = order.id, match.is_maker
        is_rescheduled = self._ledger.add_fill(
            order_id, order.security, quantity, price, fee, order.submitted_at, time, now
        )
        is_late = time < order.submitted_at
        is_oversized = self._config.max_volume_fraction is None and source.is_exceeded_by(quantity)
        self.fill_details += (
            order_id,
            order.origin,
            is_maker,
            matcher.name,
            match.is_ambiguous,
            is_late,
            is_oversized,
        )
        self._publish_message(
            Fill(now, source.event.instrument, quantity, price, fee, time, order_id, order.origin, is_maker)
        )
        exits = None
        if order.stop_loss is not None or order.take_profit is not None:
            exits = self._attach_exits(order, quantity, time, matcher)
        sibling, filled_quantity = order.sibling, order.filled_quantity + quantity
        if abs(order.quantity - filled_quantity) <= ROUNDING * abs(order.quantity):
            order.filled_quantity = order.quantity
            self.close_order(order, "filled")
            if sibling:
                self.withdraw_order(sibling, f"the {order.origin} order {order.id} filled")
        else:
            order.filled_quantity = filled_quantity
            if sibling:
                sibling.quantity -= quantity
        if (group := self.open_orders.groups[order.security]).by_id:
            self._cancel_spent_exits(group)
            if exits:
                self._review_orders(group)
        if is_rescheduled:
            self.due_at = EARLIEST
            self.advance_ledger()
        return exits

    def _attach_exits(self, entry: Order, quantity: float, time: int, matcher: Matcher[Any]) -> list[Order]:
        """Add a fill of `entry` to its exits. Return them if they are new."""
        split_factor = self._ledger.lookups.get_split_factor(entry.security, time, self.now, self.now)
        if exits := [order for order in entry.exits or () if order.status == "open"]:
            for order in exits:
                order.quantity -= quantity * split_factor
            return []
        for order in (exits := entry.build_exits(quantity, time)):
            # The next trade may have the same time as the entry's.
            order.arrives_at = self.now if matcher.has_standing_price else time - 1
            order.apply_split_factor(split_factor)
            self._add_order(order)
        entry.exits = exits
        return exits

    def advance_ledger(self) -> None:
        """Apply the splits, renames and closings that are due at `now` to the open orders."""
        ledger, now = self._ledger, self.now
        for notice in ledger.advance_to_time(now) if now >= ledger.next_time else ():
            self.open_orders.idle_ranges.clear()
            match notice:
                case Split(security=security):
                    self._refresh_orders(security)
                case Rename(security=security):
                    self._refresh_symbols(security)
                case Remap(effective_at=effective_at, source=source, target=target):
                    for order in self.open_orders.list_orders(source):
                        if order.submitted_at >= effective_at:
                            self.open_orders.remove_order(order)
                            order.security = target
                            self.open_orders.add_order(order)
                    self._refresh_symbols(source)
                    self._refresh_symbols(target)
                case Closing(time, security, origin, quantity, price):
                    if quantity:
                        self._publish_message(
                            Fill(
                                now,
                                ledger.lookups.get_symbol(security, now),
                                quantity,
                                price,
                                0.0,
                                time,
                                None,
                                origin,
                            )
                        )
                    for order in self.open_orders.list_orders(security):
                        self.close_order(order, "cancelled", _CLOSING_REASONS[origin])
                case Ruin():
                    for order in self.open_orders.list_orders():
                        self.close_order(order, "cancelled", LIQUIDATED_REASON)

    def _refresh_symbols(self, security: int) -> None:
        """Follow a rename, also to a symbol that the stream's filter leaves out."""
        if (group := self.open_orders.groups.get(security)) is None:
            return
        self.open_orders.reindex_group(group)
        self._market.load_instruments([self._ledger.lookups.get_symbol(security, self.now)], self.now)
        self._refresh_orders(security)
        self._review_orders(group)
