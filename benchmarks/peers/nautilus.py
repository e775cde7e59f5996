"""NautilusTrader, installed apart from our dependencies and driven as a child process."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from benchmarks.equality import require_equal
from benchmarks.peers.environment import install_peer
from benchmarks.processes import run_command
from benchmarks.uv import TOOLS

VERSION = "2.0.0rc7"
ENVIRONMENT = TOOLS / "nautilus"
DRIVER = Path(__file__).with_name("nautilus_driver.py")


def install_nautilus() -> None:
    """Install NautilusTrader, or raise `ChildProcessError` with the reason."""
    install_peer(ENVIRONMENT.name, "--prerelease", "allow", f"nautilus_trader=={VERSION}")


@dataclass(frozen=True)
class NautilusCatalog:
    """Nautilus's store of `bars`, which have the fields of `PeerBar`, sorted by instrument."""

    directory: Path
    bars: pl.DataFrame
    timeframe: str
    chunk_size: int

    def _run_driver(self, action: str, argument: object) -> str:
        python = ENVIRONMENT / "bin" / "python"
        return run_command(python, "-I", DRIVER, action, self.directory / "catalog", self.timeframe, argument)

    def write(self) -> None:
        (self.directory / "catalog").mkdir()
        self.bars.write_csv(self.directory / "bars.csv", include_header=False)
        self._run_driver("write", self.directory / "bars.csv")

    def time_replay(self) -> float:
        seconds, count = self._run_driver("time", self.chunk_size).split()
        require_equal(int(count), self.bars.height, "bars that Nautilus delivered")
        return float(seconds)

    def run_crossover(self) -> tuple[float, pl.DataFrame]:
        """Return the seconds that the crossover strategy took, and its orders."""
        header, _, listing = self._run_driver("trade", self.chunk_size).partition("\n")
        seconds, fill_count = header.split()
        schema = pl.Schema({"order_time": pl.Int64, "instrument": pl.String, "quantity": pl.Float64})
        orders = pl.read_csv(listing.encode(), has_header=False, schema=schema)
        require_equal(int(fill_count), len(orders), "orders that Nautilus filled")
        return float(seconds), orders

    def read_replayed_bars(self) -> pl.DataFrame:
        listing = self._run_driver("list", self.chunk_size)
        return pl.read_csv(listing.encode(), has_header=False, schema=self.bars.schema)
