"""How orders are filled and charged."""

import math
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Literal, get_args

from replay.errors import InputError
from replay.times import DurationLike, parse_duration

type FillModel = Literal["next-trade", "vwap", "next-open"]

FILL_MODELS: tuple[str, ...] = get_args(FillModel.__value__)
DEFAULT_CASH = 1_000_000.0
DEFAULT_SPAN = "5m"


@dataclass
class BacktestConfig:
    """Validates these arguments of `backtest`, and parses the durations to nanoseconds."""

    fill: FillModel | None
    """None until it is inferred from the lake's contents."""
    cash: float
    fee_bps: float
    haircut: float
    borrow_rate: float
    latency: DurationLike
    span: DurationLike | None
    hold: DurationLike | None
    assume_late_bars: bool

    def __post_init__(self) -> None:
        fill, cash, fee_bps, haircut, span = self.fill, self.cash, self.fee_bps, self.haircut, self.span
        if fill is not None and fill not in FILL_MODELS:
            raise InputError(f"unknown fill {fill!r} (the fills are {', '.join(FILL_MODELS)})")
        if span is not None and fill != "vwap":
            raise InputError(f"span={span!r} belongs to the fill vwap")
        validate_account(cash, fee_bps, haircut)
        if not (is_number(self.borrow_rate) and self.borrow_rate >= 0):
            raise InputError(f"borrow_rate must be a yearly share of 0 or more, not {self.borrow_rate!r}")
        span = DEFAULT_SPAN if span is None else span
        self.span_ns = parse_positive_duration(span, "span") if fill == "vwap" else 0
        self.hold_ns = None if self.hold is None else parse_positive_duration(self.hold, "hold")
        self.latency_ns = parse_duration(self.latency, "latency")
        self.cash, self.fee_bps, self.haircut = float(cash), float(fee_bps), float(haircut)
        self.borrow_rate = float(self.borrow_rate)

    @property
    def kind(self) -> str:
        """The kind of the events that fill orders and price positions."""
        return "bar" if self.fill == "next-open" else "trade"


def validate_account(cash: float, fee_bps: float, haircut: float = 0.0) -> None:
    if not (is_number(cash) and cash > 0):
        raise InputError(f"cash must be a number above 0, not {cash!r}")
    if not (is_number(fee_bps) and abs(fee_bps) <= 10_000):
        raise InputError(f"fee_bps must be in basis points, from -10000 to 10000, not {fee_bps!r}")
    if not (is_number(haircut) and 0 <= haircut <= 1):
        raise InputError(f"haircut must be a share of the price, from 0 to 1, not {haircut!r}")


def is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool) and math.isfinite(value)


def parse_positive_duration(value: DurationLike, name: str) -> int:
    if not (ns := parse_duration(value, name)):
        raise InputError(f"{name} must be longer than 0")
    return ns
