"""Runs inside csp's own environment, so it imports nothing else from this project.

`python csp_driver.py BARS_PARQUET` replays the file once for each line of input, and prints the seconds,
the number of bars and the sum of their closes.
"""

import sys
import time
from datetime import UTC, datetime

import csp
from csp.adapters.parquet import ParquetReader


class Bar(csp.Struct):
    instrument: str
    ts: int
    open: float
    high: float
    low: float
    close: float
    volume: float


@csp.node
def sum_closes(bar: csp.ts[Bar], result: object):
    with csp.state():
        s_count = 0
        s_total = 0.0
    with csp.stop():
        result.extend([s_count, s_total])
    s_count += 1
    s_total += bar.close


def replay_file(path: str) -> list[float]:
    result: list[float] = []

    def build_graph() -> None:
        reader = ParquetReader(path, time_column="available_at")
        sum_closes(reader.subscribe_all(Bar, push_mode=csp.PushMode.NON_COLLAPSING), result)

    started = time.perf_counter()
    csp.run(build_graph, starttime=datetime(2000, 1, 1, tzinfo=UTC), endtime=datetime.now(UTC))
    return [time.perf_counter() - started, *result]


if __name__ == "__main__":
    for _ in sys.stdin:
        print(*replay_file(sys.argv[1]))
