"""Keeps single and aggregated trades of one series apart, since together they count each fill twice."""

import polars as pl

from ingest.reconcile.aggregated_trades import CONDITION
from ingest.reconcile.rewrite import compute_spans
from ingest.transaction.transaction import Transaction
from replay.kinds import TRADE, PartitionKey
from replay.times import LATEST

MIXED_TRADE_TYPES = "would have both single and aggregated trades, which count each fill twice; use one type"

_IS_AGGREGATED = pl.col("conditions").eq_missing(CONDITION).alias("is_aggregated")


class TradeTypeFilter:
    """Accepts each instrument's first trade type, after the last stored trade of the other type."""

    def __init__(self) -> None:
        self._is_aggregated: dict[str, bool] = {}
        self._other_type_last_ts: dict[str, int] = {}
        """Only for instruments whose feed began at or before that `ts`."""

    def find_mismatches(self, transaction: Transaction, trades: pl.DataFrame) -> pl.Series | None:
        """Return a mask of the `trades` that must not be recorded, or None if all may be."""
        names, conditions = set(trades["instrument"].to_list()), trades["conditions"]
        distinct_conditions = {None} if conditions.null_count() == len(trades) else set(conditions.to_list())
        if new_names := [name for name in names if name not in self._is_aggregated]:
            self._register_instruments(transaction, trades.filter(pl.col("instrument").is_in(new_names)))
        types = {*map(self._is_aggregated.get, names), *(text == CONDITION for text in distinct_conditions)}
        if len(types) == 1 and self._other_type_last_ts.keys().isdisjoint(names):
            return None
        instrument = pl.col("instrument")
        expected_type = instrument.replace_strict({name: self._is_aggregated[name] for name in names})
        last_ts = instrument.replace_strict(self._other_type_last_ts, default=None, return_dtype=pl.Int64)
        is_early = (pl.col("ts") <= last_ts).fill_null(False)
        return trades.select(expected_type.ne(_IS_AGGREGATED) | is_early).to_series()

    def _register_instruments(self, transaction: Transaction, trades: pl.DataFrame) -> None:
        first_types = trades.select("instrument", _IS_AGGREGATED).unique("instrument", keep="first")
        self._is_aggregated.update(first_types.iter_rows())
        spans = compute_spans(trades)
        spans = spans.with_bounds(spans.first_ts, LATEST)
        if len(stored_rows := transaction.load_rows(PartitionKey(TRADE), spans, columns=["conditions"])):
            frame = stored_rows.to_frame(["instrument", "ts", "conditions"]).with_columns(_IS_AGGREGATED)
            other_type = frame.join(first_types, first_types.columns, how="anti")
            self._other_type_last_ts.update(other_type.group_by("instrument").agg(pl.max("ts")).iter_rows())
