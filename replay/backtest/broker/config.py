"""The broker's options."""

from dataclasses import dataclass
from typing import Any

from replay.backtest.broker.matcher_types import MATCHERS
from replay.backtest.broker.orders import parse_number
from replay.backtest.config import parse_positive_duration, validate_account
from replay.errors import InputError
from replay.times import SECOND, DurationLike, TimeLike, parse_duration, to_ns

_RANGES = {"maker_fee_bps": (-10_000, 10_000), "slippage_bps": (0, 10_000)}


@dataclass
class BrokerConfig:
    """Validates these arguments of `SimulatedBroker`, and parses the times to nanoseconds."""

    cash: float
    fee_bps: float
    maker_fee_bps: float | None
    fee_per_order: float
    slippage_bps: float
    latency: DurationLike
    max_volume_fraction: float | None
    max_leverage: float | None
    borrow_rate: float
    haircut: float
    fill_kind: str | None
    trading_start: TimeLike | None
    every: DurationLike

    def __post_init__(self) -> None:
        validate_account(self.cash, self.fee_bps, self.haircut)
        self.cash, self.fee_bps, self.haircut = float(self.cash), float(self.fee_bps), float(self.haircut)
        self.maker_fee_bps = self.fee_bps if self.maker_fee_bps is None else self.maker_fee_bps
        for name, (low, high) in _RANGES.items():
            if not low <= self._parse_field(name) <= high:
                raise InputError(f"{name} must be from {low} to {high}, not {getattr(self, name)}")
        for name in ("fee_per_order", "borrow_rate"):
            if self._parse_field(name) < 0:
                raise InputError(f"{name} must be at least 0, not {getattr(self, name)}")
        for name in ("max_volume_fraction", "max_leverage"):
            if getattr(self, name) is not None and self._parse_field(name) <= 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        if (self.max_volume_fraction or 0) > 1:
            raise InputError(
                f"max_volume_fraction must be at most 1, or None, not {self.max_volume_fraction}"
            )
        if self.fill_kind not in (None, *MATCHERS):
            raise InputError(f"fill_kind must be one of {', '.join(MATCHERS)}, not {self.fill_kind!r}")
        self.taker_fee_rate, self.maker_fee_rate = self.fee_bps / 10_000, (self.maker_fee_bps or 0.0) / 10_000
        """The fees as fractions of a fill's value."""
        self.latency_ns = parse_duration(self.latency, "latency")
        self.every_ns = parse_positive_duration(self.every, "every")
        self.trading_start_ns = (
            None if self.trading_start is None else to_ns(self.trading_start, "trading_start")
        )

    def _parse_field(self, name: str) -> float:
        setattr(self, name, value := parse_number(getattr(self, name), name))
        return value

    def get_terms(self) -> dict[str, Any]:
        """Return the options that a result's summary lists."""
        names = "fee_bps maker_fee_bps fee_per_order slippage_bps max_volume_fraction max_leverage"
        names += " borrow_rate haircut"
        return {"latency_seconds": self.latency_ns / SECOND} | {
            name: getattr(self, name) for name in names.split()
        }
