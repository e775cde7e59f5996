"""`ingest ccxt`."""

from ingest.backfill.command import BackfillOptions

# Lazy so that --help and a mistyped option do not wait for ccxt.
lazy from ingest.sources.ccxt import series


def ccxt(
    exchange: str,
    /,
    *,
    symbol: list[str],
    kind: list[str] | None = None,
    timeframe: list[str] | None = None,
    endpoint: str | None = None,
    shared: BackfillOptions | None = None,
) -> int:
    """Backfill from an exchange's API. A rerun fetches only what is missing.

    Parameters
    ----------
    exchange
        Its ccxt id, such as binance, binanceusdm or bybit.
    symbol
        A market, as ccxt or the lake names it: BTC/USDT, BTC/USDT:USDT or BTCUSDT. Repeatable.
    kind
        bar, funding, trade or instrument. Repeatable. Default: all but trade.
    timeframe
        The timeframe of the bars. Repeatable. Default: 1m.
    endpoint
        The exchange's base URL, to override the built-in one. Default: REPLAY_CCXT_ENDPOINT.
    """
    shared = shared or BackfillOptions()
    timeframes, retries = timeframe or ["1m"], shared.retries
    return shared.run(
        series(exchange, symbol, kinds=kind, timeframes=timeframes, endpoint=endpoint, retries=retries)
    )
