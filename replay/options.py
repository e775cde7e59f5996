"""OCC option symbols, such as `AAPL240119C00150000`: a root, an expiry, a right and a strike."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

import polars as pl

from replay.errors import InputError

# A venue and Polygon's `O:` may come first, and the OCC pads the root with spaces.
_SYMBOL = (
    r"^(?:[^:\s]+:)?(?:O:)?(?P<root>(?P<underlying>[A-Z0-9][A-Z0-9.]{0,5}?)[0-9]?) {0,5}"
    r"(?P<expiry>[0-9]{6})(?P<right>[CP])(?P<strike>[0-9]{8})$"
)
_RIGHTS = {"C": "call", "P": "put"}
_INDEX_ROOTS = {"SPXW": "SPX", "NDXP": "NDX", "RUTW": "RUT", "VIXW": "VIX"}
_STRIKE_DECIMALS = 3
_STRIKE_LENGTH = 8
_SUFFIX_LENGTH = 15
"""The number of characters after the root."""
STANDARD_MULTIPLIER = 100.0


class Contract(NamedTuple):
    underlying: str
    """A symbol without a venue. The digit that marks an adjusted root, as in `AAPL1`, is left out."""
    expiry: date
    right: str
    """`call` or `put`."""
    strike: float


def parse_occ(symbol: str) -> Contract:
    """Parse an OCC `symbol`, with or without its venue. Raise `InputError` if it is malformed."""
    if parts := re.fullmatch(_SYMBOL, symbol):
        with suppress(ValueError):
            return Contract(
                _INDEX_ROOTS.get(parts["underlying"], parts["underlying"]),
                date.fromisoformat(f"20{parts['expiry']}"),
                _RIGHTS[parts["right"]],
                int(parts["strike"]) / 10**_STRIKE_DECIMALS,
            )
    raise InputError(
        f"{symbol!r} is no OCC option symbol: a root, YYMMDD, C or P and the strike in eight digits, "
        "as in AAPL240119C00150000"
    )


def occ_terms(symbols: pl.Expr) -> pl.Expr:
    """Parse `symbols` into a struct of the `Contract` fields, which is null for a malformed symbol."""
    strike = pl.field("strike").str.replace(f"([0-9]{{{_STRIKE_DECIMALS}}})$", ".$1")
    terms = symbols.str.extract_groups(_SYMBOL).struct.with_fields(
        pl.field("underlying").replace(_INDEX_ROOTS),
        ("20" + pl.field("expiry")).str.to_date("%Y%m%d", strict=False).alias("expiry"),
        pl.field("right").replace(_RIGHTS),
        # Parsed as a decimal, since Polars divides by multiplying with an inexact reciprocal.
        strike.cast(pl.Float64),
    )
    fields = pl.struct(terms.struct.field(*Contract._fields))
    return pl.when(terms.struct.field("expiry").is_not_null()).then(fields).alias("contract")


def extract_occ_root(symbols: pl.Expr) -> pl.Expr:
    """Return each symbol's literal root, such as `AAPL1` or `SPXW`."""
    return symbols.str.extract(_SYMBOL, 1).alias("root")


def to_standard_root(names: pl.Expr) -> pl.Expr:
    """Return the root of each stock's standard contracts."""
    return names.str.replace("^[^:]*:", "").str.replace_all(".", "", literal=True)


def build_adjusted_symbol(symbols: pl.Expr, root: pl.Expr | str, strike_divisor: float = 1.0) -> pl.Expr:
    """Return `symbols` with the root `root`, and with their strikes divided by `strike_divisor`."""
    prefix = (
        symbols.str.head(-_SUFFIX_LENGTH).str.strip_chars_end().str.strip_suffix(extract_occ_root(symbols))
    )
    strike = symbols.str.tail(_STRIKE_LENGTH)
    if strike_divisor != 1:
        # The OCC rounds an adjusted strike to the cent.
        cents = (strike.cast(pl.Float64) / (10 * strike_divisor)).round(6).round(0, "half_away_from_zero")
        strike = (cents * 10).cast(pl.Int64).cast(pl.String).str.zfill(_STRIKE_LENGTH)
    terms = symbols.str.slice(-_SUFFIX_LENGTH, _SUFFIX_LENGTH - _STRIKE_LENGTH)
    return pl.concat_str(prefix, pl.lit(root) if isinstance(root, str) else root, terms, strike)
