"""Drives the ledger with a stream: one batch of events, and one fill, at a time."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, override

import numpy as np

from replay.arrays import Floats, Ints
from replay.backtest.ledger.account import Ledger
from replay.backtest.ledger.bar_lengths import BarLengths, get_check_step
from replay.backtest.ledger.curve import TimeGrid
from replay.backtest.ledger.fill_log import pack_fill, unpack_fills
from replay.backtest.ledger.holdings import Holdings
from replay.backtest.ledger.lookups import ScalarLookups
from replay.backtest.ledger.notices import LIQUIDATED_REASON, Notice
from replay.backtest.ledger.payments import Payments
from replay.backtest.ledger.prices import (
    Marks,
    PriceHistory,
    extract_marks,
    find_latest_prices,
    merge_marks,
    read_funding_mark_prices,
)
from replay.backtest.ledger.statement import Statement, build_statement
from replay.backtest.reference_data import ReferenceData
from replay.backtest.securities import Securities
from replay.columnar.batch import Batch
from replay.events import CONSTRUCTED
from replay.reference.event_prices import PRICE_KINDS
from replay.reference.validity import NEVER
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.stream.source import EventSource
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

REFERENCE_KINDS = frozenset(["instrument", "corporate_action", "option_adjustment", "funding", "mark_price"])
"""The kinds that `add_batch` needs besides prices, whatever the stream's filter."""


class Position(NamedTuple):
    quantity: float
    average_price: float | None
    """The mean entry price of the open position, without fees. None if there is none."""


_FLAT = Position(0.0, None)

type _FillBounds = tuple[memoryview[Any], ...]
"""By security: the lowest and the highest unit price among its last and pending ones, and the times of its
last price, its last payment and its delisting."""


class StreamLedger(Ledger):
    """Takes the reference data available up to `known_until` from `snapshot`, and the rest from batches.

    The bars, trades, quotes and books that `selection` matches price positions, in any instrument.
    """

    __slots__ = "_equity", "_fill_bounds", "_new_fills", "_positions", "_worst_equity", "lookups", "tradable"

    def __init__(
        self,
        snapshot: ReadSnapshot | None,
        source: EventSource,
        selection: Selection,
        start: int,
        known_until: int,
        end: int,
        *,
        cash: float,
        every_ns: int = DAY,
        haircut: float = 0.0,
        borrow_rate: float = 0.0,
    ) -> None:
        kinds = (PRICE_KINDS | {"book"}) & (selection.kinds or PRICE_KINDS | {"book"})
        self._price_kinds = kinds
        self._selection = replace(selection, kinds=kinds, instruments=None, universe=None)
        self._known_until = known_until
        self._history_start = known_until - DAY if known_until < end else NEVER
        """Prices from this time on are kept for the reference events that are not in the snapshot."""
        self._price_history, self._mark_price_history = PriceHistory(), PriceHistory()
        self._positions: dict[int, Position] = {}
        self._equity: tuple[int, float] | None = None
        """The time and the result of the last `get_cached_equity`, unless the account has changed since."""
        self._now = start
        self._fill_bounds: _FillBounds | None = None
        self._new_fills = bytearray()
        """The packed fills that are booked but not yet logged. Call `_log_new_fills` before using a log."""
        self.tradable: dict[str, int] = {}
        """The security of each symbol whose orders need no check until the reference data changes."""
        self.price_listener: Callable[[Marks, int], None] | None = None
        """Gets the marks of each batch, with the opens of its bars, and the clock."""

        reference = ReferenceData.create_empty(snapshot, source.get_calendar)
        for kind in ("instrument", "corporate_action", "option_adjustment"):
            reference = reference.with_stored(kind, known_until)
        reference = reference.with_stored("funding", known_until, first_ts=start + 1)
        symbols = snapshot.catalog["instrument"].unique().to_list() if snapshot else []
        securities = Securities(reference, symbols, start, LATEST, "bar" if "bar" in kinds else "trade")
        venues = source.find_venues([*kinds, CONSTRUCTED], selection.instruments)
        grid = TimeGrid.from_symbols(securities, venues, every_ns)
        holdings = Holdings(tracks_entry_prices=True)
        super().__init__(securities, grid, holdings, BarLengths(), cash, haircut, borrow_rate)
        self._add_mark_prices(read_funding_mark_prices(securities, known_until), start)

    @override
    def _load_securities(self, securities: Securities, now: int) -> None:
        super()._load_securities(securities, now)
        self.lookups, self._fill_bounds = ScalarLookups(securities), None
        self.tradable.clear()
        # A new security's earlier splits and adjustments cause no stop.
        self._now = max(self._now, now)

    def add_batch(self, batch: Batch, now: int) -> None:
        """Add prices and reference events. None counts before the clock reaches its `available_at`."""
        if not len(batch):
            return
        self._log_new_fills()
        now = min(now, self.next_time - 1)
        reference = self.securities.reference
        if batch.until > self._known_until:
            reference = reference.with_batch(batch.slice_window(self._known_until, batch.until))
        names = {name for rows in batch.partitions.values() for name in rows.get_distinct("instrument")}
        self._update_reference(reference, names, now)

        parts: list[tuple[Marks, int]] = []
        opens: list[Marks] = []
        for partition, rows in batch.partitions.items():
            if partition.kind.name == "mark_price":
                self._add_mark_prices(extract_marks(partition, rows, self.securities), now)
            elif self._selection.matches_partition(partition):
                selected = self._selection.filter_rows(partition, rows)
                bar_ns = parse_timeframe(partition.timeframe).ns if partition.timeframe else 0
                parts.append((extract_marks(partition, selected, self.securities), bar_ns))
                if bar_ns and self.price_listener:
                    opens.append(extract_marks(partition, selected, self.securities, at_open=True))
        self.add_marks(marks := merge_marks(part for part, _ in parts), now)
        for part, bar_ns in parts:
            self.curve.add_check_times(part.known_at, get_check_step(bar_ns))
            self.bar_lengths.add_bars(bar_ns, part.securities, part.known_at)
        if self.price_listener:
            # Among the marks of one instant, an open must not be superseded by a later close.
            prices = merge_marks([*opens, marks])
            self.price_listener(prices.take(np.lexsort((prices.times, prices.known_at))), now)
        if batch.until > self._history_start:
            self._price_history.add_marks(marks)
        self._fill_bounds = None
        self._schedule_next_stop(now)

    def _add_mark_prices(self, marks: Marks, now: int) -> None:
        self.add_mark_prices(marks, now)
        self._mark_price_history.add_marks(marks)

    def _update_reference(self, reference: ReferenceData, symbols: Collection[str], now: int) -> None:
        """Rebuild the future from `reference`. What it adds is available after `now`, so the past stands."""
        previous = self.securities
        has_new_symbols = not previous.symbol_indices.keys() >= set(symbols)
        if reference is previous.reference and not has_new_symbols:
            return
        self._log_new_fills()
        changed = {
            kind
            for kind, frame in reference.revisions.items()
            if frame is not previous.reference.revisions[kind]
        }
        if has_new_symbols or changed != {"funding"}:
            renamed = reference.compute_intervals("instrument", LATEST)["previous_id"].drop_nulls()
            symbols = [*previous.symbols, *symbols, *renamed]
            self._load_securities(
                Securities(reference, symbols, previous.start, LATEST, previous.priced_by, previous, now), now
            )
        else:
            self.securities = copy.copy(previous)
            self.securities.reference = reference
        self._reload_payments(now if self.ruined_at is None else self.ruined_at)
        self._schedule_next_stop(now)

    def _reload_payments(self, now: int) -> None:
        previous, payments, fills = self.payments, Payments(self.securities), self.fill_log.get_fills()
        rows = payments.accrue_payments(now, lambda securities: np.zeros(len(securities)))
        keys = payments.securities[rows], payments.times[rows]
        histories = self._price_history, self._mark_price_history
        payments.set_prices(rows, *(find_latest_prices(history.get_marks(), *keys) for history in histories))
        payments.copy_prices(rows, previous)
        payments.add_fills(fills.known_at, fills.securities, fills.times, fills.units, fills.prices)
        # Cash already includes the amounts up to `now`.
        payments.settle_due(now, self._compute_unit_values)
        self.payments, self._fill_bounds = payments, None

    @override
    def _read_marks(self, selected: Ints, start: int, end: int) -> Marks:
        stored = super()._read_marks(selected, min(start, self._known_until), min(end, self._known_until))
        recent = self._price_history.get_marks()
        return merge_marks([stored, recent.take((recent.known_at > start) & (recent.known_at <= end))])

    def _compute_fill_bounds(self) -> _FillBounds:
        is_priced = self.prices.priced_at > EARLIEST
        lows, highs = (np.where(is_priced, self.prices.unit_prices, limit) for limit in (np.inf, -np.inf))
        _, securities, _, _, unit_prices = self.prices.pending.get_columns()
        np.minimum.at(lows, securities, unit_prices)
        np.maximum.at(highs, securities, unit_prices)
        times = self.prices.priced_at, self.payments.last_accrued_at, self.securities.delisted_at
        self._fill_bounds = tuple(array.data for array in (lows, highs, *times))
        return self._fill_bounds

    @override
    def _set_prices(self, securities: Ints, times: Ints, prices: Floats, now: int, logged_at: int) -> None:
        super()._set_prices(securities, times, prices, now, logged_at)
        self._fill_bounds = None

    @override
    def _schedule_next_stop(self, now: int) -> None:
        """Stop at each check time only while a combination of pending prices would ruin the account."""
        self._equity = None
        exposures, self._worst_equity = self.holdings.exposures, self.cash
        if len(held := exposures.nonzero()[0]):
            lows, highs = map(np.asarray, (self._fill_bounds or self._compute_fill_bounds())[:2])
            exposures = exposures[held]
            self._worst_equity += float(exposures.dot(np.where(exposures > 0, lows[held], highs[held])))
        self.ruin_check_at = NEVER if self._worst_equity > 0 else self.curve.find_check_time(now)
        super()._schedule_next_stop(now)

    @override
    def advance_to_time(self, time: int) -> list[Notice]:
        self._log_new_fills()
        self._positions.clear()
        self._now = time
        notices = super().advance_to_time(time)
        if self.ruined_at is not None:
            self.tradable.clear()
        return notices

    def get_security(self, instrument: str, time: int, now: int) -> int:
        """Return the security that had the symbol `instrument` at `time`, as known at `now`."""
        if (security := self.lookups.sole_owners.get(instrument)) is not None:
            return security
        if instrument not in self.securities.symbol_indices:
            self._update_reference(self.securities.reference, [instrument], now)
        return self.lookups.get_owner(instrument, time, now)

    def check_instrument(self, instrument: str, security: int, now: int) -> str | None:
        """Return why an order for `instrument` is rejected, or None. Another currency raises `InputError`."""
        if self.ruined_at is not None:
            return LIQUIDATED_REASON
        if (expires_at := self.securities.expires_at.item(security)) < now:
            return "the option has expired"
        intervals = self.lookups.unassigned_intervals.get(instrument, ())
        for since, until, reason in reversed(intervals):
            if since <= now < until:
                self.prices.apply_marks(now)
                # A print shows that the symbol has a new holder.
                if self.prices.priced_at.item(security) < since:
                    return reason
                break
        self.validate_currency(security)
        if expires_at == NEVER and not intervals and instrument in self.lookups.sole_owners:
            self.tradable[instrument] = security
        return None

    def get_notional(self, security: int, quantity: float, price: float) -> float:
        size = quantity if self.holdings.is_inverse.item(security) else quantity * price
        if security in self.lookups.rescaled:
            size *= self.lookups.get_multiplier_ratio(security, self._now, self._now)
        return abs(size * self.holdings.multipliers.item(security))

    def get_cached_equity(self, now: int) -> float:
        """As `get_equity`, which a strategy may ask for at each event of an instant."""
        if self._equity is None or self._equity[0] != now:
            self._equity = now, self.get_equity(now)
        return self._equity[1]

    def get_position(self, security: int) -> Position:
        if (position := self._positions.get(security)) is None:
            position = self._positions[security] = self._compute_position(security)
        return position

    def _compute_position(self, security: int) -> Position:
        if (entry := self.holdings.get_entry(security)) is None:
            return _FLAT
        if security not in self.lookups.rescaled:
            return Position(*entry)
        entry = entry[0], entry[1] / self.lookups.get_multiplier_ratio(security, self._now, self._now)
        if (unit_shares := self.lookups.get_unit_shares(security, self._now, self._now)) == 1:
            return Position(*entry)
        # Remove the rounding error of dividing and multiplying by a split factor.
        return Position(float(f"{entry[0] * unit_shares:.15g}"), float(f"{entry[1] / unit_shares:.15g}"))

    def list_held_securities(self) -> list[int]:
        return np.flatnonzero(self.holdings.exposures).tolist()

    def add_fill(
        self,
        order_id: int,
        security: int,
        quantity: float,
        price: float,
        fee: float,
        order_time: int,
        fill_time: int,
        now: int,
    ) -> bool:
        """Book a fill that took place at `fill_time`. Return whether that may have changed `next_time`."""
        unit_shares, premium = 1.0, price
        if security in self.lookups.rescaled:
            unit_shares = self.lookups.get_unit_shares(security, fill_time, now)
            premium *= self.lookups.get_multiplier_ratio(security, fill_time, now)
        before, exposure, held, cost = self.holdings.add_fill(security, quantity, premium, unit_shares)
        self.cash = cash = self.cash - (cost + fee)
        units, self._equity = quantity / unit_shares, None
        self._new_fills += pack_fill(
            now, order_id, order_time, fill_time, security,
            quantity, price, fee, units, cost, exposure, held, cash,
        )  # fmt: skip
        if self._positions:
            self._positions.pop(security, None)

        lows, highs, priced_at, accrued_at, delisted_at = self._fill_bounds or self._compute_fill_bounds()
        worst_price = lows[security] if exposure > before else highs[security]
        self._worst_equity += (exposure - before) * worst_price - cost - fee
        if priced_at[security] == EARLIEST or fill_time < accrued_at[security] or delisted_at[security] < now:
            self._catch_up_with_fill(security, units, price, fill_time, now)
        elif self._worst_equity > 0:
            return False
        self._schedule_next_stop(now)
        return True

    def _catch_up_with_fill(self, security: int, units: float, price: float, time: int, now: int) -> None:
        """Take the fill's price if its security has none, and apply the payments and closings it missed."""
        self._log_new_fills()
        securities, times, prices = np.array([security]), np.array([time]), np.array([price])
        self.prices.apply_marks(now)
        if self.prices.priced_at.item(security) == EARLIEST:
            self._set_prices(securities, times, prices, now, now)
        self.payments.add_fills(np.array([now]), securities, times, np.array([units]), prices)
        self._settle_late_fills(securities, now)

    def _log_new_fills(self) -> None:
        if self._new_fills:
            self._log_fills(*unpack_fills(self._new_fills))
            self._new_fills = bytearray()

    def build_statement(self, now: int) -> Statement:
        """Return the account up to `now`. The run can go on."""
        self._log_new_fills()
        statement = build_statement(
            self, now, replace(self._selection, kinds=PRICE_KINDS & self._price_kinds)
        )
        # The fills share memory with the log, which a later restatement changes in place.
        self.fill_log.reallocate_columns()
        return statement
