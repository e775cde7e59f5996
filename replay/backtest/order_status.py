"""The status of each order of a backtest, with the reason if it did not fill."""

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints, Mask
from replay.backtest.ledger import CHUNK_ROWS, LIQUIDATED_REASON, ORIGINS, Booking, round_shares
from replay.backtest.matching import MatchingContext
from replay.backtest.rules import EXPIRED_REASON
from replay.kinds import UTC_NS
from replay.reference.validity import NEVER


def _build_order_columns(
    context: MatchingContext, securities: Ints, times: Ints, symbol_times: Ints, shares: Floats
) -> pl.DataFrame:
    """Return the order time, the symbol at `symbol_times` and the quantity."""
    quantities = round_shares(context.securities, securities, symbol_times, shares)
    order_times = pl.Series("order_time", times).cast(UTC_NS)
    return pl.DataFrame([order_times, context.securities.get_symbols(securities, symbol_times), quantities])


def _get_origins(context: MatchingContext, orders: Ints) -> pl.Series:
    is_closing = orders >= context.order_count
    return pl.Series("origin", ["order", "hold"], ORIGINS).gather(is_closing.astype(np.uint32))


def build_orders(booking: Booking, context: MatchingContext, rejected: pl.DataFrame) -> pl.LazyFrame:
    """Return the accepted orders, numbered as in the blotter, and then the `rejected` ones.

    Until it is collected, the frame holds only a compact form of the accepted ones.
    """
    blotter = booking.blotter
    is_open = np.isnan(blotter.quantities) | (blotter.fill_times == NEVER)
    is_delisted = context.securities.delisted_at[booking.order_securities] < context.end
    is_listed = blotter.times < NEVER
    if blotter.weights is not None:
        is_listed &= blotter.quantities != 0
    # A delisting has closed the position that a hold was to close.
    is_listed[context.order_count :] &= ~(is_open & is_delisted)[context.order_count :]
    orders = np.flatnonzero(is_listed)
    chunks = [
        _build_accepted_orders(booking, context, chunk, ~is_open[chunk], is_delisted[chunk])
        for chunk in np.array_split(orders, len(orders) // CHUNK_ROWS + 1)
    ]
    accepted = (
        pl.concat(chunks)
        .lazy()
        .select(
            "order_id",
            "order_time",
            pl.col("instrument").cast(pl.String),
            "quantity",
            filled_quantity=pl.when(status="filled").then("quantity").otherwise(0.0),
            weight=pl.lit(None, pl.Float64) if blotter.weights is None else "weight",
            origin="origin",
            status=pl.col("status").cast(pl.String),
            reason=pl.col("reason").cast(pl.String),
        )
    )
    rejected = rejected.with_columns(
        order_id=pl.int_range(pl.len()) + len(blotter.times),
        order_time=pl.col("time").cast(UTC_NS),
        filled_quantity=0.0,
        origin=pl.lit("order", ORIGINS),
        status=pl.lit("rejected"),
    )
    return pl.concat([accepted, rejected.drop("time").lazy()], how="diagonal")


def _build_accepted_orders(
    booking: Booking, context: MatchingContext, orders: Ints, is_filled: Mask, is_delisted: Mask
) -> pl.DataFrame:
    blotter, config, ruined_at = booking.blotter, context.config, booking.statement.ruined_at
    times = blotter.times[orders]
    shares = booking.compute_shares(orders, times, context.end)
    no_print = "no trade in the span" if config.fill == "vwap" else f"no later {config.kind} in the window"
    assert blotter.expires_at is not None
    expires_at = blotter.expires_at[orders]
    is_liquidated = expires_at >= (ruined_at or NEVER)
    is_expired = (expires_at < context.end) & (config.fill != "vwap")
    is_expired &= expires_at < context.securities.delisted_at[booking.order_securities[orders]]
    unsized = np.flatnonzero(np.isin(orders, list(booking.unsized_reasons)))
    unsized_reasons = [booking.unsized_reasons[order] for order in orders[unsized].tolist()]
    outcomes = [
        (is_filled, "filled", None),
        (times > (ruined_at or NEVER), "rejected", LIQUIDATED_REASON),
        (np.isnan(shares), "rejected", None),
        (is_liquidated, "cancelled", LIQUIDATED_REASON),
        (is_expired, "expired", EXPIRED_REASON),
        (is_delisted, "cancelled", "delisted first"),
        (times > context.end - config.latency_ns - config.span_ns, "open", "the window ends first"),
        (np.ones(len(orders), np.bool_), "expired" if config.fill == "vwap" else "open", no_print),
    ]
    masks, statuses, reasons = zip(*outcomes, strict=True)
    indices = np.select(masks, range(len(masks)))
    indices[unsized] = len(masks) + np.arange(len(unsized))
    frame = _build_order_columns(context, blotter.securities[orders], times, times, shares).select(
        pl.Series("order_id", orders),
        pl.all(),
        origin=_get_origins(context, orders),
        status=pl.Series([*statuses, *["rejected"] * len(unsized)], dtype=pl.Categorical).gather(indices),
        reason=pl.Series([*reasons, *unsized_reasons], dtype=pl.Categorical).gather(indices),
    )
    frame = frame.cast({pl.String: pl.Categorical})
    return frame if blotter.weights is None else frame.with_columns(weight=blotter.weights[orders])
