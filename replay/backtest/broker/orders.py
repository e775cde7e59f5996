"""An order, the validation of its terms, and the messages about it."""

from functools import partial
from typing import Literal, Self, get_args

from msgspec import Struct

from replay.backtest.config import is_number
from replay.backtest.rules import MAX_AMOUNT
from replay.errors import InputError
from replay.events import Time
from replay.reference.validity import NEVER
from replay.stream.markers import Marker
from replay.times import to_text

type TimeInForce = Literal["gtc", "day", "ioc"]
type Status = Literal["open", "filled", "cancelled", "expired", "rejected"]
type Origin = Literal["order", "stop_loss", "take_profit"]

TIMES_IN_FORCE: tuple[str, ...] = get_args(TimeInForce.__value__)
PRICE_TERMS = ("limit_price", "stop_price", "stop_loss", "take_profit")


class Order(Struct, gc=False, eq=False):
    """An order, which the broker keeps current. A negative `quantity` sells. Treat it as read-only."""

    id: int
    """Counts from 1, in the order of submission."""
    submitted_at: int
    instrument: str
    quantity: float
    security: int = -1
    limit_price: float | None = None
    stop_price: float | None = None
    stop_loss: float | None = None
    take_profit: float | None = None
    time_in_force: TimeInForce = "gtc"
    expires_at: int | None = None
    weight: float | None = None
    origin: Origin = "order"
    parent_id: int | None = None
    """The entry that an exit is attached to."""
    status: Status = "open"
    reason: str | None = None
    filled_quantity: float = 0.0
    is_triggered: bool = False
    """Whether the market has reached `stop_price`."""

    # The state of matching.
    arrives_at: int = 0
    ends_at: int = NEVER
    """From this time on, an expiry or a cancellation keeps it from filling."""
    cancel_requested_at: int = NEVER
    is_withdrawn: bool = False
    """Whether the strategy cancelled it, or it is an exit that is no longer needed."""
    has_arrived: bool = False
    """Whether it has been matched against the price in force at `arrives_at`."""
    is_resting: bool = False
    split_factor: float = 1.0
    """The shares in its quantities and prices, for each share at `submitted_at`."""
    multiplier_ratio: float = 1.0
    """The multiplier of an adjusted option that its prices assume, divided by that at `submitted_at`."""
    sibling: Order | None = None
    """The other exit of the same entry."""
    exits: list[Order] | None = None
    """The exits of a partly filled entry."""

    def __repr__(self) -> str:
        terms = "".join(
            f", {name}={value}" for name in PRICE_TERMS if (value := getattr(self, name)) is not None
        )
        state = f"status={self.status!r}, filled_quantity={self.filled_quantity}"
        return (
            f"Order(id={self.id}, instrument={self.instrument!r}, quantity={self.quantity}{terms}, {state})"
        )

    @property
    def side(self) -> int:
        """1 for a buy and -1 for a sell."""
        return 1 if self.quantity > 0 else -1

    @property
    def remaining_quantity(self) -> float:
        """The part of `quantity` that has not filled."""
        return self.quantity - self.filled_quantity

    @property
    def is_market(self) -> bool:
        return self.limit_price is None and self.stop_price is None

    def build_exits(self, quantity: float, time: int) -> list[Order]:
        """Return the stop-loss and the take-profit for a fill of `quantity` at `time`."""
        build = partial(Order, 0, time, self.instrument, -quantity, self.security, parent_id=self.id)
        exits = []
        if self.stop_loss is not None:
            exits.append(build(stop_price=self.stop_loss, origin="stop_loss"))
        if self.take_profit is not None:
            exits.append(build(limit_price=self.take_profit, origin="take_profit"))
        if len(exits) == 2:
            exits[1].sibling, exits[0].sibling = exits
        return exits

    def apply_split_factor(self, split_factor: float) -> None:
        """Restate the quantities and prices for `split_factor` shares to each at `submitted_at`."""
        if split_factor == self.split_factor:
            return
        ratio, self.split_factor = split_factor / self.split_factor, split_factor
        self.quantity = _round_digits(self.quantity * ratio)
        self.filled_quantity = _round_digits(self.filled_quantity * ratio)
        self._divide_prices(ratio)

    def apply_multiplier_ratio(self, multiplier_ratio: float) -> None:
        """Restate the prices for `multiplier_ratio` times the multiplier at `submitted_at`."""
        if multiplier_ratio != self.multiplier_ratio:
            self._divide_prices(multiplier_ratio / self.multiplier_ratio)
            self.multiplier_ratio = multiplier_ratio

    def _divide_prices(self, ratio: float) -> None:
        for name in PRICE_TERMS:
            if (price := getattr(self, name)) is not None:
                setattr(self, name, _round_digits(price / ratio))


def _round_digits(value: float) -> float:
    """Remove the rounding error of a split factor, as in 29 / 7 * 7."""
    return float(f"{value:.15g}")


def parse_number(value: object, name: str) -> float:
    # The exact types first, since `is_number` checks an abstract class, which is slow.
    if not ((type(value) is int or type(value) is float or is_number(value)) and abs(value) <= MAX_AMOUNT):  # type: ignore[arg-type]
        raise InputError(f"{name} must be a finite number within ±1e18, not {value!r}")
    return float(value)  # type: ignore[arg-type]


def validate_terms(order: Order) -> None:
    """Raise `InputError` if the prices, time in force or expiry of `order` are invalid or contradictory."""
    if order.time_in_force not in TIMES_IN_FORCE:
        raise InputError(f"time_in_force must be gtc, day or ioc, not {order.time_in_force!r}")
    if order.time_in_force == "ioc" and order.stop_price is not None:
        raise InputError(f"time_in_force='ioc' cannot wait for stop_price={order.stop_price}")
    if order.expires_at is not None and order.time_in_force != "gtc":
        raise InputError(f"expires_at contradicts time_in_force={order.time_in_force!r}; give only one")
    if order.expires_at is not None and order.expires_at <= order.submitted_at:
        clock = to_text(order.submitted_at)
        raise InputError(f"expires_at={to_text(order.expires_at)} is not after the stream's clock, {clock}")
    if order.stop_loss is None and order.take_profit is None:
        return
    for lower, upper in (
        ("stop_loss", "take_profit"),
        ("stop_loss", "limit_price"),
        ("stop_loss", "stop_price"),
        ("stop_price", "take_profit"),
        ("limit_price", "take_profit"),
    ):
        low, high = getattr(order, lower), getattr(order, upper)
        if low is not None and high is not None and order.side * (high - low) <= 0:
            relation, action = ("below", "buy") if order.side > 0 else ("above", "sell")
            raise InputError(f"{lower}={low} must be {relation} {upper}={high} in a {action} order")


class Fill(Marker, frozen=True, gc=False, tag_field="kind", tag="fill"):
    """An execution of an order or of a part of it. A negative `quantity` is a sale."""

    kind = "fill"

    instrument: str
    quantity: float
    price: float
    fee: float
    ts: Time
    """When it took place: on bars, the bar's start."""
    order_id: int | None
    """None if a delisting, an option's expiry or a liquidation closed the position."""
    origin: str
    is_maker: bool = False


class OrderUpdate(Marker, frozen=True, gc=False, tag_field="kind", tag="order_update"):
    """An order was cancelled, expired or rejected, with `quantity` unfilled."""

    kind = "order_update"

    instrument: str
    quantity: float | None
    """None for a weight that could not be sized."""
    order_id: int
    status: Status
    reason: str


class OrderRequest(Marker, frozen=True, gc=False, tag_field="kind", tag="order_request"):
    """The terms of a new order. Only listeners receive it."""

    kind = "order_request"

    order_id: int
    instrument: str
    quantity: float | None
    limit_price: float | None
    stop_price: float | None
    stop_loss: float | None
    take_profit: float | None
    time_in_force: TimeInForce
    expires_at: Time | None
    weight: float | None
    origin: Origin

    @classmethod
    def from_order(cls, order: Order, now: int) -> Self:
        prices = order.limit_price, order.stop_price, order.stop_loss, order.take_profit
        terms = order.time_in_force, order.expires_at, order.weight, order.origin
        return cls(now, order.id, order.instrument, order.quantity or None, *prices, *terms)


class CancelRequest(Marker, frozen=True, gc=False, tag_field="kind", tag="cancel_request"):
    """The strategy asked to cancel an order. Only listeners receive it."""

    kind = "cancel_request"

    order_id: int


type Activity = OrderRequest | CancelRequest | Fill | OrderUpdate
