"""Parses the instruments of a delivery, and assigns each new venue its calendar."""

import re
from collections.abc import Iterable

import polars as pl

from ingest.delivery import Options
from ingest.limits import MAX_VENUES
from replay import calendars
from replay.errors import InputError
from replay.events import MARKET_WIDE
from replay.kinds import Kind
from replay.lake.state import Settings
from replay.options import occ_terms
from replay.parsing.column_parser import ColumnParser

type StringColumn = pl.Series | str
"""A string for each row, or one string for all rows."""

_INSTRUMENT = re.compile(r"[^:\s]+:.", re.DOTALL)
_OCC_PADDING = re.compile(r"^(OPRA:\S+) +(?=[0-9]{6}[CP][0-9]{8}$)")
_MAX_LISTED_VENUES = 10


def parse_instruments(
    parser: ColumnParser, kind: Kind, options: Options, settings: Settings
) -> tuple[StringColumn, StringColumn]:
    """Return each row's instrument and calendar name."""
    origin, has_column = parser.origin, "instrument" in parser.frame
    column, distinct = parser.parse_identifiers("instrument") if has_column else (None, [])
    if options.instrument is not None:
        if (count := len(distinct)) > 1:
            raise InputError(f"{origin} holds {count} instruments, so give --venue rather than --instrument")
        column, distinct = None, [options.instrument.strip()]
    elif column is None and kind.is_custom:
        return MARKET_WIDE, _register_calendar(MARKET_WIDE, None, settings)
    elif column is None:
        raise InputError(f"{origin} does not name its instrument: give --instrument VENUE:SYMBOL")
    elif None in distinct:
        parser.reject_rows(column.is_null() & (not kind.is_custom), "instrument", "names no instrument")
        column = column.fill_null(MARKET_WIDE)
    symbols = [symbol or MARKET_WIDE for symbol in distinct]
    names = qualify_symbols(symbols, options)

    def reject_symbols(mask: pl.Series, reason: str) -> None:
        if column is None:
            raise InputError(f"the instrument {options.instrument!r} {reason}")
        parser.reject_rows(column.is_in(pl.Series(symbols).filter(mask).to_list()), "instrument", reason)

    # Only a cell can be market-wide, not `options.instrument`.
    if not all(map(_INSTRUMENT.match, names if column is None else filter(None, names))):
        is_malformed = pl.Series([name != MARKET_WIDE and not _INSTRUMENT.match(name) for name in names])
        reject_symbols(is_malformed, "is not VENUE:SYMBOL; give the venue with it, or with --venue")
    venues = [name.partition(":")[0] for name in names]
    distinct_venues = set(venues)
    # An adjustment names an option root, not a contract.
    if "OPRA" in distinct_venues and kind.name != "option_adjustment":
        is_invalid = pl.first().str.starts_with("OPRA:") & occ_terms(pl.first()).is_null()
        if (is_malformed := pl.DataFrame({"name": names}).select(is_invalid).to_series()).any():
            reject_symbols(is_malformed, "is no OCC option symbol, such as AAPL240119C00150000")

    new_venues = distinct_venues - settings.calendars.keys()
    if new_venues and len(settings.calendars) + len(new_venues) > MAX_VENUES:
        raise InputError(f"{origin} would bring the lake past its limit of {MAX_VENUES:,} venues")
    calendar_names = {_register_calendar(venue, options.calendar, settings) for venue in distinct_venues}
    if column is None or len(names) == 1:
        return names[0], calendar_names.pop()
    instruments = column if names == symbols else column.replace_strict(symbols, names)
    if len(calendar_names) == 1:
        return instruments, calendar_names.pop()
    return instruments, column.replace_strict(symbols, [settings.calendars[venue] for venue in venues])


def qualify_symbols(symbols: list[str], options: Options) -> list[str]:
    if options.venue is not None:
        # A symbol may contain a colon, as BTC/USDT:USDT does, so every symbol without the prefix gets it.
        prefix = f"{options.venue.strip()}:"
        symbols = [
            symbol if symbol.startswith(prefix) or not symbol else prefix + symbol for symbol in symbols
        ]
    return [_OCC_PADDING.sub(r"\1", name) if " " in name else name for name in symbols]


def _register_calendar(venue: str, requested: str | None, settings: Settings) -> str:
    """Return the calendar name of `venue`, and store it in `settings` if the venue is new."""
    stored = settings.calendars.get(venue)
    if requested is None or venue == MARKET_WIDE:
        return settings.calendars.setdefault(venue, stored or calendars.get_default_calendar_name(venue))
    name = calendars.normalize_calendar_name(requested)
    if settings.calendars.setdefault(venue, name) != name:
        raise InputError(f"this lake's {venue} events use the calendar {stored}, which cannot become {name}")
    return name


def describe_new_venues(venues: Iterable[str], options: Options) -> list[str]:
    """Return a report note that names the new `venues` whose calendar is 24/7 only by default."""
    unknown = sorted(venue for venue in venues if venue and calendars.find_calendar_name(venue) is None)
    if options.calendar is not None or not unknown:
        return []
    names = ", ".join(unknown[:_MAX_LISTED_VENUES]) + (", ..." if len(unknown) > _MAX_LISTED_VENUES else "")
    return [f"new venue {names}: calendar 24/7 UTC. For sessions, undo this version and give --calendar"]
