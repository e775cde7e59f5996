"""Accepts or rejects the parsed orders, and records the fills of the accepted ones in the blotter."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.backtest.ledger import CHUNK_ROWS, Blotter, TimeQueue
from replay.backtest.matching import MatchingContext
from replay.backtest.rules import Assumption
from replay.backtest.securities import Securities
from replay.kinds import BAR, TRADE
from replay.reference.order_expiry import MIN_ORDER_TIMEOUT_NS, compute_earliest_expiries
from replay.reference.validity import NEVER
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.scan import Scan
from replay.times import EARLIEST


def open_blotter(
    orders: pl.DataFrame, known_symbols: pl.Series, securities: Securities
) -> tuple[Blotter, pl.DataFrame]:
    """Return the blotter of the accepted `orders`, and the rejected ones with a `reason`."""
    is_known = orders["instrument"].is_in(known_symbols.implode())
    in_window = orders["time"].is_between(securities.start, securities.end)
    is_accepted = is_known & in_window
    reason = pl.when(is_known.filter(~is_accepted)).then(pl.lit("outside the window"))
    rejected = orders.filter(~is_accepted).with_columns(reason=reason.otherwise(pl.lit("unknown instrument")))
    unassigned = _find_unassigned_orders(securities, orders)
    if len(unassigned := unassigned.filter(is_accepted.gather(unassigned["row"])).sort("row")):
        rejected = pl.concat([rejected, orders[unassigned["row"]].with_columns(unassigned["reason"])])
        is_accepted = is_accepted.scatter(unassigned["row"], False)
    accepted = orders.filter(is_accepted) if len(rejected) else orders
    times, weights = accepted["time"].to_numpy(), None
    indices = securities.resolve_securities(securities.to_indices(accepted["instrument"]), times)
    if "weight" in orders:
        rows = pl.DataFrame({"time": times, "security": indices, "weight": accepted["weight"]})
        rows = _add_zero_weights(rows, orders["time"].filter(in_window).unique().sort(), securities)
        times, indices, weights = (column.to_numpy() for column in rows)
    quantities = accepted["quantity"].to_numpy() if weights is None else np.full(len(times), np.nan)
    blotter = Blotter(len(times), times, indices, quantities, times[:0], times[:0], quantities[:0], weights)
    return blotter, rejected


def _add_zero_weights(rows: pl.DataFrame, rebalances: pl.Series, securities: Securities) -> pl.DataFrame:
    """Add a weight of 0 for each security that one rebalance holds and the next omits."""
    next_times = pl.DataFrame({"time": rebalances, "next": rebalances.shift(-1)}).drop_nulls()
    positions = rows.filter(pl.col("weight") != 0).join(next_times, "time")
    targets = securities.apply_remaps(*(positions[name].to_numpy() for name in ("security", "time", "next")))
    # A late split or rename can leave a position in a security that an earlier rebalance had closed.
    remapped = [(remap.known_at, security) for remap in securities.remaps for security in remap[2:]]
    known_at, restated = np.append(
        securities.splits.late_splits, np.array(remapped, np.int64).reshape(-1, 2).T, axis=1
    )
    indices = rebalances.to_numpy().searchsorted(known_at)
    is_due = indices < len(rebalances)
    times = np.append(positions["next"].to_numpy(), rebalances.to_numpy()[indices[is_due]])
    dropped = pl.select(time=times, security=np.append(targets, restated[is_due]), weight=0.0).unique()
    dropped = dropped.join(rows, ["time", "security"], how="anti")
    return pl.concat([rows, dropped]).sort("time", "security")


def add_closing_retries(blotter: Blotter, securities: Securities) -> Blotter | None:
    """Return the unfilled orders of `blotter`, with a weight of 0 at each rebalance after one expires.

    The position that such a weight was to close is still open. Return None if no weight is added.
    """
    if blotter.weights is None or blotter.expires_at is None:
        return None
    rows = pl.DataFrame({"time": blotter.times, "security": blotter.securities, "weight": blotter.weights})
    is_expired = (blotter.weights == 0) & (blotter.fill_times == NEVER)
    expired = rows.with_columns(
        expires_at=blotter.expires_at, until=securities.delisted_at[blotter.securities]
    )
    expired = expired.filter(is_expired).group_by("security").agg(pl.min("expires_at", "until"))
    retries = expired.join(rows.select("time").unique(), how="cross")
    retries = retries.filter(pl.col("time").is_between("expires_at", "until", closed="none"))
    retries = retries.select("time", "security", weight=0.0).join(rows, ["time", "security"], how="anti")
    if retries.is_empty():
        return None
    times, indices, weights = (
        each.to_numpy() for each in pl.concat([rows, retries]).sort("time", "security")
    )
    quantities = np.full(len(times), np.nan)
    return Blotter(len(times), times, indices, quantities, times[:0], times[:0], quantities[:0], weights)


def record_fills(blotter: Blotter, fills: pl.DataFrame, context: MatchingContext) -> tuple[Blotter, Floats]:
    """Return `blotter` with its fills, and the size of each order's print. `hold` adds the closing orders."""
    count, config = context.order_count, context.config
    size = count if config.hold_ns is None else 2 * count
    fill_times, known_at, prices, sizes = (np.full(size, value) for value in (NEVER, NEVER, np.nan, np.nan))
    if config.fill == "vwap":
        is_first = fills["order"].is_first_distinct()
        repriced = fills.filter(~is_first).select("known", "order", "price")
        blotter = replace(blotter, repricings=TimeQueue(*(column.to_numpy() for column in repriced)))
        fills = fills.filter(is_first)
    for part in fills.iter_slices(CHUNK_ROWS):
        orders = part["order"].to_numpy()
        fill_times[orders], prices[orders] = part["time"].to_numpy(), part["price"].to_numpy()
        known_at[orders], sizes[orders] = part["known"].to_numpy(), part["size"].to_numpy()

    times, securities = blotter.times, blotter.securities
    expires_at = _compute_expiries(context, securities, times, fill_times[:count])
    if config.hold_ns is not None:
        is_opened = fill_times[:count] <= expires_at
        closed_at = np.where(is_opened, fill_times[:count], times) + config.hold_ns
        closing_expiries = _compute_expiries(context, securities, closed_at, fill_times[count:])
        times = np.append(times, np.where(is_opened, closed_at, NEVER))
        expires_at = np.append(expires_at, np.where(is_opened, closing_expiries, EARLIEST))
        known_at[count:] = np.maximum(known_at[count:], known_at[:count])
        quantities = np.append(blotter.quantities, -blotter.quantities)
        blotter = replace(blotter, securities=np.tile(blotter.securities, 2), quantities=quantities)
    is_expired = fill_times > expires_at
    fill_times[is_expired] = known_at[is_expired] = NEVER
    blotter = replace(blotter, times=times, fill_times=fill_times, known_at=known_at, prices=prices)
    return replace(blotter, expires_at=expires_at), sizes


def _compute_expiries(context: MatchingContext, securities: Ints, times: Ints, fill_times: Ints) -> Ints:
    """Return when each order times out. Only one that is unfilled by then needs the calendar's holidays."""
    delay_ns = context.config.latency_ns
    starts = times + (delay_ns + context.config.span_ns)
    # The bars so far decide the timeout when the shortest possible one has passed.
    timeouts = context.bar_lengths.compute_timeouts(securities, starts + MIN_ORDER_TIMEOUT_NS)
    expires_at: Ints = starts + timeouts
    if len(overdue := np.flatnonzero(fill_times > expires_at)):
        find_next_open = partial(context.securities.find_next_open, securities[overdue])
        earliest = compute_earliest_expiries(times[overdue] + delay_ns, find_next_open)
        expires_at[overdue] = np.maximum(expires_at[overdue], earliest)
    return expires_at


def add_assumptions(fills: pl.DataFrame, print_sizes: Floats, latency_ns: int) -> pl.DataFrame:
    """Return a statement's `fills` with `assumptions`. `print_sizes` is by order."""
    flags = []
    for part in fills.iter_slices(CHUNK_ROWS):
        orders, quantities = part["order"].to_numpy(), part["quantity"].to_numpy()
        # The tolerance absorbs the rounding of a quantity that a split has scaled.
        is_oversized = np.abs(quantities) > print_sizes[orders] * (1 + 1e-12)
        is_late = part["fill_time"].to_numpy() - part["order_time"].to_numpy() < np.timedelta64(
            latency_ns, "ns"
        )
        part_flags = is_oversized * Assumption.OVERSIZED.value | is_late * Assumption.LATE_BAR.value
        flags.append((part_flags * (orders >= 0)).astype(np.uint8))
    return fills.with_columns(assumptions=np.concatenate([np.zeros(0, np.uint8), *flags]))


def _find_unassigned_orders(securities: Securities, orders: pl.DataFrame) -> pl.DataFrame:
    """Return `row` and `reason` of each order for a vacated symbol that has not listed or printed since.

    Such an order must not fill against the symbol's next company.
    """
    snapshot, end = securities.snapshot, securities.end
    intervals = securities.find_unassigned_intervals().lazy()
    joined = orders.lazy().select("instrument", "time").with_row_index("row").join(intervals, "instrument")
    is_unassigned = pl.col("time").is_between("since", "until", closed="left")
    candidates = joined.filter(is_unassigned, pl.col("time") <= end).collect()
    series = snapshot.catalog.filter(pl.col("kind").is_in([BAR.name, TRADE.name]))
    last_orders = candidates.group_by("instrument", "since").agg(pl.max("time"))
    last_prints = series.group_by("instrument").agg(pl.max("last_ts"))
    reused = last_orders.join(last_prints, "instrument").filter(pl.col("last_ts") >= pl.col("since"))
    times = [_find_first_print(snapshot, symbol, since, last) for symbol, since, last, _ in reused.rows()]
    printed = reused.select("instrument", "since").with_columns(printed=pl.Series(times, dtype=pl.Int64))
    candidates = candidates.join(printed, ["instrument", "since"], how="left")
    candidates = candidates.filter(pl.col("time") < pl.col("printed").fill_null(NEVER))
    return candidates.sort("since").unique("row", keep="last").select("row", "reason")


def _find_first_print(snapshot: ReadSnapshot, symbol: str, first: int, last: int) -> int:
    """Return when the first bar or trade with `ts >= first` became known, or `NEVER` if after `last`."""
    instruments = InstrumentFilter([symbol], literal=True)
    selection = Selection(frozenset([BAR.name, TRADE.name]), instruments, first_ts=first)
    batch = next(Scan(snapshot, selection, first - 1, last, requested_columns=()).iter_batches(), None)
    return NEVER if batch is None else int(batch.times[0])
