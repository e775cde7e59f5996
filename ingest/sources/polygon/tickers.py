"""Converts Polygon's list of stock tickers, including delisted ones, to the history of each symbol."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import chain
from typing import Annotated, NamedTuple
from urllib.parse import quote

import msgspec
import polars as pl

from ingest.backfill import Fetched, Fetcher, Series, Span
from ingest.backfill.http import HttpClient, HttpStatusError
from ingest.commit.imports import merge_batch
from ingest.delivery import Delivery
from ingest.sources.polygon.common import SOURCE, STOCKS, parse_symbols
from ingest.sources.polygon.rest import RestSeries
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.kinds import KINDS, PartitionKey
from replay.reference.validity import select_current_revisions
from replay.times import DAY, EARLIEST, LATEST, to_ns, to_text

UNDATED = "delisted tickers skipped, as they have no date"

_TODAY = "today"
_MAX_RENAME_LAG_NS = 7 * DAY
"""The vendor lists a renamed company's old ticker as delisted, within this time of the rename."""
_KIND = KINDS["instrument"]


class _TickerRecord(msgspec.Struct, gc=False):
    ticker: str
    active: bool = True
    type: str | None = None
    composite_figi: str | None = None
    currency_name: str | None = None
    delisted_utc: Annotated[str, msgspec.Meta(pattern=r"^[12]\d{3}-\d\d-\d\d")] | None = None

    @property
    def instrument(self) -> str:
        return f"{STOCKS}:{self.ticker}"

    @property
    def company(self) -> str | None:
        """The id for a request of its events. A delisted ticker would select its current holder."""
        return self.composite_figi or (self.ticker if self.active else None)

    @property
    def currency(self) -> str | None:
        return self.currency_name.upper() if self.currency_name else None

    @property
    def delisted(self) -> str:
        """The delisting date. For an active ticker it sorts after every real date."""
        return "9999" if self.active else (self.delisted_utc or "")[:10]


class _TickerChange(msgspec.Struct):
    ticker: str = ""


class _TickerEvent(msgspec.Struct):
    day: date = msgspec.field(name="date")
    ticker_change: _TickerChange = msgspec.field(default_factory=_TickerChange)


class _TickerEvents(msgspec.Struct):
    events: list[_TickerEvent] = []


class _TickerEventsResponse(msgspec.Struct):
    results: _TickerEvents = msgspec.field(default_factory=_TickerEvents)


class _InstrumentRow(NamedTuple):
    instrument: str
    ts: str
    state: str
    permanent_id: str | None
    previous_id: str | None = None
    type: str | None = None
    announced: str | None = None
    currency: str | None = None


def build_ticker_series(client: HttpClient, tickers: Iterable[str] = ()) -> list[Series]:
    """Return a series for each of `tickers`, or one for the whole market if there are none."""
    symbols = parse_symbols(tickers)
    return [_TickerSeries(client, kind=_KIND.name, symbol=symbol, is_snapshot=True) for symbol in symbols]


class _TickerSeries(RestSeries):
    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        listed: dict[tuple[str, str], _TickerRecord] = {}
        for active in ("true", "false"):
            query = {"market": "stocks", "ticker": self.symbol, "active": active, "limit": 1_000}
            records = self.fetch_all_pages("/v3/reference/tickers", query, _TickerRecord, fetcher)
            listed |= {(record.ticker, record.delisted): record for record in records}
        tickers = [record for _, record in sorted(listed.items()) if record.delisted]
        rows = {row[:2]: row for row in self._build_history(tickers, fetcher)}.values()
        history = _build_batch([row for row in rows if row.announced != _TODAY])
        inferred = [row for row in rows if row.announced == _TODAY]
        active_tickers = [record for record in tickers if record.active]
        on_commit = partial(_store_current_listings, active_tickers, inferred)
        counts = {UNDATED: len(listed) - len(tickers)}
        return Fetched(lambda: [history], counts=counts, on_commit=on_commit, record_count=len(listed))

    def _build_history(self, tickers: Sequence[_TickerRecord], fetcher: Fetcher) -> Iterator[_InstrumentRow]:
        """Yield events for `tickers`, sorted by symbol and delisting. The last per symbol and day wins."""
        figis = {record.company: record.composite_figi for record in tickers if record.company}
        changes_by_company = fetcher.fetch_each(
            lambda key: list(self._fetch_ticker_changes(key, figis[key], fetcher)), figis, "the renames"
        )
        renames = defaultdict[str | None, dict[str, str]](dict)
        for key, changes in changes_by_company.items():
            for row in changes:
                renames[row.previous_id][row.ts] = key
        previous = None
        for record in tickers:
            figi = record.composite_figi
            earlier = previous if previous and previous.ticker == record.ticker else None
            is_reuse = earlier is not None and (figi is None or earlier.composite_figi != figi)
            company = record.company or _find_renamed_company(record, renames[record.instrument])
            changes = changes_by_company.get(company or "", [])
            if earlier and is_reuse and not any(row.instrument == record.instrument for row in changes):
                # The date of the reuse is unknown, but the two companies must stay separate.
                reuse_date = to_text(to_ns(earlier.delisted, f"the delisting of {record.ticker}") + DAY)[:10]
                announced = _TODAY if record.active else record.delisted
                yield _InstrumentRow(record.instrument, reuse_date, "listed", figi, announced=announced)
            if not record.active and not any(row.previous_id == record.instrument for row in changes):
                yield _InstrumentRow(record.instrument, record.delisted, "delisted", figi, type=record.type)
            previous = record
        yield from chain(*changes_by_company.values())

    def _fetch_ticker_changes(
        self, company: str, figi: str | None, fetcher: Fetcher
    ) -> Iterator[_InstrumentRow]:
        """Yield the listing and the renames of `company`, a FIGI or a ticker."""
        path = f"/vX/reference/tickers/{quote(company, safe='')}/events"
        try:
            body = self.client.get(f"{path}?types=ticker_change", fetcher)
        except HttpStatusError as error:
            if error.status != 404:
                raise
            return
        events = self.parse_response(path, body, _TickerEventsResponse).results.events
        previous_name = None
        for event in sorted(events, key=lambda event: event.day):
            name = f"{STOCKS}:{event.ticker_change.ticker}"
            if event.ticker_change.ticker and name != previous_name:
                state = "renamed" if previous_name else "listed"
                yield _InstrumentRow(name, str(event.day), state, figi, previous_name)
                previous_name = name


def _find_renamed_company(record: _TickerRecord, companies_by_date: Mapping[str, str]) -> str | None:
    """Return the company that was renamed from the ticker of `record` at about its delisting, if any."""
    delisted_at = to_ns(record.delisted, f"the delisting of {record.ticker}")
    matches = (
        company
        for day, company in companies_by_date.items()
        if abs(to_ns(day) - delisted_at) <= _MAX_RENAME_LAG_NS
    )
    return next(matches, None)


def _build_batch(rows: Sequence[_InstrumentRow]) -> Delivery:
    frame = pl.DataFrame(rows, dict.fromkeys(_InstrumentRow._fields, pl.String), orient="row")
    return Delivery(_KIND.name, frame, "Polygon's tickers", SOURCE)


def _store_current_listings(
    active: Sequence[_TickerRecord], inferred: Sequence[_InstrumentRow], transaction: Transaction
) -> None:
    """Store the listings and attributes that differ from the stored ones, as available from now."""
    if not active:
        return
    spans = Spans.from_bounds([record.instrument for record in active], EARLIEST, LATEST, EARLIEST)
    stored = transaction.load_rows(PartitionKey(_KIND), spans).to_frame(_KIND.columns)
    last = select_current_revisions(stored, _KIND.primary_key).sort("ts", "revision")
    attributes = last["instrument", "state", "permanent_id", "type", "currency"]
    current = {name: rest for name, *rest in attributes.iter_rows()}
    now, rows, unlisted = str(transaction.started_at), [], ("delisted", None, None, None)
    for row in inferred:
        if current.get(row.instrument, unlisted)[0] == "delisted":
            rows.append(row._replace(announced=now))
            current[row.instrument] = [row.state, row.permanent_id, None, None]
    for record in active:
        state, *old_values = current.get(record.instrument, unlisted)
        figi, kind, currency = new_values = record.composite_figi, record.type, record.currency
        is_changed = any(new not in (None, old) for new, old in zip(new_values, old_values, strict=True))
        if state == "delisted" or is_changed:
            state = "listed" if state == "delisted" else "changed"
            rows.append(_InstrumentRow(record.instrument, now, state, figi, type=kind, currency=currency))
    merge_batch(transaction, _build_batch(rows))
