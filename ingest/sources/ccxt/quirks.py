"""The table of what ccxt does not unify between exchanges."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from replay.times import SECOND

MILLISECOND = 10**6


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """The defaults describe an exchange that follows ccxt's conventions."""

    has_volume_in_contracts: bool = False
    """Whether ccxt's candle volume of every contract market counts contracts, instead of the base asset."""
    inverse_volume_keys: tuple[int | None, str | None] | None = None
    """The index in a raw list candle, and the key in a raw object candle, of an inverse market's volume in
    the unit of its trade sizes."""
    has_sizes_in_contracts: bool = True
    """If false, a size is the contract count times the contract size."""
    max_candles: int | None = None
    """The number of latest candles that the exchange keeps of each timeframe."""
    funding_rate_key: str | None = None
    """The raw field with the settled rate, if ccxt returns another."""
    funding_page_keys: Mapping[str, str] = field(default_factory=dict)
    """By market subtype, the page number parameter of a funding history that takes no times."""
    spot_trade_id_key: str | None = None
    """The raw field that identifies a spot trade in both the REST API and the socket."""
    has_trade_socket: bool = True
    trade_limit: int | None = None
    trade_end_resolution_ns: int = MILLISECOND
    """The resolution to which the end time of a request for trades is truncated."""
    open_interest_params: Mapping[str, str] = field(default_factory=dict)
    book_depth: int | None = None
    get_book_sequences: Callable[[Any], tuple[int, int]] | None = None
    """Returns the sequence number that must precede a raw book message, and the message's own."""
    connection_sequence_key: str | None = None
    """The raw field that numbers all messages of a connection consecutively."""
    is_book_valid: Callable[[Any, Any, Any], bool] | None = None
    """Takes a raw message, ccxt's book after it and ccxt's market, and verifies the message's checksum."""


def _get_binance_sequences(message: Any) -> tuple[int, int]:
    update = message.get("data", message)
    return update.get("pu", update["U"] - 1), update["u"]


def _verify_kraken_checksum(message: Any, book: Any, market: Any) -> bool:
    """ccxt's own check is off, as it omits the trailing zeros that the checksum covers."""
    decimals = market["info"]["pair_decimals"], market["info"]["lot_decimals"]
    digits = (
        f"{number:.{count}f}".replace(".", "").lstrip("0")
        for level in book["asks"][:10] + book["bids"][:10]
        for number, count in zip(level, decimals, strict=True)
    )
    return zlib.crc32("".join(digits).encode()) == int(message["data"][0]["checksum"])


_QUIRKS = {
    "binance": Quirks(
        inverse_volume_keys=(5, "v"),
        get_book_sequences=_get_binance_sequences,
    ),
    "bitget": Quirks(funding_page_keys={"linear": "pageNo", "inverse": "cursor"}),
    "bybit": Quirks(
        inverse_volume_keys=(5, "volume"),
        open_interest_params={"interval": "5m"},
        get_book_sequences=lambda message: (message["data"]["u"] - 1, message["data"]["u"]),
    ),
    "coinbase": Quirks(
        trade_limit=1_000, trade_end_resolution_ns=SECOND, connection_sequence_key="sequence_num"
    ),
    "deribit": Quirks(
        inverse_volume_keys=(6, "cost"), has_sizes_in_contracts=False, funding_rate_key="interest_1h"
    ),
    # Gate rejects a request beyond its latest 10,000 candles, so the limit has a margin for clock skew.
    "gate": Quirks(has_volume_in_contracts=True, max_candles=9_990),
    "htx": Quirks(inverse_volume_keys=(None, "vol")),
    "hyperliquid": Quirks(max_candles=5_000),
    "kraken": Quirks(max_candles=720, book_depth=100, is_book_valid=_verify_kraken_checksum),
    "kucoin": Quirks(has_volume_in_contracts=True, spot_trade_id_key="sequence"),
    "mexc": Quirks(has_volume_in_contracts=True),
    "okx": Quirks(
        inverse_volume_keys=(5, None),
        # The socket aggregates trades that the REST API returns singly, under the same ids.
        has_trade_socket=False,
        get_book_sequences=lambda message: (message["data"][0]["prevSeqId"], message["data"][0]["seqId"]),
    ),
}


def get_quirks(exchange_class: type) -> Quirks:
    """Return the quirks of one of ccxt's classes. A regional or futures variant has those of its parent."""
    return next(
        (_QUIRKS[base.__name__] for base in exchange_class.__mro__ if base.__name__ in _QUIRKS), Quirks()
    )
