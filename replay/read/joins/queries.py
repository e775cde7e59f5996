"""The join methods of a lake."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import msgspec
import polars as pl

from replay.errors import InputError, format_hint
from replay.events import Event
from replay.kinds import BAR, UTC_NS, Kind
from replay.read.adjust import Adjust
from replay.read.frames import FLAGS
from replay.read.fundamentals import Period, parse_figure_filters
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import OneOrMore, Selection, as_tuple
from replay.timeframes import Step, parse_step, parse_timeframe
from replay.times import DurationLike, TimeLike, to_ns
lazy from replay.read.joins.as_of import AsOfJoin
lazy from replay.read.joins.forward_returns import RESULT_COLUMNS, ForwardReturns, infer_timeframe
lazy from replay.read.joins.inputs import JoinInput

type Columns = str | Iterable[str] | Mapping[str, str] | None


class JoinQueries(ABC):
    """Each method takes a Polars, pandas or Arrow frame with `time` and `instrument`.

    It returns a Polars frame with the same rows in the same order, and more columns. `tz` is the zone of
    dates, and of times without an offset.
    """

    @abstractmethod
    def get_snapshot(self) -> ReadSnapshot: ...

    def join_as_of(
        self,
        rows: Any,
        kind: str,
        *,
        columns: Columns = None,
        timeframe: str | None = None,
        metric: str | None = None,
        period: Period | None = None,
        series: Mapping[str, Any] | None = None,
        sources: OneOrMore = None,
        offset: int = 0,
        adjust: Adjust | None = None,
        max_age: DurationLike | None = None,
        tz: str | None = None,
    ) -> pl.DataFrame:
        """Add to each row the fact that `latest` returns for its `instrument` as of its `time`, or nulls.

        `columns` lists fields, or maps them to new names; the default is the kind's own value fields.
        `timeframe`, `metric` and `period` select a series, and `series` does by any other field, such as
        `unit` or a key field of a user-defined kind. `offset=N` takes the Nth fact before the latest.
        `adjust` applies the actions known at `time`. `max_age` omits a fact whose `ts` is more than that
        before `time`.
        """
        snapshot = self.get_snapshot()
        fact_kind = snapshot.get_kind(kind)
        outputs = _parse_columns(fact_kind, columns)
        if timeframe is not None and not fact_kind.has_timeframe:
            raise InputError(f"timeframe selects bars and flags, not {kind} facts")
        selection = Selection.from_filters(kind, None, timeframe, sources)
        selection = replace(selection, condition=parse_figure_filters(fact_kind, metric, period))
        snapshot.validate_selection(selection)
        age = None if max_age is None else _parse_max_age(max_age)
        fields = list(dict.fromkeys(outputs.values()))
        values = _parse_series(fact_kind, series or {})
        join = AsOfJoin(snapshot, fact_kind, selection, fields, values, period, offset, adjust, age)
        advice = "name the new one with columns={field: name} (--column field=name)"
        parsed = JoinInput.from_frame(rows, tz, outputs, advice)
        if not join.has_market_wide_facts:
            parsed.check_symbols(snapshot)
        matches = join.run(parsed.keys, parsed.symbols)
        times = [name for name in fields if name != FLAGS and fact_kind.fields[name].is_time]
        matches = matches.with_columns(pl.col(times).cast(UTC_NS))
        return parsed.attach_columns(matches, (pl.col(field).alias(name) for name, field in outputs.items()))

    def join_forward_returns(
        self,
        rows: Any,
        *,
        horizon: DurationLike,
        as_of: TimeLike,
        timeframe: str | None = None,
        haircut: float = 0.0,
        tz: str | None = None,
    ) -> pl.DataFrame:
        """Add `forward_return` and `label_available_at`. This looks ahead of `time`, as far as `as_of`.

        The return is that of a backtest that buys at the first open at or after `time`, and sells at the
        first at or after `time + horizon`. A delisting sells at the last close, less the share `haircut`.
        `label_available_at` is when its last input became available. Both are null until the sale, and
        if either order would expire.
        """
        snapshot, step = self.get_snapshot(), parse_step(horizon, "horizon")
        if not (isinstance(haircut, int | float) and 0 <= haircut <= 1):
            raise InputError(f"haircut must be a number from 0 to 1, not {haircut!r}")
        parsed = JoinInput.from_frame(rows, tz, RESULT_COLUMNS, "rename it first")
        parsed.check_symbols(snapshot)
        name = (
            infer_timeframe(snapshot, parsed.symbols)
            if timeframe is None
            else parse_timeframe(timeframe).name
        )
        snapshot.validate_selection(Selection.from_filters(timeframes=timeframe))
        keys = parsed.keys.with_columns(parsed.symbols.gather(parsed.keys["symbol"]))
        results = ForwardReturns(snapshot, step, name, to_ns(as_of, "as_of"), haircut).run(keys)
        return parsed.attach_columns(
            results, [pl.col("forward_return"), pl.col("label_available_at").cast(UTC_NS)]
        )


def _parse_max_age(value: DurationLike) -> Step:
    return Step() if value in (0, "0", "0s", timedelta(0)) else parse_step(value, "max_age")


def _parse_series(kind: Kind, series: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored column and the typed value for each item of `series`. Values can be text."""
    if not isinstance(series, Mapping):
        raise InputError(f"series must map fields to values, as in {{'unit': 'USD'}}, not {series!r}")
    names = (
        [name for name in kind.spec.primary_key if name != "ts"] if kind.is_custom else kind.spec.series_key
    )
    fields = {field.label: field for field in map(kind.fields.__getitem__, names)}
    values: dict[str, Any] = {}
    for label, value in series.items():
        if (field := fields.get(label)) is None:
            known = ", ".join(["instrument", *fields])
            raise InputError(
                f"series cannot select by {label!r}: a {kind.name} series is identified by {known}"
            )
        if field.is_time:
            values[field.name] = to_ns(value, f"series {label}")
            continue
        try:
            value_type = field.polars_type.to_python()
            values[field.name] = (
                str(value) if value_type is str else msgspec.convert(value, value_type, strict=False)
            )
        except msgspec.ValidationError as error:
            raise InputError(f"series gives {label} the invalid value {value!r}: {error}") from None
    return values


def _parse_columns(kind: Kind, columns: Columns) -> dict[str, str]:
    """Return the stored column for each name in the result."""
    stored = {field.label: field.name for field in kind.fields.values()} | (
        {FLAGS: FLAGS} if kind is BAR else {}
    )
    if columns is None:
        excluded = {*Event.__struct_fields__, *kind.spec.series_key, kind.spec.sequence_field, FLAGS}
        return {label: name for label, name in stored.items() if name not in excluded}
    pairs = (
        list(columns.items()) if isinstance(columns, Mapping) else [(n, n) for n in as_tuple(columns) or ()]
    )
    outputs = {}
    for label, name in pairs:
        if label not in stored:
            raise InputError(f"{kind.name} facts have no column {label!r}{format_hint(str(label), stored)}")
        if not isinstance(name, str):
            raise InputError(f"columns must map {label!r} to a name, not {name!r}")
        if name in outputs:
            raise InputError(f"columns has the name {name!r} twice")
        outputs[name] = stored[label]
    if not outputs:
        raise InputError("columns is empty; omit it to join all value fields")
    return outputs
