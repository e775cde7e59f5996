"""Defines a ranked universe."""

import time
from numbers import Integral

from ingest.commit.lake_writer import open_writer
from ingest.delivery import Report
from ingest.derive.liquidity import get_turnover_series
from ingest.derive.universe import define_universe, load_memberships
from ingest.reconcile.filings import LISTINGS
from ingest.transaction.transaction import Transaction
from replay.calendars import get_venue
from replay.errors import InputError, format_hint
from replay.events import RANKED
from replay.lake.state import UniverseDefinition
from replay.lake.storage import Location
from replay.timeframes import parse_timeframe
from replay.times import Clock

MAX_MEMBERS = 1_000_000
MAX_NAME_LENGTH = 200


def universe(
    lake: Location,
    name: str,
    top: int,
    *,
    venue: str | None = None,
    type: str | None = None,
    every: str = "1mo",
    clock: Clock = time.time_ns,
) -> Report:
    """Maintain the `top` most liquid instruments as a universe, over the stored history and from now on.

    `every` is the time between rebalances, in days, weeks or months. Defining a name again rebuilds it.
    """
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise InputError(f"{name!r} cannot name a universe: give 1 to {MAX_NAME_LENGTH} printable characters")
    if isinstance(top, bool) or not isinstance(top, Integral) or not 0 < int(top) <= MAX_MEMBERS:
        raise InputError(f"--top is a count from 1 to {MAX_MEMBERS:,}, not {top!r}")
    period = parse_timeframe(every)
    if period.is_intraday:
        raise InputError(f"--every is a number of days, weeks or months, such as 1w, not {every!r}")

    def apply_definition(transaction: Transaction) -> None:
        if (load_memberships(transaction, name)["source"] != RANKED).any():
            raise InputError(
                f"the universe {name!r} was imported, so it cannot be ranked: choose another name"
            )
        _validate_filters(transaction, venue, type)
        define_universe(transaction, name, UniverseDefinition(int(top), venue, type, period.name))

    with open_writer(lake, clock) as writer:
        return writer.commit(f"universe {name}", apply_definition, backdate=True)


def _validate_filters(transaction: Transaction, venue: str | None, type: str | None) -> None:
    """Raise `InputError` if `venue` or `type` matches nothing in a lake that has prices."""
    series = get_turnover_series(transaction).values()
    venues = {get_venue(name) for spans in series for name in spans.instruments}
    if not venues:
        return
    if venue is not None and venue not in venues:
        raise InputError(f"the lake has no prices from the venue {venue!r}{format_hint(venue, venues)}")
    if type is not None:
        listings = transaction.load_rows(LISTINGS, transaction.get_series_spans(LISTINGS), columns=["type"])
        types = listings.get_series("type").drop_nulls().unique()
        if type.lower() not in types.str.to_lowercase():
            raise InputError(
                f"no instrument event in the lake gives the type {type!r}{format_hint(type, types)}"
            )
