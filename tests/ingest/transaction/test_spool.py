import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
from ingest.commit.imports import store_batches
from ingest.delivery import Delivery
from ingest.transaction import spool
from replay.kinds import TRADE, PartitionKey
from tests.support.helpers import read_events


def test_spilled_import_returns_all_rows_in_chunks_of_disjoint_ts(monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFERED_ROWS", 200)
    monkeypatch.setattr(spool, "_SAMPLE_INTERVAL_ROWS", 4)
    random, count = np.random.default_rng(0), 1000
    rows = pl.DataFrame({"ts": random.integers(0, 300, count), "line": np.arange(count)}).with_columns(
        instrument=pl.format("X:{}", pl.col("line") // 3),
        trade_id=pl.col("line").cast(pl.String),
        side=pl.when(pl.col("line") > 700, pl.col("ts") % 2 == 0).then(pl.lit("buy")),
        dated=pl.col("line") % 3 == 0,
        file=pl.lit(0, pl.Int32),
    )
    buffer = spool.Spool()
    for part in rows.iter_slices(70):
        buffer.add(PartitionKey(TRADE), part)

    chunks = list(buffer.iter_frames(PartitionKey(TRADE)))
    buffer.close()
    assert max(map(len, chunks)) <= 200
    assert sum(chunk["ts"].n_unique() for chunk in chunks) == rows["ts"].n_unique()
    assert_frame_equal(*(frame.sort("ts", maintain_order=True) for frame in (pl.concat(chunks), rows)))


@pytest.mark.parametrize("max_buffered_rows", [8, 200])
def test_last_line_of_a_moved_action_wins_at_any_buffer_size(lake, monkeypatch, max_buffered_rows):
    monkeypatch.setattr(spool, "MAX_BUFFERED_ROWS", max_buffered_rows)

    def import_files(*files):
        rows = [[("SIM:A", "dividend", "D", *row) for row in file] for file in files]
        columns = ["instrument", "action", "action_id", "ts", "amount", "available_at"]
        frames = [pl.DataFrame(file, columns, orient="row") for file in rows]
        deliveries = [
            Delivery("corporate_action", frame, f"{index}.csv") for index, frame in enumerate(frames)
        ]
        store_batches(lake, deliveries, ingest.Options(), "files")

    monday, tuesday = "2024-01-01T12:00Z", "2024-01-02T12:00Z"
    first = [("2024-02-01", 1.0, monday), ("2024-02-01", 2.0, tuesday)]
    import_files(first)
    import_files(*[first] * 4, [("2024-02-09", 3.0, monday), ("2024-02-05", 4.0, tuesday)])
    assert [action.amount for action in read_events(lake)] == [1, 2, 3, 4]
