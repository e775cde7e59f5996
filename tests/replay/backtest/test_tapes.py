"""The searches of a tape, beside plain loops."""

import numpy as np
import pytest

from replay.backtest.tapes import Tape


@pytest.mark.parametrize("max_delay", [1, 40])
@pytest.mark.parametrize("step", [1, 100])
@pytest.mark.parametrize("last_security", [5, 2**22 - 1, 2**22])
def test_searches_equal_loops_with_narrow_and_wide_keys(last_security, step, max_delay):
    random, count = np.random.default_rng(0), 300
    known_at = np.sort(random.integers(0, 1000, count))
    times = known_at - random.integers(0, max_delay, count)
    securities = random.choice([0, 3, last_security], count)
    tape = Tape(securities, times, np.ones(count), known_at, np.ones(count))

    queries = random.choice([0, 1, last_security, last_security + 1], 50), random.integers(-50, 1050, 50)
    expected = [
        next((row for row in range(count) if securities[row] == security and times[row] > time), -1)
        for security, time in zip(*queries, strict=True)
    ]
    assert tape.find_first_after(*queries).tolist() == expected

    latest = {
        max(rows, key=lambda row: (times[row], row))
        for time in [333, *range(0, 1000 + step, step)]
        for security in (0, 3, last_security)
        if (rows := np.flatnonzero((securities == security) & (known_at <= time)).tolist())
    }
    assert tape.find_latest_rows(np.array([333]), step).tolist() == sorted(latest)
