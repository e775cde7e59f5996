"""Lowers peak memory between the phases of a backtest."""

import ctypes
import sys

import pyarrow as pa

from replay.scan.merge import close_idle_pools


def release_free_memory() -> None:
    """Return freed memory to the system, since NumPy, Arrow and Polars cannot reuse each other's."""
    close_idle_pools()
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
