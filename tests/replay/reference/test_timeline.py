import numpy as np
import pytest

from replay.reference.timeline import KeyedTimeline


@pytest.mark.parametrize("query_count", [0, 5, 500])
def test_lookup_returns_the_last_value_of_the_key_by_each_time(query_count):
    generator = np.random.default_rng(0)
    keys, times = generator.choice([0, 1, 4], 12), generator.integers(0, 10, 12)
    queries = generator.integers(-1, 7, query_count), generator.integers(-2, 12, query_count)
    inputs = list(zip(keys, times, range(12), strict=True))
    expected = [
        max((each[1:] for each in inputs if each[0] == key and each[1] <= time), default=(0, -1))[1]
        for key, time in zip(*queries, strict=True)
    ]
    actual = KeyedTimeline(keys, times, np.arange(12)).lookup_values(*queries, np.full(query_count, -1))
    assert actual.tolist() == expected
