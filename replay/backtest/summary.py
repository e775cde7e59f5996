"""The summary's values as text, rounded for reading."""

import math
from collections.abc import Mapping
from typing import Any

_PERCENTAGES = ("return", "annual_return", "max_drawdown", "volatility", "win_rate")
_AMOUNTS = ("starting_cash", "final_equity", "profit", "value", "traded_value", "dividends")
_COSTS = ("fee", "fees", "funding_cost", "borrow_cost")
_RATIOS = ("sharpe", "sortino", "turnover", "peak_leverage")
_FORMATS = dict.fromkeys(_PERCENTAGES, "z,.2%") | dict.fromkeys((*_AMOUNTS, *_COSTS, *_RATIOS), "z,.2f")
_FORMATS |= dict.fromkeys(("version", "order_id"), "d")
_HIDDEN_IF_ZERO = {"ambiguous_fills", "late_bar_fills", "oversized_fills", "stale_positions", "borrow_cost"}
_SIGNIFICANT_DIGITS = 7
_MAX_FIXED_POINT = 1e15


def format_value(name: str, value: Any) -> str:
    """Return `value` of the summary field or table column `name` as text."""
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, int):
        return format(value, _FORMATS.get(name, ","))
    if not isinstance(value, float):
        return str(value)
    if name in _PERCENTAGES and value > 1e4:
        return "over 1,000,000%"
    if not abs(value) < _MAX_FIXED_POINT:
        return f"{value:.3g}"
    if name in _FORMATS:
        return format(value, _FORMATS[name])
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value) or 1))
    whole, _, fraction = f"{value:z,.{min(max(decimals, 2), 15)}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0').ljust(2 * name.endswith('price'), '0')}".rstrip(".")


def format_summary(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each field of `summary` that is set, by label."""
    hidden = {"funding", *(name for name in _HIDDEN_IF_ZERO if not summary[name])}
    texts = {name: format_value(name, value) for name, value in summary.items() if name not in hidden}
    return {name.replace("_", " "): text for name, text in texts.items() if text}


def list_warnings(summary: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each reason to doubt the result that `summary` counts."""
    warnings = {
        "ruined_at": "Equity reached zero at {}, so the account was liquidated.",
        "unfilled": "Orders that did not fill in full: {}.",
        "oversized_fills": "Fills larger than their trade or bar: {}.",
        "ambiguous_fills": "Stops assumed to fill first, in a bar that reached both exits: {}.",
        "late_bar_fills": "Fills at an open just before the order, as a bar was late or missing: {}.",
        "stale_positions": "Open positions valued at a price older than 7 days or two bars: {}.",
    }
    return [
        text.format(format_value(name, summary[name])) for name, text in warnings.items() if summary[name]
    ]
