"""The result of a run of `backtest` or of the simulated broker."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from replay.backtest.ledger import ORIGINS, Statement
from replay.backtest.metrics import (
    build_round_trips,
    compute_daily_returns,
    compute_ratios,
    count_sessions_per_year,
)
from replay.backtest.output import TABLE_NAMES, discard_run, write_output
from replay.backtest.report import render_page
from replay.backtest.rules import Assumption
from replay.backtest.summary import format_summary
from replay.calendars import Calendar
from replay.columnar.text import sanitize_controls
from replay.kinds import UTC_NS
from replay.scan.read_snapshot import ReadSnapshot
from replay.times import to_text

_MIN_LABEL_WIDTH = 16
_TIME_COLUMNS = {"time", "order_time", "fill_time", "expires_at"}
_FILL_COLUMNS = ["order_time", "instrument", "quantity", "fill_time", "price", "fee", "origin"]
_ASSUMPTION_LABELS = pl.Series(
    "assumptions",
    [
        " ".join(str(flag.name).lower() for flag in Assumption(value)) or None
        for value in range(~Assumption(0) + 1)
    ],
)


@dataclass(frozen=True, repr=False)
class Result:
    fills: pl.DataFrame
    """order_time, instrument, quantity, fill_time, price, fee, origin, order_id and assumptions."""
    unfilled: pl.DataFrame
    """order_time, instrument, the quantity left, weight, origin, reason, status and order_id."""
    equity: pl.DataFrame
    """time, cash, positions, equity and drawdown."""
    summary: dict[str, Any]
    _build_orders: Callable[[], pl.LazyFrame]
    returns: pl.DataFrame
    """date, equity and return, for each session."""
    round_trips: pl.DataFrame
    """instrument, entry_time, exit_time, quantity, entry_price, exit_price, fees and profit."""
    positions: pl.DataFrame
    """time, instrument, quantity, price, value and is_stale, at most once a day and at the end."""
    instruments: pl.DataFrame
    """instrument, profit, fills, traded_value, fees, funding_cost, borrow_cost and dividends, best first."""
    notes: Sequence[str] = ()

    @cached_property
    def orders(self) -> pl.DataFrame:
        """order_id, order_time, instrument, quantity, filled_quantity, origin, status and reason."""
        return _cast_columns(self._build_orders()).collect()

    @property
    def version(self) -> int | None:
        """The lake version, if any, that reproduces this, unless the summary says `recorded_since`."""
        version: int | None = self.summary["version"]
        return version

    def __repr__(self) -> str:
        texts = format_summary(self.summary)
        width = max(_MIN_LABEL_WIDTH, *map(len, texts))
        lines = [f"{label:{width}} {text}" for label, text in texts.items()]
        return "\n".join(pl.select(sanitize_controls(pl.lit(pl.Series([*lines, *self.notes])))).to_series())

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write each table as CSV, and report.html, to the directory `folder`.

        They replace an earlier result or run on history. A paper run, or any other file with one of their
        names, raises `InputError`.
        """
        with discard_run(directory := Path(folder)):
            write_result_files(self, directory)


def write_result_files(result: Result, directory: Path, heading: str = "Backtest") -> None:
    """Write `result`, and leave the files of a run in `directory` as they are."""
    tables = {name: getattr(result, name) for name in TABLE_NAMES}
    write_output(directory, tables, render_page(heading, result.summary, tables, result.notes))


def build_result(
    statement: Statement,
    fills: pl.DataFrame,
    unfilled_orders: pl.LazyFrame,
    build_orders: Callable[[], pl.LazyFrame],
    terms: dict[str, Any],
) -> Result:
    """Compute the metrics of a run. `terms` are the options that the summary shows.

    `fills` is `statement.fills` with more columns, among them `assumptions`, which holds `Assumption` flags.
    `build_orders` is called when `Result.orders` is first read. `unfilled_orders` has the same columns, and
    at least the orders that have not filled.
    """
    fills = _cast_columns(fills)
    reference, cash, daily = statement.securities.reference, statement.starting_cash, statement.daily_equity
    instruments, round_trips = _build_instruments(statement.profits, fills), build_round_trips(fills)
    calendars = set(map(reference.get_calendar, instruments["instrument"])) or {Calendar()}
    times = daily["time"].to_physical().to_numpy()
    returns = compute_daily_returns(times, daily["equity"].to_numpy(), cash, calendars)
    unfilled = _build_unfilled(_cast_columns(unfilled_orders)).collect(engine="streaming")
    open_positions = statement.positions.filter(pl.col("time").to_physical() == statement.end)

    final_equity, sessions_per_year = daily["equity"][-1], count_sessions_per_year(calendars)
    mean_equity = float(np.append(returns["equity"].to_numpy(), cash).clip(0).mean())
    totals = instruments.drop("instrument").sum().row(0, named=True)
    flags = fills["assumptions"].fill_null(0)
    summary = {
        **_describe_source(reference.snapshot, statement.end),
        "from": to_text(statement.start),
        "to": to_text(statement.end),
        **terms,
        "fills": len(fills),
        "unfilled": len(unfilled),
        **{f"{str(flag.name).lower()}_fills": int((flags & flag.value).ne(0).sum()) for flag in Assumption},
        "stale_positions": int(open_positions["is_stale"].sum()),
        "starting_cash": cash,
        "final_equity": final_equity,
        "profit": final_equity - cash,
        "return": final_equity / cash - 1,
        "max_drawdown": statement.max_drawdown,
        "ruined_at": None if statement.ruined_at is None else to_text(statement.ruined_at),
        **compute_ratios(returns["return"].to_numpy(), sessions_per_year),
        "days_per_year": sessions_per_year,
        "turnover": totals["traded_value"] / mean_equity,
        "peak_leverage": statement.peak_leverage,
        "round_trips": len(round_trips),
        "win_rate": (round_trips["profit"] > 0).mean(),
        **{name: totals[name] for name in ("fees", "funding_cost", "borrow_cost", "dividends")},
        "funding": 0.0 - totals["funding_cost"],
    }
    order_ids = pl.when(pl.col("order") >= 0).then("order").alias("order_id")
    extras = pl.exclude(*_FILL_COLUMNS, "order", "assumptions", "security", "units", "cost", "notional")
    fills = fills.select(*_FILL_COLUMNS, order_ids, _ASSUMPTION_LABELS.gather(flags), extras)
    notes = tuple(
        f"{name} settled at zero: its underlying had no price." for name in statement.unpriced_expiries
    )
    tables = build_orders, returns, round_trips, statement.positions, instruments
    return Result(fills, unfilled, statement.equity, summary, *tables, notes)


def _cast_columns[Frame: (pl.DataFrame, pl.LazyFrame)](frame: Frame) -> Frame:
    dtypes: dict[str, Any] = dict.fromkeys(_TIME_COLUMNS, UTC_NS) | {"origin": ORIGINS}
    return frame.cast({name: dtypes[name] for name in frame.collect_schema() if name in dtypes})


def _build_unfilled(orders: pl.LazyFrame) -> pl.LazyFrame:
    remaining = pl.col("quantity") - pl.col("filled_quantity")
    weight = (
        pl.col("weight") if "weight" in orders.collect_schema() else pl.lit(None, pl.Float64).alias("weight")
    )
    columns = "order_time", "instrument", remaining, weight, "origin", "reason", "status", "order_id"
    is_withdrawn = pl.col("is_withdrawn") if "is_withdrawn" in orders.collect_schema() else pl.lit(False)
    unfilled = orders.filter(pl.col("status") != "filled", ~is_withdrawn)
    return unfilled.select(columns).sort("order_time", maintain_order=True)


def _build_instruments(profits: pl.DataFrame, fills: pl.DataFrame) -> pl.DataFrame:
    securities, traded = fills["security"].to_numpy(), profits["security"].to_numpy()
    size = traded.max(initial=0) + 1
    rows = profits.with_columns(
        fills=np.bincount(securities, minlength=size)[traded],
        traded_value=np.bincount(securities, fills["notional"].to_numpy(), size)[traded].astype(np.float64),
        funding_cost=0.0 - pl.col("funding"),
    )
    amounts = pl.col("profit", "fills", "traded_value", "fees", "funding_cost", "borrow_cost", "dividends")
    return rows.select("instrument", amounts).sort("profit", "instrument", descending=[True, False])


def _describe_source(snapshot: ReadSnapshot | None, end: int) -> dict[str, Any]:
    if snapshot is None:
        return {"lake": None, "version": None, "recorded_since": False, "simulated": False}
    base, latest = snapshot.base, snapshot.latest.state
    in_journal = any(rows.get_numpy("available_at")[0] <= end for rows in snapshot.unflushed.values())
    return {
        "lake": base.storage.name,
        "version": base.version,
        "recorded_since": in_journal or base.state.flush_watermark_ns < min(latest.flush_watermark_ns, end),
        "simulated": latest.settings.simulated,
    }
