"""Publication lags. A lake remembers one for each source, kind and venue, in `Settings.lags_ns`.

A key that is a source's name alone is that source's lag for every kind and venue without a key of its own.
Release 0.2.0 wrote such keys, and `limit_source_lags` keeps them from spreading.
"""

from collections import Counter
from datetime import timedelta

import numpy as np
import polars as pl

from replay.arrays import Ints, mark_run_starts
from replay.calendars import get_venue
from replay.kinds import Kind
from replay.lake.log import Snapshot
from replay.lake.state import Settings

_SEPARATOR = "\t"


def get_lags(settings: Settings, kind: Kind, frame: pl.DataFrame) -> Ints:
    """Return the lag in nanoseconds of each row of `frame`, by its `source` and `instrument`."""
    if not any(settings.lags_ns.values()):
        return np.zeros(len(frame), np.int64)
    series = _list_series(frame)
    lags_ns = [
        settings.lags_ns.get(_build_key(source, kind, get_venue(instrument)), settings.lags_ns.get(source, 0))
        for source, instrument in series.rows()
    ]
    if len(set(lags_ns)) == 1:
        return np.full(len(frame), lags_ns[0])
    series = series.with_columns(lag_ns=pl.Series(lags_ns, dtype=pl.Int64))
    return frame.join(series, ["source", "instrument"], maintain_order="left")["lag_ns"].to_numpy()


def find_lagged_rows(settings: Settings, kind: Kind, frame: pl.DataFrame) -> pl.Series:
    """Return a mask: true where a lag, even of zero, is set for the row's source, kind and venue."""
    venue = pl.col("instrument").str.extract("^([^:]*)")
    keys = pl.concat_str("source", pl.lit(kind.name), venue, separator=_SEPARATOR)
    is_lagged = keys.is_in(list(settings.lags_ns))
    if _list_series(frame).select(is_lagged.all()).item():
        return pl.repeat(True, len(frame), eager=True)
    return frame.select(is_lagged).to_series()


def store_lag(settings: Settings, kind: Kind, frame: pl.DataFrame, lag_ns: int) -> None:
    """Set `lag_ns` for each source and venue in `frame`."""
    for source, instrument in _list_series(frame).rows():
        settings.lags_ns[_build_key(source, kind, get_venue(instrument))] = lag_ns


def limit_source_lags(settings: Settings, kind: Kind, frame: pl.DataFrame, base: Snapshot) -> None:
    """Exempt from source-wide lags each venue in `frame` for which `base` has no series of `kind`."""
    if sources := [key for key, lag_ns in settings.lags_ns.items() if lag_ns and _SEPARATOR not in key]:
        stored_venues = set(map(get_venue, base.catalog.filter(kind=kind.name)["instrument"]))
        for venue in set(map(get_venue, frame["instrument"].unique())) - stored_venues:
            for source in sources:
                settings.lags_ns.setdefault(_build_key(source, kind, venue), 0)


def count_lags(kind: Kind, lags_ns: Ints, counts: Counter[str]) -> None:
    """Add to `counts` the number of rows that each non-zero lag delays."""
    for lag_ns in np.unique(lags_ns[mark_run_starts(lags_ns)]).tolist():
        if lag_ns:
            row_count = int(np.count_nonzero(lags_ns == lag_ns))
            counts[f"{kind.name} rows with a lag of {timedelta(microseconds=lag_ns / 1000)}"] += row_count


def _list_series(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `source` and `instrument` for at least one row of each source and venue in `frame`."""
    series = frame["source", "instrument"]
    if len(series):
        source, instrument = series.row(0)
        # Most frames have one of each, and comparing is several times faster than hashing.
        is_same_venue = series["instrument"].str.starts_with(f"{get_venue(instrument)}:")
        if is_same_venue.all() and (series["source"] == source).all():
            return series.head(1)
    return series.unique()


def _build_key(source: str, kind: Kind, venue: str) -> str:
    return _SEPARATOR.join((source, kind.name, venue))
