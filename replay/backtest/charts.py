"""The report's charts. Lines are SVG and labels are HTML, so that text keeps its size at any width."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.kinds import UTC_NS

_SIZE = 1000
"""The width and height of the SVG coordinate system."""
_MAX_TIME_TICKS = 7
_TIME_FORMATS = {
    **dict.fromkeys(["1s", "2s", "5s", "15s", "30s"], "%H:%M:%S<br>%b %-d"),
    **dict.fromkeys(["1m", "2m", "5m", "15m", "30m", "1h", "2h", "6h", "12h"], "%H:%M<br>%b %-d"),
    **dict.fromkeys(["1d", "2d", "1w", "2w"], "%b %-d<br>%Y"),
    **dict.fromkeys(["1mo", "3mo", "6mo"], "%b<br>%Y"),
    **dict.fromkeys(["1y", "2y", "5y", "10y", "20y", "100y"], "%Y"),
}
"""The label's format for each interval between the ticks of the time axis, shortest first."""


def _compute_ticks(low: float, high: float) -> tuple[Floats, int]:
    """Return round values that span [low, high], and the number of decimals that distinguishes them."""
    if high - low <= 1e-9 * max(abs(high), 1):
        low, high = low - 1, high + (high != 0)
    power = math.floor(math.log10((high - low) / 4))
    step = next(size * 10.0**power for size in (1, 2, 5, 10) if size * 10.0**power >= (high - low) / 4)
    values = np.arange(math.floor(low / step), math.ceil(high / step) + 1, dtype=np.float64) * step
    return values, max(0, -math.floor(math.log10(step)))


def _compute_time_ticks(first: int, last: int) -> dict[int, str]:
    """Return the label of each of a few round times in [first, last]."""
    samples = pl.Series([first + (last - first) * index // _SIZE for index in range(_SIZE + 1)]).cast(UTC_NS)
    candidates = ((samples.dt.truncate(step).unique().sort(), step) for step in _TIME_FORMATS)
    in_range = ((ticks.filter(ticks.to_physical() >= first), step) for ticks, step in candidates)
    ticks, step = next((ticks, step) for ticks, step in in_range if len(ticks) <= _MAX_TIME_TICKS)
    return dict(zip(ticks.to_physical(), ticks.dt.to_string(_TIME_FORMATS[step]), strict=True))


def render_chart(name: str, times: Ints, values: Floats, format_tick: Callable[[float, int], str]) -> str:
    """Return a line chart of `values`, shaded towards the first of them."""
    ticks, decimals = _compute_ticks(float(values.min()), float(values.max()))
    first, last = int(times[0]), int(times[-1])
    xs = np.interp(times, [float(first), float(last)], [0, _SIZE])
    ys = np.interp(values, ticks[[0, -1]], [_SIZE, 0])
    # The extremes of each pixel column draw the same line as all its points.
    columns = pl.DataFrame({"column": xs.astype(np.int64), "y": ys}).with_row_index().group_by("column")
    extremes = columns.agg(low=pl.col("index").min_by("y"), high=pl.col("index").max_by("y"))
    indices = np.unique([0, *extremes["low"], *extremes["high"], len(xs) - 1])
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs[indices], ys[indices], strict=True))

    grid = "".join(f"M0 {y:.1f}H{_SIZE}" for y in np.linspace(0, _SIZE, len(ticks)))
    value_labels = "".join(f"<span>{format_tick(tick, decimals)}</span>" for tick in ticks[::-1])
    time_labels = ""
    for time, label in _compute_time_ticks(first, last).items():
        fraction = (time - first) / (last - first or 1)
        grid += f"M{fraction * _SIZE:.1f} 0V{_SIZE}"
        time_labels += f'<span style="--x:{fraction:.2%}">{label}</span>'
    return (
        f'<figure class="{name}"><div class="y-axis">{value_labels}</div>'
        f'<svg viewBox="0 0 {_SIZE} {_SIZE}" preserveAspectRatio="none" role="img" '
        f'aria-label="{name} over time, UTC"><path d="{grid}"/>'
        f'<polygon points="0,{ys[0]:.1f} {points} {_SIZE},{ys[0]:.1f}"/><polyline points="{points}"/></svg>'
        f'<div class="x-axis">{time_labels}</div></figure>'
    )


def render_bar(value: float, low: float, high: float) -> str:
    """Return a horizontal bar from 0 to `value`, on a scale from `low` <= 0 to `high` >= 0."""
    scale = 100 / (high - low or 1)
    style = f"margin-left:{(min(value, 0) - low) * scale:.1f}%;width:{abs(value) * scale:.1f}%"
    return f'<div class="bar {"loss" if value < 0 else "gain"}" style="{style}"></div>'
