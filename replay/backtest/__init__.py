"""Fills orders against the stream, and computes positions, cash and equity."""

from replay.backtest.engine import backtest
from replay.backtest.result import Result
from replay.backtest.strategy import Orders
from replay.parsing.tables.format_options import FormatOptions

__all__ = ["FormatOptions", "Orders", "Result", "backtest"]
