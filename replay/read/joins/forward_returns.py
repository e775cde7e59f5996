"""Computes the return of holding each row's instrument, with the accounting of a backtest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.arrays import Ints
from replay.calendars import get_trade_date_start
from replay.errors import InputError, emit_warning
from replay.kinds import BAR, KINDS, PartitionKey
from replay.read.joins.inputs import shift_times
from replay.read.joins.label_options import OptionLabels
from replay.read.joins.label_prices import PriceReader, Prices
from replay.reference.corporate_actions import (
    get_action_owners,
    is_preadjusted,
    read_action_intervals,
    resolve_actions,
    warn_if_preadjusted,
)
from replay.reference.factors import AdjustmentFactors, compute_split_factors
from replay.reference.listings import read_listing_intervals
from replay.reference.lookback import join_previous
from replay.reference.order_expiry import compute_earliest_expiries, compute_order_timeout
from replay.reference.sessions import group_frame_by_calendar
from replay.reference.split_steps import find_missing_steps
from replay.reference.symbols import SymbolMap
from replay.reference.timeline import KeyedTimeline
from replay.reference.validity import NEVER, read_validity_intervals, select_valid_at
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.timeframes import Step, parse_timeframe
from replay.times import DAY, EARLIEST

RESULT_COLUMNS = ("forward_return", "label_available_at")
_MAX_CHUNK_ROWS = 20_000
"""Each holding is paired with its payments, so this many are evaluated at once."""


def infer_timeframe(snapshot: ReadSnapshot, symbols: pl.Series) -> str:
    """Return the only timeframe of the bars of `symbols`. Raise `InputError` if there are several."""
    series = snapshot.catalog.filter(pl.col("instrument").is_in(symbols.implode()), pl.col("timeframe") != "")
    if len(timeframes := sorted(series["timeframe"].unique(), key=parse_timeframe)) > 1:
        problem = f"the instruments have bars of {', '.join(timeframes)}"
        raise InputError(f"the join is ambiguous: {problem}; select one with timeframe=")
    return str(timeframes[0]) if timeframes else "1d"


@dataclass(frozen=True)
class ForwardReturns:
    """The arguments of `Lake.join_forward_returns`, which describes them."""

    snapshot: ReadSnapshot
    horizon: Step
    timeframe: str
    as_of: int
    haircut: float

    def run(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Return `row` and `RESULT_COLUMNS` for the holdings of `keys` that have ended."""
        stored_listings = read_listing_intervals(self.snapshot, self.as_of)
        options = OptionLabels(
            self.snapshot, keys["instrument"].unique().to_list(), stored_listings, self.as_of
        )
        symbol_map, listing_intervals = options.symbol_map, options.listings
        listings = select_valid_at(listing_intervals, self.as_of)
        holdings = self._build_holdings(keys.filter(pl.col("time") <= self.as_of), listings, symbol_map)
        symbols = symbol_map.get_all_symbols(holdings["company"].unique())
        listings = listings.filter(pl.col("instrument").is_in(symbols))
        listings = listings.with_columns(symbol_map.get_company_ids(listings))
        delistings = listings.filter(state="delisted").select("company", "available_at", delisted_at="ts")
        selection = Selection(instruments=InstrumentFilter(symbols, literal=True))
        funding_intervals = read_validity_intervals(
            self.snapshot, KINDS["funding"], selection, self.as_of, ["rate"]
        )
        funding_intervals = funding_intervals.with_columns(symbol_map.get_company_ids(funding_intervals))
        funding = select_valid_at(funding_intervals, self.as_of)

        action_intervals = read_action_intervals(self.snapshot, self.as_of, symbols)
        actions = resolve_actions(action_intervals, symbol_map, self.as_of)
        if warn_if_preadjusted(self.snapshot.base.state, actions, "left without actions"):
            actions = actions.filter(~is_preadjusted(self.snapshot.base.state))
        mark_times = [delistings.select("company", time="delisted_at"), funding.select("company", time="ts")]
        reader = PriceReader(self.snapshot, symbol_map, symbols, self.timeframe, self.as_of)
        open_times = pl.concat(holdings.select("company", time=name) for name in ("time", "end"))
        opens, closes = reader.read_prices(open_times, pl.concat(mark_times))
        # Prices and payments are converted to the shares after the last split.
        factors = options.extend_factors(AdjustmentFactors.from_ex_dates(compute_split_factors(actions)))
        opens, closes = opens.scale_prices(factors), closes.scale_prices(factors)
        delistings = _join_prices(delistings, closes, "delisted_at").select(
            "company",
            "delisted_at",
            last_price="price",
            delisting_known_at=pl.max_horizontal("available_at", "delisted_at"),
        )
        delistings = options.add_expiries(delistings, holdings.select("company", "instrument").unique())
        holdings = self._close_holdings(holdings, opens, delistings, options)

        dividends = actions.filter(action="dividend")
        dividends = dividends.with_columns(price="amount", at=get_trade_date_start(pl.col("ts")) - 1)
        funding = _compute_funding_payments(funding, holdings, reader, closes, factors)
        partitions = [PartitionKey(BAR, self.timeframe)]
        invalid = find_missing_steps(self.snapshot, symbol_map, actions, partitions, self.as_of)
        for error in invalid["error"].head(5):
            emit_warning(f"{error}: the returns that span it are null")
        payments = [
            factors.scale_rows(dividends, "at").rename({"price": "cash"}),
            funding,
            invalid.with_columns(cash=float("nan"), available_at="ts"),
            actions.with_columns(cash=0.0),
            _list_revisions(action_intervals.with_columns(get_action_owners(action_intervals, symbol_map))),
            _list_revisions(funding_intervals),
            options.resizings.with_columns(available_at="since", cash=0.0),
            _list_revisions(options.resizings),
        ]
        listing_changes = _list_listing_changes(listing_intervals, symbol_map)
        holdings = _delay_by_events(holdings, "known_at", listing_changes, pl.col("held_at"), pl.col("exit"))
        return _add_payments(
            holdings, pl.concat(each.select("company", "ts", "available_at", "cash") for each in payments)
        )

    def _build_holdings(
        self, keys: pl.DataFrame, listings: pl.DataFrame, symbol_map: SymbolMap
    ) -> pl.DataFrame:
        """Return `keys` with `company`, `end`, and `held_at`, a time at which the company had the symbol.

        A former symbol is valid until its rename is known.
        """
        renames = listings.filter(state="renamed")
        releases = renames.select("ts", instrument="previous_id", known_at="announced_at")
        events = pl.concat([releases, listings.select("ts", "instrument", known_at="ts")])
        keys = keys.sort("time")
        keys = join_previous(keys, events.sort("ts", maintain_order=True), "time", "ts", "instrument")
        held_at = pl.when(pl.col("time") < pl.col("known_at")).then(pl.col("ts") - 1).otherwise("time")
        end = shift_times(pl.col("time"), self.horizon)
        return keys.select(
            "row", "time", "instrument", symbol_map.get_company_ids(keys, held_at), end=end, held_at=held_at
        )

    def _close_holdings(
        self, holdings: pl.DataFrame, opens: Prices, delistings: pl.DataFrame, options: OptionLabels
    ) -> pl.DataFrame:
        """Return the holdings that have ended, with the time and the price of their `entry` and `exit`."""
        lookups = [
            (
                opens.current.select(
                    "company", entry="at", entry_price="price", entry_known_at="available_at"
                ),
                "time",
                "entry",
            ),
            (delistings.sort("delisted_at"), "time", "delisted_at"),
            (
                opens.current.select("company", exit="at", exit_price="price", exit_known_at="available_at"),
                "end",
                "exit",
            ),
        ]
        for events, left, right in lookups:
            holdings = holdings.sort(left).join_asof(
                events, left_on=left, right_on=right, by="company", strategy="forward", check_sortedness=False
            )
        delisted_at = pl.col("delisted_at").fill_null(NEVER)
        is_delisted = delisted_at <= pl.col("exit").fill_null(NEVER - 1)
        exit_known_at = pl.when(is_delisted).then("delisting_known_at").otherwise("exit_known_at")
        holdings = holdings.filter(pl.col("entry") < delisted_at).with_columns(
            exit=pl.when(is_delisted).then(delisted_at).otherwise("exit"),
            exit_price=pl.when(is_delisted)
            .then(pl.col("last_price") * (1 - self.haircut))
            .otherwise("exit_price"),
            known_at=pl.max_horizontal("entry_known_at", exit_known_at),
            # A delisting ends the holding even if the sell order has expired.
            sold_at=pl.when(~is_delisted).then("exit"),
            is_expiry=is_delisted & pl.col("is_expiry"),
        )
        if len(expired := holdings.filter("is_expiry")):
            expired = expired.with_columns(exit_price=options.compute_settlements(expired))
            holdings = pl.concat([holdings.remove("is_expiry"), expired])
        holdings = holdings.drop_nulls("exit_price")
        for order_time, fill_time in (("time", "entry"), ("end", "sold_at")):
            holdings = self._drop_expired(holdings, order_time, fill_time)
        for first, last in (("time", "entry"), ("end", "exit")):
            holdings = _delay_by_events(holdings, "known_at", opens.revisions, pl.col(first), pl.col(last))
        return holdings

    def _drop_expired(self, holdings: pl.DataFrame, order_time: str, fill_time: str) -> pl.DataFrame:
        """Drop the holdings whose market order, placed at `order_time`, expires before `fill_time`."""
        timeout_ns = compute_order_timeout(parse_timeframe(self.timeframe).ns)
        is_overdue = (pl.col(fill_time) - pl.col(order_time) > timeout_ns).fill_null(False)
        parts = [holdings.filter(~is_overdue)]
        for calendar, part in group_frame_by_calendar(self.snapshot, holdings.filter(is_overdue)):
            expiries = compute_earliest_expiries(part[order_time].to_numpy(), calendar.find_next_open)
            parts.append(part.filter(part[fill_time].to_numpy() <= expiries))
        return pl.concat(parts)


def _compute_funding_payments(
    funding: pl.DataFrame,
    holdings: pl.DataFrame,
    reader: PriceReader,
    closes: Prices,
    factors: AdjustmentFactors,
) -> pl.DataFrame:
    """Return the `cash` of each rate, at the mark price unless that is over a day older than the close."""
    spans = holdings.group_by("company").agg(pl.min("entry"), pl.max("exit"))
    funding = funding.join(spans, "company").filter(pl.col("ts").is_between("entry", "exit", "right"))
    funding = _join_prices(funding, closes, "ts").rename({"price": "close", "priced_at": "closed"})
    marks = reader.read_mark_prices(funding.select("company", "closed", time="ts"))
    funding = _join_prices(funding, marks.scale_prices(factors), "ts")
    is_stale = pl.col("priced_at") < pl.col("closed") - DAY
    price = pl.coalesce(pl.when(is_stale).then("close").otherwise("price"), "close", 0)
    return funding.with_columns(cash=-pl.col("rate") * price)


def _list_revisions(intervals: pl.DataFrame) -> pl.DataFrame:
    """Return a payment of 0 for each validity interval that has ended, available at its end.

    A return that spans a retracted or moved event is not known until that revision.
    """
    return intervals.filter(pl.col("until") < NEVER).select("company", "ts", available_at="until", cash=0.0)


def _list_listing_changes(intervals: pl.DataFrame, symbol_map: SymbolMap) -> pl.DataFrame:
    """Return `company`, `at` and `available_at` of each rename, and of each listing's later revision."""
    changes = intervals.filter((pl.col("state") == "renamed") | (pl.col("until") < NEVER))
    available_at = pl.when(pl.col("until") < NEVER).then("until").otherwise("available_at")
    former = changes.drop_nulls("previous_id").with_columns(instrument="previous_id")
    return pl.concat(
        each.select(symbol_map.get_company_ids(each), at="ts", available_at=available_at)
        for each in (changes, former)
    )


def _join_prices(events: pl.DataFrame, prices: Prices, time: str) -> pl.DataFrame:
    """Add the last `price` at `time`, and its `priced_at`. Delay `available_at` until that was final."""
    last = prices.current.select("company", "price", priced_at=pl.col("at") + 1, known_at="available_at")
    events = join_previous(events.sort(time), last, time, "priced_at", "company")
    events = events.with_columns(available_at=pl.max_horizontal("available_at", "known_at")).drop("known_at")
    first = (pl.col("priced_at") - 1).fill_null(EARLIEST)
    return _delay_by_events(events, "available_at", prices.revisions, first, pl.col(time) - 1)


def _iter_pairs(spans: pl.DataFrame, events: pl.DataFrame) -> Iterator[tuple[Ints, Ints]]:
    """Yield indices of `spans`, and of the `events` of their `company` with `at` in [`first`, `last`]."""
    if events.is_empty():
        return
    companies = pl.Enum(pl.concat([spans["company"], events["company"]]).unique())
    code = pl.col("company").cast(companies).to_physical().cast(pl.Int64)
    codes, times = (column.to_numpy() for column in events.select(code, "at"))
    timeline = KeyedTimeline(codes, times, np.arange(len(events)))
    spans = spans.select(code, pl.col("first") - 1, last=pl.max_horizontal("last", pl.col("first") - 1))
    for start in range(0, len(spans), _MAX_CHUNK_ROWS):
        chunk = spans.slice(start, _MAX_CHUNK_ROWS)
        rows, indices = timeline.find_between(*(column.to_numpy() for column in chunk))
        yield start + rows, indices


def _delay_by_events(
    frame: pl.DataFrame, column: str, events: pl.DataFrame, first: pl.Expr, last: pl.Expr
) -> pl.DataFrame:
    """Raise `column` to the `available_at` of each of the company's `events` in [`first`, `last`]."""
    times, available_at = frame[column].to_numpy().copy(), events["available_at"].to_numpy()
    for rows, indices in _iter_pairs(frame.select("company", first=first, last=last), events):
        np.maximum.at(times, rows, available_at[indices])
    return frame.with_columns(pl.Series(column, times))


def _add_payments(holdings: pl.DataFrame, payments: pl.DataFrame) -> pl.DataFrame:
    """Return the results, with the `cash` and `available_at` of the `payments` in each (`entry`, `exit`]."""
    cash, available_at = payments["cash"].to_numpy(), payments["available_at"].to_numpy()
    totals, known_at = np.zeros(len(holdings)), holdings["known_at"].to_numpy().copy()
    spans = holdings.select("company", first=pl.col("entry") + 1, last="exit")
    for rows, indices in _iter_pairs(spans, payments.rename({"ts": "at"})):
        np.add.at(totals, rows, cash[indices])
        np.maximum.at(known_at, rows, available_at[indices])
    forward_return = (pl.col("exit_price") + totals) / pl.col("entry_price") - 1
    results = holdings.select("row", forward_return=forward_return, label_available_at=known_at)
    return results.filter(pl.col("forward_return").is_finite())
