"""Follows the recorder on a thread, for the page's status line and for Prometheus."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from replay.api import Lake
from replay.columnar.batch import Batch
from replay.errors import ReplayError
from replay.events import CONSTRUCTED
from replay.kinds import FLAG, KINDS
from replay.monitor.stream_monitor import STOPPED_AFTER_NS, StreamMonitor, watch_lake
from replay.monitor.time_ranges import find_availability_ranges, list_event_files
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, HOUR, LATEST, MINUTE, SECOND, to_text

_DELAY_BUCKETS = np.array([0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, np.inf])
_RESTART_INTERVAL_NS = HOUR
"""A follower's lease protects its version from a vacuum, so this one restarts periodically."""


class MetricsCollector(Collector):
    """Counts the events that are recorded after its creation."""

    def __init__(self, lake: Lake) -> None:
        self._lake, self._monitor = lake, StreamMonitor(MINUTE)
        self._journal, self._report = lake.journal_cache.journal, self._monitor.build_report()
        self.error: str | None = None
        self._counted_until = max(self._journal.read_watermarks().watermark_ns, EARLIEST)
        self._events, self._corrections = Counter(dict.fromkeys(KINDS, 0)), Counter(dict.fromkeys(KINDS, 0))
        self._flags = Counter(dict.fromkeys(lake.log.load_latest().state.settings.checks, 0))
        self._delays, self._delay_sum = np.zeros(len(_DELAY_BUCKETS), np.int64), 0.0
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run_follower, name="replay-metrics", daemon=True)

    def start(self) -> None:
        if not self._lake.is_pinned:
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run_follower(self) -> None:
        while not self._stop.is_set():
            try:
                self._follow_recorder()
            except ReplayError as error:
                if self.error != str(error):
                    logging.getLogger("replay").warning("%s", error)
                self.error = str(error)
                self._stop.wait(1)
            except BaseException as error:
                self.error = f"the server no longer follows the recorder: {error!r}"
                raise

    def _follow_recorder(self) -> None:
        started_at = reported_at = time.monotonic_ns()
        with closing(watch_lake(self._lake)) as samples:
            for sample in samples:
                self.error = None
                self._monitor.add_sample(sample)
                # Events recorded while this follower was restarting arrive as history.
                if not sample.is_historical or self._journal.exists:
                    self._count_events(sample.batch.slice_window(self._counted_until, LATEST))
                if (now := time.monotonic_ns()) - reported_at >= SECOND:
                    self._report, reported_at = self._monitor.build_report(), now
                if self._stop.is_set() or now - started_at > _RESTART_INTERVAL_NS:
                    return

    def _count_events(self, batch: Batch) -> None:
        with self._lock:
            self._counted_until = max(self._counted_until, batch.until, *batch.times[-1:].tolist())
            for partition, rows in batch.partitions.items():
                is_first = rows.get_numpy("revision") == 0
                self._events[partition.kind.name] += len(rows)
                self._corrections[partition.kind.name] += int((~is_first).sum())
                if partition.kind is FLAG:
                    self._flags.update(rows.filter(~rows.get_numpy("retracted")).iter_values("check"))
                length_ns = parse_timeframe(partition.timeframe).ns if partition.timeframe else 0
                if partition.kind.spec.price_fields and partition.is_intraday:
                    prints = rows.filter(is_first & rows.map_strings("source", CONSTRUCTED.__ne__, np.bool_))
                    delays_ns = prints.get_numpy("available_at") - prints.get_numpy("ts") - length_ns
                    delays = np.maximum(delays_ns, 0) / SECOND
                    buckets = np.searchsorted(_DELAY_BUCKETS, delays)
                    self._delays += np.bincount(buckets, minlength=len(_DELAY_BUCKETS))
                    self._delay_sum += float(delays.sum())

    def get_status(self) -> dict[str, Any]:
        """Return the status from the log, the journal and the counters, without a scan."""
        snapshot = self._lake.get_snapshot()
        files = [file for partition in snapshot.base.files.values() for file in partition]
        events, ranges = list_event_files(snapshot), find_availability_ranges(snapshot)
        last_ts = [file.last_ts for file in events]
        last_ts += (int(rows.get_numpy("ts").max()) for rows in snapshot.unflushed.values())
        recorder_ns = 0 if self._lake.is_pinned else self._journal.read_watermarks().recorder_ns
        idle_ns = time.time_ns() - recorder_ns
        return {
            "lake_id": snapshot.base.state.lake_id,
            "version": snapshot.base.version,
            "pinned": self._lake.is_pinned,
            "simulated": snapshot.latest.state.settings.simulated,
            "events": sum(file.row_count for file in events) + sum(map(len, snapshot.unflushed.values())),
            "files": len(files),
            "bytes": sum(file.size for file in files),
            "first": ranges[0][0] if ranges else None,
            "last": ranges[-1][1] if ranges else None,
            "last_ts": to_text(max(last_ts)) if last_ts else None,
            "ranges": ranges,
            "recorder": "none" if not recorder_ns else "live" if idle_ns < STOPPED_AFTER_NS else "stopped",
            "seconds_since_seal": idle_ns / SECOND if recorder_ns else None,
            "rates": self._report.rates,
            "delay_seconds": self._report.delay_seconds,
            "silent_instruments": self._report.silent_count,
        }

    def collect(self) -> Iterator[Metric]:
        status = self.get_status()
        gauges = {
            "lake_version": ("The newest version.", status["version"]),
            "lake_events": ("Events in the lake.", status["events"]),
            "lake_files": ("Data files in the newest version.", status["files"]),
            "lake_bytes": ("Their size.", status["bytes"]),
            "recorder_up": ("Whether a recorder is sealing time.", status["recorder"] == "live"),
            "seconds_since_seal": ("Since the recorder last sealed time.", status["seconds_since_seal"]),
            "follow_delay_seconds": ("Longest follower delay in the last second.", status["delay_seconds"]),
            "silent_instruments": ("Instruments overdue by a minute.", status["silent_instruments"]),
        }
        for name, (description, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"replay_{name}", description, float(value))
        with self._lock:
            events, corrections, flags = dict(self._events), dict(self._corrections), dict(self._flags)
            counts, total = self._delays.cumsum().tolist(), self._delay_sum
        for metric_class, name, description, label, values in (
            (GaugeMetricFamily, "events_per_second", "In the last second.", "kind", status["rates"]),
            (CounterMetricFamily, "events", "Events recorded.", "kind", events),
            (CounterMetricFamily, "corrections", "Later revisions recorded.", "kind", corrections),
            (CounterMetricFamily, "flags", "Flags raised.", "check", flags),
        ):
            family = metric_class(f"replay_{name}", description, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
        buckets = list(zip(map(floatToGoString, _DELAY_BUCKETS), counts, strict=True))
        description = "From a trade, or an intraday bar's close, to its available_at."
        yield HistogramMetricFamily("replay_arrival_delay_seconds", description, buckets, total)
