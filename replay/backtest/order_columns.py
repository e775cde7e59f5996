"""The columns of orders beyond the required three. A side is applied, and other instructions are refused."""

import re

import polars as pl

from replay.errors import emit_warning
from replay.parsing.column_parser import ColumnParser
lazy from replay.parsing.tables.table import normalize_header

_POSITION_SIGNS = {"long": 1, "short": -1}
_TRADE_SIGNS = dict.fromkeys(
    ["buy", "b", "bot", "bought", "cover", "buytocover", "buytoopen", "buytoclose"], 1
)
_TRADE_SIGNS |= dict.fromkeys(["sell", "s", "sld", "sold", "sellshort", "shortsell", "sshort"], -1)
_TRADE_SIGNS |= dict.fromkeys(["selltoopen", "selltoclose"], -1)
_NUMERIC_SIGNS = {"1": 1, "1.0": 1, "-1": -1, "-1.0": -1}
_SIDE_HEADER = re.compile(
    r"(order|trade|transaction)?(side|action|direction|instruction)|buy(or)?sell|bs|sign"
)
_SIDE_VALUES = ["buy", "sell", "short", "sellshort"]
_TERMS_HEADER = re.compile(
    r".*(limit|lmt|stop|trail|takeprofit|trigger|expir|cancel|timeinforce|goodtil|goodafter|validuntil).*"
    r"|(order|aux|entry|exit|target)?(price|px)|(order|ord|exec|execution)?type|(reduce|post|close)only"
    r"|(is)?(buy|sell|long|short)|tp|sl|tif|hold|target|units?|lots|lotsize|leverage|tz|timezone"
)
_TERMS_VALUES = ["limit", "lmt", "stop", "stp", "stoplimit", "stplmt", "moc", "loc", "ioc", "fok"]
_DEFAULT_TERMS = ["market", "mkt", "marketorder", "gtc", "shares", "none", "nan", "null", "na", "n/a"]


def apply_extra_columns(parser: ColumnParser, amounts: pl.Series) -> pl.Series:
    """Return `amounts` with the sign of any side column, which is recognized by its header or its values.

    Raise `InputError` for a cell that asks for anything but a market order.
    """
    signs, ignored = None, []
    for column in parser.frame.drop("line", "time", "instrument", amounts.name):
        name, header = column.name, normalize_header(column.name)
        is_text = isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum)
        has_side_header, has_terms_header = _SIDE_HEADER.fullmatch(header), _TERMS_HEADER.fullmatch(header)
        if not (is_text or has_side_header or has_terms_header):
            ignored.append(name)
            continue
        text = parser.parse_strings(name) if column.dtype.is_nested() else column.cast(pl.String)
        words = text.str.to_lowercase().str.replace_all(r"[\s_+]|\b-", "").replace("", None)
        if has_side_header or _is_side_column(words):
            column_signs = _parse_signs(parser, words, amounts)
            if signs is not None:
                parser.reject_rows(column_signs != signs, name, "contradicts an earlier column's side")
            signs = column_signs
        elif has_terms_header or words.is_in(_TERMS_VALUES).any():
            is_default = words.is_in(_DEFAULT_TERMS) | words.is_null()
            reason = (
                "would be ignored, as a backtest fills market orders only. "
                "Remove the column, or use SimulatedBroker for limits and stops"
            )
            parser.reject_rows(~is_default, name, reason)
        else:
            ignored.append(name)
    if ignored:
        emit_warning(f"{parser.origin}: ignored the columns {ignored!r:.200}")
    return amounts if signs is None else amounts.abs() * signs + 0.0


def _is_side_column(words: pl.Series) -> bool:
    """Whether `words` reads as a side column, even if a few of its cells are invalid."""
    side_count = words.is_in([*_POSITION_SIGNS, *_TRADE_SIGNS]).sum()
    return words.is_in(_SIDE_VALUES).any() and 2 * side_count >= words.count()


def _parse_signs(parser: ColumnParser, words: pl.Series, amounts: pl.Series) -> pl.Series:
    # A weight is a position, so "sell" does not say whether it is a short one.
    is_weight = amounts.name == "weight"
    known = _POSITION_SIGNS | _NUMERIC_SIGNS | ({} if is_weight else _TRADE_SIGNS)
    signs = words.replace_strict(known, default=None, return_dtype=pl.Int8)
    reason = "is neither long nor short" if is_weight else "is neither buy nor sell"
    parser.reject_rows(signs.is_null() & (amounts != 0), words.name, reason)
    parser.reject_rows((signs > 0) & (amounts < 0), words.name, f"contradicts the negative {amounts.name}")
    return signs.fill_null(1)
