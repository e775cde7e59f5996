import random

import numpy as np
import polars as pl
import pytest

from replay import Batch
from replay.columnar.order import argsort_times
from replay.columnar.rows import Rows
from replay.kinds import TRADE, PartitionKey

COLUMNS = ["available_at", "instrument", "ts", "trade_id", "revision"]


def get_sort_key(row):
    *first, trade_id, revision = row
    return *first, (0, int(trade_id), "") if trade_id.isdecimal() else (1, 0, trade_id), revision


@pytest.mark.parametrize("are_sorted", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_runs_with_many_ties_merge_as_a_plain_sort_orders_them(seed, are_sorted):
    pick = random.Random(seed)
    choices = [range(pick.randint(1, 9)), ["S:a", "S:B", "S:é"], range(2), ["9", "10", "a"], range(2)]
    trades = sorted({tuple(map(pick.choice, choices)) for _ in range(pick.randint(1, 90))}, key=get_sort_key)
    runs = [[] for _ in range(pick.randint(1, 4))]
    for trade in trades if are_sorted else pick.sample(trades, len(trades)):
        pick.choice(runs).append(trade)

    parts = [Rows.from_frame(pl.DataFrame(run, COLUMNS, orient="row")) for run in runs if run]
    batch = Batch.from_runs([(PartitionKey(TRADE), rows) for rows in parts], 9, are_sorted)
    assert batch.get_rows("trade").to_frame(COLUMNS).rows() == trades


@pytest.mark.parametrize("max_run_length", [1, 10, 400])
def test_times_with_runs_of_any_length_sort_stably(max_run_length):
    generator = np.random.default_rng(0)
    times = generator.integers(-5, 5, 300).repeat(generator.integers(1, max_run_length + 1, 300))
    assert argsort_times(times).tolist() == sorted(range(len(times)), key=times.__getitem__)
