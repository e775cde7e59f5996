import time

import pytest

from tests.support.exchange_server import get_now_ms, serve_exchange


@pytest.fixture
def exchange():
    with serve_exchange() as server:
        yield server


@pytest.fixture
def get_hour_open():
    """Return a function from a bar's age in hours to its open time in milliseconds."""
    # A bar that closed during a test would be one more than it expects.
    if (left_ms := -get_now_ms() % 3_600_000) < 30_000:
        time.sleep(left_ms / 1000 + 0.1)
    current = get_now_ms() // 3_600_000 * 3_600_000
    return lambda age: current - age * 3_600_000


@pytest.fixture(autouse=True)
def _disable_rate_limits(monkeypatch):
    """Remove the exchanges' rate limits, which would make these tests take minutes."""
    from ccxt.base.exchange import BaseExchange

    monkeypatch.setattr(BaseExchange, "calculate_rate_limiter_cost", lambda *_, **__: 0.001)
    for module in ("ccxt", "ccxt.async_support"):
        for name in ("binance", "hyperliquid"):
            monkeypatch.setattr(f"{module}.{name}.calculate_rate_limiter_cost", lambda *_, **__: 0.001)
