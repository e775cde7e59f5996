"""Limits a fill to what `max_leverage` allows."""

import numpy as np

from replay.arrays import Floats, Ints
from replay.backtest.broker.market import Market
from replay.backtest.broker.open_orders import OpenOrders
from replay.backtest.broker.price_log import PriceLog, round_lookup_time
from replay.backtest.ledger import StreamLedger

_TOLERANCE = 1e-12


class LeverageLimit:
    """Values positions at their prices at the fill's time, which on a bar is its start."""

    def __init__(
        self, max_leverage: float, ledger: StreamLedger, market: Market, open_orders: OpenOrders
    ) -> None:
        self._max_leverage, self._ledger, self._market = max_leverage, ledger, market
        self._open_orders = open_orders
        self._price_log = PriceLog(self._find_earliest_lookups)
        ledger.price_listener = self._price_log.add_marks
        self._cache_key: tuple[int, int, int] | None = None
        self._unit_prices = np.zeros(0)

    def _find_earliest_lookups(self, now: int) -> Ints:
        """An order fills after its instrument's last price. A security without orders needs no history."""
        earliest, market = now, self._market
        for order in self._open_orders.list_orders():
            matcher = market.find_matcher(order.instrument) or market.get_fallback_matcher()
            event = matcher.latest.get(order.instrument)
            priced_at = min(event.ts, event.available_at) if event else order.submitted_at
            earliest = min(earliest, max(order.submitted_at, priced_at, now - matcher.timeout_ns))
        times = np.full(len(self._ledger.securities), now)
        times[list(self._open_orders.groups)] = earliest
        return times

    def _get_unit_prices(self, time: int, now: int) -> Floats:
        """Return one array for all the fills of `time` known at `now`, each of which sets its price."""
        ledger = self._ledger
        if (key := (time, now, len(ledger.securities))) != self._cache_key:
            ledger.prices.apply_marks(now)
            self._cache_key, self._unit_prices = key, ledger.prices.unit_prices.copy()
            has_later_price = (ledger.prices.priced_at > time) & (ledger.holdings.exposures != 0)
            if has_later_price.any():
                self._set_earlier_prices(np.flatnonzero(has_later_price), round_lookup_time(time, now), now)
        return self._unit_prices

    def _set_earlier_prices(self, securities: Ints, time: int, now: int) -> None:
        """Use the prices at `time`. A security without an order or a price by then has its entry price."""
        ledger, groups, held = self._ledger, self._open_orders.groups, securities.tolist()
        had_order = [security in groups and groups[security].created_at <= time for security in held]
        _, priced, times, prices = self._price_log.find_marks(securities[had_order], time)
        self._unit_prices[priced] = ledger.securities.compute_unit_prices(priced, prices, times, now)
        for security in set(held).difference(priced.tolist()):
            if entry := ledger.holdings.get_entry(security):
                self._unit_prices[security] = entry[1]

    def limit_size(
        self,
        time: int,
        security: int,
        quantity: float,
        price: float,
        fee_rate: float,
        fixed_fee: float,
        now: int,
    ) -> float:
        """Return the part of `quantity`, without its sign, that may fill at `time`. A reduction may."""
        ledger, position = self._ledger, self._ledger.get_position(security).quantity
        reduction = min(abs(quantity), abs(position)) if quantity * position < 0 else 0.0
        if reduction == abs(quantity) or not (unit_value := ledger.get_notional(security, 1.0, price)):
            return abs(quantity)
        unit_prices = self._get_unit_prices(time, now)
        unit_prices[security] = ledger.lookups.to_unit_price(security, price, now, now)
        values = ledger.holdings.compute_sorted_values(unit_prices)
        equity, exposure = ledger.cash + float(values.sum()), float(np.abs(values).sum())
        equity -= fixed_fee + reduction * unit_value * fee_rate
        capacity = self._max_leverage * equity - exposure + reduction * unit_value
        increase = capacity / (unit_value * (1 + self._max_leverage * max(fee_rate, 0.0)))
        if reduction + increase >= abs(quantity) * (1 - _TOLERANCE):
            return abs(quantity)
        return reduction + (increase if capacity > _TOLERANCE * abs(exposure) else 0.0)
