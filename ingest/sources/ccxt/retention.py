"""Decides whether a range without rows is empty, or older than what the exchange keeps."""

from contextlib import aclosing, suppress
from enum import Enum, auto

from ingest.backfill import Span
from ingest.sources.ccxt.channels import BarChannel, Channel, RequestRunner, Row, list_intervals
from ingest.sources.ccxt.paging import Pager, SpanUnavailableError
from replay.timeframes import parse_timeframe
from replay.times import Clock

_REFERENCE_TIMEFRAMES = {"trade": ("1h", "1d"), "funding": ("1d",), "bar": ("1d", "1w")}
"""The candles that show when a market traded. Exchanges keep long candles the longest."""
_LOOKBACK_CANDLES = 3
_LOOKAHEAD_WINDOWS = 5


class Retention(Enum):
    KEPT = auto()
    """The server holds earlier rows, or the market was not trading."""
    EXPIRED = auto()
    UNKNOWN = auto()


async def check_retention(
    channel: Channel, empty: Span, run_request: RequestRunner, clock: Clock
) -> Retention:
    """Classify `empty`, a span at the start of a request for which `channel` returned no rows."""

    async def find_first_row(searched: Channel, span: Span) -> Row | None:
        with suppress(SpanUnavailableError):
            async with aclosing(Pager(searched, run_request, clock).iter_pages(span)) as pages:
                async for rows in pages:
                    # Some exchanges fill the time without trades with candles of no volume.
                    if rows := [row for row in rows if searched is channel or row["volume"] != 0]:
                        return rows[0]
        return None

    if empty.start < channel.get_earliest_ts():
        return Retention.EXPIRED
    previous_window = Span(max(empty.start - channel.window_ns + channel.step_ns, 0), empty.start)
    if await Pager(channel, run_request, clock).fetch_once(previous_window):
        return Retention.KEPT
    supported = list_intervals(channel.exchange)
    periods = map(parse_timeframe, _REFERENCE_TIMEFRAMES[channel.kind])
    period = next((period for period in periods if period in supported and period.ns > channel.step_ns), None)
    if period is None:
        return Retention.KEPT
    reference = BarChannel(channel.exchange, channel.market, period)
    start = max(empty.start - _LOOKBACK_CANDLES * period.ns, 0)
    end = min(empty.end + _LOOKAHEAD_WINDOWS * reference.window_ns, clock())
    if (candle := await find_first_row(reference, Span(start, end))) is None:
        return Retention.UNKNOWN
    # The first funding may settle on the day after a listing.
    first_row_by = candle["ts"] + period.ns * (2 if channel.kind == "funding" else 1)
    if first_row_by > empty.end or await find_first_row(channel, Span(candle["ts"], empty.start)):
        return Retention.KEPT
    return Retention.EXPIRED
