"""The report: one self-contained HTML file, without scripts."""

import calendar
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs

from replay.backtest.charts import render_bar, render_chart
from replay.backtest.summary import format_summary, format_value, list_warnings

PAGE_START = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Backtest</title>"""
"""It also identifies an earlier report, which a new one may replace."""
_MAX_TABLE_ROWS = 10
_HEADLINES = ("profit", "return", "max_drawdown", "sharpe")
_RISK = (
    "annual_return",
    "volatility",
    "sortino",
    "peak_leverage",
    "fills",
    "round_trips",
    "win_rate",
    "turnover",
)
_MONEY = ("starting_cash", "final_equity", "fees", "funding_cost", "borrow_cost", "dividends")
_COUNTS = ("unfilled", "ambiguous_fills", "late_bar_fills", "oversized_fills", "stale_positions")
_SHOWN_ELSEWHERE = (
    "from",
    "to",
    "lake",
    "version",
    "recorded_since",
    "simulated",
    "ruined_at",
    "days_per_year",
)
_LEADING_COLUMNS = "instrument", "profit", "value", "assumptions", "status", "quantity", "price", "reason"
"""A phone shows only the first three or so."""
_SIGNED = {"profit", "return", "annual_return"}
_MONTHS = list(calendar.month_abbr)[1:]


def render_page(
    heading: str, summary: Mapping[str, Any], tables: Mapping[str, pl.DataFrame], notes: Sequence[str]
) -> str:
    """Return the report of a result, whose `tables` are given by name."""
    bounds = (summary[name][:19].replace("T", " ").removesuffix(" 00:00:00") for name in ("from", "to"))
    subtitle = f"{' to '.join(bounds)}. All times are UTC."
    if summary["lake"] is not None:
        suffix = ", and the events recorded since" * summary["recorded_since"]
        subtitle += f" Data: version {summary['version']} of {summary['lake']}{suffix}."
    shown = {*_HEADLINES, *_RISK, *_MONEY, *_COUNTS, *_SHOWN_ELSEWHERE}
    texts = format_summary(summary)
    terms = [name for name in summary if name not in shown and name.replace("_", " ") in texts]
    warnings = "".join(f"<li>{escape(text)}</li>" for text in [*list_warnings(summary), *notes])
    curve = _trim_flat_ends(tables["equity"])
    times, drawdowns = curve["time"].dt.epoch("ns").to_numpy(), 100 * curve["drawdown"].to_numpy()
    assumed_fills = tables["fills"].filter(pl.col("assumptions").is_not_null())
    positions = tables["positions"].filter(time=pl.lit(tables["equity"]["time"].tail(1))).drop("time")
    positions = positions.sort("is_stale", pl.col("value").abs(), descending=True, maintain_order=True)
    day_count = len(tables["returns"])
    annual_note = f"are from {day_count:,} daily returns, at {summary['days_per_year']} a year"
    style = files("replay.backtest").joinpath("report.css").read_text()
    return f"""{PAGE_START}<style>{style}</style></head><body>
<h1>{escape(heading)}{" <mark>simulated data</mark>" * summary["simulated"]}</h1><p>{escape(subtitle)}</p>
<dl class="headlines">{_render_definitions(summary, _HEADLINES)}</dl>
{warnings and f"<ul>{warnings}</ul>"}
<h2>Equity</h2>{render_chart("equity", times, curve["equity"].to_numpy(), "{:z,.{}f}".format)}
<h2>Drawdown</h2>{_explain_drawdown(summary["max_drawdown"], tables["equity"])}
{render_chart("drawdown", times, drawdowns, "{:z,.{}f}%".format)}
<h2>Risk and activity</h2>
<p>Annual figures {annual_note if day_count > 1 else "need at least two days"}.</p>
<dl>{_render_definitions(summary, _RISK)}</dl>
<h2>Cash and costs</h2><p>
Costs are positive when paid, and dividends when received. Profit includes both.</p>
<dl>{_render_definitions(summary, _MONEY)}</dl>
{_render_instruments(tables["instruments"])}
{_render_monthly_returns(tables["returns"])}
{_render_table("Positions at the end", positions, "positions.csv", shows_last=False)}
{_render_table("Round trips", tables["round_trips"], "round_trips.csv")}
{_render_table("Fills that rest on an assumption", assumed_fills.drop("order_id"), "fills.csv")}
{_render_table("Unfilled orders", tables["unfilled"].drop("order_id"), "unfilled.csv")}
{_render_table("Fills", tables["fills"].drop("order_id", "assumptions"), "fills.csv")}
<h2>Terms</h2><dl>{_render_definitions(summary, terms)}</dl>
</body></html>
"""


def _explain_drawdown(max_drawdown: float, equity: pl.DataFrame) -> str:
    """Return a note if the chart visibly misses `max_drawdown`, or else nothing."""
    if equity["drawdown"].to_numpy().min() <= 0.9 * max_drawdown + 0.0001:
        return ""
    return (
        f"<p>It reached {format_value('max_drawdown', max_drawdown)} between the chart's {len(equity):,} "
        "points. A shorter <code>--every</code> adds points.</p>"
    )


def _get_sign_class(name: str, value: Any) -> str:
    return "" if name not in _SIGNED or not value else "gain" if value > 0 else "loss"


def _render_definitions(summary: Mapping[str, Any], names: Iterable[str]) -> str:
    return "".join(
        f'<div><dt>{escape(name.replace("_", " "))}</dt><dd class="{_get_sign_class(name, summary[name])}">'
        f"{escape(format_value(name, summary[name]) or 'n/a')}</dd></div>"
        for name in names
    )


def _trim_flat_ends(equity: pl.DataFrame) -> pl.DataFrame:
    """Drop the flat ends of `equity` if its changes span at most a quarter of it."""
    changes = np.flatnonzero(np.diff(equity["equity"].to_numpy()))
    if not len(changes) or 4 * (changes[-1] - changes[0] + 2) > len(equity):
        return equity
    return equity[int(changes[0]) : int(changes[-1]) + 2]


def _render_cell(name: str, value: Any, is_number: bool = True) -> str:
    classes = f"number {_get_sign_class(name, value)}" if is_number else ""
    return f'<td class="{classes}">{escape(format_value(name, value))}</td>'


def _render_section(title: str, note: str, headers: Mapping[str, bool], rows: Iterable[Iterable[str]]) -> str:
    """Return a titled table. `headers` says whether each column is numeric, and `rows` holds HTML cells."""
    head = "".join(
        f'<th class="{"number" * is_number}">{escape(name.replace("_", " "))}</th>'
        for name, is_number in headers.items()
    )
    body = "".join(f"<tr>{''.join(cells)}</tr>\n" for cells in rows)
    return (
        f'<h2>{title}</h2>{note and f"<p>{note}</p>"}<div class="scroll" tabindex="0" role="region" '
        f'aria-label="{title}"><table><tr>{head}</tr>\n{body}</table></div>'
    )


def _render_table(title: str, frame: pl.DataFrame, file_name: str, shows_last: bool = True) -> str:
    if frame.is_empty():
        return ""
    rows = frame.tail(_MAX_TABLE_ROWS) if shows_last else frame.head(_MAX_TABLE_ROWS)
    leading = cs.by_name(_LEADING_COLUMNS, require_all=False)
    rows = rows.select(leading, ~leading).with_columns(cs.datetime().dt.to_string("%Y-%m-%d %H:%M:%S"))
    rows = rows.select(
        column for column in rows if column.count() and (column.dtype != pl.Boolean or column.any())
    )
    headers = {name: dtype.is_numeric() for name, dtype in rows.schema.items()}
    cells = (map(_render_cell, headers, row, headers.values()) for row in rows.iter_rows())
    note = f"The {'last' if shows_last else 'first'} {len(rows)} of {len(frame):,}; {file_name} has them all."
    return _render_section(title, note * (len(rows) < len(frame)), headers, cells)


def _render_instruments(instruments: pl.DataFrame) -> str:
    if instruments.is_empty():
        return ""
    rows, note = instruments, ""
    if len(instruments) > 2 * _MAX_TABLE_ROWS:
        rows = pl.concat([instruments.head(_MAX_TABLE_ROWS), instruments.tail(_MAX_TABLE_ROWS)])
        note = f"The best and worst {_MAX_TABLE_ROWS} of {len(instruments):,}; instruments.csv has them all."
    amounts = [column.name for column in rows.drop("instrument", "profit") if (column != 0).any()]
    low, high = min(rows["profit"][-1], 0), max(rows["profit"][0], 0)

    def render_cells(row: Mapping[str, Any]) -> Iterator[str]:
        yield _render_cell("instrument", row["instrument"], is_number=False)
        yield f"{_render_cell('profit', row['profit'])}<td>{render_bar(row['profit'], low, high)}</td>"
        yield from (_render_cell(name, row[name]) for name in amounts)

    headers = {"instrument": False, "profit": True, "": False} | dict.fromkeys(amounts, True)
    return _render_section(
        "Profit by instrument", note, headers, map(render_cells, rows.iter_rows(named=True))
    )


def _render_monthly_returns(returns: pl.DataFrame) -> str:
    """Return a row for each year in which equity changed, or nothing for a run within one month."""
    compounded = (pl.col("return") + 1).product() - 1
    returns = returns.with_columns(year=pl.col("date").dt.year(), month=pl.col("date").dt.month())
    returns = returns.filter((pl.col("return") != 0).any().over("year"))
    monthly = {
        (year, month): value
        for year, month, value in returns.group_by("year", "month").agg(compounded).rows()
    }
    if len(monthly) < 2:
        return ""
    rows = (
        [
            f"<td>{year}</td>{_render_cell('return', total)}",
            *(_render_cell("return", monthly.get((year, month))) for month in range(1, 13)),
        ]
        for year, total in returns.group_by("year", maintain_order=True).agg(compounded).rows()
    )
    return _render_section(
        "Returns by month", "", {"year": False} | dict.fromkeys(["total", *_MONTHS], True), rows
    )
