"""Tracks the members of a universe. A membership applies once it is both available and effective."""

import heapq
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, Self

import polars as pl
from msgspec import structs

from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.errors import InputError, format_hint
from replay.events import Event, Instrument, Membership
from replay.kinds import KINDS, PartitionKey
from replay.reference.symbol_intervals import (
    LISTING_FIELDS,
    UNLISTED_ID_PREFIX,
    RenameComponents,
    SymbolInterval,
    build_symbol_intervals,
    link_symbols,
)
from replay.reference.symbols import INSTRUMENT
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import EARLIEST, LATEST

MEMBERSHIP = KINDS["universe"]
MEMBERSHIPS = PartitionKey(MEMBERSHIP)
MEMBERSHIP_PARTITIONS = (PartitionKey(INSTRUMENT), MEMBERSHIPS)
"""The events that decide membership, which follows a rename and never passes to a symbol's next holder."""
_get_listing = attrgetter(*LISTING_FIELDS)


class MembershipChange(NamedTuple):
    time: int
    instrument: str
    member: bool


class MembershipTracker:
    def __init__(self, name: str) -> None:
        self.name = name
        self.members: dict[str, Membership] = {}
        """By current symbol, the event that made each a member."""
        self._pending: dict[int, list[Instrument | Membership]] = {}
        """By the time from which they apply."""
        self._pending_times: list[int] = []
        """A heap of the keys of `_pending`."""
        self._listings: dict[str, dict[int, Instrument]] = {}
        self._memberships: dict[str, dict[int, Membership]] = {}
        self._components: RenameComponents = {}
        self._open_entries: dict[str, _OpenEntries] = {}
        """By the smallest symbol of each rename component."""

    @classmethod
    def from_snapshot(cls, snapshot: ReadSnapshot, name: str, as_of: int) -> Self:
        """Return the tracker at `as_of`. The snapshot's later events are pending until `advance_to`."""
        tracker = cls(name)
        memberships = Rows.concat([*fold.read_revisions(snapshot, MEMBERSHIP, Selection(), LATEST).values()])
        # A ranked universe exists from its definition on, also while nothing is eligible.
        known = memberships.get_distinct("universe").union(snapshot.base.state.feature_metadata.universes)
        if name not in known:
            raise InputError(f"the lake has no universe {name!r}{format_hint(str(name), sorted(known))}")
        for listings in fold.read_revisions(snapshot, INSTRUMENT, Selection(), LATEST).items():
            tracker.add_events(*listings)
        tracker.add_events(MEMBERSHIPS, memberships)
        tracker._apply_pending(as_of)
        return tracker

    def add_events(self, partition: PartitionKey, rows: Rows) -> None:
        """Queue events of one of `MEMBERSHIP_PARTITIONS`, in any order. A duplicate changes nothing."""
        if partition.kind is MEMBERSHIP and len(rows):
            rows = rows.filter(rows.map_strings("universe", self.name.__eq__, bool))
        events: Iterable[Event] = Batch({partition: rows}, LATEST)
        for event in events:
            assert isinstance(event, Instrument | Membership)
            if (time := max(event.available_at, event.ts)) not in self._pending:
                self._pending[time] = []
                heapq.heappush(self._pending_times, time)
            self._pending[time].append(event)

    def advance_to(self, until: int) -> list[MembershipChange]:
        """Apply the pending events up to and including `until`, and return the entries and exits in order."""
        changes = []
        while self._pending and (time := self._pending_times[0]) <= until:
            changes += self._apply_pending(time)
        return changes

    def _apply_pending(self, until: int) -> list[MembershipChange]:
        """Apply the events that are due by `until`, and return the net changes, dated `until`."""
        due, stored = list[Instrument | Membership](), list[Instrument | Membership]()
        while self._pending and self._pending_times[0] <= until:
            due += self._pending.pop(heapq.heappop(self._pending_times))
        for event in due:
            if isinstance(event, Membership):
                stored += [event] * _store_revision(self._memberships, event)
                continue
            stored += [event] * _store_revision(self._listings, event)
            if event.previous_id:
                link_symbols(self._components, event.instrument, event.previous_id)
        by_component: dict[str, list[Instrument | Membership]] = {}
        for event in stored:
            by_component.setdefault(min(self._get_linked_symbols(event.instrument)), []).append(event)
        return [
            MembershipChange(until, symbol, symbol in self.members)
            for component, events in by_component.items()
            for symbol in self._update_members(component, events)
        ]

    def _get_linked_symbols(self, symbol: str) -> set[str]:
        return self._components.get(symbol) or {symbol}

    def _update_members(self, component: str, events: list[Instrument | Membership]) -> set[str]:
        """Apply one component's new `events`, and return the symbols that entered or exited.

        Its history is evaluated again only after a listing, a revision or an event that is out of order.
        """
        symbols = self._get_linked_symbols(component)
        if self._memberships.keys().isdisjoint(symbols):
            return set()
        state = self._open_entries.get(component)
        appended = [event for event in events if isinstance(event, Membership) and not event.revision]
        if state is None or len(appended) < len(events) or any(each.ts <= state.last_ts for each in appended):
            state = _OpenEntries(_select_current_revisions(self._listings, symbols))
            appended = _select_current_revisions(self._memberships, symbols)
            self._open_entries[component] = state
        state.apply_events(appended)
        before = {symbol for symbol in symbols if self.members.pop(symbol, None)}
        after = {key: entry for key, entry in state.entries.items() if not key.startswith(UNLISTED_ID_PREFIX)}
        self.members |= after
        return before ^ after.keys()


class _OpenEntries:
    """The entries under the symbols of one rename component that no exit has ended."""

    def __init__(self, listings: list[Instrument]) -> None:
        self.entries: dict[str, Membership] = {}
        """By company id, which is the company's current symbol if it holds one."""
        self.last_ts = EARLIEST - 1
        self._entered_by_symbol: dict[str, str] = {}
        self._intervals: dict[str, list[SymbolInterval]] = {}
        for interval in build_symbol_intervals(map(_get_listing, listings)):
            self._intervals.setdefault(interval.instrument, []).append(interval)

    def apply_events(self, events: list[Membership]) -> None:
        """Apply `events`, whose `ts` are after `last_ts`.

        An exit ends the membership of the symbol's holder. If that is no member, the exit names a member by
        a former symbol, and ends the entry that was made under it.
        """
        entries = self.entries
        # An entry overrides an exit with the same `ts`: that is how a member list records a rename.
        for event in sorted(events, key=attrgetter("ts", "member", "instrument")):
            if event.retracted:
                continue
            company_id, self.last_ts = self._get_company_id(event), event.ts
            if event.member:
                entries[company_id], self._entered_by_symbol[event.instrument] = event, company_id
            elif entries.pop(company_id, None) is None:
                former_holder = self._entered_by_symbol.pop(event.instrument, company_id)
                if former_holder in entries and entries[former_holder].instrument == event.instrument:
                    del entries[former_holder]

    def _get_company_id(self, event: Membership) -> str:
        # An exit concerns the company that held the symbol until then.
        time, intervals = event.ts - (not event.member), self._intervals.get(event.instrument, ())
        for interval in intervals:
            if interval.since <= time < interval.until:
                return interval.company
        return event.instrument


def _store_revision[E: Event](facts: dict[str, dict[int, E]], event: E) -> bool:
    """Store `event` unless it, or a later revision, is stored already. Return whether it was stored."""
    by_ts = facts.setdefault(event.instrument, {})
    if (previous := by_ts.get(event.ts)) is not None and (
        event.revision < previous.revision or event == previous
    ):
        return False
    by_ts[event.ts] = event
    return True


def _select_current_revisions[E: Event](facts: dict[str, dict[int, E]], symbols: set[str]) -> list[E]:
    return [event for symbol in symbols for event in facts.get(symbol, {}).values() if not event.retracted]


def read_members(snapshot: ReadSnapshot, name: str, as_of: int) -> pl.DataFrame:
    """Return the membership event in effect for each member, under the member's symbol at `as_of`."""
    members = sorted(MembershipTracker.from_snapshot(snapshot, name, as_of).members.items())
    rows = [structs.astuple(structs.replace(event, instrument=symbol)) for symbol, event in members]
    return pl.DataFrame(rows, MEMBERSHIP.polars_schema, orient="row")
