"""`for` over several kinds written in many overlapping commits, beside our own rate on deep."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import ingest
from benchmarks.bench import Bench
from benchmarks.equality import require_equal
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial
from benchmarks.workloads import generate_mixed_commits


def run(bench: Bench) -> Iterator[ResultRow]:
    lake, deep_lake = bench.create_directory() / "lake", bench.deep.lake
    written: Counter[str] = Counter()
    for commit in generate_mixed_commits(bench.scale):
        ingest.append(lake, commit.kind, commit.rows, known_at=commit.known_at)
        written[commit.kind] += commit.rows.height

    replayed = Counter(event.kind for event in open_full_stream(lake))
    require_equal({kind: replayed[kind] for kind in written}, dict(written), "events by kind")
    inversion_count = sum(
        event.available_at > next_event.available_at for event, next_event in pairwise(open_full_stream(lake))
    )
    require_equal(inversion_count, 0, "events out of order")

    mixed, deep = bench.time_trials(
        make_trial(lambda: consume_events(open_full_stream(lake))),
        make_trial(lambda: consume_events(open_full_stream(deep_lake))),
    )
    on_deep = to_rate(bench.deep.shape.bar_count, deep)
    yield ResultRow(
        "`for`, mixed", to_rate(replayed.total(), mixed), at_least(0.5), on_deep, "our `for` on deep"
    )
