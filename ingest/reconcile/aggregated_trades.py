"""Aggregated trades: one row for an order's fills at one price, numbered separately from single trades."""

from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.errors import InputError
from replay.kinds import TRADE, PartitionKey
from replay.times import EARLIEST

PREFIX = "a"
"""The prefix of `trade_id`, so that it never equals a single trade's."""
CONDITION = "aggregated"


def validate_trade_type(transaction: Transaction, instrument: str, span: tuple[int, int]) -> None:
    """Raise `InputError` if `span` has both single and aggregated trades, which count each fill twice."""
    spans = Spans.from_bounds([instrument], span[0], span[1] - 1, EARLIEST)
    trade_types: set[bool] = set()
    for part in transaction.split_spans(PartitionKey(TRADE), spans):
        if len(rows := transaction.load_rows(PartitionKey(TRADE), part, columns=["conditions"])):
            trade_types.update(rows.get_series("conditions").eq_missing(CONDITION).unique())
    if len(trade_types) > 1:
        raise InputError(
            f"{instrument} would have both single and aggregated trades, which count each fill twice; "
            "import one type only, or swap them with --replace"
        )
