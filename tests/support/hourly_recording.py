"""Records hourly bars as a live feed would deliver them."""

import ingest
from replay.times import HOUR, SECOND


def record_bars(lake, frame, late_ns=SECOND):
    now = frame["ts"][0] + HOUR
    with ingest.Recorder(lake, clock=lambda: now) as recorder:
        for row in frame.to_dicts():
            now = row["ts"] + HOUR + late_ns
            recorder.record("bar", [row])
