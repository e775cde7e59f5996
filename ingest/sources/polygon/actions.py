"""Fetches Polygon's splits and dividends by ex-date."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from functools import partial
from typing import Literal

import msgspec
import polars as pl

from ingest.backfill import Fetched, Fetcher, Series, Span
from ingest.backfill.fetcher import RejectedRow
from ingest.backfill.http import HttpClient, HttpStatusError
from ingest.commit.imports import merge_batch
from ingest.delivery import Delivery
from ingest.reconcile.actions import DUPLICATE_SPLIT_WINDOW_NS
from ingest.sources.polygon.common import SOURCE, STOCKS, parse_symbols
from ingest.sources.polygon.rest import RestSeries, format_ceiling_date
from ingest.transaction.transaction import Transaction
from replay.calendars import Calendar
from replay.kinds import ACTION, PartitionKey
from replay.reference.validity import select_latest_revisions
from replay.times import DAY, LATEST

NON_USD_DIVIDENDS = "dividends skipped, as they are not in dollars"
WITHDRAWN = "actions retracted, as the vendor no longer lists them"

_REFETCH_WINDOW_NS = 30 * DAY
"""Every run refetches this window, since the vendor adds and amends actions late."""
_SPECIAL = {"SC", "special", "supplemental", "irregular"}
_SCHEMA = {"instrument": pl.String, "ts": pl.Date, "subtype": pl.String}
_SCHEMA |= {"ratio": pl.Float64, "amount": pl.Float64, "announced": pl.Date, "pay_date": pl.Date}


class _SplitRecord(msgspec.Struct, gc=False):
    ticker: str
    execution_date: date
    split_from: float
    split_to: float


class _DividendRecord(msgspec.Struct, gc=False):
    """Omits the adjusted amount and the adjustment factor, which depend on later events."""

    ticker: str
    ex_dividend_date: date
    cash_amount: float
    currency: str | None = None
    declaration_date: date | None = None
    pay_date: date | None = None
    dividend_type: str | None = None
    distribution_type: str | None = None


def build_action_series(
    client: HttpClient, data: Literal["splits", "dividends"], tickers: Iterable[str] = ()
) -> list[Series]:
    """Return a series for each of `tickers`, or one for the whole market if there are none."""
    symbols = parse_symbols(tickers)
    return [_ActionSeries(client, kind=ACTION.name, symbol=symbol, variant=data) for symbol in symbols]


class _ActionSeries(RestSeries):
    clips = False

    @property
    def action(self) -> str:
        return self.variant.removesuffix("s")

    def pieces(self, span: Span, calendar: Calendar) -> Iterator[Span]:
        step = 92 * DAY if self.action == "dividend" and not self.symbol else span.end - span.start
        return (Span(start, min(start + step, span.end)) for start in range(span.start, span.end, step))

    def complete_until(self, now: int) -> int:
        return now - _REFETCH_WINDOW_NS

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        # A run up to the present also fetches declared actions with future ex-dates.
        if span.end > fetcher.now - DAY:
            span = Span(span.start, LATEST)
        counts = Counter[str]()
        if self.action == "split":
            rows = self._fetch_splits(span, fetcher)
        else:
            rows = self._fetch_dividends(span, fetcher, counts)
        frame = pl.DataFrame(list(rows), _SCHEMA, orient="row")
        frame = frame.sort("ts", "instrument", "announced", "pay_date", "ratio", "amount", nulls_last=True)
        day_key = ["instrument", "ts", "subtype"]
        # Repeated records are dropped before numbering, since distinct ids would make each of them apply.
        frame = frame.unique([*day_key, "ratio", "amount"], keep="first", maintain_order=True)
        # The first action of a day gets the default `action_id` of every source. Later ones are numbered.
        ordinal = pl.int_range(pl.len()).over(day_key) + 1
        id_parts = pl.lit(self.action), "subtype", "ts", pl.when(ordinal > 1).then(ordinal)
        action_id = pl.concat_str(id_parts, separator=":", ignore_nulls=True)
        frame = frame.with_columns(action=pl.lit(self.action), action_id=action_id)
        batch = Delivery(ACTION.name, frame, f"Polygon's {self.variant} for {span}", SOURCE)
        on_commit = partial(self._sync_retractions, span, frame, fetcher.rejected_rows)
        return Fetched(lambda: [batch], counts=counts, on_commit=on_commit)

    def _fetch_records[Row](
        self, column: str, span: Span, record_type: type[Row], fetcher: Fetcher
    ) -> list[Row]:
        query = {
            "ticker": self.symbol,
            f"{column}.gte": format_ceiling_date(span.start),
            f"{column}.lt": format_ceiling_date(span.end) if span.end < LATEST else None,
            "limit": 1_000,
        }
        try:
            return self.fetch_all_pages(f"/stocks/v1/{self.variant}", query, record_type, fetcher)
        except HttpStatusError as error:
            if error.status != 404:
                raise
        return self.fetch_all_pages(f"/v3/reference/{self.variant}", query, record_type, fetcher)

    def _fetch_splits(self, span: Span, fetcher: Fetcher) -> Iterator[tuple[object, ...]]:
        extended = Span(span.start, min(span.end + DUPLICATE_SPLIT_WINDOW_NS, LATEST))
        splits = self._fetch_records("execution_date", extended, _SplitRecord, fetcher)
        end = format_ceiling_date(span.end)
        tickers = {split.ticker for split in splits if str(split.execution_date) < end}
        # A split just after `span` is kept if it may be the correct date of one within it.
        for split in (split for split in splits if split.ticker in tickers):
            if min(split.split_from, split.split_to) <= 0:
                fetcher.reject_row(
                    msgspec.json.encode(split).decode(),
                    f"the split of {split.ticker} on {split.execution_date} is {split.split_to:g} for "
                    f"{split.split_from:g}; a ratio must be above zero",
                )
                continue
            ratio = split.split_to / split.split_from
            yield f"{STOCKS}:{split.ticker}", split.execution_date, "regular", ratio, None, None, None

    def _fetch_dividends(
        self, span: Span, fetcher: Fetcher, counts: Counter[str]
    ) -> Iterator[tuple[object, ...]]:
        for record in self._fetch_records("ex_dividend_date", span, _DividendRecord, fetcher):
            ticker, ex_date, amount = record.ticker, record.ex_dividend_date, record.cash_amount
            if (record.currency or "USD").upper() != "USD":
                counts[NON_USD_DIVIDENDS] += 1
            elif amount <= 0:
                reason = f"the dividend of {ticker} on {ex_date} is {amount:g}; an amount must be above zero"
                fetcher.reject_row(msgspec.json.encode(record).decode(), reason)
            else:
                types = {record.dividend_type, record.distribution_type}
                subtype = "special" if types & _SPECIAL else "regular"
                dates = record.declaration_date, record.pay_date
                yield f"{STOCKS}:{ticker}", ex_date, subtype, None, amount, *dates

    def _sync_retractions(
        self, span: Span, listed: pl.DataFrame, rejected: list[RejectedRow], transaction: Transaction
    ) -> None:
        """Retract the stored actions that are missing from `listed`, and restore those that reappear."""
        partition, key = PartitionKey(ACTION), ["instrument", "action_id"]
        spans = transaction.get_series_spans(partition)
        prefix = f"{STOCKS}:"
        names = spans.instruments
        is_selected = [name == self.instrument if self.symbol else name.startswith(prefix) for name in names]
        if not any(is_selected):
            return
        spans = spans.filter(pl.Series(is_selected).to_numpy()).with_bounds(span.start, span.end - 1)
        stored = transaction.load_rows(partition, spans).to_frame(ACTION.columns)
        latest = select_latest_revisions(stored, key).filter(source=SOURCE, action=self.action)
        dropped = latest.filter(~pl.col("retracted")).join(listed, key, how="anti")
        # An action whose record was rejected is still listed.
        rejected_text = pl.lit(" ".join(record.row for record in rejected))
        quoted_ticker = pl.format('"{}"', pl.col("instrument").str.strip_prefix(prefix))
        dropped = dropped.filter(~rejected_text.str.contains(quoted_ticker, literal=True))
        if listed.is_empty():
            # An empty response may be an outage, so it retracts only future actions.
            dropped = dropped.filter(pl.col("ts") > transaction.now)
        restored = latest.filter("retracted").join(listed, key, how="semi")
        changes = pl.concat([dropped, restored])
        changes = changes.with_columns(~pl.col("retracted"), available_at=transaction.started_at)
        transaction.report.counts[WITHDRAWN] += len(dropped)
        merge_batch(transaction, Delivery(ACTION.name, changes, f"Polygon's {self.variant}", SOURCE))
