"""Parses users' row-by-row expressions, and pushes `where` and `regular_hours` down to the scan."""

import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from replay.arrays import Mask
from replay.calendars import CalendarResolver, group_by_calendar
from replay.columnar.rows import Rows
from replay.errors import InputError, format_hint
from replay.kinds import KINDS, UTC_NS, Field, Kind, PartitionKey, build_union_fields
from replay.lake.files import DataFile, RowGroup
from replay.scan.selection import Expression, InstrumentFilter, Selection
from replay.times import EARLIEST, LATEST, to_ns

type ExpressionTree = Any
"""An expression in Polars' JSON serialization."""
type BoundsPredicate = Callable[[DataFile | RowGroup], bool]

COMPARISONS = {"Lt", "LtEq", "Gt", "GtEq", "Eq", "NotEq"}


def build_event_schema(fields: Mapping[str, Field]) -> pl.Schema:
    """Return the schema of `kind` and of `fields`, which come from `build_union_fields`."""
    return pl.Schema({"kind": pl.String()} | {name: field.output_type for name, field in fields.items()})


EVENT_SCHEMA = build_event_schema(build_union_fields(KINDS.values()))


@contextmanager
def wrap_polars_errors(description: object) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise InputError(f"cannot evaluate {description}: {str(error).partition('\n')[0]}") from error


def _to_tree(expression: pl.Expr) -> ExpressionTree:
    return json.loads(expression.meta.serialize(format="json"))


def _from_tree(tree: ExpressionTree) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")


def _get_time_column(tree: ExpressionTree, schema: pl.Schema = EVENT_SCHEMA) -> str | None:
    """Return the column's name if `tree` is a reference to a time column."""
    name = tree.get("Column") if isinstance(tree, dict) else None
    return name if schema.get(name or "") == UTC_NS else None


def parse_expression(source: Expression, schema: pl.Schema) -> pl.Expr:
    """Parse an expression. Raise `InputError` if it reads other rows, which may be later or unbatched."""
    if not isinstance(source, str | pl.Expr):
        raise InputError(f"give SQL text or a Polars expression, not {source!r}")
    with wrap_polars_errors(repr(str(source))):
        expression = _parse_sql(source, schema) if isinstance(source, str) else source
        for name in expression.meta.root_names():
            if name not in schema:
                raise InputError(f"these events have no column {name!r}{format_hint(name, schema)}")
        meta = expression.meta
        keeps_rows = meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema)
        if not (keeps_rows and meta.is_row_separable(schema=schema)):
            raise InputError(
                f"{str(source)!r} looks at other rows, which may lie in the future; "
                "keep state in `transform` instead"
            )
    return expression


def parse_predicate(source: Expression, schema: pl.Schema) -> pl.Expr:
    expression = parse_expression(source, schema)
    with wrap_polars_errors(repr(str(source))):
        # One row of nulls: on an empty frame, Polars accepts some wrong types.
        types = schema.to_frame().clear(1).select(expression).dtypes
    # SQL reads a stray last word as an alias.
    has_alias = isinstance(source, str) and "Alias" in _to_tree(expression)
    if types != [pl.Boolean] or has_alias:
        raise InputError(f"{str(source)!r} is no condition, such as size >= 100")
    return expression


def _parse_sql(text: str, schema: pl.Schema) -> pl.Expr:
    return (
        pl.col(text)
        if text in schema
        else _from_tree(_convert_time_literals(_to_tree(pl.sql_expr(text)), schema))
    )


def _convert_time_literals(tree: ExpressionTree, schema: pl.Schema) -> ExpressionTree:
    """Parse with `to_ns` each literal that is compared with a time column, as in ts < '2024-01-31'."""
    if isinstance(tree, list):
        return [_convert_time_literals(child, schema) for child in tree]
    if not isinstance(tree, dict) or "Literal" in tree:
        return tree
    if tree.get("op") in COMPARISONS:
        for column, other in (("left", "right"), ("right", "left")):
            if (name := _get_time_column(tree[column], schema)) and "Literal" in tree[other]:
                value = pl.select(_from_tree(tree[other])).item()
                time = to_ns(str(value), f"the time compared with {name}")
                return tree | {other: _to_tree(pl.lit(time, pl.Int64).cast(UTC_NS))}
    return {key: _convert_time_literals(child, schema) for key, child in tree.items()}


@dataclass(eq=False, repr=False)
class WhereCondition:
    """Keeps the rows for which an expression is true. A column that a kind lacks is null."""

    expression: Expression
    predicate: pl.Expr
    _fields: Mapping[str, Field]
    """The columns that `predicate` may read, besides `kind`."""
    _kinds: Collection[str] | None
    """The kinds that are tested. None tests all."""
    _instruments: pl.Series | None
    """Every name in the files, if that is known."""

    def __post_init__(self) -> None:
        self._schema = build_event_schema(self._fields)
        self.columns = find_input_columns([self.predicate], self._schema)
        self._fields_by_kind: dict[tuple[str, int], dict[str, Field]] = {}
        self._bounds_predicates: dict[PartitionKey, BoundsPredicate] = {}

    def __str__(self) -> str:
        suffix = f" (on {', '.join(sorted(self._kinds))})" if self._kinds else ""
        return f"where {self.expression}{suffix}"

    def __reduce__(self) -> tuple[object, ...]:
        return WhereCondition, (
            self.expression,
            self.predicate,
            self._fields,
            self._kinds,
            self._instruments,
        )

    def tests_kind(self, kind: str) -> bool:
        return self._kinds is None or kind in self._kinds

    def _resolve_fields(self, kind: Kind) -> dict[str, Field]:
        """Return the field of `kind` for each input column.

        If kinds give a label different types, each is tested on its own field, unless that type is invalid
        in the expression.
        """
        if (key := (kind.name, len(kind.fields))) not in self._fields_by_kind:
            inputs = {name: field for name, field in self._fields.items() if name in {"ts", *self.columns}}
            matching = {name: kind.match_field(field) for name, field in inputs.items()}
            if (
                own := {name: kind.fields_by_label.get(name, field) for name, field in matching.items()}
            ) != matching:
                with suppress(pl.exceptions.PolarsError):
                    _evaluate_mask(build_event_schema(own).to_frame().clear(1), self.predicate)
                    matching = own
            self._fields_by_kind[key] = matching
        return self._fields_by_kind[key]

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        if not self.tests_kind(partition.kind.name):
            return np.ones(len(rows), np.bool_)
        fields = self._resolve_fields(partition.kind).items()
        frame = pl.DataFrame({name: rows.get_series(one.name).cast(one.output_type) for name, one in fields})
        with wrap_polars_errors(repr(str(self.expression))):
            return _evaluate_mask(frame.with_columns(kind=pl.lit(partition.kind.name)), self.predicate)

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        if not self.tests_kind(partition.kind.name):
            return True
        if partition not in self._bounds_predicates:
            with wrap_polars_errors(repr(str(self.expression))):
                tree = _to_tree(self.predicate)
                self._bounds_predicates[partition] = self._build_bounds_predicate(partition, tree)
        return self._bounds_predicates[partition](bounds)

    def _build_bounds_predicate(self, partition: PartitionKey, tree: ExpressionTree) -> BoundsPredicate:
        """Return a predicate that is false only if `tree` is false within a file's or row group's bounds."""
        match tree:
            case {"BinaryExpr": {"left": left, "op": "And" | "Or" as op, "right": right}}:
                sides = [self._build_bounds_predicate(partition, side) for side in (left, right)]
                combine = all if op == "And" else any
                return lambda bounds: combine(side(bounds) for side in sides)
        predicate = _from_tree(tree)
        columns, kind = find_input_columns([predicate], self._schema), partition.kind
        varying = columns & {*kind.fields, *kind.fields_by_label} - ({"timeframe"} & kind.fields.keys())
        partition_values = {"kind": partition.kind.name, "timeframe": partition.timeframe or None}
        fixed = columns - varying
        constants = [pl.lit(partition_values.get(name), self._schema[name]).alias(name) for name in fixed]
        if not varying:
            is_match = bool(_evaluate_mask(pl.DataFrame({"row": [0]}).with_columns(constants), predicate)[0])
            return lambda bounds: is_match
        if varying == {"instrument"} and self._instruments is not None:
            mask = _evaluate_mask(self._instruments.to_frame().with_columns(constants), predicate)
            selected = InstrumentFilter(self._instruments.filter(mask), literal=True)
            return lambda bounds: selected.overlaps(bounds.first_instrument, bounds.last_instrument)
        match _extract_time_range(tree):
            case "ts", low, high:
                return lambda bounds: bounds.last_ts >= low and bounds.first_ts <= high
            case "available_at", low, high:
                return lambda bounds: (
                    isinstance(bounds, RowGroup) or (bounds.last_at >= low and bounds.first_at <= high)
                )
        return lambda bounds: True


def find_input_columns(expressions: Iterable[pl.Expr], schema: pl.Schema) -> set[str]:
    """Return the columns that `expressions` read. A selector may read any."""
    return {
        name
        for expression in expressions
        for name in (schema if expression.meta.has_multiple_outputs() else expression.meta.root_names())
    }


def _evaluate_mask(frame: pl.DataFrame, predicate: pl.Expr) -> Mask:
    passed = frame.select(predicate.fill_null(False)).to_series().to_numpy()
    return passed if len(passed) == len(frame) else passed.repeat(len(frame))


def _extract_time_range(tree: ExpressionTree) -> tuple[str | None, int, int]:
    """Return a time column, and the inclusive bounds outside which the comparison `tree` is false."""
    column: ExpressionTree = None
    low = high = None
    match tree:
        case {"BinaryExpr": {"left": left, "op": "Lt" | "LtEq" | "Gt" | "GtEq" | "Eq" as op, "right": right}}:
            column, value = (left, right) if _get_time_column(left) else (right, left)
            is_floor = op.startswith("Gt") == (column is left)
            low, high = (value, value) if op == "Eq" else (value, None) if is_floor else (None, value)
        case {"Function": {"input": [column, low, high], "function": {"Boolean": {"IsBetween": _}}}}:
            pass
    if not (name := _get_time_column(column)):
        return None, EARLIEST, LATEST
    first, last = _parse_time_constant(low), _parse_time_constant(high)
    return name, EARLIEST if first is None else first[0], LATEST if last is None else last[1]


def _parse_time_constant(tree: ExpressionTree) -> tuple[int, int] | None:
    """Return the first and last nanosecond that equal a constant, since Polars uses the coarser unit."""
    if tree is None or find_input_columns([value := _from_tree(tree)], EVENT_SCHEMA):
        return None
    constant = pl.select(value).to_series()
    if constant.null_count() or constant.dtype not in (pl.Datetime, pl.Date):
        return None
    ns: int = constant.dt.epoch("ns").item()
    return ns, ns + {"us": 10**3, "ms": 10**6}.get(getattr(constant.dtype, "time_unit", "ms"), 1) - 1


@dataclass(frozen=True)
class RegularHoursCondition:
    """Keeps the trades made, and the intraday bars that open, within a session. Other events pass."""

    calendars: CalendarResolver
    columns = frozenset({"ts", "instrument"})

    def __str__(self) -> str:
        return "regular hours"

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        return True

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        mask = np.ones(len(rows), np.bool_)
        if partition.is_intraday:
            for calendar, calendar_mask in group_by_calendar(rows.get_array("instrument"), self.calendars):
                mask[calendar_mask] = calendar.is_regular_hours(rows.get_numpy("ts")[calendar_mask])
        return mask


@dataclass(frozen=True)
class AndCondition:
    conditions: tuple[WhereCondition | RegularHoursCondition, ...] = ()

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        return all(condition.can_match(partition, bounds) for condition in self.conditions)

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        # In sequence, so that one `where` can remove the rows on which the next would fail.
        mask = np.ones(len(rows), np.bool_)
        for condition in self.conditions:
            if mask.any():
                mask[mask.copy()] = condition.compute_mask(partition, rows.filter(mask))
        return mask


def get_conditions(selection: Selection) -> tuple[WhereCondition | RegularHoursCondition, ...]:
    return selection.condition.conditions if isinstance(selection.condition, AndCondition) else ()
