"""A stream as Polars frames, whose columns the user chooses."""

import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import polars as pl

from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import UTC_NS, Field
from replay.scan.conditions import (
    build_event_schema,
    find_input_columns,
    parse_expression,
    parse_predicate,
    wrap_polars_errors,
)
from replay.scan.selection import Expression
from replay.stream.clock import ChunkFactory, Iteration, StreamClock, SyncAsyncIterable
from replay.stream.cursor import StreamPosition
from replay.stream.markers import CaughtUp, Marker
from replay.stream.query import StreamQuery
from replay.stream.shards import OperatorLike, run_transform


class ProjectionStep(NamedTuple):
    method: Literal["select", "with_columns", "filter"]
    expressions: list[pl.Expr]

    def __str__(self) -> str:
        return f"{self.method} {', '.join(map(str, self.expressions))}"

    def apply(self, frame: pl.DataFrame) -> pl.DataFrame:
        with wrap_polars_errors(self):
            result: pl.DataFrame = getattr(frame, self.method)(self.expressions)
        # A selection of nothing but constants has one row.
        if self.method == "select" and len(result) != len(frame):
            return result[[0] * len(frame)]
        return result


@dataclass(frozen=True)
class ProjectionPlan:
    """Converts a batch to a frame."""

    fields: dict[str, Field]
    steps: tuple[ProjectionStep, ...] = ()

    @cached_property
    def event_schema(self) -> pl.Schema:
        return build_event_schema(self.fields)

    @cached_property
    def columns(self) -> list[str]:
        """The events' columns that the result depends on."""
        input_columns: set[str] = set()
        for step in self.steps:
            input_columns |= find_input_columns(step.expressions, self.event_schema)
            if step.method == "select":
                return [name for name in self.event_schema if name in input_columns or name == "kind"]
        return list(self.event_schema)

    def __call__(self, batch: Batch) -> pl.DataFrame:
        return self.project_batch(batch)[0]

    def project_batch(self, batch: Batch) -> tuple[pl.DataFrame, Batch]:
        """Return the frame, and a batch that has the `available_at` of each of its rows."""
        fields = {name: self.fields[name] for name in self.columns[1:]}
        times = [name for name, field in fields.items() if field.is_time]
        frame = batch.to_union_frame(fields).with_columns(pl.col(times).cast(UTC_NS))
        for step in self.steps:
            if step.method == "filter" and len(frame):
                with wrap_polars_errors(step):
                    mask = frame.select(pl.all_horizontal(step.expressions)).to_series()
                kept = pl.DataFrame({"available_at": batch.times}).filter(mask)
                batch = Batch({next(iter(batch.partitions)): Rows.from_frame(kept)}, batch.until)
                frame = frame.filter(mask)
            else:
                frame = step.apply(frame)
        return frame, batch


@dataclass(frozen=True)
class Projection:
    """One row for each event, in stream order. A column that an event's kind lacks is null.

    Iteration yields the rows as dicts.
    """

    query: StreamQuery
    clock: StreamClock
    plan: ProjectionPlan

    def __repr__(self) -> str:
        return f"<Projection to {reprlib.repr(self.schema.names())} of {self.query!r}>"

    @property
    def schema(self) -> pl.Schema:
        """The columns' names and types."""
        return self.plan(Batch({}, 0)).schema

    def _with_step(self, step: ProjectionStep) -> Self:
        step.apply(self.schema.to_frame().clear(1))
        return replace(self, plan=ProjectionPlan(self.plan.fields, (*self.plan.steps, step)))

    def _parse_expressions(
        self, columns: Iterable[Expression | Iterable[Expression]], named: dict[str, Expression]
    ) -> list[pl.Expr]:
        schema = self.schema
        groups: list[Any] = [group if isinstance(group, list | tuple) else [group] for group in columns]
        expressions = [parse_expression(column, schema) for group in groups for column in group]
        expressions += (parse_expression(column, schema).alias(name) for name, column in named.items())
        if not expressions:
            raise InputError("name at least one column")
        return expressions

    def select(self, *columns: Expression | Iterable[Expression], **named: Expression) -> Self:
        """As `Stream.select`."""
        return self._with_step(ProjectionStep("select", self._parse_expressions(columns, named)))

    def with_columns(self, *columns: Expression | Iterable[Expression], **named: Expression) -> Self:
        """As `Stream.with_columns`."""
        return self._with_step(ProjectionStep("with_columns", self._parse_expressions(columns, named)))

    def where(self, condition: Expression) -> Self:
        """Filter the rows, in the scan if `condition` reads only columns that no earlier step changed."""
        schema = self.schema
        predicate = parse_predicate(condition, schema)
        steps = self.plan.steps
        computed = [each for step in steps for each in step.expressions if not each.meta.is_column()]
        if (
            # An earlier filter may remove rows on which `condition` would fail.
            any(step.method == "filter" for step in steps)
            or any(each.meta.has_multiple_outputs() for each in (predicate, *computed))
            or {each.meta.output_name() for each in computed} & find_input_columns([predicate], schema)
        ):
            return self._with_step(ProjectionStep("filter", [predicate]))
        return replace(self, query=self.query.where(condition), clock=StreamClock(self.clock))

    def regular_hours(self) -> Self:
        """As `Stream.regular_hours`."""
        return replace(self, query=self.query.regular_hours(), clock=StreamClock(self.clock))

    def batches(self) -> SyncAsyncIterable[pl.DataFrame]:
        """Iterate frames, with `for` or `async for`. None is empty, and none splits an instant."""
        return self._create_iterable(_deliver_frame)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._create_iterable(_deliver_rows))

    def _create_iterable[T](
        self, deliver: Callable[[StreamPosition, pl.DataFrame, Batch], Iterable[T]]
    ) -> SyncAsyncIterable[T]:
        def deliver_marker(position: StreamPosition, marker: Marker) -> list[T]:
            position.track_marker(marker)
            return []

        def generate_chunks(iteration: Iteration) -> Generator[ChunkFactory[T]]:
            for item in self._read_items(iteration.stream):
                if isinstance(item, CaughtUp):
                    yield partial(deliver_marker, iteration.position, item)
                elif isinstance(item, Batch) and len(item):
                    frame, batch = self.plan.project_batch(item)
                    yield list if frame.is_empty() else partial(deliver, iteration.position, frame, batch)
                else:
                    yield list

        return SyncAsyncIterable(self.query, self.clock, generate_chunks, has_cursor=False)

    def _read_items(self, query: StreamQuery) -> Iterator[Batch | Marker]:
        can_prune_columns = query.is_fixed and query.pace is None
        return query.build_scan(self.plan.columns).iter_batches() if can_prune_columns else query.iter_items()

    def collect(self) -> pl.DataFrame:
        """Return every row as one frame."""
        if self.query.is_endless:
            raise InputError("a live stream never ends, so it cannot be collected; use batches()")
        items = self._read_items(self.query)
        frames = [self.plan(item) for item in items if isinstance(item, Batch) and len(item)]
        return pl.concat([self.schema.to_frame(), *filter(len, frames)], rechunk=True)

    def explain(self) -> str:
        """As `Stream.explain`."""
        return self.query.build_scan(self.plan.columns).explain(self.plan.steps)

    def transform(self, operator: OperatorLike, **options: Any) -> pl.DataFrame:
        """Run `Stream.transform` with an operator that receives these frames."""
        return run_transform(self.query.build_scan(self.plan.columns), self.plan, operator, **options)


def _deliver_frame(position: StreamPosition, frame: pl.DataFrame, batch: Batch) -> list[pl.DataFrame]:
    position.track_batch(batch)
    return [frame]


def _deliver_rows(position: StreamPosition, frame: pl.DataFrame, batch: Batch) -> Iterator[dict[str, Any]]:
    return position.count_items(batch, frame.iter_rows(named=True))
