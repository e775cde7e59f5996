import numpy as np
import polars as pl
import pytest

import ingest
from ingest.commit.imports import store_batches
from ingest.delivery import Delivery
from ingest.transaction.matching import compute_group_ids
from ingest.transaction.spans import Spans, sort_by_series
from replay.columnar.rows import Rows
from replay.times import EARLIEST, LATEST
from tests.support.helpers import make_bars, read_events


def generate_tied_rows(seed):
    """Return rows whose range of `ts` makes the sort key drop low bits, which ties the close ones."""
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "instrument": random.choice(["X:b", "X:a", "X:é", "X:B", "X:c"], 400),
            "ts": random.choice([EARLIEST, 0, 1, 2, 3, 9, LATEST], 400),
            "available_at": random.integers(0, 3, 400),
            "revision": random.integers(0, 2, 400),
            "side": pl.Series(["buy", "sell", None]).gather(random.integers(0, 3, 400)),
            "price": np.arange(400.0),
        }
    )


@pytest.mark.parametrize(
    "columns", [["instrument", "ts"], ["instrument", "ts", "side", "revision"], ["instrument", "side"]]
)
def test_group_id_is_the_index_of_the_first_equal_row(columns):
    frame, first_indices = generate_tied_rows(0), {}
    parts = [Rows.from_frame(part) for part in (frame[:1], frame[:0], frame[1:150], frame[150:])]
    expected = [first_indices.setdefault(row, index) for index, row in enumerate(frame[columns].rows())]
    assert np.concatenate(compute_group_ids(parts, columns)).tolist() == expected


def test_sort_by_series_equals_a_stable_sort():
    frame = generate_tied_rows(1)
    expected = frame.sort("instrument", "ts", "available_at", "revision", maintain_order=True)
    assert sort_by_series(Rows.from_frame(frame)).to_frame(frame.columns).equals(expected)


@pytest.mark.parametrize("count", [3, 300])
def test_union_of_spans_equals_the_spans_of_all_rows(count):
    random = np.random.default_rng(2)
    frame = pl.DataFrame(
        {name: random.integers(0, 500, 900) for name in ("instrument", "ts", "available_at")}
    )
    frame = frame.with_columns(instrument=pl.format("X:{}", "instrument"))
    parts = [frame[:count], frame[count:-count], frame[-count:]]
    union = Spans.union([Spans.from_rows(Rows.from_frame(part)) for part in parts])
    bounds = frame.group_by("instrument").agg(pl.min("ts"), last=pl.max("ts"), since=pl.min("available_at"))
    assert list(zip(union.instruments, union.first_ts, union.last_ts, union.since, strict=True)) == sorted(
        bounds.rows()
    )


def test_chunked_revisions_give_the_same_events(tmp_path, monkeypatch):
    frame = pl.concat(
        make_bars([100 + index % 13 for index in range(90)], instrument=f"X:{name}") for name in "abc"
    )
    changed = frame.with_columns(volume=pl.when(pl.int_range(270) % 3 == 0).then(7.0).otherwise("volume"))
    counts = []
    for name in ("unchunked", "chunked"):
        ingest.append(tmp_path / name, "bar", frame[20:250])
        counts.append(ingest.append(tmp_path / name, "bar", changed, clock=lambda: 18 * 10**17).counts)
        monkeypatch.setattr("ingest.transaction.transaction.CHUNK_ROWS", 40)
        monkeypatch.setattr("ingest.transaction.transaction._SAMPLES_PER_CHUNK", 40)
        monkeypatch.setattr("ingest.reconcile.revisions.CHUNK_ROWS", 40)
    assert read_events(tmp_path / "chunked") == read_events(tmp_path / "unchunked")
    assert [(count["corrections"], count["already stored"]) for count in counts] == [(77, 153)] * 2


def test_retraction_on_the_line_of_a_trade_without_id_retracts_that_trade(lake):
    def build_trades(prices, **columns):
        return pl.DataFrame({"instrument": "X:A", "ts": "2024-01-01", "price": prices, "size": 1.0} | columns)

    ingest.append(lake, "trade", build_trades([1.0, 2.0, 3.0]))
    retraction_columns = {
        "line": [1, 2, 3, 1],
        "retracted": [False] * 3 + [True],
        "available_at": [None] * 3 + ["2024-01-02"],
    }
    delivery = Delivery("trade", build_trades([3.0, 1.0, 2.0, 3.0], **retraction_columns))
    store_batches(lake, [delivery], ingest.Options(), "test")
    assert [(trade.trade_id, trade.price, trade.retracted) for trade in read_events(lake)][2:] == [
        ("2", 3, False),
        ("2", 3, True),
    ]
