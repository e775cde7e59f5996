"""Book messages for tests, and a model of their books in plain dictionaries."""

import gzip
import json
from bisect import bisect_right

import polars as pl

import ingest
from replay.times import SECOND, to_ns

START = to_ns("2024-01-01")
NAME = "SIM:A"
LIST_COLUMNS = ("bid_prices", "bid_sizes", "ask_prices", "ask_sizes")


def get_time(second):
    return START + int(second * SECOND)


def build_message(second, bids=None, asks=None, *, is_snapshot=False, instrument=NAME, **fields):
    """`bids` and `asks` map prices to sizes."""
    bids, asks = bids or {}, asks or {}
    lists = (list(map(float, values)) for values in (bids, bids.values(), asks, asks.values()))
    header = {"instrument": instrument, "ts": get_time(second), "is_snapshot": is_snapshot}
    return header | dict(zip(LIST_COLUMNS, lists, strict=True)) | fields


def build_snapshot(second, bids=None, asks=None, **fields):
    return build_message(second, bids, asks, is_snapshot=True, **fields)


def store_messages(lake, messages, **options):
    overrides = dict.fromkeys(LIST_COLUMNS, pl.List(pl.Float64))
    frame = pl.DataFrame(messages, schema_overrides=overrides, infer_schema_length=None)
    return ingest.append(lake, "book", frame, **options)


class ModelBook:
    def __init__(self):
        self.sides, self.sequence, self.is_valid = {"bid": {}, "ask": {}}, None, False

    def apply_message(self, message):
        if message["is_snapshot"]:
            self.sides = {"bid": {}, "ask": {}}
            self.is_valid = bool(message["bid_prices"] or message["ask_prices"])
        elif message["previous_sequence"] != self.sequence:
            self.is_valid = False
        self.sequence = message["sequence"]
        for name, sizes in self.sides.items():
            sizes.update(zip(message[f"{name}_prices"], message[f"{name}_sizes"], strict=True))

    def get_levels(self):
        """Return the rows of `OrderBook.get_levels(None)`, or None if the book is invalid."""
        bids, asks = sorted(self.sides["bid"].items(), reverse=True), sorted(self.sides["ask"].items())
        levels = [*(("bid", *level) for level in bids), *(("ask", *level) for level in asks)]
        return [level for level in levels if level[2]] if self.is_valid else None


def read_capture(path, order="sequence"):
    """Return a Binance capture's book messages sorted by `order`, and the ticker's values at each."""
    messages, tickers = [], {}
    with gzip.open(path) as lines:
        for received, _, text in (line.partition(b" ") for line in lines):
            content = json.loads(text)
            data = content.get("data", content)
            if "lastUpdateId" in data:
                fields = {"is_snapshot": True, "sequence": data["lastUpdateId"]}
                messages.append(build_message(0, dict(data["bids"]), dict(data["asks"]), **fields))
            elif data.get("e") == "depthUpdate":
                fields = {"sequence": data["u"], "previous_sequence": data["U"] - 1}
                messages.append(build_message(0, dict(data["b"]), dict(data["a"]), **fields))
            else:
                if "B" in data:
                    tickers[data["u"]] = tuple(float(data[key]) for key in "bBaA")
                continue
            messages[-1]["ts"] = int(received)
    # The snapshot arrived after an update that follows it.
    times = sorted(message["ts"] for message in messages)
    messages.sort(key=lambda message: message[order])
    ids = sorted(tickers)
    return (
        [message | {"ts": ts} for message, ts in zip(messages, times, strict=True)],
        [tickers[ids[bisect_right(ids, message["sequence"]) - 1]] for message in messages],
    )
