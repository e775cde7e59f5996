"""The commands that backfill from Binance's archive and from Polygon."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from ingest.backfill import Series
from ingest.backfill.command import BackfillOptions
from ingest.backfill.http import HttpClient
from ingest.sources import binance as archive_source
from ingest.sources.binance import ArchiveType, DataType, MarketType
from ingest.sources.polygon import flat, rest
from ingest.sources.polygon.actions import build_action_series
from ingest.sources.polygon.common import REQUESTS_PER_SECOND
from ingest.sources.polygon.tickers import build_ticker_series
from replay.errors import InputError

StockFiles = Literal["stocks_daily", "stocks_minute", "stocks_trades", "stocks_quotes"]
OptionFiles = Literal["options_daily", "options_minute", "options_trades", "options_quotes"]
PolygonData = Literal[StockFiles, OptionFiles, "bars", "splits", "dividends", "tickers"]
_DEFAULTS = BackfillOptions()


def binance(
    data_type: DataType = "klines",
    *,
    symbol: list[str],
    timeframe: list[str] | None = None,
    market: MarketType = "spot",
    archive: ArchiveType = "both",
    endpoint: Annotated[str, Parameter(env_var="BINANCE_ARCHIVE_ENDPOINT")] = archive_source.ENDPOINT,
    shared: BackfillOptions = _DEFAULTS,
) -> int:
    """Backfill from Binance's public archive. A rerun fetches only what is missing.

    Parameters
    ----------
    data_type
        What to fetch.
    symbol
        As Binance writes it, such as BTCUSDT. It may be delisted. Repeatable.
    timeframe
        The timeframe of klines or markPriceKlines, such as 1m. Repeatable.
    market
        Spot, USD-margined futures or coin-margined futures.
    archive
        Which files to use. With both, monthly files for whole months and daily files for the rest.
    endpoint
        The archive or a mirror of it.
    """
    with closing(HttpClient(endpoint)) as client:
        series = archive_source.build_archive_series(
            client, symbol, data_type, timeframe or (), market, archive
        )
        return shared.run(series, archive_source.REQUESTS_PER_SECOND)


def polygon(
    data_type: PolygonData,
    *,
    symbol: list[str] | None = None,
    timeframe: list[str] | None = None,
    landing: Path | None = None,
    endpoint: str | None = None,
    shared: BackfillOptions = _DEFAULTS,
) -> int:
    """Backfill from Polygon (Massive). A rerun fetches only what is missing.

    The stocks_ and options_ types are flat files, and need POLYGON_S3_ACCESS_KEY_ID and
    POLYGON_S3_SECRET_ACCESS_KEY in the environment. The others use the REST API, and need POLYGON_API_KEY.

    Parameters
    ----------
    data_type
        What to fetch. For filings, use `ingest sec`.
    symbol
        A ticker, such as AAPL or O:SPY230327P00390000. Repeatable. Default: all, except for bars.
    timeframe
        The timeframe of bars, such as 1m or 1d. Repeatable.
    landing
        A directory in which to keep the flat files.
    endpoint
        Default: POLYGON_S3_ENDPOINT or POLYGON_ENDPOINT, else the vendor's.
    """
    if bool(timeframe) != (data_type == "bars"):
        raise InputError(f"{data_type} takes no --timeframe" if timeframe else "give --timeframe, such as 1d")
    if data_type in flat.DATA_TYPES:
        bucket = flat.Bucket.from_environment(endpoint)
        with closing(bucket.connect()) as client:
            series = flat.build_flat_file_series(client, bucket.name, data_type, symbol or (), landing)
            return shared.run([series], REQUESTS_PER_SECOND)
    if landing is not None:
        raise InputError(f"--landing keeps flat files, and {data_type} come from the REST API")
    if data_type == "bars" and not symbol:
        raise InputError(f"give --symbol: {data_type} are fetched one ticker at a time")
    with closing(rest.create_client(endpoint)) as client:
        rest_series = _build_rest_series(client, data_type, symbol or [], timeframe or [])
        return shared.run(rest_series, REQUESTS_PER_SECOND)


def _build_rest_series(
    client: HttpClient, data_type: PolygonData, tickers: list[str], timeframes: list[str]
) -> list[Series]:
    match data_type:
        case "bars":
            return rest.build_bar_series(client, tickers, timeframes)
        case "splits" | "dividends":
            return build_action_series(client, data_type, tickers)
        case _:
            return build_ticker_series(client, tickers)
