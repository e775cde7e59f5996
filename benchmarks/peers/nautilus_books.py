"""NautilusTrader's order books, driven as a child process."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from benchmarks.equality import require_equal
from benchmarks.peers.nautilus import ENVIRONMENT
from benchmarks.processes import run_command

DRIVER = Path(__file__).with_name("nautilus_book_driver.py")
CHUNK_SIZE = 100_000

type BestPrices = tuple[int, str, float | None, float | None]


@dataclass(frozen=True)
class NautilusBookCatalog:
    """Nautilus's store of `messages`, of which only each instrument's first is a snapshot."""

    directory: Path
    messages: pl.DataFrame

    def _run_driver(self, action: str, argument: object) -> str:
        return run_command(
            ENVIRONMENT / "bin" / "python", "-I", DRIVER, action, self.directory / "catalog", argument
        )

    def write(self) -> None:
        sides = [
            self.messages.select(
                "instrument", "ts", side=pl.lit(side), price=f"{side}_prices", size=f"{side}_sizes"
            )
            for side in ("bid", "ask")
        ]
        levels = (
            pl.concat(sides)
            .explode("price", "size")
            .drop_nulls()
            .sort("instrument", "ts", maintain_order=True)
        )
        levels = levels.with_columns(is_last=pl.struct("instrument", "ts").is_last_distinct())
        (self.directory / "catalog").mkdir()
        levels.write_csv(self.directory / "levels.csv", include_header=False)
        self._run_driver("write", self.directory / "levels.csv")

    def time_replay(self) -> float:
        seconds, count = self._run_driver("time", CHUNK_SIZE).split()
        require_equal(int(count), self.messages.height, "messages that Nautilus delivered")
        return float(seconds)

    def read_best_prices(self) -> list[BestPrices]:
        """Return the time, the instrument and the best bid and ask after each message, sorted."""
        schema = pl.Schema({"ts": int, "instrument": str, "bid": float, "ask": float})
        listing = self._run_driver("list", CHUNK_SIZE).encode()
        return sorted(pl.read_csv(listing, has_header=False, schema=schema, null_values="None").rows())
