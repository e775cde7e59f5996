"""Keeps the ranked universes current.

Every membership is decided at its own `ts` from the stream up to then. So a change affects only the
memberships from its `available_at` on, and a correction does not alter past rebalances.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl

from ingest.derive.liquidity import (
    LOOKBACK_NS,
    ListingHistory,
    ListingState,
    TurnoverRanker,
    get_turnover_series,
)
from ingest.derive.pruned import get_prune_watermarks
from ingest.derive.reconciliation import load_stored_events, reconcile_derived_events
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.calendars import Calendar, resolve_calendar
from replay.columnar.rows import Rows
from replay.events import RANKED
from replay.kinds import BAR, TRADE, PartitionKey
from replay.lake.state import UniverseDefinition as UniverseDefinition
from replay.reference.membership import MEMBERSHIPS
from replay.reference.symbols import INSTRUMENT
from replay.reference.validity import select_current_revisions
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

RANK_BUFFER_PERCENT = 130

_LISTINGS = PartitionKey(INSTRUMENT)
_MEMBER_SCHEMA = {"instrument": pl.String, "ts": pl.Int64}
_DECISION_SCHEMA = {**_MEMBER_SCHEMA, "member": pl.Boolean, "rank": pl.Int64, "reason": pl.String}


def get_universe_definitions(transaction: Transaction) -> dict[str, UniverseDefinition]:
    return transaction.state.feature_metadata.universes


def define_universe(transaction: Transaction, name: str, definition: UniverseDefinition) -> None:
    metadata = transaction.state.feature_metadata
    if metadata.universes.get(name) != definition:
        metadata.universes = metadata.universes | {name: definition}
        _rebuild_universe(transaction, name, definition, EARLIEST)


def load_memberships(transaction: Transaction, name: str) -> pl.DataFrame:
    """Return every stored event of the universe `name`."""
    spans = transaction.get_series_spans(MEMBERSHIPS)
    return load_stored_events(transaction, MEMBERSHIPS, spans).filter(universe=name)


def rank_universes(transaction: Transaction, changes: Mapping[PartitionKey, Spans]) -> None:
    """Recompute the rebalances, renames and delistings that `changes` affect or that are due."""
    if not changes or not (definitions := get_universe_definitions(transaction)):
        return
    since = {partition: int(spans.since.min(initial=LATEST)) for partition, spans in changes.items()}
    prices_since = min((time for key, time in since.items() if key.kind in (BAR, TRADE)), default=LATEST)
    recompute_ts = changes[MEMBERSHIPS].bounds[0] if MEMBERSHIPS in changes else LATEST
    for name, definition in definitions.items():
        start = min(since.get(_LISTINGS, LATEST), recompute_ts)
        # A rebalance at exactly `now` is among the scheduled recomputes.
        if prices_since < transaction.now:
            start = min(start, _find_next_rebalance(transaction, definition, prices_since))
        if start <= transaction.now:
            _rebuild_universe(transaction, name, definition, start)


def _list_rebalances(
    transaction: Transaction, definition: UniverseDefinition, start: int, end: int
) -> list[int]:
    """Return the midnights that start a period, from `start` up to the first at or after `end`.

    They are midnights at the venue, or else in UTC.
    """
    venue = definition.venue
    calendar = Calendar() if venue is None else resolve_calendar(venue, transaction.settings.calendars)
    first_day, last_day = calendar.to_day(np.maximum([start, max(start, end)], EARLIEST + 3720 * DAY) - 1)
    days = np.arange(first_day, last_day + 1)
    period_ends = Calendar().compute_buckets(days * DAY, parse_timeframe(definition.every))[1]
    rebalances: list[int] = calendar.to_midnight(np.unique(period_ends) // DAY).tolist()
    return rebalances


def _find_next_rebalance(transaction: Transaction, definition: UniverseDefinition, time: int) -> int:
    return _list_rebalances(transaction, definition, time, time)[0]


def _rebuild_universe(
    transaction: Transaction, name: str, definition: UniverseDefinition, start: int
) -> None:
    stored = load_memberships(transaction, name).filter(source=RANKED)
    if len(stored):
        # Decisions made from prices that have since been pruned must not change.
        watermarks, sources = get_prune_watermarks(transaction), get_turnover_series(transaction)
        pruned_ts = max((watermarks[key] for key in sources if key in watermarks), default=EARLIEST)
        start = max(start, pruned_ts + LOOKBACK_NS)
    earlier = select_current_revisions(stored.filter(pl.col("ts") < start), list(_MEMBER_SCHEMA))
    members = earlier.sort("ts").unique("instrument", keep="last").filter("member")
    builder = _UniverseBuilder(transaction, definition, dict(members.select("instrument", "ts").iter_rows()))
    due_ns = builder.advance_from(start)
    transaction.schedule_recompute(due_ns, MEMBERSHIPS, due_ns, [name])

    expected = pl.DataFrame(builder.decisions, _DECISION_SCHEMA, orient="row").with_columns(available_at="ts")
    stored = stored.filter(pl.col("ts") >= start)
    if names := {*expected["instrument"], *stored["instrument"]}:
        rows = Rows.from_frame(expected).with_constants(universe=name, source=RANKED, retracted=False)
        spans = Spans.from_bounds(list(names), start, LATEST, start)
        reconcile_derived_events(transaction, MEMBERSHIPS, rows, stored, spans)


class _UniverseBuilder:
    """Computes a universe's membership changes in time order. `members` maps each to its entry time."""

    def __init__(
        self, transaction: Transaction, definition: UniverseDefinition, members: dict[str, int]
    ) -> None:
        self._transaction, self._definition, self._members = transaction, definition, members
        self.decisions: list[tuple[str, int, bool, int | None, str]] = []
        self._listings = ListingHistory(transaction)
        self._state: ListingState | None = None
        """The state under which `members` are listed, and have their current symbols."""

    def advance_from(self, start: int) -> int:
        """Compute the decisions from `start` to the present. Return when the next one can occur."""
        transaction, now = self._transaction, self._transaction.now
        bounds = [spans.bounds for spans in get_turnover_series(transaction).values()]
        first_price_ts = min((first_ts for first_ts, _ in bounds), default=now)
        last_price_ts = max((last_ts for _, last_ts in bounds), default=EARLIEST)
        time = start if self._members else max(start, min(first_price_ts, now))
        # The first rebalance without prices removes every member, and later ones change nothing.
        end = min(now, last_price_ts + LOOKBACK_NS) + 1
        rebalances = _list_rebalances(transaction, self._definition, time, end)
        ranker = TurnoverRanker(transaction, self._listings, self._definition)
        rankings = ranker.iter_rankings([rebalance for rebalance in rebalances if rebalance <= now])
        for rebalance in rebalances:
            while (time := self._listings.find_next_event(self._members, time, rebalance)) <= now:
                self._update_members(time, next(rankings) if time == rebalance else None)
                if (time := time + 1) > rebalance:
                    break
            else:
                return time
        return _find_next_rebalance(transaction, self._definition, now + 1)

    def _update_members(self, time: int, ranking: list[str] | None) -> None:
        """Apply the renames and delistings at `time`, and the `ranking` if it is a rebalance."""
        previous, definition = self._members, self._definition
        members = dict(previous)
        causes: dict[str, tuple[int | None, str]] = {}
        if (state := self._listings.get_state(time)) is not self._state:
            self._state, members = state, {}
            entries = pl.DataFrame(list(previous.items()), _MEMBER_SCHEMA, orient="row")
            companies = state.symbol_map.get_company_ids(entries)
            listed_mask = state.are_listed(companies)
            for name, company, is_listed in zip(previous, companies, listed_mask, strict=True):
                if not is_listed:
                    causes.setdefault(name, (None, "delisted"))
                elif company == name:
                    members[name] = previous[name]
                else:
                    members[company] = time
                    causes[name] = causes[company] = None, "renamed"

        if ranking is not None:
            ranks = {name: rank for rank, name in enumerate(ranking, 1)}
            for name in list(members):
                if name not in ranks or 100 * ranks[name] > RANK_BUFFER_PERCENT * definition.top:
                    del members[name]
                    causes[name] = ranks.get(name), "rank" if name in ranks else "ineligible"
            for name in [name for name in ranks if name not in members][: definition.top - len(members)]:
                members[name], causes[name] = time, (ranks[name], "rank")

        self._members = members
        for name, (rank, reason) in causes.items():
            if members.get(name) == time or (name in previous and name not in members):
                self.decisions.append((name, time, name in members, rank, reason))
