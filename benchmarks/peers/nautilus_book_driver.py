"""Runs inside NautilusTrader's own environment, so it imports nothing else from this project.

python nautilus_book_driver.py write CATALOG LEVELS_CSV
python nautilus_book_driver.py time|list CATALOG CHUNK_SIZE
"""

import csv
import sys
import time
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from nautilus_trader import backtest, common, data, model
from nautilus_trader.execution import MakerTakerFeeModel
from nautilus_trader.persistence import ParquetDataCatalog

PRICE_PRECISION, SIZE_PRECISION = 2, 5
LAST_IN_MESSAGE = 128
SIDES = {"bid": model.OrderSide.BUY, "ask": model.OrderSide.SELL}


class BookReader(common.DataActor):
    books: dict[model.InstrumentId, model.OrderBook]
    count = 0

    def on_start(self) -> None:
        for instrument_id in self.books:
            self.subscribe_book_deltas(instrument_id, model.BookType.L2_MBP, managed=False)

    def on_book_deltas(self, deltas: model.OrderBookDeltas) -> None:
        book = self.books[deltas.instrument_id]
        book.apply_deltas(deltas)
        book.best_bid_price()
        book.best_ask_price()
        self.count += 1


class BookPrinter(BookReader):
    def on_book_deltas(self, deltas: model.OrderBookDeltas) -> None:
        book = self.books[deltas.instrument_id]
        book.apply_deltas(deltas)
        prices = book.best_bid_price(), book.best_ask_price()
        sys.stdout.write(f"{deltas.ts_init},SIM:{deltas.instrument_id.symbol},{prices[0]},{prices[1]}\n")


def _build_instrument(symbol: str) -> model.CurrencyPair:
    return model.CurrencyPair(
        model.InstrumentId.from_str(f"{symbol}.SIM"),
        model.Symbol(symbol),
        base_currency=model.Currency.from_str("BTC"),
        quote_currency=model.Currency.from_str("USD"),
        price_precision=PRICE_PRECISION,
        size_precision=SIZE_PRECISION,
        price_increment=model.Price(10**-PRICE_PRECISION, PRICE_PRECISION),
        size_increment=model.Quantity(10**-SIZE_PRECISION, SIZE_PRECISION),
        ts_event=0,
        ts_init=0,
    )


def _build_delta(instrument_id: model.InstrumentId, row: list[str]) -> model.OrderBookDelta:
    _, ts, side, price, size, is_last = row
    quantity = model.Quantity(float(size), SIZE_PRECISION)
    order = model.BookOrder(SIDES[side], model.Price(float(price), PRICE_PRECISION), quantity, 0)
    action = model.BookAction.UPDATE if float(size) else model.BookAction.DELETE
    flags = LAST_IN_MESSAGE * (is_last == "true")
    return model.OrderBookDelta(instrument_id, action, order, flags, 0, int(ts), int(ts))


def write_catalog(catalog_path: str, levels_csv: Path) -> None:
    catalog = ParquetDataCatalog(catalog_path)
    with levels_csv.open() as lines:
        for name, rows in groupby(csv.reader(lines), key=itemgetter(0)):
            instrument = _build_instrument(name.removeprefix("SIM:"))
            catalog.write_instruments([instrument])
            catalog.write_order_book_deltas([_build_delta(instrument.id, row) for row in rows])


def replay_catalog(catalog_path: str, chunk_size: int, actor: BookReader) -> float:
    """Return the run time in seconds. Building the node and loading its instruments is not counted."""
    instrument_ids = [instrument.id for instrument in ParquetDataCatalog(catalog_path).instruments()]
    actor.books = {each: model.OrderBook(each, model.BookType.L2_MBP) for each in instrument_ids}
    venue = backtest.BacktestVenueConfig(
        "SIM",
        model.OmsType.NETTING,
        model.AccountType.MARGIN,
        starting_balances=["1000000 USD"],
        fee_model=MakerTakerFeeModel(Decimal(0), Decimal(0)),
    )
    source = backtest.BacktestDataConfig(
        model.NautilusDataType.OrderBookDelta, catalog_path, instrument_ids=instrument_ids
    )
    engine = backtest.BacktestEngineConfig(
        bypass_logging=True,
        logging=common.LoggerConfig(bypass_logging=True),
        run_analysis=False,
        data_engine=data.DataEngineConfig(buffer_deltas=True),
    )
    config = backtest.BacktestRunConfig(
        [venue], [source], engine, chunk_size=chunk_size, raise_exception=True
    )
    node = backtest.BacktestNode([config])
    node.build()
    node.add_actor(config.id, actor)
    started = time.perf_counter()
    node.run()
    return time.perf_counter() - started


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", catalog_path, levels_csv]:
            write_catalog(catalog_path, Path(levels_csv))
        case ["time", catalog_path, chunk_size]:
            reader = BookReader()
            print(replay_catalog(catalog_path, int(chunk_size), reader), reader.count)
        case ["list", catalog_path, chunk_size]:
            replay_catalog(catalog_path, int(chunk_size), BookPrinter())
        case _:
            sys.exit(__doc__)
