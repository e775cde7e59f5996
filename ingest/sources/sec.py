"""Parses the SEC's companyfacts: every figure that a company has filed, with its filing date."""

from collections.abc import Iterator
from datetime import date
from typing import Annotated

import msgspec
import polars as pl

from ingest.delivery import Delivery
from replay.errors import InputError, emit_warning
from replay.parsing.json_decoding import JsonError, decode_json

SOURCE = "sec"
MAX_FACTS_BYTES = 64 * 2**20

_PLAUSIBLE_YEARS = range(1800, 2200)
_KEY = ["metric", "unit", "period_start", "ts"]
_SCHEMA = {"metric": pl.String, "unit": pl.String, "form": pl.String, "value": pl.Float64}
_SCHEMA |= {"accession": pl.String, "period_start": pl.Date, "ts": pl.Date, "announced": pl.Date}


class _SecFigure(msgspec.Struct, gc=False):
    """Omits `fy`, `fp` and `frame`, which describe the filing or depend on later filings."""

    end: date
    val: float | None
    start: date | None = None
    filed: date | None = None
    form: str | None = None
    accn: str = ""


class _Concept(msgspec.Struct):
    units: dict[str, list[_SecFigure]]


class _CompanyFacts(msgspec.Struct):
    facts: dict[str, dict[str, msgspec.Raw]]
    cik: int | Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,10}$")] | None = None


def parse_companyfacts(content: bytes, instrument: str, origin: str) -> Delivery:
    """Return a document's fundamentals: each figure as first filed, and each restatement of it."""
    if len(content) > MAX_FACTS_BYTES:
        raise InputError(f"{origin} is past the limit of {MAX_FACTS_BYTES >> 20} MiB for companyfacts")
    document = _decode_facts(content, _CompanyFacts, origin)
    figures = pl.DataFrame(list(_iter_figures(document, origin)), _SCHEMA, orient="row")
    # Filings have no time of day, so the last one of each day supersedes the others.
    is_amendment = pl.col("form").str.ends_with("/A").fill_null(False)
    ordered = figures.sort("announced", is_amendment, "accession", maintain_order=True)
    daily = ordered.unique([*_KEY, "announced"], keep="last", maintain_order=True)
    # Later filings repeat a figure for comparison. That is not a revision, although `form` differs.
    changed = daily.filter(pl.col("value").ne_missing(pl.col("value").shift()).over(_KEY))
    filer = pl.lit(None if document.cik is None else str(int(document.cik)), pl.String)
    frame = changed.drop("accession").with_columns(instrument=pl.lit(instrument), filer=filer)
    return Delivery("fundamental", frame, origin, SOURCE, is_single_company=True)


def _iter_figures(document: _CompanyFacts, origin: str) -> Iterator[tuple[object, ...]]:
    skipped_count = 0
    for concepts in document.facts.values():
        for metric, raw in concepts.items():
            for unit, figures in _decode_facts(bytes(raw), _Concept, f"{origin}, {metric},").units.items():
                for figure in figures:
                    start, end = figure.start, figure.end
                    if figure.filed is None:
                        subject = f"{origin}: {metric} for {end}"
                        raise InputError(f"{subject} has no filing date, so its availability is unknown")
                    # Filers mistype years, and the SEC never corrects them.
                    years = (end.year, (start or end).year)
                    if figure.val is None or not all(year in _PLAUSIBLE_YEARS for year in years):
                        skipped_count += 1
                    else:
                        yield metric, unit, figure.form, figure.val, figure.accn, start, end, figure.filed
    if skipped_count:
        emit_warning(f"{origin}: skipped {skipped_count} figures with no value or an impossible period")


def _decode_facts[T](content: bytes, record_type: type[T], origin: str) -> T:
    try:
        return decode_json(content, record_type)
    except JsonError as error:
        raise InputError(f"{origin} is not in the SEC's companyfacts format: {error}") from None
