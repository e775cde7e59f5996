"""The event classes. One class declares a kind: its columns, its traits and its rank in the tie order."""

from dataclasses import replace
from functools import cache, partial
from typing import Annotated, ClassVar, get_type_hints

from msgspec import Struct, structs

from replay import traits
from replay.times import to_text
from replay.traits import KindSpec

Time = Annotated[int, "time"]
"""Nanoseconds since 1970-01-01T00:00Z."""

Id = Annotated[str, "id"]
"""Text that seldom repeats, so it is not dictionary-encoded."""


_USUAL_VALUES = {"revision": 0, "retracted": False}
_MAX_SHOWN_LEVELS = 3
_get_hints = cache(partial(get_type_hints, include_extras=True))


def format_struct(item: Struct) -> str:
    """Return a short form of an event or a marker: times as text, and no null or usual values."""
    hints, cells = _get_hints(type(item)), []
    for name, value in structs.asdict(item).items():
        if value is None or (name, value) in _USUAL_VALUES.items():
            continue
        if isinstance(value, int) and hints[name] in (Time, Time | None):
            cells.append(f"{name}={to_text(value)}")
        elif isinstance(value, list) and len(value) > _MAX_SHOWN_LEVELS:
            cells.append(f"{name}={str(value[:_MAX_SHOWN_LEVELS])[:-1]}, ... {len(value):,} in all]")
        else:
            cells.append(f"{name}={value!r}")
    return f"{type(item).__name__}({', '.join(cells)})"


class Event(Struct, frozen=True, gc=False, tag_field="kind"):
    """One revision of one fact, with the time at which it became available."""

    kind: ClassVar[str]
    spec: ClassVar[KindSpec]

    available_at: Time
    instrument: str
    ts: Time
    source: str
    revision: int
    retracted: bool

    __repr__ = format_struct


class Instrument(Event, frozen=True, tag="instrument"):
    """A listing, change, rename or delisting that takes effect at `ts`."""

    kind = "instrument"
    spec = KindSpec(
        availability=traits.AT_ANNOUNCEMENT,
        primary_key=("ts",),
        series_key=(),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={"state": ("listed", "changed", "renamed", "delisted")},
        ts_type="time",
        is_market_data=False,
        is_prunable=False,
    )

    state: str
    permanent_id: str | None = None
    previous_id: str | None = None
    type: str | None = None
    tick_size: float | None = None
    lot_size: float | None = None
    multiplier: float | None = None
    currency: str | None = None
    is_inverse: bool | None = None
    """Whether the contract settles in its base asset. Its `multiplier` is then in the quote currency."""


class Status(Event, frozen=True, tag="status"):
    """Trading opens, halts or has an outage at `ts`."""

    kind = "status"
    spec = KindSpec(
        availability=traits.AT_ANNOUNCEMENT,
        primary_key=("ts",),
        series_key=(),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={"state": ("open", "halted", "outage")},
        ts_type="time",
        is_market_data=False,
        is_prunable=True,
    )

    state: str


class CorporateAction(Event, frozen=True, tag="corporate_action"):
    """A split (`ratio` new shares per old) or a dividend (`amount` a share). `ts` is the ex-date."""

    kind = "corporate_action"
    spec = KindSpec(
        availability=traits.BY_EX_DATE,
        primary_key=("action_id",),
        series_key=(),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={"action": ("split", "dividend"), "subtype": ("regular", "special")},
        ts_type="session_date",
        is_market_data=False,
        is_prunable=False,
    )

    action_id: str
    action: str
    subtype: str
    ratio: float | None = None
    amount: float | None = None
    pay_date: Time | None = None


class OptionAdjustment(Event, frozen=True, tag="option_adjustment"):
    """A change to the options on `instrument`, effective at `ts`."""

    kind = "option_adjustment"
    spec = KindSpec(
        availability=traits.AT_ANNOUNCEMENT,
        primary_key=("memo",),
        series_key=(),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={},
        ts_type="session_date",
        is_market_data=False,
        is_prunable=False,
    )

    memo: str
    new_root: str | None = None
    strike_divisor: float | None = None
    contract_multiplier: float | None = None
    multiplier: float | None = None
    deliverables: str | None = None
    memo_hash: str | None = None


class Fundamental(Event, frozen=True, tag="fundamental"):
    """A reported figure for the period that ends at `ts`. `filer` is the company's id, such as its CIK."""

    kind = "fundamental"
    spec = KindSpec(
        availability=traits.AT_FILING,
        primary_key=("ts", "metric", "unit", "period_start"),
        series_key=("metric", "unit"),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={},
        ts_type="time",
        is_market_data=False,
        is_prunable=True,
    )

    metric: str
    unit: str
    value: float
    period_start: Time | None = None
    form: str | None = None
    filer: str | None = None


class Trade(Event, frozen=True, tag="trade"):
    """One print. `side` is the aggressor's."""

    kind = "trade"
    spec = KindSpec(
        availability=traits.ON_RECEIPT,
        primary_key=("ts", "trade_id"),
        series_key=(),
        sequence_field="trade_id",
        price_fields=("price",),
        size_fields=("size",),
        choices={"side": ("buy", "sell")},
        ts_type="tick",
        is_market_data=True,
        is_prunable=True,
    )

    trade_id: Id
    price: float
    size: float
    side: str | None = None
    exchange: str | None = None
    conditions: str | None = None


def _build_tick_spec(price_fields: tuple[str, ...], size_fields: tuple[str, ...]) -> KindSpec:
    """Return the traits of a feed without ids, whose `ordinal` numbers the rows of one `ts` from 0."""
    return replace(
        Trade.spec,
        primary_key=("ts", "ordinal"),
        sequence_field="ordinal",
        price_fields=price_fields,
        size_fields=size_fields,
        choices={},
    )


class Quote(Event, frozen=True, tag="quote"):
    """The best bid and ask. A side that is null has no orders."""

    kind = "quote"
    spec = _build_tick_spec(("bid", "ask"), ("bid_size", "ask_size"))

    ordinal: int
    bid: float | None = None
    ask: float | None = None
    bid_size: float | None = None
    ask_size: float | None = None
    exchange: str | None = None


class BookUpdate(Event, frozen=True, tag="book"):
    """One order book message. A size is the level's new size, and 0 deletes the level.

    A snapshot replaces the book. One without levels marks a gap: the book is invalid until the next.
    `previous_sequence` is the `sequence` of the message that must precede this one.
    """

    kind = "book"
    spec = _build_tick_spec(("bid_prices", "ask_prices"), ("bid_sizes", "ask_sizes"))

    ordinal: int
    is_snapshot: bool
    bid_prices: list[float]
    bid_sizes: list[float]
    ask_prices: list[float]
    ask_sizes: list[float]
    sequence: int | None = None
    previous_sequence: int | None = None


class MarkPrice(Event, frozen=True, tag="mark_price"):
    """The price at which a venue values a derivative, and that of its index."""

    kind = "mark_price"
    spec = _build_tick_spec(("price", "index_price"), ())

    ordinal: int
    price: float
    index_price: float | None = None


class OpenInterest(Event, frozen=True, tag="open_interest"):
    """The `quantity` of open contracts, and their `value` in the quote currency."""

    kind = "open_interest"
    spec = _build_tick_spec((), ("quantity",))

    ordinal: int
    quantity: float
    value: float | None = None


class Bar(Event, frozen=True, tag="bar"):
    """A candle that opens at `ts`. `parts` counts the inputs of a constructed bar."""

    kind = "bar"
    spec = KindSpec(
        availability=traits.AT_BAR_CLOSE,
        primary_key=("timeframe", "ts"),
        series_key=("timeframe",),
        sequence_field=None,
        price_fields=("open", "high", "low", "close"),
        size_fields=("volume",),
        choices={},
        ts_type="bar_open",
        is_market_data=True,
        is_prunable=True,
    )

    timeframe: str
    open: float
    high: float
    low: float
    close: float
    volume: float | None = None
    quote_volume: float | None = None
    trades: int | None = None
    parts: int | None = None


class Funding(Event, frozen=True, tag="funding"):
    """The rate settled at `ts`, for an `interval` such as "8h"."""

    kind = "funding"
    spec = KindSpec(
        availability=traits.AFTER_SETTLEMENT,
        primary_key=("ts",),
        series_key=(),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={},
        ts_type="time",
        is_market_data=True,
        is_prunable=True,
    )

    rate: float
    interval: str | None = None


class Flag(Event, frozen=True, tag="flag"):
    """A quality check failed for the bar that opens at `ts`."""

    kind = "flag"
    spec = KindSpec(
        availability=traits.AT_BAR_CLOSE,
        primary_key=("timeframe", "ts", "check"),
        series_key=("timeframe",),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={},
        ts_type="bar_open",
        is_market_data=False,
        is_prunable=True,
    )

    timeframe: str
    check: str


class Membership(Event, frozen=True, tag="universe"):
    """The instrument enters or leaves a universe at `ts`."""

    kind = "universe"
    spec = KindSpec(
        availability=traits.AT_ANNOUNCEMENT,
        primary_key=("ts", "universe"),
        series_key=("universe",),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={},
        ts_type="time",
        is_market_data=False,
        is_prunable=False,
    )

    universe: str
    member: bool
    rank: int | None = None
    reason: str | None = None


TIE_ORDER: tuple[type[Event], ...] = tuple(Event.__subclasses__())
"""Kinds that become available at one instant are delivered in the order of their classes above."""

MARKET_WIDE = ""
"""The `instrument` of a user-defined event that has none. It passes every instrument filter."""

CONSTRUCTED = "constructed"
"""The `source` of bars that the lake builds from finer data."""
CHECK_SOURCE = "check"
"""The `source` of flags."""
RANKED = "ranked"
"""The `source` of ranked memberships."""
