"""Orders from an event-driven strategy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from replay.api import Lake
from replay.backtest.engine import COLUMNS_KNOWN_AT_CLOSE, backtest, infer_fill
from replay.backtest.result import Result
from replay.backtest.rules import can_assume_late_bars
from replay.errors import InputError, emit_warning
from replay.kinds import KINDS, UTC_NS
from replay.scan.conditions import WhereCondition, get_conditions
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.stream.clock import Iteration
from replay.stream.stream import Stream
from replay.times import ParsedTime, to_ns


class Orders:
    """Stamps each order with a stream's clock, so that no order predates the data that it is based on.

    It holds the orders of one loop: the first order inside another loop replaces them. An order outside any
    loop is added to them.
    """

    def __init__(self, stream: Stream) -> None:
        if not isinstance(stream, Stream):
            raise InputError("orders take their time from a stream of events, as `Lake.stream` returns")
        self._stream = stream
        self._iteration: Iteration | None = None
        """The iteration that the orders belong to."""
        self._last_iteration: Iteration | None = None
        """The stream's iteration at the last order."""
        self._quantities: list[tuple[int, str, float]] = []
        self._weights: dict[int, dict[str, float]] = {}

    def __repr__(self) -> str:
        return f"<Orders: {len(self._quantities):,} quantities, {len(self._weights):,} rebalances>"

    def _get_order_time(self) -> int:
        iteration = self._stream.get_iteration()
        if iteration.now <= self._stream.start:
            raise InputError("the stream has delivered nothing yet: give `Orders` the one that you iterate")
        if self._iteration is None or (iteration.is_open and iteration is not self._iteration):
            if self._iteration:
                emit_warning("a new iteration replaces the orders of the previous one")
            self._iteration, self._quantities, self._weights = iteration, [], {}
        self._last_iteration = iteration
        # After a later and shorter loop, the order may still depend on all that the first one delivered.
        return max(iteration.now, self._iteration.now)

    def place(self, instrument: str, quantity: float) -> None:
        """Buy `quantity` of `instrument`, or sell if it is negative."""
        now = self._get_order_time()
        if self._weights:
            raise InputError("a backtest takes quantities or weights, not both")
        self._quantities.append((now, instrument, float(quantity)))

    def rebalance(self, weights: Mapping[str, float]) -> None:
        """Replace the whole portfolio with `weights`, as fractions of equity."""
        now = self._get_order_time()
        if self._quantities:
            raise InputError("a backtest takes quantities or weights, not both")
        # A rebalance needs a row, also when it only closes positions.
        given = weights or dict.fromkeys(next(reversed(self._weights.values()), ()), 0.0)
        self._weights[now] = {name: float(weight) for name, weight in given.items()}

    def frame(self) -> pl.DataFrame:
        """Return the orders so far, with the columns of an orders file."""
        if self._last_iteration not in (None, self._stream.get_iteration()):
            emit_warning("these orders are from an earlier loop, and the stream's last loop placed none")
        weights = [(time, *row) for time, weights in self._weights.items() for row in weights.items()]
        amount = "weight" if self._weights else "quantity"
        schema = {"time": pl.Int64, "instrument": pl.String, amount: pl.Float64}
        return pl.DataFrame(self._quantities or weights, schema, orient="row").cast({"time": UTC_NS})

    def backtest(self, **options: Any) -> Result:
        """Run `backtest` on these orders, with the stream's window, lake version and filters of prices."""
        iteration = self._iteration or self._stream.get_iteration()
        stream = iteration.stream
        end = max(iteration.now, self._stream.get_iteration().now) if stream.is_endless else stream.end
        # The clock's times are exact, even if all are midnights.
        options = {"start": ParsedTime(stream.start), "end": ParsedTime(end), "dates_at": "start", **options}
        options.setdefault("assume_late_bars", can_assume_late_bars(iteration.close_step_ns))
        lake = Lake.from_reader(stream.source.get_lake(to_ns(options["end"], "end", options.get("tz"))))
        orders = self.frame()
        filters = _inherit_filters(stream.selection, lake.get_snapshot(), orders, options)
        return backtest(lake, orders, **filters | options)


def _inherit_filters(
    selection: Selection, snapshot: ReadSnapshot, orders: pl.DataFrame, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options of `backtest` that fill orders on the same kind of prices that `selection` delivers.

    Its choice of instruments is left out, since a strategy may trade others, and so is a condition on what a
    bar shows only at its close.
    """
    conditions = get_conditions(selection)
    wheres = [condition for condition in conditions if isinstance(condition, WhereCondition)]
    # A condition on `kind`, or on a column that a kind lacks, excludes all of that kind's files.
    partitions = {file.partition for file in snapshot.select_files(replace(selection, instruments=None))}
    partitions.update(filter(selection.matches_partition, snapshot.unflushed))
    kinds = {partition.kind.name for partition in partitions} & {"bar", "trade"}
    fill = options.get("fill")
    if fill is None and (options.get("timeframes") or ("bar" in kinds and selection.timeframes)):
        fill = "next-open"
    elif fill is None and len(kinds) == 1:
        fill = "next-open" if "bar" in kinds else "next-trade"
    elif fill is None:
        start = to_ns(options["start"], "start", options.get("tz"))
        fill = infer_fill(snapshot, orders.cast({"time": pl.Int64}), start)
    filters = {"fill": fill, "regular_hours": len(wheres) < len(conditions)}
    if (kind := "bar" if fill == "next-open" else "trade") not in kinds:
        return filters
    excluded = {"instrument", *(COLUMNS_KNOWN_AT_CLOSE if kind == "bar" else ())}
    columns = {"kind", *KINDS[kind].fields} - excluded
    wheres = [where for where in wheres if where.tests_kind(kind) and where.columns <= columns]
    if wheres:
        combined = pl.all_horizontal(where.predicate for where in wheres)
        filters["where"] = wheres[0].expression if len(wheres) == 1 else combined
    filters["timeframes"] = selection.timeframes if kind == "bar" else None
    return filters | {name: selection.filters[name] for name in ("sources", "revisions", "as_recorded")}
