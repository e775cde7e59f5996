"""A frame's time column can have a fixed offset, which Polars has no zone for."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from replay import Lake
from replay.backtest import backtest
from replay.times import to_ns
from tests.support.helpers import make_bars, read_events

CONVERTERS = {
    "pandas": lambda frame: frame,
    "index": lambda frame: frame.set_index(frame.columns[0]),
    "objects": lambda frame: frame.astype({frame.columns[0]: object}),
    "arrow": pa.table,
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_fixed_offset_works_in_append_joins_and_orders(lake, convert):
    times = pd.to_datetime(["2024-01-01T06:30+05:30"])
    trades = pd.DataFrame({"ts": times, "instrument": "SIM:B", "price": 5.0, "size": 1.0})
    ingest.append(lake, "trade", convert(trades))
    assert [trade.ts for trade in read_events(lake)] == [to_ns("2024-01-01T01:00Z")]

    ingest.append(lake, "bar", make_bars([10, 11, 12]))
    orders = convert(pd.DataFrame({"time": times, "instrument": "SIM:A", "quantity": 1}))
    assert Lake(lake).join_as_of(orders, "bar", columns=["close"])["close"].to_list() == [10]
    result = backtest(Lake(lake), orders, start="2024-01-01", end="2024-01-02", fill="next-open")
    assert result.fills["price"].to_list() == [11]


@pytest.mark.parametrize("is_file", [False, True])
def test_announcement_at_a_local_midnight_is_a_date(lake, tmp_path, is_file):
    ingest.define_kind(lake, "signal", fields={"score": float})
    times = {"ts": "2024-01-01T06:30+05:30", "announced": "2024-01-02T00:00+05:30"}
    frame = pd.DataFrame({name: pd.to_datetime([text]) for name, text in times.items()}).assign(score=1.0)
    if is_file:
        pq.write_table(pa.table(frame), tmp_path / "signals.parquet")
        ingest.import_files(lake, tmp_path / "signals.parquet", kind="signal", instrument="SIM:A")
    else:
        ingest.append(lake, "signal", frame, instrument="SIM:A")
    (event,) = read_events(lake)
    assert (event.ts, event.available_at) == (to_ns("2024-01-01T01:00Z"), to_ns("2024-01-03"))
