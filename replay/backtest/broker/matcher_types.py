"""The matcher of each kind of price."""

from typing import Any

from replay.backtest.broker.bar_matcher import BarMatcher
from replay.backtest.broker.book_matcher import BookMatcher
from replay.backtest.broker.matchers import Matcher, QuoteMatcher, TradeMatcher

MATCHERS: dict[str, type[Matcher[Any]]] = {
    "book": BookMatcher,
    "quote": QuoteMatcher,
    "trade": TradeMatcher,
    "bar": BarMatcher,
}
"""By kind, finest first."""
