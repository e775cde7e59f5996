"""Fetches every row of a span under any pagination scheme, or raises `SpanUnavailableError`.

Servers round the start down, exclude it or ignore it, and fill a page from either end. So a page is complete
only between its own first and last rows, and the ranges on both sides of it are requested again.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial

from ingest.backfill import Span, VendorError
from ingest.sources.ccxt.channels import BarChannel, Channel, RequestRunner, Row, TradeChannel
from ingest.sources.ccxt.quirks import MILLISECOND
from replay.times import SECOND, Clock, to_text

MIN_PAGE_BARS = 20
"""The smallest page size of any server."""
MIN_FULL_PAGE_ROWS = 25

type _StackItem = Span | list[Row]


class SpanUnavailableError(VendorError):
    """The exchange's API cannot return a span, so retrying is useless."""


class Pager:
    def __init__(self, channel: Channel, run_request: RequestRunner, clock: Clock) -> None:
        self.channel, self._run_request, self._clock = channel, run_request, clock
        self._step = channel.step_ns
        self._rounding = max(channel.step_ns, SECOND)
        self._window = channel.window_ns
        self._max_page_rows = 0
        self._unreturned = Span(0, 0)
        """The requested range after the last bar of the previous page."""
        self._fills_forwards = False
        self._honors_start = False

    async def iter_pages(self, span: Span) -> AsyncGenerator[list[Row]]:
        """Yield every row with `ts` in `span` once, oldest first."""
        if isinstance(self.channel, TradeChannel) and self.channel.is_aggregated:
            async for rows in self._paginate_by_id(self.channel, span):
                yield rows
            return
        stack: list[_StackItem] = [span]
        while stack:
            item = stack.pop()
            if isinstance(item, Span):
                stack += [] if item.is_empty else reversed(await self._split_span(item))
            elif item:
                yield item

    async def fetch_once(self, span: Span) -> list[Row]:
        """Return the rows of `span` that one request finds."""
        return _filter_to_span(await self._fetch_page(span), span)

    async def _fetch_page(self, span: Span) -> list[Row]:
        # One step early, for servers that exclude the start.
        page = await self.channel.fetch_page(self._run_request, Span(span.start - self._step, span.end))
        self._max_page_rows = max(self._max_page_rows, len(page))
        return page

    async def _split_span(self, span: Span) -> list[_StackItem]:
        """Fetch the start of `span`. Return its rows, in order with the subspans that remain unknown."""
        requested = span.intersect_span(Span(span.start, span.start + self._window - self._step))
        # A failing exchange may return an empty page, and a covered span is never fetched again.
        page = await self._fetch_page(requested) or await self._fetch_page(requested)
        rows = _filter_to_span(page, requested)
        if not rows:
            return await self._split_empty(span, requested, page)
        if isinstance(self.channel, BarChannel):
            if _filter_to_span(rows, self._unreturned):
                # The server scans less than the requested window, so an empty page proves less too.
                self._window = min(self._window, max(self._max_page_rows, MIN_PAGE_BARS) * self._step)
            self._unreturned = Span(rows[-1]["ts"] + 1, requested.end)
        may_be_truncated = len(page) == self._max_page_rows
        has_start = not may_be_truncated or page[0]["ts"] < span.start
        is_newest = page[0]["ts"] < span.start - self._step - self._rounding
        is_last_page = not isinstance(self.channel, BarChannel) and (is_newest or not may_be_truncated)
        has_end = page[-1]["ts"] >= requested.end or is_last_page
        first, last = rows[0]["ts"], rows[-1]["ts"]
        complete = Span(first, last + self._step)
        if isinstance(self.channel, TradeChannel):
            if first < last:
                # A page can end among the trades of one millisecond.
                complete = Span(first if has_start else first + self._step, complete.end if has_end else last)
            elif not has_end and len(page) >= MIN_FULL_PAGE_ROWS:
                raise SpanUnavailableError(f"the trades at {to_text(first)} are more than one page holds")
        before = Span(span.start, span.start if has_start else complete.start - self._step + 1)
        after = Span(requested.end if has_end else complete.end, span.end)
        return [before, _filter_to_span(rows, complete), after]

    async def _split_empty(self, span: Span, requested: Span, page: list[Row]) -> list[_StackItem]:
        remainder = Span(requested.end, span.end)
        if page and page[0]["ts"] >= requested.end:
            await self._validate_start_honored(requested, page)
            await self._validate_oldest_first(requested, page)
            return [Span(page[0]["ts"], span.end)]
        has_closed = requested.start + 2 * self._step <= self._clock()
        is_past_end = page and page[-1]["ts"] >= requested.end
        if not isinstance(self.channel, BarChannel) or not has_closed or is_past_end:
            return [remainder]
        if self._count_early_rows(page, requested.start) > 1:
            await self._validate_start_honored(requested, page)
        # The server may have scanned only part of the request, and that part may be an outage.
        tail = Span(requested.end - MIN_PAGE_BARS * self._step, requested.end)
        if tail.start > requested.start and await self.fetch_once(tail):
            middle = sum(requested) // 2
            return [Span(requested.start, middle), Span(middle, requested.end), remainder]
        return [remainder]

    def _count_early_rows(self, page: list[Row], start: int) -> int:
        return sum(row["ts"] < start - self._step - self._rounding for row in page)

    async def _validate_start_honored(self, requested: Span, page: list[Row]) -> None:
        """Raise `SpanUnavailableError` if the server returns a page like `page` for any start time."""
        if not self._honors_start:
            now = self._clock()
            newest = await self._fetch_page(Span(now, now + MILLISECOND))
            # Some servers count back from the requested end, which also works.
            counts_back = newest and page[-1]["ts"] < min(requested.start, newest[-1]["ts"] - self._rounding)
            if not counts_back and self._count_early_rows(newest, now) >= max(len(page) // 2, 2):
                raise SpanUnavailableError(
                    f"the exchange ignores the start time: requested from {to_text(requested.start)}, "
                    f"it returned {to_text(page[0]['ts'])} to {to_text(page[-1]['ts'])}"
                )
            self._honors_start = True

    async def _validate_oldest_first(self, requested: Span, page: list[Row]) -> None:
        """Raise `SpanUnavailableError` if `page` starts late because the server returns its newest rows."""
        if not self._fills_forwards and len(page) >= MIN_FULL_PAGE_ROWS:
            single = await self.channel.fetch_page(self._run_request, requested, limit=1)
            if single and single[0]["ts"] > page[len(page) // 2]["ts"]:
                start = to_text(page[0]["ts"])
                raise SpanUnavailableError(f"the exchange gives only its newest page, from {start}")
            self._fills_forwards = True

    async def _paginate_by_id(self, channel: TradeChannel, span: Span) -> AsyncIterator[list[Row]]:
        for start in range(span.start, span.end, channel.window_ns):
            requested = span.intersect_span(Span(start, start + channel.window_ns))
            fetch_first_page = partial(channel.fetch_page, self._run_request, requested)
            page = await fetch_first_page() or await fetch_first_page()
            while page:
                if rows := _filter_to_span(page, requested):
                    yield rows
                if page[-1]["ts"] >= requested.end:
                    break
                previous_page, page = page, await channel.fetch_next_page(self._run_request, page)
                if page and page[0]["trade_id"] in {row["trade_id"] for row in previous_page}:
                    raise SpanUnavailableError("the exchange ignores the trade id to start from")


def _filter_to_span(rows: list[Row], span: Span) -> list[Row]:
    return [row for row in rows if span.start <= row["ts"] < span.end]
