"""One strategy for history and live: at each close, hold what rose most over the last ten bars.

python examples/strongest.py LAKE START END       replays
python examples/strongest.py LAKE START live      catches up, then goes on with the recorder
"""

import asyncio
import sys

import polars as pl

import replay
from replay.times import to_text


async def hold_top_gainer(stream: replay.Stream, timeframe: str = "1m") -> None:
    holding = None
    async for close in stream.closes(timeframe, wait="5s"):
        if not close.bars:
            continue
        # This read is bound to the stream's clock, so it cannot see ahead.
        recent = stream.read(
            "bar", timeframe=timeframe, instruments=list(close.bars), last=10, adjust="splits"
        )
        returns = recent.group_by("instrument").agg(rise=pl.col("close").last() / pl.col("close").first())
        best = returns.sort("rise", "instrument")["instrument"][-1]
        if best != holding:
            holding = best
            print(to_text(close.time), "hold", best, flush=True)


if __name__ == "__main__":
    lake, start, end = sys.argv[1:]
    asyncio.run(hold_top_gainer(replay.Lake(lake).stream(start, replay.LIVE if end == "live" else end)))
