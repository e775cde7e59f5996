"""Converts the empty side of a quote row: to null, or with `--empty-side unchanged` to its earlier value."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from ingest.parsing.coercion import AVAILABILITY_COLUMNS
from ingest.parsing.kind_rules import is_empty_side
from ingest.sources.files.layout import KindFrame
from ingest.sources.files.parse_options import ParseOptions
from replay.calendars import Calendar
from replay.parsing.column_parser import ColumnParser

CARRIED = "one-sided quotes completed from an earlier row"
EMPTY = "rows with neither a bid nor an ask skipped"
ONE_SIDED = "quotes in a file where no row has both sides (--empty-side unchanged keeps the earlier side)"

_TIMES = ("ts", *AVAILABILITY_COLUMNS)
_SIDES = ("bid", "ask")
_VALUES = ("bid", "bid_size", "ask", "ask_size")


@dataclass
class QuoteConverter:
    """Converts the chunks of one file, in order."""

    origin: str
    headers: dict[str, str]
    parse_options: ParseOptions
    counts: Counter[str]
    _has_two_sided_row: bool = False
    _reported_row_count: int = 0
    _latest: pl.DataFrame = field(default_factory=pl.DataFrame)
    """Each instrument's last complete quote in the earlier chunks."""

    def convert_frame(self, frame: pl.DataFrame) -> Iterator[KindFrame]:
        parser = ColumnParser(frame, self.origin, self.headers)
        nulls = pl.lit(None, pl.Float64)
        frame = frame.with_columns(
            **{name: parser.parse_floats(name) if name in frame else nulls for name in _VALUES}
        )
        for side in _SIDES:
            price, size = pl.col(side), pl.col(f"{side}_size")
            is_empty = is_empty_side(side)
            has_orders = pl.when(~is_empty & price.is_not_null())
            # A negative size stays, to be rejected.
            sizes = has_orders.then(size).when(size < 0).then(size)
            frame = frame.with_columns(has_orders.then(price), sizes, (~is_empty).alias(f"_has_{side}"))
        is_skipped = pl.col("bid").is_null() & pl.col("ask").is_null()
        if self.parse_options.empty_side == "unchanged":
            frame = self._fill_sides(parser.with_frame(frame))
        else:
            self._count_one_sided_rows(frame)
            # A row with a time records that the book was emptied.
            is_skipped &= pl.all_horizontal(
                True, *(pl.col(name).is_null() for name in _TIMES if name in frame)
            )
        if "retracted" in frame:
            is_skipped &= ~pl.lit(parser.parse_booleans("retracted").fill_null(False))
        quotes = frame.filter(~is_skipped)
        self.counts[EMPTY] += len(frame) - len(quotes)
        yield "quote", quotes

    def _count_one_sided_rows(self, frame: pl.DataFrame) -> None:
        """Count the file's rows as `ONE_SIDED`, and subtract them again once a row has both sides."""
        has_bid, has_ask = (frame[side].is_not_null() for side in _SIDES)
        self._has_two_sided_row |= (has_bid & has_ask).any()
        change = -self._reported_row_count if self._has_two_sided_row else int((has_bid | has_ask).sum())
        self._reported_row_count += change
        self.counts[ONE_SIDED] += change

    def _fill_sides(self, parser: ColumnParser) -> pl.DataFrame:
        """Fill each unchanged side from the instrument's latest row that was available by then."""
        frame = parser.frame
        columns = [name for name in _TIMES if name in frame]
        times = [parser.parse_times(name, Calendar(), "UTC").ns for name in columns]
        name = pl.col("instrument").cast(pl.String) if "instrument" in frame else pl.lit("")
        rows = frame.select(
            *_VALUES,
            "_has_bid",
            "_has_ask",
            _name=name,
            _time=pl.max_horizontal(times),
            _row=pl.int_range(pl.len()),
        )
        # A row with neither side, such as a trade among the quotes, stays empty.
        rows = rows.filter(pl.col("_has_bid") | pl.col("_has_ask"))
        rows = pl.concat([self._latest, rows], how="diagonal").sort("_time", maintain_order=True)
        for side in _SIDES:
            if not rows[f"_has_{side}"].all():
                index = pl.when(f"_has_{side}").then(pl.int_range(pl.len()))
                sources = rows.with_columns(_source=index).select(
                    pl.col("_source").forward_fill().over("_name")
                )
                rows = rows.with_columns(
                    rows[name].gather(sources["_source"]) for name in (side, f"{side}_size")
                )
        self._latest = (
            rows.unique("_name", keep="last").with_columns(_has_bid=True, _has_ask=True).drop("_row")
        )
        rows = rows.drop_nulls("_row").sort("_row")
        is_filled = pl.any_horizontal(~pl.col(f"_has_{side}") & pl.col(side).is_not_null() for side in _SIDES)
        self.counts[CARRIED] += rows.select(is_filled.sum()).item()
        return frame.with_columns(frame[name].clone().scatter(rows["_row"], rows[name]) for name in _VALUES)
