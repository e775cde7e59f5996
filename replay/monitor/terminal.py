"""Renders a `MonitorReport` on a terminal."""

from collections.abc import Iterable
from typing import Any

import polars as pl
from rich.table import Table
from rich.text import Text

from replay.columnar.text import sanitize_controls
from replay.monitor.stream_monitor import MAX_RECENT_EVENTS, MonitorReport

_STYLES = {"live": "green", "connecting": "yellow", "replaying": "yellow", "publisher finished": "yellow"}


def _to_rich_text(lines: Iterable[str], style: str = "") -> Text:
    """Render `lines` literally: names are untrusted, and may contain markup or control characters."""
    safe = pl.select(sanitize_controls(pl.lit(pl.Series(list(lines), dtype=pl.String)))).to_series()
    return Text("\n".join(safe), style) if len(safe) else Text("none", "dim")


def _format_event(event: dict[str, Any]) -> str:
    description = event.get("check") or f"{event['kind']} revision {event['revision']}"
    return f"{event['instrument']} {event['ts']} {description}{' retracted' * event['retracted']}"


def render_report(name: str, report: MonitorReport) -> Table:
    silent = [f"{key} {seconds:,.0f} s" for key, seconds in report.silent.items()][:MAX_RECENT_EVENTS]
    if report.silent_count > len(silent):
        silent.append(f"and {report.silent_count - len(silent):,} more")
    rows = {
        "tap": _to_rich_text([name]),
        "status": _to_rich_text([report.status], f"bold {_STYLES.get(report.status, 'red')}"),
        "sealed": _to_rich_text(filter(None, [report.sealed])),
        "delay": _to_rich_text([] if report.delay_seconds is None else [f"{report.delay_seconds:,.3f} s"]),
        "events": _to_rich_text([f"{report.events:,}"]),
        "rates": _to_rich_text(f"{kind:16} {rate:12,.1f} /s" for kind, rate in report.rates.items()),
        "breaks": _to_rich_text(report.breaks[-3:], "red"),
        "silent": _to_rich_text([", ".join(silent)] if silent else [], "yellow"),
        "flags": _to_rich_text(map(_format_event, report.flags[-5:])),
        "corrections": _to_rich_text(map(_format_event, report.corrections[-5:])),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for label, text in rows.items():
        table.add_row(label, text)
    return table
