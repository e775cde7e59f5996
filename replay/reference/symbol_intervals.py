"""Derives from listings, renames and delistings which company held each symbol in which interval."""

from collections.abc import Iterable, Iterator
from itertools import count, groupby
from operator import itemgetter
from typing import NamedTuple

import polars as pl

from replay.calendars import get_venue
from replay.times import EARLIEST, LATEST

LISTING_FIELDS = ["instrument", "ts", "state", "permanent_id", "previous_id"]
type Listing = tuple[str, int, str, str | None, str | None]
type RenameComponents = dict[str, set[str]]
"""Maps each symbol that occurs in a rename to all the symbols that renames link it to, itself included."""

UNLISTED_ID_PREFIX = " "
"""Starts the id of a company whose symbol was reassigned. No instrument starts with a space."""

# The order in which events with equal `ts` apply.
_RELEASE, _ACQUIRE, _OTHER = range(3)


class SymbolInterval(NamedTuple):
    """`company` held `instrument` in [since, until). A company's id is the last symbol that it holds."""

    instrument: str
    since: int
    until: int
    company: str


def qualify_previous_id(instrument: str, previous_id: str) -> str:
    """Return `previous_id` as VENUE:SYMBOL. Without a venue, it is on the venue of `instrument`.

    A symbol can contain a colon, as BTC/USDT:USDT does. So another venue's prefix counts as one only if it
    contains no slash, and `previous_id` has at least as many colons as `instrument`.
    """
    venue, (prefix, colon, _) = get_venue(instrument), previous_id.partition(":")
    is_other_venue = "/" not in prefix and previous_id.count(":") >= instrument.count(":")
    return previous_id if colon and (prefix == venue or is_other_venue) else f"{venue}:{previous_id}"


def qualify_previous_ids(listings: pl.DataFrame) -> pl.DataFrame:
    """Return `listings` with every `previous_id` as VENUE:SYMBOL."""
    renames = listings.select("instrument", "previous_id").with_row_index().drop_nulls()
    qualified = pl.Series([qualify_previous_id(*row[1:]) for row in renames.iter_rows()], dtype=pl.String)
    return listings.with_columns(listings["previous_id"].scatter(renames["index"], qualified))


def link_symbols(components: RenameComponents, instrument: str, previous_id: str) -> None:
    """Merge the components of a rename's two symbols in place."""
    symbols = instrument, qualify_previous_id(instrument, previous_id)
    merged = {linked for symbol in symbols for linked in components.get(symbol, [symbol])}
    components |= dict.fromkeys(merged, merged)


def build_component_ids(listings: pl.DataFrame) -> dict[str, str]:
    """Map each symbol that occurs in a rename to the smallest symbol of its rename component."""
    components: RenameComponents = {}
    for instrument, previous_id in listings.select("instrument", "previous_id").drop_nulls().iter_rows():
        link_symbols(components, instrument, previous_id)
    return {symbol: min(component) for symbol, component in components.items()}


def find_linked_symbols(listings: pl.DataFrame, symbols: Iterable[str]) -> set[str]:
    """Return `symbols` and all those that the renames in `listings` link them to."""
    component_ids, found = build_component_ids(listings), set(symbols)
    selected_ids = {component_ids[symbol] for symbol in found & component_ids.keys()}
    return found | {symbol for symbol, component_id in component_ids.items() if component_id in selected_ids}


def build_symbol_intervals(listings: Iterable[Listing]) -> list[SymbolInterval]:
    """Return the intervals of every symbol that has had more than one holder."""
    holders: dict[str, tuple[int, int]] = {}
    """By symbol: the number of the company that holds it, and the start of that interval."""
    intervals: list[tuple[str, int, int, int]] = []
    company_numbers = count()

    def release_symbol(symbol: str, ts: int) -> int:
        company, since = holders.get(symbol) or (next(company_numbers), EARLIEST)
        intervals.append((symbol, since, ts, company))
        holders[symbol] = next(company_numbers), ts
        return company

    for ts, changes in groupby(_iter_symbol_changes(listings), key=itemgetter(0)):
        moves = {symbol: previous for _, symbol, previous in changes}
        # All symbols are released before any is acquired, since two companies can swap theirs.
        affected = filter(None, dict.fromkeys([*moves, *moves.values()]))
        released = {symbol: release_symbol(symbol, ts) for symbol in affected}
        holders |= {symbol: (released.pop(old), ts) for symbol, old in moves.items() if old in released}

    company_ids = {company: symbol for symbol, (company, _) in holders.items()}
    intervals += [(symbol, since, LATEST + 1, company) for symbol, (company, since) in holders.items()]
    return [
        SymbolInterval(symbol, since, until, company_ids.get(company, f"{UNLISTED_ID_PREFIX}{company}"))
        for symbol, since, until, company in intervals
    ]


def _iter_symbol_changes(listings: Iterable[Listing]) -> Iterator[tuple[int, str, str | None]]:
    """Yield the `ts` and symbol of each reassignment, and for a rename the new holder's previous symbol."""
    steps: list[tuple[int, int, str, str, str | None, str | None]] = []
    for symbol, ts, state, permanent_id, previous_id in listings:
        if state == "renamed" and previous_id and (old := qualify_previous_id(symbol, previous_id)) != symbol:
            steps.append((ts, _RELEASE, old, state, None, None))
            steps.append((ts, _ACQUIRE, symbol, state, permanent_id, old))
        else:
            steps.append((ts, _OTHER, symbol, state, permanent_id, None))

    known: dict[str, tuple[str | None, str | None]] = {}
    """By symbol: its last state and permanent id. A rename resets both for either symbol."""
    for ts, phase, symbol, state, permanent_id, previous in sorted(steps, key=itemgetter(0, 1)):
        last_state, last_id = known.get(symbol, (None, None)) if phase == _OTHER else (None, None)
        if permanent_id is None or last_id is None:
            is_other_company = (last_state, state) == ("delisted", "listed")
        else:
            is_other_company = permanent_id != last_id
        if previous or is_other_company:
            yield ts, symbol, previous
        known[symbol] = state, last_id if permanent_id is None else permanent_id
