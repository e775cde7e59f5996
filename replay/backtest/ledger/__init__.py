"""The accounting that `backtest` and the simulated broker share."""

from replay.backtest.ledger.bar_lengths import BarLengths
from replay.backtest.ledger.booking import CHUNK_ROWS, Blotter, Booking, book_orders
from replay.backtest.ledger.curve import TimeGrid, compute_valuation_times, find_step_ends
from replay.backtest.ledger.mark_spool import MarkSpool
from replay.backtest.ledger.notices import LIQUIDATED_REASON, Closing, Notice, Remap, Rename, Ruin, Split
from replay.backtest.ledger.prices import Marks, merge_marks
from replay.backtest.ledger.statement import ORIGINS, Statement, round_shares
from replay.backtest.ledger.stream_ledger import REFERENCE_KINDS, Position, StreamLedger
from replay.backtest.ledger.time_queue import TimeQueue

__all__ = [
    "CHUNK_ROWS",
    "LIQUIDATED_REASON",
    "ORIGINS",
    "REFERENCE_KINDS",
    "BarLengths",
    "Blotter",
    "Booking",
    "Closing",
    "MarkSpool",
    "Marks",
    "Notice",
    "Position",
    "Remap",
    "Rename",
    "Ruin",
    "Split",
    "Statement",
    "StreamLedger",
    "TimeGrid",
    "TimeQueue",
    "book_orders",
    "compute_valuation_times",
    "find_step_ends",
    "merge_marks",
    "round_shares",
]
