"""Follows one series through its WebSocket, and polls the REST API for what the socket missed."""

import asyncio
import logging
import random
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ingest.backfill import Span, TransientError, VendorError
from ingest.live.feed import Inbox
from ingest.sources.ccxt.channels import (
    FINALIZATION_DELAY_NS,
    SOURCE,
    BarChannel,
    Channel,
    RequestRunner,
    Row,
)
from ingest.sources.ccxt.client import Exchange, UnsupportedError
from ingest.sources.ccxt.paging import MIN_FULL_PAGE_ROWS, MIN_PAGE_BARS, Pager, SpanUnavailableError
from ingest.sources.ccxt.sockets import Watch, create_watch
from replay.calendars import Calendar
from replay.times import DAY, MINUTE, SECOND, to_text

MAX_QUEUED_ROWS = 100_000
"""The queue limit of one series. On overflow the queue is dropped, and its rows are polled later."""
RECHECKED_BARS = 3
"""The number of latest bars that each poll refetches, to detect corrections."""
_MAX_TRACKED_ROWS = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PollingConfig:
    finalization_delay_ns: int = FINALIZATION_DELAY_NS
    recheck_ns: int = MINUTE
    """The poll interval for funding, for corrections, and beside a socket that may have stalled."""
    trade_poll_ns: int = SECOND
    """The poll interval for trades without a connected socket."""
    min_retry_ns: int = SECOND
    max_retry_ns: int = MINUTE

    def compute_backoff_ns(self, failures: int) -> int:
        """Return an exponential backoff, with jitter so that series do not retry simultaneously."""
        max_backoff_ns = min(self.min_retry_ns * 2 ** min(failures - 1, 30), self.max_retry_ns)
        return random.randint(max_backoff_ns // 2, max_backoff_ns)


class _SocketMessage(NamedTuple):
    rows: list[Row]
    follows_disconnect: bool


class Follower(ABC):
    def __init__(
        self,
        channel: Channel,
        socket_client: Exchange,
        run_request: RequestRunner,
        inbox: Inbox,
        catch_up_ns: int,
        polling: PollingConfig,
    ) -> None:
        self.channel, self.inbox, self.catch_up_ns, self.polling = channel, inbox, catch_up_ns, polling
        self.pager = Pager(channel, run_request, self.get_time)
        self.watch = create_watch(channel, socket_client)
        self.started_at = self.get_time()
        self.polled_at = 0
        self.is_connected = False
        self._queue: deque[_SocketMessage] = deque()
        self._queued_rows = 0
        self._wakeup_event = asyncio.Event()
        self._failures, self._retry_at = 0, 0

    def get_time(self) -> int:
        """Return the current time, never ahead of the exchange's clock, which closes the candles."""
        return time.time_ns() - int(self.channel.exchange.clock_lead_ns)

    async def run(self) -> None:
        channel = self.channel
        self.resume_from(await self.inbox.last_ts(channel.kind, channel.market.instrument, channel.timeframe))
        async with asyncio.TaskGroup() as tasks:
            if self.watch:
                tasks.create_task(self._consume_socket(self.watch))
            while True:
                self._wakeup_event.clear()
                await self.run_step()
                if not self._queue or self._failures:
                    timeout_seconds = max(self._compute_wait_ns(), 10**6) / SECOND
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._wakeup_event.wait(), timeout_seconds)

    @abstractmethod
    def resume_from(self, last_ts: int | None) -> None: ...

    @abstractmethod
    def get_next_poll_time(self) -> int: ...

    @abstractmethod
    async def run_step(self) -> None:
        """Send the queued socket rows to the inbox, and poll if a poll is due."""

    @abstractmethod
    async def poll_until(self, until: int) -> None: ...

    async def _consume_socket(self, watch: Watch) -> None:
        failures = 0
        while True:
            connected_at = self.get_time()
            try:
                async for rows in watch():
                    self._enqueue_rows(rows)
            except UnsupportedError as error:
                self.watch, self.is_connected = None, False
                log.warning("%s: polling instead of using the socket: %s", self.channel.label, error)
                return
            except (VendorError, asyncio.CancelledError) as error:
                # ccxt cancels the waiters of a connection that it closes.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                self.is_connected = False
                failures = 1 if self.get_time() - connected_at > self.polling.max_retry_ns else failures + 1
                log.warning("%s: reconnecting after %s", self.channel.label, error)
                self._wakeup_event.set()
                await asyncio.sleep(self.polling.compute_backoff_ns(failures) / SECOND)

    def _enqueue_rows(self, rows: list[Row]) -> None:
        if self._queued_rows > MAX_QUEUED_ROWS:
            self._queue.clear()
            self._queued_rows, self.is_connected = 0, False
        if rows or not self.is_connected:
            self._queue.append(_SocketMessage(rows, not self.is_connected))
            self._queued_rows += len(rows)
            self._wakeup_event.set()
        self.is_connected = True

    def _pop_message(self) -> _SocketMessage:
        messages = self._queue.popleft()
        self._queued_rows -= len(messages.rows)
        return messages

    def _compute_wait_ns(self) -> int:
        """Return the time to the next poll, or 0 if it is so long that the clock must have stepped back."""
        wait = (self._retry_at if self._failures else self.get_next_poll_time()) - self.get_time()
        return 0 if wait > 2 * max(self.polling.recheck_ns, self.polling.max_retry_ns) else wait

    def _is_poll_due(self) -> bool:
        return self._compute_wait_ns() <= 0

    def _compute_start_ts(self, last_ts: int | None, length_ns: int = 0) -> int:
        """Return the first `ts` to follow. A new series starts now, as its history needs a backfill."""
        earliest = self.started_at - length_ns + 1 - (0 if last_ts is None else self.catch_up_ns)
        if last_ts is not None and last_ts + length_ns < earliest:
            log.warning("%s: data before %s is left to a backfill", self.channel.label, to_text(earliest))
        return max(earliest, last_ts or 0)

    async def _try_poll(self, until: int) -> VendorError | None:
        start_time = self.get_time()
        try:
            await self.poll_until(until)
        except VendorError as error:
            self._failures += 1
            self._retry_at = self.get_time() + self.polling.compute_backoff_ns(self._failures)
            log.warning("%s: %s", self.channel.label, error)
            return error
        self._failures, self.polled_at = 0, start_time
        return None

    async def _fetch_missed(self, span: Span, normal_lag_ns: int) -> AsyncIterator[list[Row]]:
        """Yield the rows of `span` that are within `catch_up_ns`, plus the `normal_lag_ns` of any poll."""
        if self.polled_at:
            normal_lag_ns += 2 * self.polling.recheck_ns
        span = span.intersect_span(Span(self.get_time() - self.catch_up_ns - normal_lag_ns, span.end))
        if span.start < (earliest_ts := self.channel.get_earliest_ts()):
            log.warning(
                "%s: the exchange no longer keeps %s", self.channel.label, Span(span.start, earliest_ts)
            )
        try:
            async for rows in self.pager.iter_pages(span):
                yield rows
                span = Span(rows[-1]["ts"] + 1, span.end)
        except SpanUnavailableError as error:
            log.warning("%s: cannot fetch all that was missed, as %s", self.channel.label, error)
            yield await self.pager.fetch_once(span)

    async def _put_rows(self, rows: list[Row]) -> None:
        if rows:
            await self.inbox.put(self.channel.kind, rows, SOURCE)


class RevisableFollower(Follower):
    """Follows bars or funding, which have one row per `ts` and may be corrected."""

    def resume_from(self, last_ts: int | None) -> None:
        self._sent: dict[int, Row] = {}
        self._bars = self.channel if isinstance(self.channel, BarChannel) else None
        self._length_ns = self._bars.period.ns if self._bars else 0
        self._first_ts = self._poll_from = self._compute_start_ts(last_ts, self._length_ns)
        if self._bars:
            _, closes = Calendar().compute_buckets(np.array([self.started_at]), self._bars.period)
            self._next_close = int(closes[0])

    def get_next_poll_time(self) -> int:
        recheck = self.polled_at + self.polling.recheck_ns
        if self._bars is None:
            return recheck
        due_at = self._next_close + self.polling.finalization_delay_ns
        if (overdue_ns := self.polled_at - due_at) < 0:
            return min(recheck, due_at)
        # The bar is late, or the market had no trades: back off, but poll after each close.
        after_close = self.polled_at + self._length_ns - overdue_ns % self._length_ns
        return min(recheck, after_close, self.polled_at + max(overdue_ns, self.polling.finalization_delay_ns))

    async def run_step(self) -> None:
        messages = [self._pop_message() for _ in range(len(self._queue))]
        rows = [row for message in messages for row in message.rows]
        # Missed rows are sent first, so that bars arrive in order.
        has_reconnected = any(message.follows_disconnect for message in messages)
        if self._is_poll_due() or (has_reconnected and not self._failures):
            previously_sent = dict(self._sent)
            await self._try_poll(min([self.get_time(), *(row["ts"] for row in rows if self._is_new(row))]))
            # A polled bar is more recent than the queued socket message for it.
            rows = [row for row in rows if self._sent.get(row["ts"]) is previously_sent.get(row["ts"])]
        await self._send_rows(rows)

    async def poll_until(self, until: int) -> None:
        finalized_until, bars = self.get_time() - self.polling.finalization_delay_ns, self._bars
        span = Span(self._poll_from, until)
        if span.is_empty:
            return
        if self.polled_at and span.end - span.start <= (MIN_PAGE_BARS * self._length_ns or DAY):
            await self._send_polled(await self.pager.fetch_once(span), finalized_until)
        else:
            async for rows in self._fetch_missed(span, self._length_ns + self.polling.finalization_delay_ns):
                await self._send_polled(rows, finalized_until)
        # An exchange may backfill an outage, but the polled range of a halted market must stay bounded.
        self._poll_from = max(self._poll_from, until - (bars.window_ns if bars else DAY) // 2)

    async def _send_polled(self, rows: list[Row], finalized_until: int) -> None:
        if rows := self.channel.filter_closed(rows, finalized_until):
            await self._send_rows(rows)
            self._poll_from = max(self._poll_from, rows[-1]["ts"] - (RECHECKED_BARS - 1) * self._length_ns)

    def _is_new(self, row: Row) -> bool:
        return bool(row["ts"] > max(self._sent, default=self._first_ts - 1))

    async def _send_rows(self, rows: list[Row]) -> None:
        latest = {row["ts"]: row for row in rows if row["ts"] >= self._first_ts}
        changed = {ts: row for ts, row in latest.items() if row != self._sent.get(ts)}
        if not changed:
            return
        self._sent = dict(sorted((self._sent | changed).items())[-_MAX_TRACKED_ROWS:])
        if self._bars:
            self._next_close = self._bars.compute_close(self._bars.compute_close(max(self._sent)))
        await self._put_rows(list(changed.values()))


class TradeFollower(Follower):
    """Follows trades. The recorder de-duplicates by id, so a trade without one must be sent only once."""

    def resume_from(self, last_ts: int | None) -> None:
        self._last_ts = self._compute_start_ts(last_ts)
        self._sent_at_last_ts: Counter[Any] | None = None if self._last_ts == last_ts else Counter()
        """The trades at `_last_ts` that were sent. None after a restart, when they are unknown."""
        self._fetched_until = self._last_ts
        self._received_at = 0
        self._has_polled_ids = True
        """If false, the recorder cannot match a polled trade to the socket's."""

    def get_next_poll_time(self) -> int:
        interval_ns = self.polling.recheck_ns if self.is_connected else self.polling.trade_poll_ns
        if self.watch and not self.is_connected:
            # Only a trade confirms that a socket works, so polls of an idle market back off.
            idle_ns = self.polled_at - max(self.started_at, self._last_ts)
            interval_ns = min(max(idle_ns, interval_ns), self.polling.recheck_ns)
        return max(self.polled_at, self._received_at) + interval_ns

    async def run_step(self) -> None:
        if not self._queue:
            if self._is_poll_due():
                await self._try_poll(self.get_time() - self.polling.finalization_delay_ns * self.is_connected)
            return
        rows, follows_disconnect = head = self._queue[0]
        if follows_disconnect:
            if self._failures and not self._is_poll_due():
                return
            # The REST API lists a trade slightly later than the socket does.
            await asyncio.sleep(self.polling.finalization_delay_ns / SECOND)
            until = rows[0]["ts"] + (rows[0]["trade_id"] is not None) if rows else self.get_time()
            # Later trades wait while the gap may still be filled, since a restart resumes from the last.
            if isinstance(await self._try_poll(until), TransientError):
                return
            self._failures = 0
        if self._queue and self._queue[0] is head:
            rows = self._pop_message().rows
            while self._queue and not self._queue[0].follows_disconnect:
                rows += self._pop_message().rows
            self._received_at = self.get_time()
            has_ids, polled_until = self._has_polled_ids, self._fetched_until
            await self._send_rows(
                [row for row in rows if (has_ids and row["trade_id"]) or row["ts"] > polled_until]
            )

    async def poll_until(self, until: int) -> None:
        span = Span(self._last_ts, until)
        rows = await self.pager.fetch_once(span) if self.polled_at and not span.is_empty else []
        if 0 < len(rows) < MIN_FULL_PAGE_ROWS and rows[0]["ts"] == self._last_ts:
            # A partial page that starts at the last trade is complete.
            await self._send_rows(self._filter_unsent(rows))
        else:
            async for rows in self._fetch_missed(span, 0):
                await self._send_rows(self._filter_unsent(rows))
        self._fetched_until = self._last_ts

    def _filter_unsent(self, rows: list[Row]) -> list[Row]:
        sent, unsent = Counter(self._sent_at_last_ts), []
        self._has_polled_ids &= all(row["trade_id"] for row in rows)
        for row in rows:
            if row["ts"] > self._last_ts:
                unsent.append(row)
            elif sent[key := row["trade_id"] or _get_trade_values(row)]:
                sent[key] -= 1
            elif row["trade_id"] or self._sent_at_last_ts is not None:
                unsent.append(row)
        return unsent

    async def _send_rows(self, rows: list[Row]) -> None:
        for row in rows:
            if row["ts"] > self._last_ts:
                self._last_ts, self._sent_at_last_ts = row["ts"], Counter()
            if row["ts"] == self._last_ts and self._sent_at_last_ts is not None:
                self._sent_at_last_ts.update((row["trade_id"], _get_trade_values(row)))
        await self._put_rows(rows)


def _get_trade_values(trade: Row) -> tuple[Any, ...]:
    return trade["price"], trade["size"], trade["side"]
