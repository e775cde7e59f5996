"""Writes a result's files, which may replace an earlier result's but no others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec
import polars as pl
lazy from filelock import FileLock, Timeout

from replay.backtest.report import PAGE_START
from replay.columnar.text import escape_formulas, with_formatted_times
from replay.errors import InputError

TABLE_NAMES = ("orders", "fills", "unfilled", "equity", "returns", "round_trips", "positions", "instruments")
_FILE_NAMES = {name: f"{name}.csv" for name in TABLE_NAMES} | {"orders": "order_status.csv"}
"""Not orders.csv, which is the usual name of the input."""
_SIGNATURES = {
    "order_status.csv": "order_id,order_time,instrument,quantity,filled_quantity,",
    "fills.csv": "order_time,instrument,quantity,fill_time,price,fee,origin",
    "unfilled.csv": "order_time,instrument,quantity,weight,origin,reason",
    "equity.csv": "time,cash,positions,equity,drawdown\n",
    "returns.csv": "date,equity,return\n",
    "round_trips.csv": "instrument,entry_time,exit_time,quantity,entry_price,exit_price,fees,profit\n",
    "positions.csv": "time,instrument,quantity,price,value,is_stale\n",
    "instruments.csv": "instrument,profit,fills,traded_value,fees,funding_cost,borrow_cost,dividends\n",
    "report.html": PAGE_START,
}
"""The text that each file has started with in every release."""
OUTPUT_FILES = tuple(_SIGNATURES)
MANIFEST_NAME, CURSOR_NAME, LOG_NAME = "run.json", "cursor.json", "order_log.jsonl"
RUN_FILES = LOG_NAME, CURSOR_NAME, MANIFEST_NAME
"""What `replay run` keeps beside its result."""
_WRITE_ROWS = 100_000


class ManifestHeader(msgspec.Struct, kw_only=True):
    """The fields that distinguish a run's manifest from another program's file of that name."""

    strategy: str
    source_hash: str
    follow: bool


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold `directory` for this process. The lock ends with the process."""
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another process is running in {directory}; stop it, or choose another output directory (--out)"
        ) from None
    with lock:
        yield


@contextmanager
def discard_run(directory: Path) -> Iterator[None]:
    """Remove a run on history once the caller has replaced its result. Raise `InputError` for a paper run."""
    try:
        header = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes(), type=ManifestHeader)
    except FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError:
        header = None
    if header and header.follow:
        raise InputError(f"{directory} holds a paper run; choose another output directory (--out)")
    with lock_directory(directory) if header else nullcontext():
        yield
        for name in RUN_FILES if header else ():
            (directory / name).unlink(missing_ok=True)


def validate_output_directory(directory: Path) -> None:
    """Raise `InputError` if writing a result to `directory` would replace anything but an earlier result."""
    if not next(path for path in (directory, *directory.absolute().parents) if path.exists()).is_dir():
        raise InputError(f"{directory} cannot be the output directory: a part of its path is a file")
    for name, signature in _SIGNATURES.items():
        if (path := directory / name).exists() and not _is_replaceable(path, signature):
            raise InputError(
                f"{path} is not from an earlier result, and would be overwritten; "
                "move it, or choose another output directory (--out)"
            )


def _is_replaceable(path: Path, signature: str) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(signature)) in (signature, "")


def get_staging_path(path: Path) -> Path:
    """Return where the next content of `path` is written, until it is complete."""
    return path.with_name(f".{path.name}.new")


def write_output(directory: Path, tables: Mapping[str, pl.DataFrame], report: str) -> None:
    """Replace each file atomically, once all are written: a failure or a reader sees no partial file."""
    validate_output_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    staging_paths = {name: get_staging_path(directory / name) for name in OUTPUT_FILES}
    try:
        for name, frame in tables.items():
            with staging_paths[_FILE_NAMES[name]].open("wb") as file:
                for offset in range(0, max(len(frame), 1), _WRITE_ROWS):
                    part = escape_formulas(frame.slice(offset, _WRITE_ROWS))
                    with_formatted_times(part).write_csv(file, include_header=not offset)
        staging_paths["report.html"].write_text(report, encoding="utf-8")
        for name, path in staging_paths.items():
            path.replace(directory / name)
    finally:
        for path in staging_paths.values():
            path.unlink(missing_ok=True)
