"""Runs inside NautilusTrader's own environment, so it imports nothing else from this project.

python nautilus_driver.py write CATALOG TIMEFRAME BARS_CSV
python nautilus_driver.py time|list|trade CATALOG TIMEFRAME CHUNK_SIZE
"""

import csv
import sys
import time
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from nautilus_trader import backtest, common, model, trading
from nautilus_trader.execution import MakerTakerFeeModel
from nautilus_trader.persistence import ParquetDataCatalog
from nautilus_trader.portfolio import PortfolioConfig
from nautilus_trader.risk import RiskEngineConfig

SPECIFICATIONS = {"1m": "1-MINUTE", "1h": "1-HOUR"}
FAST_WEIGHT, SLOW_WEIGHT = 2 / 11, 2 / 51


class Subscriber(common.DataActor):
    bar_types: list[model.BarType]

    def on_start(self) -> None:
        for bar_type in self.bar_types:
            self.subscribe_bars(bar_type)


class BarCounter(Subscriber):
    count = 0

    def on_bar(self, bar: model.Bar) -> None:
        self.count += 1


class BarPrinter(Subscriber):
    def on_bar(self, bar: model.Bar) -> None:
        instrument = f"SIM:{bar.bar_type.instrument_id.symbol}"
        values = (bar.open, bar.high, bar.low, bar.close, bar.volume)
        sys.stdout.write(",".join(map(str, (bar.ts_init, instrument, bar.ts_event, *values))) + "\n")


class Crossover(trading.Strategy):
    """The strategy of `trade_crossover` in the suite `strategy`."""

    bar_types: list[model.BarType]

    def on_start(self) -> None:
        self.averages: dict[model.BarType, list[float]] = {}
        self.submitted: list[tuple[int, model.InstrumentId, int]] = []
        self.fill_count = 0
        self.unit = model.Quantity(1, 3)
        for bar_type in self.bar_types:
            self.subscribe_bars(bar_type)

    def on_stop(self) -> None:
        self.fill_count = sum(order.status == model.OrderStatus.FILLED for order in self.cache.orders())

    def on_bar(self, bar: model.Bar) -> None:
        close = bar.close.as_double()
        if (averages := self.averages.get(bar.bar_type)) is None:
            self.averages[bar.bar_type] = [close, close]
            return
        fast, slow = averages
        was_above = fast > slow
        averages[0] = fast = fast + FAST_WEIGHT * (close - fast)
        averages[1] = slow = slow + SLOW_WEIGHT * (close - slow)
        if (fast > slow) is not was_above:
            instrument_id = bar.bar_type.instrument_id
            side = model.OrderSide.SELL if was_above else model.OrderSide.BUY
            self.submit_order(self.order_factory.market(instrument_id, side, self.unit))
            self.submitted.append((bar.ts_init, instrument_id, -1 if was_above else 1))


def _build_bar_type(instrument_id: model.InstrumentId, timeframe: str) -> model.BarType:
    return model.BarType.from_str(f"{instrument_id}-{SPECIFICATIONS[timeframe]}-LAST-EXTERNAL")


def _build_instrument(symbol: str) -> model.CurrencyPair:
    return model.CurrencyPair(
        model.InstrumentId.from_str(f"{symbol}.SIM"),
        model.Symbol(symbol),
        base_currency=model.Currency.from_str("BTC"),
        quote_currency=model.Currency.from_str("USD"),
        price_precision=2,
        size_precision=3,
        price_increment=model.Price(0.01, 2),
        size_increment=model.Quantity(0.001, 3),
        ts_event=0,
        ts_init=0,
    )


def write_catalog(catalog_path: str, timeframe: str, bars_csv: Path) -> None:
    catalog = ParquetDataCatalog(catalog_path)
    with bars_csv.open() as lines:
        for name, rows in groupby(csv.reader(lines), key=itemgetter(1)):
            instrument = _build_instrument(name.removeprefix("SIM:"))
            bar_type = _build_bar_type(instrument.id, timeframe)
            bars = [
                model.Bar(
                    bar_type,
                    *(model.Price(float(price), 2) for price in prices),
                    model.Quantity(float(volume), 3),
                    ts_event=int(ts),
                    ts_init=int(available_at),
                )
                for available_at, _, ts, *prices, volume in rows
            ]
            catalog.write_instruments([instrument])
            catalog.write_bars(bars)


def replay_catalog(
    catalog_path: str, timeframe: str, chunk_size: int, actor: Subscriber | Crossover
) -> float:
    """Return the run time in seconds. Building the node and loading its instruments is not counted."""
    instrument_ids = [instrument.id for instrument in ParquetDataCatalog(catalog_path).instruments()]
    actor.bar_types = [_build_bar_type(instrument_id, timeframe) for instrument_id in instrument_ids]
    is_strategy = isinstance(actor, Crossover)
    venue = backtest.BacktestVenueConfig(
        "SIM",
        model.OmsType.NETTING,
        model.AccountType.MARGIN,
        starting_balances=["1000000 USD"],
        bar_execution=is_strategy,
        fee_model=MakerTakerFeeModel(Decimal(0), Decimal(0)),
    )
    data = backtest.BacktestDataConfig(
        model.NautilusDataType.Bar, catalog_path, instrument_ids=instrument_ids
    )
    # Whatever a replay does not need is off, to get Nautilus's best speed.
    engine = backtest.BacktestEngineConfig(
        bypass_logging=True,
        logging=common.LoggerConfig(bypass_logging=True),
        run_analysis=False,
        portfolio=PortfolioConfig(bar_updates=False),
        risk_engine=RiskEngineConfig(bypass=True),
        cache=common.CacheConfig(bar_capacity=1),
    )
    config = backtest.BacktestRunConfig([venue], [data], engine, chunk_size=chunk_size, raise_exception=True)
    node = backtest.BacktestNode([config])
    node.build()
    (node.add_strategy if is_strategy else node.add_actor)(config.id, actor)
    started = time.perf_counter()
    node.run()
    return time.perf_counter() - started


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", catalog_path, timeframe, bars_csv]:
            write_catalog(catalog_path, timeframe, Path(bars_csv))
        case ["time", catalog_path, timeframe, chunk_size]:
            counter = BarCounter()
            print(replay_catalog(catalog_path, timeframe, int(chunk_size), counter), counter.count)
        case ["list", catalog_path, timeframe, chunk_size]:
            replay_catalog(catalog_path, timeframe, int(chunk_size), BarPrinter())
        case ["trade", catalog_path, timeframe, chunk_size]:
            strategy = Crossover()
            print(replay_catalog(catalog_path, timeframe, int(chunk_size), strategy), strategy.fill_count)
            for time_ns, instrument_id, quantity in strategy.submitted:
                print(f"{time_ns},SIM:{instrument_id.symbol},{quantity}")
        case _:
            sys.exit(__doc__)
