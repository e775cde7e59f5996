"""Builds a `Result` from the broker's orders and the ledger's statement."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

import polars as pl
from msgspec import structs

from replay.backtest.broker.config import BrokerConfig
from replay.backtest.broker.order_log import OrderLog
from replay.backtest.broker.orders import Order
from replay.backtest.ledger import Statement
from replay.backtest.result import Result, build_result
from replay.backtest.rules import Assumption

_ORDER_SCHEMA = pl.Schema(
    {
        "id": pl.Int64,
        "submitted_at": pl.Int64,
        "instrument": pl.String,
        "quantity": pl.Float64,
        "filled_quantity": pl.Float64,
        "origin": pl.String,
        "status": pl.String,
        "reason": pl.String,
        "weight": pl.Float64,
        "limit_price": pl.Float64,
        "stop_price": pl.Float64,
        "time_in_force": pl.String,
        "expires_at": pl.Int64,
        "parent_id": pl.Int64,
        "is_withdrawn": pl.Boolean,
    }
)
_FLAGS = {
    "is_ambiguous": Assumption.AMBIGUOUS,
    "is_late": Assumption.LATE_BAR,
    "is_oversized": Assumption.OVERSIZED,
}
DETAIL_SCHEMA = pl.Schema(
    {"order": int, "origin": str, "is_maker": bool, "fill_kind": str} | dict.fromkeys(_FLAGS, bool)
)
"""A fill's columns that the ledger lacks."""


def _build_order_rows(orders: Sequence[Order]) -> pl.LazyFrame:
    columns = [list(map(attrgetter(name), orders)) for name in _ORDER_SCHEMA]
    rows = pl.LazyFrame(columns, _ORDER_SCHEMA, orient="col").with_columns(
        pl.col("quantity").replace(0.0, None),
        reason=pl.when(status="open").then(pl.lit("the window ends first")).otherwise("reason"),
    )
    return rows.rename({"id": "order_id", "submitted_at": "order_time"})


def build_broker_result(
    statement: Statement,
    log: OrderLog,
    unsized_orders: Sequence[Order],
    fill_details: Sequence[int | str],
    config: BrokerConfig,
) -> Result:
    """`unsized_orders` are the weights of an instant that has not ended."""
    # An open order can still change. Its copy has no links, since a cycle of them could not be pickled.
    orders = [
        structs.replace(order, sibling=None, exits=None) if order.status == "open" else order
        for order in log.by_id.values()
    ]
    orders += unsized_orders
    unfilled = _build_order_rows([order for order in orders if order.status != "filled"])
    columns = [fill_details[index :: len(DETAIL_SCHEMA)] for index in range(len(DETAIL_SCHEMA))]
    flags = pl.sum_horizontal(pl.col(name) * flag.value for name, flag in _FLAGS.items()).cast(pl.UInt8)
    details = pl.DataFrame(columns, DETAIL_SCHEMA, orient="col").with_columns(assumptions=flags).drop(*_FLAGS)
    # Stable sorts by order align the two tables. The ledger's own fills have no order, and so no details.
    indices = statement.fills["order"].replace(-1, None).rank("ordinal") - 1
    aligned = details.sort("order", maintain_order=True).drop("order").select(pl.all().gather(indices))
    origins = aligned["origin"].fill_null(statement.fills["origin"].cast(pl.String))
    fills = statement.fills.with_columns(aligned.with_columns(origins))
    terms = {"fill": ", ".join(details["fill_kind"].unique().sort()) or config.fill_kind} | config.get_terms()
    result = build_result(statement, fills, unfilled, partial(_build_order_rows, orders), terms)
    if omitted_count := log.count - len(log.by_id):
        note = f"The table of orders omits {omitted_count:,} earlier ones that were cancelled without a fill."
        return replace(result, notes=(*result.notes, note))
    return result
