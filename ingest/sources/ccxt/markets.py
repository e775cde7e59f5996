"""Finds an exchange's markets by name, and maps each to an instrument."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ingest.sources.ccxt import binance
from ingest.sources.ccxt.client import Exchange
from ingest.sources.ccxt.quirks import Quirks
from replay.errors import format_hint


@dataclass(frozen=True, eq=False)
class Market:
    instrument: str
    details: Mapping[str, Any]
    """ccxt's market structure."""
    quirks: Quirks

    @property
    def symbol(self) -> str:
        """ccxt's symbol, such as BTC/USDT:USDT."""
        return str(self.details["symbol"])

    @property
    def is_inverse(self) -> bool:
        """An option that settles in its base asset is priced in it too, so its payoff is linear."""
        return bool(self.details["inverse"] and not self.details["option"])

    @property
    def contract_size(self) -> float:
        return float(self.details["contractSize"] or 1)

    def to_contracts(self, amount: float | None) -> float | None:
        """Convert an `amount` of the base asset, or of the quote currency if the market is inverse."""
        if amount is None or self.contract_size == 1:
            return amount
        # In binary floating point, 0.07 / 0.01 is 7.000000000000001.
        return float(Decimal(str(amount)) / Decimal(str(self.contract_size)))

    def convert_size(self, size: float | None) -> float | None:
        """Convert ccxt's size of a trade or a price level to contracts. A spot size stays as it is."""
        return size if self.quirks.has_sizes_in_contracts else self.to_contracts(size)


def restrict_market_types(exchange: Exchange, symbols: Sequence[str]) -> None:
    """Load only Binance's spot markets if `symbols` allows, since its futures hosts may be unreachable."""
    if exchange.id == "binance" and not any(":" in symbol or "_" in symbol for symbol in symbols):
        exchange.options["fetchMarkets"]["types"] = ["spot"]


def find_markets(exchange: Exchange, symbols: Sequence[str]) -> tuple[list[Market], list[str]]:
    """Return the loaded markets for `symbols`, and an error message for each symbol that matches none.

    A symbol is ccxt's, or the instrument with or without its venue.
    """
    markets = [
        Market(_format_instrument(exchange, entry), entry, exchange.quirks)
        for entry in exchange.markets.values()
    ]
    by_name: dict[str, Market] = {}
    # Later entries overwrite, so a bare BTCUSDT is the spot market if there is one.
    for market in sorted(markets, key=lambda market: bool(market.details["spot"])):
        by_name[market.instrument] = by_name[market.instrument.partition(":")[2]] = market
        if market.details["swap"] and not exchange.has["spot"]:
            by_name.setdefault(market.symbol.partition(":")[0], market)
    by_name |= {market.symbol: market for market in markets}
    missing = [symbol for symbol in symbols if symbol not in by_name]
    unknown = [f"{exchange.id} has no market {symbol!r}{format_hint(symbol, by_name)}" for symbol in missing]
    return list(dict.fromkeys(by_name[symbol] for symbol in symbols if symbol in by_name)), unknown


def _format_instrument(exchange: Exchange, market: Mapping[str, Any]) -> str:
    if exchange.id == "binance" and not market["option"]:
        return f"{binance.VENUES.get(market['subType'], 'BINANCE')}:{market['id']}"
    # An id that is an index says nothing about the market.
    is_index = re.fullmatch(r"@?[0-9]+", market["id"])
    market_id = re.sub(r"/|:[^-]*", "", market["symbol"]) if is_index else market["id"]
    name = f"{exchange.id.upper()}:{market_id}"
    if market["spot"] or not exchange.has["spot"]:
        return name
    # The id's form counts too, so that the instrument keeps its name when a spot market is listed.
    pairs = {_normalize_symbol(f"{market[f'base{part}']}{market[f'quote{part}']}") for part in ("", "Id")}
    if _normalize_symbol(market_id) in pairs or len(exchange.markets_by_id[market["id"]]) > 1:
        return f"{name}.{'P' if market['swap'] else market['type'].upper()}"
    return name


def _normalize_symbol(name: str) -> str:
    return re.sub(r"[\W_]", "", name).upper()
