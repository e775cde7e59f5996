"""Joins each row to the fact that `latest` returns at the row's time."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask, is_sorted
from replay.columnar.order import sort_rows
from replay.columnar.rows import Rows
from replay.errors import InputError, emit_warning, format_hint
from replay.events import CONSTRUCTED, MARKET_WIDE
from replay.kinds import BAR, FLAG, Kind
from replay.lake.writer import ROW_GROUPS_PER_SLICE
from replay.read.adjust import Adjust, validate_adjust
from replay.read.frames import FLAGS, build_result_schema
from replay.read.fundamentals import (
    FUNDAMENTAL,
    PERIOD_LENGTH,
    MetricCondition,
    Period,
    compute_figures,
    read_split_history,
)
from replay.read.joins.adjust import adjust_matches, has_long_bars
from replay.read.joins.companies import CompanyGroups
from replay.read.joins.inputs import shift_times
from replay.read.joins.search import MISSING, Grouping, find_versions
from replay.read.last_n import is_searchable
from replay.reference.lookback import iter_lookbacks, join_previous
from replay.reference.validity import NEVER, get_revision_columns, read_validity_intervals
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import Step, parse_timeframe
from replay.times import DAY, EARLIEST, LATEST, MINUTE

MAX_CHUNK_ROWS = 2_000_000
"""About how many facts a thread has in memory at once."""
_MAX_OFFSET = 10**9
_MAX_HISTORY_SYMBOLS = 200
_MAX_THREADS = 4
_MIN_SHARD_ROWS = 100_000


@dataclass(frozen=True)
class AsOfJoin:
    """The arguments of `Lake.join_as_of`, which describes them."""

    snapshot: ReadSnapshot
    kind: Kind
    selection: Selection
    columns: list[str]
    series: Mapping[str, Any]
    """The required value of each stored column."""
    period: Period | None
    offset: int
    adjust: Adjust | None
    max_age: Step | None

    def __post_init__(self) -> None:
        offset: object = self.offset
        if (
            isinstance(offset, bool)
            or not isinstance(offset, Integral)
            or not 0 <= int(offset) <= _MAX_OFFSET
        ):
            raise InputError(f"offset must be a whole number from 0 to {_MAX_OFFSET:,}, not {offset!r}")
        validate_adjust(self.kind, self.adjust)

    @cached_property
    def _fields(self) -> list[str]:
        """The stored columns that each match has."""
        fields = [name for name in self.columns if name != FLAGS]
        if self.adjust and (self.kind is FUNDAMENTAL or has_long_bars(self._list_timeframes())):
            return self.kind.columns
        if FLAGS in self.columns or self.adjust:
            fields += self.kind.primary_key
        needs_ts = self.adjust or self.max_age is not None or self.has_market_wide_facts or not fields
        return list(dict.fromkeys([*fields, "ts"] if needs_ts else fields))

    def _list_timeframes(self) -> list[str]:
        return [each.timeframe for each in self.snapshot.partitions if self.selection.matches_partition(each)]

    def run(self, keys: pl.DataFrame, symbols: pl.Series) -> pl.DataFrame:
        """Return `row` and `columns` for each row of `JoinInput.keys` that has a match, in any order."""
        if keys.is_empty():
            return self._build_empty_matches(self.columns)
        if not self.has_market_wide_facts:
            return self._match_companies(keys, symbols)
        # The Nth last fact of two series is among the N last of each. The instrument's own wins a tie.
        market_wide = keys.with_columns(symbol=0), pl.Series([MARKET_WIDE])
        if self.snapshot.catalog.filter(kind=self.kind.name)["instrument"].n_unique() == 1:
            return self._match_companies(*market_wide)
        parts = []
        for arguments in ((keys, symbols), market_wide):
            for offset in range(self.offset + 1):
                parts.append(replace(self, offset=offset)._match_companies(*arguments))
                if parts[-1].is_empty():
                    break
        candidates = pl.concat(parts).sort("ts", descending=True, maintain_order=True)
        return candidates.filter(pl.int_range(pl.len()).over("row") == self.offset)

    @cached_property
    def has_market_wide_facts(self) -> bool:
        return not self.snapshot.catalog.filter(kind=self.kind.name, instrument=MARKET_WIDE).is_empty()

    def _match_companies(self, keys: pl.DataFrame, symbols: pl.Series) -> pl.DataFrame:
        times = keys["time"].to_numpy()
        companies = CompanyGroups(self.snapshot, symbols, int(times.max()))
        codes = companies.to_codes(symbols).take(keys["symbol"].to_numpy())
        queries = keys.select("row", "time", code=codes, group=companies.find_query_groups(codes, times))
        self._validate_one_timeframe(companies, int(times.max()))
        matches = pl.concat(
            [self._build_empty_matches(self._fields), *self._search_shards(companies, queries)]
        )
        if self.kind is FUNDAMENTAL and matches.is_empty():
            self._warn_if_unknown_metric(companies)
        if self.max_age is not None:
            matches = matches.filter(pl.col("ts") >= shift_times(pl.col("time"), self.max_age, -1))
        if FLAGS in self.columns:
            matches = self._add_flags(matches)
        if self.adjust and self.kind is not FUNDAMENTAL:
            matches = adjust_matches(self.snapshot, self.kind, matches, companies, self.adjust)
        if "instrument" in self.columns:
            symbol = pl.lit(companies.symbols).gather("code")
            matches = matches.with_columns(
                instrument=pl.when(instrument=MARKET_WIDE).then("instrument").otherwise(symbol)
            )
        return matches

    @staticmethod
    def _build_empty_matches(columns: list[str]) -> pl.DataFrame:
        return pl.DataFrame(
            schema={"row": pl.UInt32, "time": pl.Int64, "code": pl.Int64, **build_result_schema(columns)}
        )

    def _read_series_bounds(self, companies: CompanyGroups) -> pl.DataFrame:
        """Return the catalog's rows for the selected series of all symbols, each with its `component`."""
        kinds = [self.kind.name, *[CONSTRUCTED] * (self.kind is BAR)]
        series = self.snapshot.catalog.filter(pl.col("kind").is_in(kinds))
        if self.selection.timeframes:
            series = series.filter(pl.col("timeframe").is_in(self.selection.timeframes))
        return series.join(companies.list_linked_symbols(companies.components), "instrument")

    def _search_shards(self, companies: CompanyGroups, queries: pl.DataFrame) -> list[pl.DataFrame]:
        """Return the matches, found in parallel for ranges of symbols, as the row groups of a file are."""
        search: Callable[[CompanyGroups, pl.DataFrame], Iterator[pl.DataFrame]]
        if is_searchable(self.kind):
            search = partial(self._search_windows, self._read_series_bounds(companies))
            shard_count = min(1 + len(queries) // _MIN_SHARD_ROWS, ROW_GROUPS_PER_SLICE)
        else:
            search, shard_count = self._search_histories, 1 + len(companies.symbols) // _MAX_HISTORY_SYMBOLS
        shards = (companies.components + 0.5) * shard_count // len(companies.symbols)
        shards = shards.astype(np.min_scalar_type(shard_count)).take(queries["code"].to_numpy())

        def search_shard(shard: int) -> list[pl.DataFrame]:
            return list(search(companies, part)) if len(part := queries.filter(shards == shard)) else []

        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
            results = pool.map(search_shard, range(shard_count))
            return [matches for result in results for matches in result]

    def _search_windows(
        self, series: pl.DataFrame, companies: CompanyGroups, queries: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        """Yield the matches by range of time. Queries with too few facts repeat with a longer lookback."""
        lengths = [parse_timeframe(name).ns if name else MINUTE for name in series["timeframe"].unique()]
        for pending in self._split_by_time(companies, queries) if lengths else ():
            for lookback_ns in iter_lookbacks(2 * (self.offset + 1) * min(lengths)):
                components = companies.components.take(pending["code"].to_numpy())
                first_times = np.full(len(companies.symbols), NEVER)
                np.minimum.at(first_times, components, pending["time"].to_numpy())
                windows = self._build_windows(series, first_times, lookback_ns)
                selection = self._select_windows(windows, int(pending["time"].to_numpy().max()))
                matches, is_found = self._match_facts(companies, selection, pending)
                yield matches
                has_more = np.zeros(len(first_times), np.bool_)
                has_more[windows["component"].filter(windows["has_more"]).to_numpy()] = True
                if not (is_pending := has_more.take(components) & ~is_found).any():
                    break
                pending = pending.filter(is_pending)

    def _build_windows(self, series: pl.DataFrame, first_times: Ints, lookback_ns: int) -> pl.DataFrame:
        """Return the range of `ts` to read for each symbol, given the first query time of each component.

        `has_more` is true where an earlier fact can be a match.
        """
        series = series.with_columns(time=first_times.take(series["component"].to_numpy()))
        oldest, last_ts = pl.min("first_ts").over("component"), pl.max("last_ts").over("component")
        start = pl.min_horizontal("time", last_ts).clip(EARLIEST + lookback_ns) - lookback_ns
        if self.max_age is not None:
            max_age_ns = self.max_age.ns + self.max_age.months * 31 * DAY
            oldest = pl.max_horizontal(oldest, pl.col("time") - max_age_ns)
        first_ts = pl.max_horizontal(start, oldest)
        windows = series.filter(pl.col("time") < NEVER).with_columns(
            first_ts=first_ts, last_ts=last_ts, has_more=start > oldest
        )
        return windows.unique("instrument")

    def _select_windows(self, windows: pl.DataFrame, as_of: int) -> Selection:
        """Return a selection that covers `windows`. One common start saves a mask and a copy of the rows."""
        starts, ends = windows["first_ts"].to_numpy(), windows["last_ts"].to_numpy().clip(max=as_of)
        first_ts = int(starts.min(initial=LATEST))
        if windows.is_empty() or (starts - first_ts > (ends - starts) // 8).any():
            return restrict_to_windows(self.selection, windows)
        instruments = InstrumentFilter(windows["instrument"], literal=True)
        return replace(self.selection, instruments=instruments, first_ts=first_ts)

    def _split_by_time(self, companies: CompanyGroups, queries: pl.DataFrame) -> list[pl.DataFrame]:
        """Split `queries` into ranges of time in which about `MAX_CHUNK_ROWS` facts become available."""
        if sum(file.weight for file in self.snapshot.select_files(self.selection)) <= MAX_CHUNK_ROWS:
            return [queries]
        times, selection = queries["time"].to_numpy(), self._select_symbols(companies, queries)
        edges, row_count = [], 0
        for run in self.snapshot.iter_runs(selection, int(times.min()), int(times.max())):
            if (row_count := row_count + run.max_rows) > MAX_CHUNK_ROWS:
                edges.append(run.first_at)
                row_count = run.max_rows
        if not edges:
            return [queries]
        chunks = queries.with_columns(chunk=np.searchsorted(edges, times))
        return chunks.partition_by("chunk", include_key=False)

    def _select_symbols(self, companies: CompanyGroups, queries: pl.DataFrame) -> Selection:
        symbols = companies.list_linked_symbols(queries["code"].to_numpy())["instrument"]
        return replace(self.selection, instruments=InstrumentFilter(symbols, literal=True))

    def _search_histories(self, companies: CompanyGroups, queries: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the matches of a kind whose whole history is needed."""
        selection = self._select_symbols(companies, queries)
        if self.kind is FUNDAMENTAL:
            yield self._match_figures(companies, selection, queries)
        else:
            yield self._match_facts(companies, selection, queries)[0]

    def _read_revisions(self, selection: Selection, as_of: int, columns: list[str]) -> Rows:
        """Return the revisions of the selected series. `sources` applies after the fold."""
        columns = get_revision_columns(self.kind, columns)
        by_partition = fold.read_revisions(
            self.snapshot, self.kind, replace(selection, sources=None), as_of, columns, use_cache=False
        )
        rows = Rows.concat(list(by_partition.values()))
        for name, value in self.series.items():
            if len(rows):
                rows = rows.filter(rows.to_frame([name])[name].eq_missing(value).to_numpy())
        return rows

    def _mask_visible(self, rows: Rows) -> Mask:
        is_visible: Mask = ~rows.get_numpy("retracted")
        if sources := self.selection.sources:
            is_visible &= rows.map_strings("source", sources.__contains__, np.bool_)
        return is_visible

    def _match_facts(
        self, companies: CompanyGroups, selection: Selection, queries: pl.DataFrame
    ) -> tuple[pl.DataFrame, Mask]:
        """Return the matches among the facts of `selection`, and a mask of the `queries` that have one."""
        times, query_groups = queries["time"].to_numpy(), queries["group"].to_numpy()
        rows = self._read_revisions(selection, int(times.max()), self._fields)
        if not len(rows):
            return self._build_empty_matches(self._fields), np.zeros(len(times), np.bool_)
        is_keyed_by_ts = set(self.kind.spec.primary_key) <= {"timeframe", "ts"}
        if not (is_keyed_by_ts and rows.constants.get("revision") == 0 and is_sorted(rows.get_numpy("ts"))):
            rows = sort_rows(self.kind, rows, by="ts")
        indices, groups = companies.assign_facts(self.kind, rows, query_groups)
        if not (is_visible := self._mask_visible(rows)).all():
            indices, groups = (values[is_visible.take(indices)] for values in (indices, groups))
        for name in set(self.kind.spec.series_key) & rows.arrays.keys():
            facts = rows.to_frame(["instrument", name])[indices].with_columns(group=groups)
            _validate_one_series(facts.filter(np.isin(groups, query_groups)), "group", name)
        since, until = rows.get_numpy("available_at").take(indices), _find_revision_ends(self.kind, rows)
        until = None if until is None else until.take(indices)
        versions, grouped_queries = (Grouping(each, companies.group_count) for each in (groups, query_groups))
        found = find_versions(versions, since, until, grouped_queries, times, self.offset)
        is_found = found != MISSING
        facts = rows.select(self._fields).take(indices.take(found[is_found])).to_frame(self._fields)
        return queries.drop("group").filter(is_found).hstack(facts), is_found

    def _match_figures(
        self, companies: CompanyGroups, selection: Selection, queries: pl.DataFrame
    ) -> pl.DataFrame:
        """Return the matches of fundamentals. They are computed once for each `state` of a group."""
        kind, as_of = self.kind, int(queries["time"].to_numpy().max())
        if not len(rows := sort_rows(kind, self._read_revisions(selection, as_of, kind.columns))):
            return self._build_empty_matches(self._fields)
        indices, groups = companies.assign_facts(kind, rows, queries["group"].to_numpy())
        until = pl.col("available_at").shift(-1, fill_value=NEVER).over("group", *kind.spec.primary_key)
        figures = rows.take(indices).to_frame(kind.columns).with_columns(group=groups)
        figures = figures.with_columns(since="available_at", until=until).filter(
            self._mask_visible(rows).take(indices)
        )
        splits = read_split_history(self.snapshot, figures["instrument"].unique(), as_of)

        intervals = figures, splits.join(figures.select("instrument", "group").unique(), "instrument")
        changes = pl.concat(
            each.select("group", changed_at=edge) for each in intervals for edge in ("since", "until")
        )
        changes = changes.unique().sort("changed_at").with_row_index("state")
        queries = join_previous(queries.sort("time"), changes, "time", "changed_at", "group")
        states = changes.join(queries, "state", how="semi").rename({"changed_at": "time"})
        sizes = states.join(figures.group_by("group").len(), "group").with_columns(
            chunk=pl.col("len").cast(pl.Int64).cum_sum() // (MAX_CHUNK_ROWS // 8)
        )
        parts = [self._build_empty_matches(self._fields)]
        for chunk in sizes.drop("len").partition_by("chunk", include_key=False):
            valid = chunk.join(figures, "group").filter(pl.col("time").is_between("since", "until", "left"))
            valid = compute_figures(valid, ["state"], splits, self.period, bool(self.adjust))
            for name in (*kind.spec.series_key, "period"):
                _validate_one_series(valid.with_columns(PERIOD_LENGTH), "state", name)
            selected = valid.filter(pl.int_range(pl.len() - 1, -1, -1).over("state") == self.offset)
            parts.append(
                queries.join(selected.select("state", *self._fields), "state").select(parts[0].columns)
            )
        return pl.concat(parts)

    def _validate_one_timeframe(self, companies: CompanyGroups, as_of: int) -> None:
        """Check the catalog, since a series that has ended can lie before every window that is read."""
        if self.kind.has_timeframe and not self.selection.timeframes:
            series = self._read_series_bounds(companies).filter(pl.col("first_ts") <= as_of)
            _validate_one_series(series, "instrument", "timeframe")

    def _warn_if_unknown_metric(self, companies: CompanyGroups) -> None:
        if isinstance(condition := self.selection.condition, MetricCondition):
            selection = Selection(instruments=InstrumentFilter(companies.symbols, literal=True))
            chunks = fold.iter_as_of(self.snapshot, self.kind, selection, LATEST, ())
            known = {metric for _, rows in chunks for metric in rows.get_distinct("metric")}
            for metric in sorted(condition.metrics - known):
                emit_warning(
                    f"no instrument of the rows has the metric {metric!r}{format_hint(metric, known)}"
                )

    def _add_flags(self, matches: pl.DataFrame) -> pl.DataFrame:
        windows = matches.group_by("instrument").agg(first_ts=pl.min("ts"), last_ts=pl.max("ts"))
        selection = restrict_to_windows(Selection(timeframes=self.selection.timeframes), windows)
        flags = read_validity_intervals(self.snapshot, FLAG, selection, LATEST, [])
        flags = matches.join(flags, self.kind.primary_key).filter(
            pl.col("time").is_between("since", "until", "left")
        )
        flags = flags.group_by("row").agg(pl.col("check").sort().alias(FLAGS))
        return matches.join(flags, "row", how="left").with_columns(pl.col(FLAGS).fill_null([]))


def _validate_one_series(facts: pl.DataFrame, group: str, name: str) -> None:
    """Raise `InputError` if the facts of one `group` differ in the series column `name`."""
    if facts[name].n_unique() > 1 and len(mixed := facts.filter(pl.col(name).n_unique().over(group) > 1)):
        mixed = mixed.filter(pl.col(group) == mixed[group][0])
        values = mixed[name].unique().sort()
        listed = ", ".join(values.head(5)) + ", ..." * (len(values) > 5)
        has_keyword = name in ("timeframe", "metric", "period")
        advice = f"{name}= (--{name})" if has_keyword else f"series={{{name!r}: ...}} (--series {name}=...)"
        problem = f"{mixed['instrument'][0]} has several series, which differ in {name} ({listed})"
        raise InputError(f"the join is ambiguous: {problem}; select one with {advice}")


def _find_revision_ends(kind: Kind, rows: Rows) -> Ints | None:
    """Return when each of `rows`, sorted by `ts`, is superseded, or None if none is a revision."""
    if rows.constants.get("revision") == 0 or not (is_revised := rows.get_numpy("revision") > 0).any():
        return None
    # The revisions of one fact are adjacent, unless they can move its `ts`.
    indices = np.flatnonzero(is_revised | np.append(is_revised[1:], False) | (not kind.is_ts_fixed))
    columns = [*kind.primary_key, "available_at", "revision"]
    ends = pl.col("available_at").shift(-1, fill_value=NEVER).over(kind.primary_key, order_by="revision")
    until = np.full(len(rows), NEVER)
    until[indices] = rows.select(columns).take(indices).to_frame(columns).select(ends).to_series().to_numpy()
    return until
