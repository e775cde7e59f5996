"""Market data as one ordered log of what became known, and when. This is the read side."""

import signal
import sys

from replay.api import Lake
from replay.book.order_book import OrderBook
from replay.columnar.batch import Batch
from replay.columnar.digest import Digest
from replay.custom_kinds import CustomEvent
from replay.errors import InputError, InvalidBookError, LakeError, ReplayError, ReplayWarning
from replay.events import (
    Bar,
    BookUpdate,
    CorporateAction,
    Event,
    Flag,
    Fundamental,
    Funding,
    Instrument,
    MarkPrice,
    Membership,
    OpenInterest,
    OptionAdjustment,
    Quote,
    Status,
    Trade,
)
from replay.options import Contract, parse_occ
from replay.stream.close_barrier import Close
from replay.stream.cursor import Cursor
from replay.stream.markers import CaughtUp, Marker, Quiet, Timer
from replay.stream.pacing import Pace
from replay.stream.projection import Projection
from replay.stream.shards import OperatorError
from replay.stream.stream import LIVE, Instant, Stream
from replay.stream.timers import at, every, session_close, session_open
lazy from replay.backtest.broker import Fill, Order, OrderUpdate, Position, SimulatedBroker
lazy from replay.live.kafka import Topic, TopicError, publish
lazy from replay.runs.sweep import run_sweep

if sys.platform != "win32":
    # Importing Polars sets SA_RESTART on SIGINT, with which Ctrl-C would not end a wait on a lock or a queue.
    signal.siginterrupt(signal.SIGINT, True)

__all__ = [
    "LIVE",
    "Bar",
    "Batch",
    "BookUpdate",
    "CaughtUp",
    "Close",
    "Contract",
    "CorporateAction",
    "Cursor",
    "CustomEvent",
    "Digest",
    "Event",
    "Fill",
    "Flag",
    "Fundamental",
    "Funding",
    "InputError",
    "Instant",
    "Instrument",
    "InvalidBookError",
    "Lake",
    "LakeError",
    "MarkPrice",
    "Marker",
    "Membership",
    "OpenInterest",
    "OperatorError",
    "OptionAdjustment",
    "Order",
    "OrderBook",
    "OrderUpdate",
    "Pace",
    "Position",
    "Projection",
    "Quiet",
    "Quote",
    "ReplayError",
    "ReplayWarning",
    "SimulatedBroker",
    "Status",
    "Stream",
    "Timer",
    "Topic",
    "TopicError",
    "Trade",
    "at",
    "every",
    "parse_occ",
    "publish",
    "run_sweep",
    "session_close",
    "session_open",
]
