"""Writes Qlib's binary layout: a calendar, the symbols' date ranges, and a file for each symbol and field."""

import re
import shutil
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ingest.pipeline.checkpoint import replace_atomically

_FLOAT = np.dtype("<f4")
_MAX_SYMBOL_LENGTH = 200
# Qlib looks for these under a prefixed directory, since Windows reserves them.
_DEVICE_NAME = re.compile(r"CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9]")
# Qlib reads the list of instruments with pandas, which parses these as null.
_NULL_NAMES = ("NA", "NULL")


def allocate_symbol(instrument: str, used_symbols: Container[str]) -> str:
    """Return a valid directory name that is not in `used_symbols`, even ignoring case, as Qlib does."""
    ticker = instrument.partition(":")[2]
    escaped = re.sub(r"[^A-Z0-9.-]|^\.", lambda match: f"_{match[0].encode().hex().upper()}", ticker)
    escaped = escaped[:_MAX_SYMBOL_LENGTH] + "_" * (escaped in _NULL_NAMES)
    names = (escaped if number == 1 else f"{escaped}~{number}" for number in count(1))
    return next(name for name in names if name not in used_symbols)


@dataclass(frozen=True)
class QlibDataset:
    directory: Path
    is_intraday: bool

    @property
    def frequency(self) -> str:
        return "1min" if self.is_intraday else "day"

    @property
    def calendar_file(self) -> Path:
        return self.directory / "calendars" / f"{self.frequency}.txt"

    def _get_symbol_directory(self, symbol: str) -> Path:
        prefix = "_qlib_" if _DEVICE_NAME.fullmatch(symbol) else ""
        return self.directory / "features" / f"{prefix}{symbol.lower()}"

    def clear(self, symbol: str | None = None) -> None:
        directory = self.directory if symbol is None else self._get_symbol_directory(symbol)
        if directory.exists():
            shutil.rmtree(directory)

    def write(
        self, symbol: str, start: int, slot: int, fields: Sequence[str], values: NDArray[np.float32]
    ) -> None:
        """Write one row of `values` for each of `fields` from `slot` on, in a series that starts at `start`.

        The write is positional, so it is idempotent after a crash.
        """
        directory, offset = self._get_symbol_directory(symbol), (1 + slot - start) * _FLOAT.itemsize
        if slot == start:
            directory.mkdir(parents=True, exist_ok=True)
            values, offset = np.insert(values, 0, start, axis=1), 0
        for field, row in zip(fields, np.ascontiguousarray(values, _FLOAT), strict=True):
            # A day appends to every file, so `Path` objects and buffers would cost as much as the writes.
            with open(f"{directory}/{field}.{self.frequency}.bin", "r+b" if offset else "wb", 0) as file:  # noqa: PTH123
                file.seek(offset)
                unwritten = memoryview(row).cast("B")
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]

    def write_metadata(self, slots: pl.Series, series: pl.DataFrame) -> None:
        """Write the calendar of wall-clock `slots`, and each series' symbol, instrument and date range."""
        times = slots.cast(pl.Datetime("ns")).dt.strftime("%F %T" if self.is_intraday else "%F")
        listings = series.sort("symbol").select(
            "symbol", "instrument", start=pl.lit(times).gather("start"), end=pl.lit(times).gather("end")
        )
        with replace_atomically(self.directory / "symbols.parquet") as path:
            listings.write_parquet(path)
        with replace_atomically(self.directory / "instruments" / "all.txt") as path:
            listings.drop("instrument").write_csv(path, include_header=False, separator="\t")
        with replace_atomically(self.calendar_file) as path:
            times.to_frame().write_csv(path, include_header=False)
