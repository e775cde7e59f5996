"""The venue names, settings and ticker syntax that Polygon's flat files and REST API share."""

import os
import re
from collections.abc import Iterable

from replay.errors import InputError

SOURCE = "polygon"
STOCKS, OPTIONS = "US", "OPRA"
REQUESTS_PER_SECOND = 50


def get_env_setting(name: str) -> str:
    """Return the environment variable POLYGON_`name` or MASSIVE_`name`, or an empty string."""
    return os.environ.get(f"POLYGON_{name}") or os.environ.get(f"MASSIVE_{name}") or ""


def parse_ticker(ticker: str) -> tuple[str, str]:
    """Return the venue and symbol of a Polygon ticker or an instrument. Case matters: BCpC is not BCPC."""
    match = re.fullmatch(rf"(?:(O|{OPTIONS})|{STOCKS}):(.*)|(.*)", ticker, re.DOTALL)
    symbol = match and (match[2] or match[3])
    if not match or not symbol or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,30}", symbol):
        raise InputError(f"{ticker!r} is not a stock or option ticker, such as AAPL or O:SPY230327P00390000")
    return OPTIONS if match[1] else STOCKS, symbol


def parse_symbols(tickers: Iterable[str]) -> list[str | None]:
    """Return the symbols of `tickers`, or `[None]`, which selects the whole market, if there are none."""
    return [parse_ticker(ticker)[1] for ticker in tickers] or [None]
