"""Runs inside ArcticDB's own environment, so it imports nothing else from this project.

`python arcticdb_driver.py DIRECTORY` stores DIRECTORY/bars.parquet, with one symbol for each instrument.
Each line of input is `time` or `save`, a method, and symbols. It prints the seconds that the reads took,
and `save` also writes their results to DIRECTORY/result.parquet.
"""

import sys
import time
from pathlib import Path

import pandas as pd
from arcticdb import Arctic, WritePayload
from arcticdb.version_store.library import Library

TAIL_ROWS = 50


def read_symbols(library: Library, method: str, symbols: list[str]) -> list[pd.DataFrame]:
    if method == "tail":
        return [library.tail(symbol, TAIL_ROWS).data for symbol in symbols]
    if method == "read":
        return [library.read(symbol).data for symbol in symbols]
    return [item.data for item in library.read_batch(symbols)]


def serve_commands(directory: Path) -> None:
    library = Arctic(f"lmdb://{directory / 'store'}").create_library("bars")
    groups = pd.read_parquet(directory / "bars.parquet").set_index("ts").groupby("instrument")
    library.write_batch([WritePayload(name, bars.drop(columns="instrument")) for name, bars in groups])
    for action, method, *symbols in map(str.split, sys.stdin):
        started = time.perf_counter()
        frames = read_symbols(library, method, symbols)
        seconds = time.perf_counter() - started
        if action == "save":
            result = pd.concat(frames, keys=symbols, names=["instrument"]).reset_index()
            result.to_parquet(directory / "result.parquet")
        del frames
        print(seconds)


if __name__ == "__main__":
    serve_commands(Path(sys.argv[1]))
