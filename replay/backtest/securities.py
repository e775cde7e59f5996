"""Securities: one company's listing, under all its symbols, until it is delisted."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.backtest.reference_data import ReferenceData
from replay.calendars import get_trade_date_start, get_venue, load_calendar
from replay.columnar.rows import to_arrow_strings
from replay.errors import InputError
from replay.kinds import BAR
from replay.reference.corporate_actions import build_action_history, is_preadjusted, warn_if_preadjusted
from replay.reference.listings import sort_listings_as_learned
from replay.reference.option_adjustments import OptionAdjustments
from replay.reference.option_settlement import (
    Underlyings,
    compute_closing_times,
    find_expiries,
    list_underlying_names,
)
from replay.reference.split_timeline import SplitTimeline
from replay.reference.symbol_intervals import find_linked_symbols
from replay.reference.symbols import SymbolMap
from replay.reference.timeline import KeyedTimeline
from replay.reference.validity import NEVER
from replay.scan.read_snapshot import ReadSnapshot
from replay.times import EARLIEST


class SecurityRemap(NamedTuple):
    """A late rename: from `known_at` on, the rows of `source` since `effective_at` are `target`'s."""

    known_at: int
    effective_at: int
    source: int
    target: int


def _list_first_seen(
    reference: ReferenceData, symbols: set[str], previous: Securities | None, now: int
) -> pl.DataFrame:
    """Return `instrument` and `first_ts`, from the lake. A symbol that `previous` lacks is seen at `now`."""
    schema = pl.Schema({"instrument": str, "first_ts": int})
    if previous is None:
        return reference.snapshot.catalog.select(schema.names()) if reference.snapshot else schema.to_frame()
    added = [(symbol, now) for symbol in symbols.difference(previous.symbols)]
    return pl.concat([previous._first_seen, pl.DataFrame(added, schema, orient="row")], rechunk=True)


def _build_option_adjustments(
    reference: ReferenceData, symbols: Collection[str], first_seen: pl.DataFrame, start: int, end: int
) -> OptionAdjustments:
    memos, listings = (reference.compute_intervals(kind, end) for kind in ("option_adjustment", "instrument"))
    return OptionAdjustments(symbols, memos, listings, first_seen, start)


class Securities:
    """Indexes the ordered symbols, those linked to them by renames, and the securities behind them."""

    def __init__(
        self,
        reference: ReferenceData,
        ordered_symbols: Iterable[str],
        start: int,
        end: int,
        priced_by: str,
        previous: Securities | None = None,
        now: int = EARLIEST,
    ) -> None:
        """`previous` was built from the `reference` data before `now`. Its securities keep their indices."""
        self.reference, self.start, self.end, self.priced_by = reference, start, end, priced_by
        symbols = set(ordered_symbols)
        self._first_seen = _list_first_seen(reference, symbols, previous, now)
        self.options = _build_option_adjustments(reference, symbols, self._first_seen, start, end)
        self.listing_intervals = listing_intervals = self.options.listings
        listings = sort_listings_as_learned(listing_intervals, end)
        intervals = SymbolMap.from_listings(listings).intervals
        companies = intervals.filter(pl.col("instrument").is_in(symbols))["company"]
        linked = intervals.filter(pl.col("company").is_in(companies.implode()))["instrument"]
        known_symbols: list[str] = previous.symbols if previous else []
        self.symbols: list[str] = known_symbols + sorted(symbols.union(linked).difference(known_symbols))
        self.symbol_indices = {symbol: index for index, symbol in enumerate(self.symbols)}
        names = pl.Series(self.symbols, dtype=pl.String)
        self.keys, self._enum = to_arrow_strings(names), pl.Enum(names)
        self.underlyings = Underlyings(names)
        is_named = pl.col("instrument").is_in(self.symbols)
        self.listings = listings.filter(is_named)

        self._indices: dict[tuple[str, Hashable], int] = dict(previous._indices) if previous else {}
        delistings = self._index_securities(intervals, self.listings.filter(state="delisted"))
        self.remaps, self._vacated_symbols = self._find_remaps(), self._find_vacated_symbols()
        self.remapped_at = np.array([remap.known_at for remap in self.remaps], np.int64)
        self.first_symbols = np.array([self.symbol_indices[symbol] for symbol, _ in self._indices], np.int64)
        self.expires_at: Ints = find_expiries(names)[self.first_symbols]
        delisted_at = np.full(len(self), NEVER)
        delisted_at[list(delistings)] = list(delistings.values())
        self.delisted_at = compute_closing_times(delisted_at, self.expires_at)
        """When each security's position is closed: at its delisting, or an option's at its expiry."""

        self.venues = pl.Series(map(get_venue, self.symbols), dtype=pl.String).gather(self.first_symbols)
        calendar_names = {venue: reference.get_calendar(venue).name for venue in self.venues.unique()}
        self._calendars = self.venues.replace(calendar_names)

        action_intervals = reference.compute_intervals("corporate_action", end)
        actions = build_action_history(action_intervals, listing_intervals).filter(is_named)
        if priced_by == BAR.name and reference.snapshot:
            state = reference.snapshot.base.state
            if previous is None:
                warn_if_preadjusted(state, actions, "left without actions")
            actions = actions.filter(~is_preadjusted(state))
        actions = self.assign_securities(actions).with_columns(get_trade_date_start(pl.col("ts")))
        resizings = self.assign_securities(self.options.resizings.filter(is_named))
        splits = [actions.filter(action="split"), resizings.rename({"contract_ratio": "ratio"})]
        self.splits = SplitTimeline(pl.concat(splits, how="diagonal"), len(self), start)
        resizings = resizings.rename({"multiplier_ratio": "ratio"}).filter(pl.col("ratio") != 1)
        self.multiplier_ratios = SplitTimeline(resizings, len(self), EARLIEST)
        """The ratio of an adjusted option's multiplier to its original one, which the ledger keeps."""
        self.dividends = actions.filter(pl.col("ts") > start, action="dividend")

    @classmethod
    def read(
        cls, snapshot: ReadSnapshot, ordered_symbols: Iterable[str], start: int, end: int, priced_by: str
    ) -> Self:
        """Read the reference data of `ordered_symbols`, and of the underlyings of the options among them."""
        symbols = list(ordered_symbols)
        reference = ReferenceData.create_empty(snapshot, snapshot.get_calendar).with_stored("instrument", end)
        if list_underlying_names(symbols):
            reference = reference.with_stored("option_adjustment", end)
            options = _build_option_adjustments(reference, symbols, snapshot.catalog, start, end)
            names = list_underlying_names(find_linked_symbols(options.listings, symbols))
            underlyings = Underlyings(snapshot.catalog["instrument"])
            for name in {*names, *options.list_delivered_names()}:
                symbols += underlyings.find_symbols(name).to_list()
        linked = find_linked_symbols(reference.compute_intervals("instrument", end), symbols)
        reference = reference.with_stored("corporate_action", end, linked)
        return cls(reference.with_stored("funding", end, linked, start + 1), symbols, start, end, priced_by)

    @property
    def snapshot(self) -> ReadSnapshot:
        if self.reference.snapshot is None:
            raise InputError("this stream has no lake; pass `lake` to its `Topic`")
        return self.reference.snapshot

    def __len__(self) -> int:
        return len(self.first_symbols)

    def scale_premiums(self, securities: Ints, prices: Floats, times: Ints, known_at: Ints | int) -> Floats:
        """Return the `prices` at `times` that give the same values at each security's original multiplier."""
        if not len(self.multiplier_ratios.ex_dates[0]):
            return prices
        return prices * self.multiplier_ratios.compute_unit_shares(securities, times, known_at)

    def compute_unit_prices(
        self, securities: Ints, prices: Floats, times: Ints, known_at: Ints | int
    ) -> Floats:
        """Return the price of a unit, given the share `prices` at `times`."""
        prices = self.scale_premiums(securities, prices, times, known_at)
        if not len(self.splits.ex_dates[0]):
            return prices
        return prices * self.splits.compute_unit_shares(securities, times, known_at)

    def assign_securities(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add `security`. A row that a late rename reassigns is split into two validity intervals."""
        owners = self.resolve_securities(self.to_indices(rows["instrument"]), rows["ts"].to_numpy())
        rows = rows.with_columns(security=owners)
        moves = self._vacated_symbols + [
            (known, effective, pl.col("security") == source, target)
            for known, effective, source, target in self.remaps
        ]
        for known, effective, is_source, target in moves:
            is_moved = is_source & pl.col("ts").is_between(effective, known, "left")
            is_moved &= pl.col("until") > known
            since, until = pl.max_horizontal("since", known), pl.when(is_moved).then(known).otherwise("until")
            moved = rows.filter(is_moved).with_columns(security=pl.lit(target, pl.Int64), since=since)
            rows = pl.concat([rows.with_columns(until=until), moved])
        return rows.filter(pl.col("since") < pl.col("until"))

    def _find_vacated_symbols(self) -> list[tuple[int, int, pl.Expr, int]]:
        """Return `known`, `effective`, a symbol mask and its next security, for each symbol vacated late.

        Facts under that symbol since `effective` are not the renamed company's. If another company takes
        the symbol at the same time, a remap moves them instead.
        """
        late = self.listings.filter(pl.col("ts") > pl.col("effective"), state="renamed")
        taken = late.select("ts", previous_id="instrument")
        late = late.filter(pl.col("previous_id").is_in(self.symbols))
        late = late.join(taken, ["previous_id", "ts"], how="anti", maintain_order="left")
        targets = self.resolve_securities(self.to_indices(late["previous_id"]), late["ts"].to_numpy())
        rows = late.select("ts", "effective", "previous_id", target=targets).iter_rows()
        return [(ts, effective, pl.col("instrument") == old, target) for ts, effective, old, target in rows]

    def _find_remaps(self) -> list[SecurityRemap]:
        late = self.listings.filter(pl.col("ts") > pl.max_horizontal("effective", self.start))
        symbols, known = self.to_indices(late["instrument"]), late["ts"].to_numpy()
        sources, targets = (self.resolve_securities(symbols, times) for times in (known - 1, known))
        rows = np.stack([known, late["effective"].to_numpy(), sources, targets])[:, sources != targets]
        remaps = []
        for _, group in groupby(map(SecurityRemap._make, rows.T.tolist()), itemgetter(0)):
            # Remaps apply in turn, so simultaneous ones that chain or swap pass through a temporary security.
            simultaneous, deferred = list(group), []
            remapped = {remap.source for remap in simultaneous}
            for remap in simultaneous:
                if remap.target in remapped:
                    symbol, _ = list(self._indices)[remap.source]
                    temporary = self._get_index(symbol, remap)
                    deferred.append(remap._replace(source=temporary))
                    remap = remap._replace(target=temporary)
                remaps.append(remap)
            remaps += deferred
        return remaps

    def _get_index(self, symbol: str, origin: Hashable) -> int:
        """Return the security that began under `symbol`. `origin` distinguishes it from the others."""
        return self._indices.setdefault((symbol, origin), len(self._indices))

    def _index_securities(self, intervals: pl.DataFrame, delistings: pl.DataFrame) -> dict[int, int]:
        """Assign a security to each company's symbol intervals, and return the securities' delisting times.

        A delisting starts a new security.
        """
        company_intervals: dict[str, list[tuple[str, int, int]]] = defaultdict(list)
        is_named = pl.col("instrument").is_in(self.symbols)
        assigned = intervals.filter(is_named, pl.col("since") < pl.col("until"))
        for symbol, since, until, company in assigned.sort("since", "instrument").iter_rows():
            company_intervals[company].append((symbol, since, until))
        for symbol in set(delistings["instrument"]).difference(assigned["instrument"]):
            company_intervals[symbol].append((symbol, EARLIEST, NEVER))
        delisting_times: dict[str, list[int]] = defaultdict(list)
        for symbol, ts in delistings.select("instrument", "ts").iter_rows():
            delisting_times[symbol].append(ts)

        self.initial_securities = np.array(
            [self._get_index(name, EARLIEST) for name in self.symbols], np.int64
        )
        """By symbol index. Without `previous`, a symbol's first security has the symbol's index."""
        self._is_identity = np.array_equal(self.initial_securities, np.arange(len(self.symbols)))
        delisted_at: dict[int, int] = {}
        changes: list[tuple[int, int, int]] = []
        for company in sorted(company_intervals):
            security = self._get_index(*company_intervals[company][0][:2])
            for symbol, since, until in company_intervals[company]:
                if since > EARLIEST:
                    changes.append((self.symbol_indices[symbol], since, security))
                for ts in (ts for ts in delisting_times[symbol] if since <= ts < until):
                    delisted_at[security], security = ts, self._get_index(symbol, ("delisted", ts))
                    if ts + 1 < until:
                        changes.append((self.symbol_indices[symbol], ts + 1, security))
        symbols, times, securities = np.array(changes, np.int64).reshape(-1, 3).T
        self._security_timeline = KeyedTimeline(symbols, times, securities)
        self._symbol_timeline = KeyedTimeline(securities, times, symbols)
        self.symbol_changes = symbols, times, securities
        """From each time on, the symbol with that index belongs to that security."""
        return delisted_at

    def to_indices(self, symbols: pl.Series) -> Ints:
        return symbols.cast(self._enum).to_physical().to_numpy().astype(np.int64)

    def resolve_securities(self, symbols: Ints, times: Ints) -> Ints:
        """Return the security of each symbol index in `symbols` at `times`."""
        defaults = symbols if self._is_identity else self.initial_securities[symbols]
        return self._security_timeline.lookup_values(symbols, times, defaults)

    def apply_remaps(self, securities: Ints, times: Ints, known: Ints) -> Ints:
        """Return the security of each print or order at `times`, after the remaps known at `known`."""
        latest = known.max(initial=EARLIEST) if self.remaps else EARLIEST
        for since, effective, source, target in self.remaps:
            if since <= latest:
                is_moved = (securities == source) & (times >= effective) & (times < since) & (known >= since)
                securities = np.where(is_moved, target, securities)
        return securities

    def compute_remap_components(self) -> Ints:
        """Return a symbol index for each security, which is equal for securities that a remap links."""
        components = self.first_symbols.copy()
        for remap in self.remaps:
            components[components == components[remap.source]] = components[remap.target]
        return components

    def get_first_symbol(self, security: int) -> str:
        return self.symbols[self.first_symbols.item(security)]

    def get_symbols(self, securities: Ints, times: Ints) -> pl.Series:
        indices = self._symbol_timeline.lookup_values(securities, times, self.first_symbols[securities])
        return pl.Series("instrument", self.symbols, pl.String).gather(indices)

    def list_symbols(self, securities: Ints) -> list[str]:
        symbols, _, owners = self.symbol_changes
        indices = np.union1d(self.first_symbols[securities], symbols[np.isin(owners, securities)])
        return [self.symbols[index] for index in indices.tolist()]

    def find_next_open(self, securities: Ints, times: Ints) -> Ints:
        """Return each of `times` if it is within a session, and otherwise the next open."""
        times = times.copy()
        symbols = self._calendars.gather(securities)
        for calendar in map(load_calendar, symbols.unique()):
            indices = np.flatnonzero(symbols == calendar.name)
            times[indices] = calendar.find_next_open(times[indices])
        return times

    def find_unassigned_intervals(self) -> pl.DataFrame:
        """Return the intervals from each rename or delisting until the symbol is next assigned."""
        renames = self.listings.filter(pl.col("previous_id").is_not_null(), state="renamed")
        reason = "renamed to " + pl.col("instrument")
        renamed = renames.select(instrument="previous_id", since="ts", reason=reason)
        delistings = self.listings.filter(state="delisted")
        delisted = delistings.select("instrument", since=pl.col("ts") + 1, reason=pl.lit("delisted first"))
        starts = pl.concat([renamed, delisted]).sort("since")
        assignments = self.listings.filter(pl.col("state").is_in(["listed", "renamed"]))
        ends = assignments.select("instrument", since="ts", until="ts").sort("since")
        joined = starts.join_asof(
            ends, on="since", by="instrument", strategy="forward", check_sortedness=False
        )
        return joined.with_columns(pl.col("until").fill_null(NEVER))
