"""What the tests of reads share: facts to store, and short ways to look at a result."""

import polars as pl

import ingest
from replay.times import to_text


def append_rows(lake, kind, *rows, **options):
    return ingest.append(lake, kind, pl.DataFrame(list(rows), infer_schema_length=None), **options)


def make_split(instrument, ex_date, ratio, **more):
    return {"instrument": instrument, "action": "split", "ts": ex_date, "ratio": float(ratio), **more}


def make_dividend(instrument, ex_date, amount, **more):
    return {"instrument": instrument, "action": "dividend", "ts": ex_date, "amount": float(amount), **more}


def make_listing(instrument, ts, state="listed", **more):
    return {"instrument": instrument, "ts": ts, "state": state, **more}


def make_rename(old, new, ts, **more):
    return make_listing(new, ts, "renamed", previous_id=old, **more)


def make_membership(instrument, ts, member=True, universe="top", **more):
    return {"instrument": instrument, "ts": ts, "universe": universe, "member": member, **more}


def to_tuples(frame, *columns):
    """The rows as tuples, with times as text."""
    times = [
        pl.Series(name, [ns and to_text(ns) for ns in frame[name].cast(pl.Int64)], pl.String)
        for name in columns
        if frame[name].dtype == pl.Datetime
    ]
    return frame.with_columns(times).select(columns).rows()
