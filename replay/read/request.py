"""Executes one read, from the scan to the result frame."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import polars as pl

from replay.columnar.order import merge_sorted
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import BAR, Kind, to_output_frame
from replay.read.adjust import Adjust, adjust_rows, report_adjust_errors, validate_adjust
from replay.read.frames import build_result_frame, get_result_columns, read_company_facts, read_result_frame
from replay.read.fundamentals import FUNDAMENTAL, Period, compute_figures, read_split_history
from replay.read.gaps import build_synthetic_bars, read_boundary_bars
from replay.read.last_n import get_series_key, is_searchable, read_last_n
from replay.reference.corporate_actions import warn_if_preadjusted
from replay.reference.symbols import IDENTITY_MAP, SymbolMap, is_selected
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST
from replay.traits import AT_FILING

type FillMethod = Literal["previous"]

_MAX_LISTED_SERIES = 5
_MAX_LAST_N = 10**12


@dataclass(frozen=True)
class ReadRequest:
    """The arguments of `Lake.read`, which describes them."""

    snapshot: ReadSnapshot
    kind: Kind
    selection: Selection
    as_of: int
    last: int | None = None
    follow_renames: bool = False
    adjust: Adjust | None = None
    fill: FillMethod | None = None
    period: Period | None = None

    def __post_init__(self) -> None:
        last: object = self.last
        if last is not None and (isinstance(last, bool) or not isinstance(last, Integral) or int(last) < 1):
            raise InputError(f"last must be a whole number above zero, not {last!r}")
        validate_adjust(self.kind, self.adjust)
        if self.fill not in (None, "previous"):
            raise InputError(f"fill must be 'previous', not {self.fill!r}")
        if self.fill and self.kind is not BAR:
            raise InputError(f"only bars can be filled, not {self.kind.name} facts")

    def run(self) -> pl.DataFrame:
        if not (self.follow_renames or self.adjust or self.fill or self.period):
            return to_output_frame(self._read_stored(IDENTITY_MAP))
        symbol_map = SymbolMap.from_snapshot(self.snapshot, self.as_of)
        is_followed = self.follow_renames and symbol_map.affects_instruments(self.selection.instruments)
        followed = symbol_map if is_followed else IDENTITY_MAP
        is_computed = self.kind is FUNDAMENTAL and bool(self.period or self.adjust)
        frame = self._read_figures(symbol_map, followed) if is_computed else self._read_stored(followed)
        if self.fill:
            boundary_bars = read_boundary_bars(self.snapshot, self.selection, self.as_of, followed)
            rows = merge_sorted([rows for rows in boundary_bars if len(rows)], by="ts")
            frame = self._concat_sorted(frame, self._build_frame(rows))
        if (len(followed.intervals) or self.adjust or self.fill) and "company" not in frame:
            frame = frame.with_columns(symbol_map.get_company_ids(frame))
        if len(followed.intervals):
            frame = frame.filter(is_selected(frame["company"], self.selection.instruments))
        if self.adjust and not is_computed:
            warn_if_preadjusted(self.snapshot.base.state, frame, "left as stored")
            frame, errors = adjust_rows(self.snapshot, self.kind, frame, symbol_map, self.adjust, self.as_of)
            report_adjust_errors(errors, self.adjust, frame["company"])
        if len(followed.intervals) and (frame["company"] != frame["instrument"]).any():
            frame = self._concat_sorted(frame.with_columns(instrument="company"))
        if self.fill:
            inside = frame.filter(pl.col("ts").is_between(self.selection.first_ts, self.selection.last_ts))
            synthetic_bars = build_synthetic_bars(self.snapshot, frame, self.selection, self._count)
            frame = self._concat_sorted(inside, synthetic_bars)
        if self._count and (self.fill or not is_searchable(self.kind)):
            frame = frame.filter(pl.int_range(pl.len(), 0, -1).over(get_series_key(self.kind)) <= self._count)
        return to_output_frame(frame.drop("company") if "company" in frame else frame)

    @property
    def _count(self) -> int | None:
        return self.last and min(int(self.last), _MAX_LAST_N)

    def _read_stored(self, followed: SymbolMap) -> pl.DataFrame:
        if self._count and is_searchable(self.kind):
            rows = read_last_n(self.snapshot, self.kind, self.selection, self.as_of, followed, self._count)
            return self._build_frame(rows)
        selection = followed.include_former_symbols(self.selection)
        # The company of such a fact depends on its `available_at`.
        is_filed_or_announced = self.kind.spec.availability == AT_FILING or not self.kind.is_ts_fixed
        if len(followed.intervals) and is_filed_or_announced:
            return read_company_facts(self.snapshot, self.kind, selection, followed, self.as_of)
        return read_result_frame(self.snapshot, self.kind, selection, self.as_of)

    def _read_figures(self, symbol_map: SymbolMap, followed: SymbolMap) -> pl.DataFrame:
        """Return the fundamentals of `period` with `company`. A derived one needs those before `first_ts`."""
        figures = replace(self, selection=self.selection.replace(first_ts=EARLIEST))._read_stored(followed)
        key = ["company"]
        if "company" not in figures:
            figures = figures.with_columns(symbol_map.get_company_ids(figures, pl.col("available_at")))
            key.append("instrument")
        splits = read_split_history(self.snapshot, figures["instrument"].unique(), self.as_of)
        figures = figures.with_columns(time=pl.lit(self.as_of, pl.Int64))
        figures = compute_figures(figures, key, splits, self.period, bool(self.adjust))
        return figures.filter(pl.col("ts") >= self.selection.first_ts).drop("time")

    def _build_frame(self, rows: Rows) -> pl.DataFrame:
        """Return `rows` as a result frame. Their series can lie far apart, so flags are read by window."""
        if not (self.kind is BAR and self.snapshot.can_have_flags):
            selection = self.selection
        elif isinstance(name := rows.constants.get("instrument"), str):
            selection = self.selection.replace(instruments=InstrumentFilter([name], literal=True))
        else:
            by_instrument = rows.to_frame(["instrument", "ts"]).group_by("instrument")
            windows = by_instrument.agg(first_ts=pl.min("ts"), last_ts=pl.max("ts"))
            selection = restrict_to_windows(self.selection, windows)
        return build_result_frame(self.snapshot, [rows], get_result_columns(self.kind), selection, self.as_of)

    def _concat_sorted(self, *frames: pl.DataFrame) -> pl.DataFrame:
        if len(frames) > 1 and not any(map(len, frames[1:])):
            return frames[0]
        frame = pl.concat(frames)
        keys = [pl.col("ts"), pl.col("instrument")]
        if self.kind.has_timeframe:
            lengths = sorted(frame["timeframe"].unique(), key=parse_timeframe)
            keys.insert(1, pl.col("timeframe").cast(pl.Enum(lengths)))
        return frame.sort(keys, maintain_order=True)

    def _is_complete(self, frame: pl.DataFrame) -> bool:
        """Return True if `frame` has `last` rows for each series that the selection can contain."""
        selected = self.selection.instruments
        if selected is None or selected.globs or self.kind.is_custom or not is_searchable(self.kind):
            return False
        partition_count = sum(map(self.selection.matches_partition, self.snapshot.partitions))
        return 0 < len(frame) == (self._count or 0) * len(selected.patterns) * partition_count

    def warn_if_short(self, frame: pl.DataFrame) -> None:
        """Warn of the series with fewer than `last` facts. An empty one counts only if selected by name."""
        if self._is_complete(frame):
            return
        counts = frame.group_by(get_series_key(self.kind)).len()
        short = {" ".join(key): count for *key, count in counts.filter(pl.col("len") < self._count).rows()}
        if (selected := self.selection.instruments) is not None:
            short |= dict.fromkeys(set(selected.patterns) - {*selected.globs, *counts["instrument"]}, 0)
        if short or frame.is_empty():
            listed = [f"{short[name]} of {name!r}" for name in sorted(short)[:_MAX_LISTED_SERIES]] or ["0"]
            more = f", and too few of {len(short) - len(listed):,} more" * (len(short) > len(listed))
            request = f"asked for the last {self.last} of each {self.kind.name} series"
            message = f"{request}, but there are only {', '.join(listed)}{more}"
            self.snapshot.base.storage.warn_once(message, request)
