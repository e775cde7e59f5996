"""Fetches companyfacts from the SEC's servers."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from ingest.backfill import BackfillConfig, BackfillResult, Fetched, Fetcher, Series, VendorError, backfill
from ingest.backfill.fetcher import RateLimiter
from ingest.backfill.http import HttpClient
from ingest.delivery import Delivery, Options
from ingest.reconcile.filings import store_filer_symbol
from ingest.sources.sec import SOURCE, parse_companyfacts
from ingest.transaction.coverage import Span
from replay.errors import InputError, format_hint
from replay.lake.storage import Location
from replay.parsing.json_decoding import JsonError, decode_json
from replay.scan.selection import as_tuple

FACTS_ENDPOINT = "https://data.sec.gov"
TICKERS_ENDPOINT = "https://www.sec.gov"
REQUESTS_PER_SECOND = 8
"""The SEC allows 10, measured on arrival."""

_COMPANY = re.compile(r"(?:(?P<venue>[^:=\s]+):)?(?P<symbol>[^=]+?)(?:=(?:CIK)?(?P<cik>[0-9]{1,10}))?")


class _TickerEntry(msgspec.Struct):
    cik_str: int
    ticker: str


def fundamentals(
    lake: Location,
    symbols: Sequence[str],
    *,
    user_agent: str,
    venue: str = "US",
    endpoint: str | None = None,
    retries: int = BackfillConfig.retries,
    backdate: bool = False,
    progress: bool = False,
) -> BackfillResult:
    """Store every figure that each company has filed. Errors are per company, in the result's `failures`.

    Each of `symbols` is TICKER or VENUE:TICKER. Append =CIK if the company no longer has that ticker.
    """
    if not (re.search(r"\S@\S", user_agent) and user_agent.isascii() and user_agent.isprintable()):
        raise InputError(
            "the SEC requires a name and an email address: give --user-agent or SEC_USER_AGENT in ASCII, "
            'such as "Jane Doe jane@example.com"'
        )
    config = BackfillConfig(rate=REQUESTS_PER_SECOND, retries=retries, progress=progress)
    endpoint = endpoint or os.environ.get("REPLAY_SEC_ENDPOINT")
    companies = [_parse_symbol(symbol) for symbol in as_tuple(symbols) or ()]

    def open_client(default: str) -> closing[HttpClient]:
        return closing(HttpClient(endpoint or default, lambda url: {"User-Agent": user_agent.strip()}))

    ciks: dict[str, int] = {}
    if not all(company["cik"] for company in companies):
        with open_client(TICKERS_ENDPOINT) as client:
            ciks = _fetch_ciks(client, Fetcher(Path(), RateLimiter(config.rate), config.retries + 1))
    series, unknown = [], []
    with open_client(FACTS_ENDPOINT) as client:
        for company in companies:
            symbol, company_venue = company["symbol"], company["venue"] or venue
            # The SEC writes a class of shares as BRK-B.
            if cik := company["cik"] or ciks.get(re.sub(r"[./]", "-", symbol.upper())):
                series.append(
                    _FactsSeries(
                        venue=company_venue,
                        symbol=symbol,
                        cik=int(cik),
                        is_current=not company["cik"],
                        client=client,
                    )
                )
            else:
                hint = format_hint(symbol, ciks)
                unknown.append(f"the SEC lists no ticker {symbol!r} today, so give it as TICKER=CIK{hint}")
        result = backfill(lake, series, 0, "now", config, Options(backdate=backdate))
    result.failures += unknown
    return result


def _parse_symbol(symbol: str) -> re.Match[str]:
    if not (company := _COMPANY.fullmatch(symbol.strip())):
        raise InputError(f"--symbol {symbol!r} is not TICKER, VENUE:TICKER or either followed by =CIK")
    return company


def _fetch_ciks(client: HttpClient, fetcher: Fetcher) -> dict[str, int]:
    try:
        listings = decode_json(client.get("/files/company_tickers.json", fetcher), dict[str, _TickerEntry])
    except JsonError as error:
        raise VendorError(f"the SEC's list of tickers cannot be read: {error}") from None
    return {listing.ticker.upper(): listing.cik_str for listing in listings.values()}


@dataclass(frozen=True, kw_only=True)
class _FactsSeries(Series):
    source: str = SOURCE
    kind: str = "fundamental"
    is_snapshot: bool = True
    cik: int
    is_current: bool
    """Whether the SEC lists the company under `symbol` today."""
    client: HttpClient

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        file = fetcher.directory / f"CIK{self.cik:010d}.json"
        file.write_bytes(self.client.get(f"/api/xbrl/companyfacts/{file.name}", fetcher))
        origin = f"{file.name} for {self.instrument}"
        held_at = fetcher.now if self.is_current else None

        def read_filings() -> list[Delivery]:
            delivery = parse_companyfacts(file.read_bytes(), self.instrument, origin)
            return [replace(delivery, symbol_held_at=held_at)]

        on_commit = partial(store_filer_symbol, str(self.cik), self.instrument, fetcher.now)
        return Fetched(read_filings, on_commit=on_commit if self.is_current else None)
