"""Backfills from Polygon's flat files: one gzipped CSV of all tickers per trading day, in an S3 bucket."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Self
from urllib.parse import quote

lazy from botocore.auth import S3SigV4Auth
lazy from botocore.awsrequest import AWSRequest
lazy from botocore.credentials import Credentials

from ingest.backfill import (
    BackfillConfig,
    BackfillResult,
    Fetched,
    Fetcher,
    NotPublishedError,
    Series,
    backfill,
)
from ingest.backfill.http import HttpClient, HttpStatusError, validate_secret
from ingest.backfill.series import get_day_span, split_by_session_day
from ingest.delivery import Options
from ingest.sources.downloads import wrap_download
from ingest.sources.polygon.common import (
    OPTIONS,
    REQUESTS_PER_SECOND,
    SOURCE,
    STOCKS,
    get_env_setting,
    parse_ticker,
)
from ingest.transaction.coverage import Span
from replay.calendars import Calendar, load_calendar
from replay.errors import InputError, format_hint
from replay.lake.storage import Location
from replay.times import DAY, HOUR, to_text

ENDPOINT = "https://files.massive.com"
DATA_TYPES = {
    "stocks_daily": ("us_stocks_sip/day_aggs_v1", STOCKS, "1d"),
    "stocks_minute": ("us_stocks_sip/minute_aggs_v1", STOCKS, "1m"),
    "stocks_trades": ("us_stocks_sip/trades_v1", STOCKS, ""),
    "stocks_quotes": ("us_stocks_sip/quotes_v1", STOCKS, ""),
    "options_daily": ("us_options_opra/day_aggs_v1", OPTIONS, "1d"),
    "options_minute": ("us_options_opra/minute_aggs_v1", OPTIONS, "1m"),
    "options_trades": ("us_options_opra/trades_v1", OPTIONS, ""),
    "options_quotes": ("us_options_opra/quotes_v1", OPTIONS, ""),
}
"""The key prefix, venue and timeframe of each data type."""

_FINAL_AFTER_NS = 11 * HOUR
"""A day's file may appear earlier, but is complete only by 11:00 New York time on the next day."""
_LATEST_PUBLICATION_NS = 4 * DAY


@dataclass(frozen=True)
class Bucket:
    endpoint: str
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    region: str = "us-east-1"
    name: str = "flatfiles"

    @classmethod
    def from_environment(cls, endpoint: str | None = None) -> Self:
        """Read POLYGON_S3_ACCESS_KEY_ID, _SECRET_ACCESS_KEY, _ENDPOINT, _REGION and _BUCKET."""
        return cls(
            endpoint or get_env_setting("S3_ENDPOINT") or ENDPOINT,
            get_env_setting("S3_ACCESS_KEY_ID"),
            get_env_setting("S3_SECRET_ACCESS_KEY"),
            get_env_setting("S3_REGION") or cls.region,
            get_env_setting("S3_BUCKET") or cls.name,
        )

    def connect(self) -> HttpClient:
        """Return a signing client. botocore's own would follow redirects, and look for other credentials."""
        access_key = validate_secret(self.access_key, "POLYGON_S3_ACCESS_KEY_ID")
        secret_key = validate_secret(self.secret_key, "POLYGON_S3_SECRET_ACCESS_KEY")
        signer = S3SigV4Auth(Credentials(access_key, secret_key), "s3", self.region)

        def sign_request(url: str) -> Mapping[str, str]:
            request = AWSRequest("GET", url)
            signer.add_auth(request)
            return dict(request.headers)

        return HttpClient(self.endpoint, sign_request, [secret_key, access_key])


def backfill_flat_files(
    lake: Location,
    data_type: str,
    first_day: date,
    last_day: date,
    *,
    bucket: Bucket | None = None,
    landing: Path | None = None,
    config: BackfillConfig | None = None,
    options: Options | None = None,
) -> BackfillResult:
    """Backfill the trading days from `first_day` to `last_day`, both inclusive.

    With `landing`, each downloaded file is kept there under its key in the bucket.
    """
    bucket = bucket or Bucket.from_environment()
    with closing(bucket.connect()) as client:
        series = build_flat_file_series(client, bucket.name, data_type, landing=landing)
        config = config or BackfillConfig(rate=REQUESTS_PER_SECOND)
        return backfill(lake, [series], first_day, last_day + timedelta(1), config, options)


def build_flat_file_series(
    client: HttpClient, bucket: str, data_type: str, tickers: Iterable[str] = (), landing: Path | None = None
) -> Series:
    """Return the series of `data_type`, restricted to `tickers` if there are any."""
    if data_type not in DATA_TYPES:
        raise InputError(f"unknown data type {data_type!r}{format_hint(data_type, DATA_TYPES)}")
    prefix, venue, timeframe = DATA_TYPES[data_type]
    symbols = sorted({parse_ticker(ticker)[1] for ticker in tickers})
    return _FlatFileSeries(
        source=SOURCE,
        kind="bar" if timeframe else data_type.partition("_")[2].removesuffix("s"),
        venue=venue,
        timeframe=timeframe,
        variant=" ".join([data_type, *symbols]),
        client=client,
        bucket=bucket,
        prefix=prefix,
        instruments=frozenset(f"{venue}:{symbol}" for symbol in symbols) or None,
        landing=landing,
    )


@dataclass(frozen=True, kw_only=True)
class _FlatFileSeries(Series):
    client: HttpClient
    bucket: str
    prefix: str
    instruments: frozenset[str] | None
    landing: Path | None

    clips = False

    def pieces(self, span: Span, calendar: Calendar) -> Iterable[Span]:
        return split_by_session_day(span, calendar, self.venue == STOCKS and self.timeframe != "1d")

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        calendar = load_calendar("XNYS")
        period = get_day_span(span.start, calendar)
        day = to_text(period.start)[:10]
        if fetcher.now < period.end + _FINAL_AFTER_NS:
            raise NotPublishedError(f"the file of {day} is not final yet")
        key = f"{self.prefix}/{day[:4]}/{day[5:7]}/{day}.csv.gz"
        path = fetcher.directory / f"{day}.csv.gz"
        try:
            self.client.download_file(quote(f"/{self.bucket}/{key}"), path, fetcher)
        except HttpStatusError as error:
            if "NoSuchBucket" in str(error) or "AccessKey" in str(error) or "Signature" in str(error):
                raise
            # A 403 can also mean that the day is outside the subscription, which is permanent.
            is_recent = fetcher.now < period.end + _LATEST_PUBLICATION_NS
            is_eve = not split_by_session_day(period, calendar)
            if is_eve and error.status in (403, 404) and fetcher.now >= period.end + DAY + _FINAL_AFTER_NS:
                # The evening's rows are in the file of their trade date.
                return Fetched(list, until=None if error.status == 404 else span.start)
            if error.status == 404 or (error.status == 403 and is_recent):
                raise NotPublishedError(str(error)) from None
            raise
        if self.landing is not None:
            _copy_atomically(path, self.landing / key)
        # The rows of the evening before belong to the span that starts the day.
        requested = Span(span.start - DAY, span.end) if span.start == period.start else span
        selection = {
            "requested_range": None if span == period else requested,
            "instruments": self.instruments,
        }
        return wrap_download(self, path, origin=key, period=period, **selection)


def _copy_atomically(source: Path, destination: Path) -> None:
    """Copy through a temporary name, so that `destination` is never incomplete."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{destination.name}.partial")
    shutil.copyfile(source, partial)
    partial.replace(destination)
