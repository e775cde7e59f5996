"""`for` and a strategy beside NautilusTrader's `BacktestNode`, which also runs a message bus and a venue."""

from collections.abc import Iterator

from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_same_bars, require_same_rows
from benchmarks.peers import nautilus, scripts
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, SkippedRow, at_least, to_rate
from benchmarks.suites.strategy import trade_crossover
from benchmarks.timing import consume_events, make_trial, time_call

FASTEST_CHUNK_SIZES = {"deep": 100_000, "wide": 10_000}
STRATEGY_TARGETS = {"deep": 5, "wide": 15}
PEER = f"Nautilus {nautilus.VERSION}, which also runs a message bus and a venue"


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    try:
        nautilus.install_nautilus()
    except ChildProcessError as error:
        yield SkippedRow("`for` beside Nautilus", f"skipped: {error}")
        return
    for name, workload in bench.workloads.items():
        yield from _measure_workload(bench, name, workload)


def _measure_workload(bench: Bench, name: str, workload: Workload) -> Iterator[ResultRow]:
    lake, shape = workload.lake, workload.shape
    bars = scripts.with_available_at(workload.bars, shape.bar_ns)
    catalog = nautilus.NautilusCatalog(
        bench.create_directory(), bars, shape.timeframe, FASTEST_CHUNK_SIZES[name]
    )
    catalog.write()
    # Nautilus breaks ties in its own way.
    theirs = catalog.read_replayed_bars().sort("available_at", "instrument")
    require_same_bars(open_full_stream(lake), theirs.iter_rows())

    ours, peer = bench.time_trials(
        make_trial(lambda: consume_events(open_full_stream(lake))), catalog.time_replay
    )
    measure = f"`for` beside Nautilus, {name}"
    yield ResultRow(
        measure, to_rate(shape.bar_count, ours), at_least(5), to_rate(shape.bar_count, peer), PEER
    )
    yield _measure_strategy(name, workload, catalog)


def _measure_strategy(name: str, workload: Workload, catalog: nautilus.NautilusCatalog) -> ResultRow:
    """Take the best of two runs, as Nautilus needs up to a minute for one. Prices are not compared.

    It fills at the close just seen, and the broker at the next open.
    """
    orders, our_times, peer_times = trade_crossover(workload).orders, [], []
    key, count = ["order_time", "instrument"], workload.shape.bar_count
    for _ in range(2):
        our_times.append(time_call(lambda: trade_crossover(workload)))
        seconds, peer_orders = catalog.run_crossover()
        peer_times.append(seconds)
        require_same_rows(orders.sort(key), peer_orders.sort(key))
    ours, peer = to_rate(count, min(our_times)), to_rate(count, min(peer_times))
    return ResultRow(f"a crossover strategy, {name}", ours, at_least(STRATEGY_TARGETS[name]), peer, PEER)
