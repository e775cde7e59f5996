"""Converts one input file to `Delivery` batches."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import polars as pl

from ingest.delivery import Delivery, Options
from ingest.limits import MAX_ROWS_PER_TS
from ingest.parsing.coercion import AVAILABILITY_COLUMNS
from ingest.sources.files.adjusted import attach_actions, unpack_yfinance
from ingest.sources.files.books import configure_level_rows, is_level_field
from ingest.sources.files.columns import infer_named_layout, is_header, join_split_columns, select_columns
from ingest.sources.files.databento import detect_databento_layout, flatten_databento_json
from ingest.sources.files.ignored_columns import list_ignored_columns, validate_ignored_columns
from ingest.sources.files.layout import KindFrame, Layout
from ingest.sources.files.memberships import configure_membership_layout
from ingest.sources.files.parse_options import ParseOptions
from ingest.sources.files.quotes import QuoteConverter
from ingest.sources.files.tardis import detect_tardis_layout
from ingest.sources.files.timeframe_inference import are_period_ends, compute_time_deltas, infer_timeframe
from ingest.sources.files.value_aliases import normalize_ids, normalize_values
from ingest.sources.files.vendors import detect_vendor_layout
from ingest.sources.sec import parse_companyfacts
from replay.calendars import Calendar
from replay.errors import InputError
from replay.kinds import KINDS, Kind, find_field, get_kind
from replay.parsing.column_parser import ColumnParser, ParsedTimes
from replay.parsing.tables import json_rows
from replay.parsing.tables.delimited import drop_non_data_rows
from replay.parsing.tables.formats import FormatNormalizer
from replay.parsing.tables.input_files import InputFile
from replay.parsing.tables.reader import open_table
from replay.parsing.tables.table import CHUNK_ROWS, InputTable
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, HOUR

NO_PRICES = "rows without prices skipped"

_OTHER_TIMES = {*AVAILABILITY_COLUMNS, "close_time", "start", "end"}
_OTHER_NUMBERS = {"trades", "rank", "dividend", "split"}
_TICKER_FILE = re.compile(r"([A-Z][A-Z0-9]{0,11}(?:[.-][A-Z]{1,4})?)(?:\.[a-z]+)+")
_ESCAPED_FORMULA = r"^'('*[=+\-@\t\r\n])"


@dataclass
class OpenedFile:
    """A table whose `sample` is its first chunk, with its layout and the chunks that are still unread."""

    table: InputTable
    layout: Layout
    later_chunks: Iterator[pl.DataFrame]


class FileReader:
    """Iterating reads the file. Afterwards, `description` holds the detected format and layout."""

    def __init__(
        self,
        file: InputFile,
        options: Options,
        parse_options: ParseOptions,
        counts: Counter[str],
        kinds: Mapping[str, Kind] = KINDS,
    ) -> None:
        self.file, self.options, self.parse_options, self.counts = file, options, parse_options, counts
        self._kinds = kinds
        kind = None if parse_options.kind is None else get_kind(parse_options.kind, kinds)
        self._custom_kind = kind if kind and kind.is_custom else None
        self._deferred_kinds: set[str] = set()
        """The user-defined kinds in the column `kind`. Each is read in its own pass, with its layout."""
        self._is_deferred_pass = False
        self._formats = FormatNormalizer(parse_options)
        self._inferred_timeframe: Timeframe | None = None
        self._details: dict[str, str] = {}

    @property
    def description(self) -> dict[str, str]:
        timeframe = self._inferred_timeframe
        inferred = {
            "date order": self._formats.date_order,
            "decimal mark": self._formats.decimal,
            "timeframe": timeframe and f"{timeframe.name}, from the spacing of the bars",
        }
        return self._details | {topic: text for topic, text in inferred.items() if text}

    @cached_property
    def opened_file(self) -> OpenedFile | list[Delivery]:
        """The file after layout detection, or its batches if it is no table or has no rows."""
        table = self.table
        if isinstance(table, Delivery):
            self._details = {"format": "JSON", "layout": "SEC companyfacts"}
            return [table]
        # `load_samples` may have read the whole file.
        chunks = iter(()) if len(table.sample) else table.iter_chunks()
        table.sample = next((chunk for chunk in chunks if len(chunk)), table.sample)
        if table.sample.is_empty():
            self._details = {"format": f"{table.format}, no rows"}
            return []
        if reshaped := unpack_yfinance(table, self.parse_options.preadjusted) or flatten_databento_json(
            table
        ):
            table, chunks = reshaped, reshaped.iter_chunks()
            table.sample = next(chunks)
        return OpenedFile(table, self._detect_layout(table), chunks)

    def __iter__(self) -> Iterator[Delivery]:
        file = self.opened_file
        yield from self._iter_batches(file) if isinstance(file, OpenedFile) else file

    def _iter_batches(self, file: OpenedFile) -> Iterator[Delivery]:
        table, layout = file.table, file.layout
        template = Delivery("", pl.DataFrame(), table.origin, layout.source, _get_error_headers(layout))
        template = replace(template, period=layout.period, has_intervals=layout.has_intervals)
        if not self._is_deferred_pass:
            ignored = list_ignored_columns(table, layout)
            for deferred in (one for one in self._kinds.values() if one.is_custom and not layout.kind):
                names = {*deferred.fields, *deferred.fields_by_label}
                ignored = [label for label in ignored if table.headers[label] not in names]
            template = replace(template, ignored_columns=ignored)
        chunks, table.sample = chain([table.sample], file.later_chunks), pl.DataFrame()
        selected = (self._select_pass_rows(layout, chunk) for chunk in chunks)
        slices = (rows for chunk in selected for rows in chunk.iter_slices(CHUNK_ROWS))
        frames = (self._normalize_chunk(table, layout, rows) for rows in slices)
        for rows in _keep_runs_whole(frames, layout.batch_key, table.origin) if layout.batch_key else frames:
            for kind, frame in self._split_by_kind(layout, rows):
                is_selected = not layout.other_kinds or self.parse_options.kind in (None, kind)
                if is_selected and len(
                    (batch := self._complete_batch(replace(template, kind=kind, frame=frame))).frame
                ):
                    yield batch
        for name in sorted(self._deferred_kinds):
            reader = FileReader(
                self.file, self.options, replace(self.parse_options, kind=name), self.counts, self._kinds
            )
            reader._is_deferred_pass = True
            yield from reader

    def _select_pass_rows(self, layout: Layout, chunk: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of a file of several kinds that this pass reads."""
        if not self._is_deferred_pass and (layout.kind is not None or len(self._kinds) == len(KINDS)):
            return chunk
        names = chunk[layout.columns["kind"]].cast(pl.String).str.strip_chars().str.to_lowercase()
        if self._is_deferred_pass:
            return chunk.filter(names == layout.kind)
        is_deferred = names.is_in(self._kinds.keys() - KINDS).fill_null(False)
        self._deferred_kinds.update(names.filter(is_deferred).unique())
        return chunk.filter(~is_deferred)

    @cached_property
    def table(self) -> InputTable | Delivery:
        """The file before layout detection, or its batch if it is no table."""
        file, encoding = self.file, self.parse_options.encoding
        with file.open() as content:
            head = content.read(4096).replace(b"\0", b"")
        if re.match(rb'[^!-~]*\{\s*"(cik|entityName|facts)"', head) and b'"facts"' in head:
            if self.options.instrument is None:
                advice = "give --instrument VENUE:SYMBOL"
                raise InputError(f"{file.origin} names its company but no ticker: {advice}")
            document = json_rows.read_json_document(file, encoding)
            return parse_companyfacts(document, self.options.instrument, file.origin)
        return open_table(
            file,
            encoding,
            partial(is_header, parse_options=self.parse_options, custom_kind=self._custom_kind),
            self.counts,
        )

    def _detect_layout(self, table: InputTable) -> Layout:
        options, parse_options = self.options, self.parse_options
        layout = (
            self._detect_vendor_layout(table)
            if parse_options.columns is None and not self._custom_kind
            else None
        )
        if layout is None:
            layout = infer_named_layout(table, options, parse_options, self._custom_kind)
            validate_ignored_columns(table, layout, parse_options.preadjusted)
            if layout.kind == "quote" and not layout.is_export and layout.columns.keys() & {"bid", "ask"}:
                layout.convert = QuoteConverter(
                    table.origin, layout.columns, parse_options, self.counts
                ).convert_frame
            if layout.kind == "book" and layout.columns.keys() >= {"is_snapshot", "side", "price", "size"}:
                configure_level_rows(layout, table.origin)
        ticker = _TICKER_FILE.fullmatch(table.file.name)
        has_instrument = "instrument" in layout.columns | layout.constants
        if ticker and options.venue and not has_instrument and layout.kind != "universe":
            layout.constants["instrument"] = ticker[1]
        table.validate_readable(layout.columns.values())
        if layout.is_export:
            self._formats.epoch = parse_options.epoch or ("ns" if not table.is_delimited else None)
        if layout.kind == "universe":
            configure_membership_layout(layout, table, parse_options)
        if layout.kind == "bar" and layout.convert is None:
            attach_actions(layout, table, parse_options.preadjusted, self._iter_normalized(table, layout))
        table.unused = set(ignored := list_ignored_columns(table, layout))
        self._details = {
            "format": table.format,
            "layout": layout.name,
            "columns": ", ".join(f"{name}={label}" for name, label in layout.columns.items()),
            **({"ignored": ", ".join(ignored)} if ignored else {}),
            **layout.constants,
        }
        return layout

    def _detect_vendor_layout(self, table: InputTable) -> Layout | None:
        layout = detect_vendor_layout(table, self.options, self.counts)
        layout = layout or detect_databento_layout(table, self.counts) or detect_tardis_layout(table)
        kind, stamp = self.parse_options.kind, self.parse_options.stamp
        if layout and (kind not in (None, layout.kind, *layout.other_kinds) or stamp == "close"):
            raise InputError(f"{table.origin} holds {layout.name}, which --kind and --stamp cannot change")
        return layout

    def _iter_normalized(self, table: InputTable, layout: Layout) -> Iterator[pl.DataFrame]:
        yield from (self._normalize_chunk(table, layout, chunk) for chunk in table.iter_chunks())

    def _normalize_chunk(self, table: InputTable, layout: Layout, chunk: pl.DataFrame) -> pl.DataFrame:
        """Select the columns of `layout` under their field names, and normalize times and numbers."""
        for label in layout.empty_labels:
            if chunk[label].null_count() < len(chunk):
                reason = "is a cell too many, so others may have moved: name every column, or split the file"
                has_value = chunk[label].cast(pl.String).str.contains(r"\S")
                ColumnParser(chunk, table.origin).reject_rows(has_value, label, reason)
        frame = select_columns(layout, chunk)
        if table.is_delimited and layout.columns:
            key = "ts" if "ts" in layout.columns else next(iter(layout.columns))
            frame = drop_non_data_rows(frame, key, table.headers[layout.columns[key]])
        if table.is_delimited and layout.is_export:
            texts = [name for name in layout.columns if not (is_time_field(name) or _is_number(name))]
            frame = frame.with_columns(pl.col(texts).str.replace(_ESCAPED_FORMULA, "$1"))
        frame = join_split_columns(frame)
        frame = normalize_values(frame if layout.is_export else normalize_ids(frame))
        parser = ColumnParser(frame, table.origin, layout.columns)
        names = frame.columns
        numbers = self._formats.normalize_numbers(parser, [name for name in names if _is_number(name)])
        times = [self._formats.normalize_times(parser, name) for name in names if is_time_field(name)]
        constants = {name: pl.lit(value) for name, value in layout.constants.items()}
        return frame.with_columns(*numbers, *times, **constants)

    def _split_by_kind(self, layout: Layout, frame: pl.DataFrame) -> Iterator[KindFrame]:
        if "kind" in frame:
            parser = ColumnParser(frame, self.file.origin, layout.columns)
            kinds = parser.parse_strings("kind").str.to_lowercase()
            if layout.kind is None:
                reason = f"is not one of the kinds {', '.join(self._kinds)}"
                parser.reject_rows(~kinds.is_in(list(KINDS)).fill_null(False), "kind", reason)
                parts = frame.with_columns(kinds).partition_by("kind", as_dict=True)
                yield from ((str(kind), part) for (kind,), part in parts.items())
                return
            reason = f"contradicts --kind {layout.kind}"
            parser.reject_rows(kinds.is_in(list(self._kinds)) & (kinds != layout.kind), "kind", reason)
        assert layout.kind is not None
        yield from layout.convert(frame) if layout.convert else [(layout.kind, frame)]

    def _complete_batch(self, batch: Delivery) -> Delivery:
        frame = batch.frame
        prices = self._kinds[batch.kind].spec.price_fields
        if prices and batch.kind not in ("book", "quote") and all(name in frame for name in prices):
            parser = ColumnParser(frame, batch.origin, batch.headers)
            has_no_price = parser.parse_floats(prices[0]).is_null()
            if has_no_price.any():
                for name in prices[1:]:
                    has_no_price &= parser.parse_floats(name).is_null()
                if "retracted" in frame:
                    has_no_price &= ~parser.parse_booleans("retracted").fill_null(False)
                self.counts[NO_PRICES] += int(has_no_price.sum())
                frame = frame.filter(~has_no_price)
        if batch.kind != "bar" or frame.is_empty():
            return replace(batch, frame=frame)
        headers = dict(batch.headers)
        if self.parse_options.stamp == "close" and "ts" in frame:
            frame, headers["close_time"] = frame.rename({"ts": "close_time"}), headers["ts"]
        time_column = next((name for name in ("ts", "close_time") if name in frame), None)
        if time_column and "timeframe" not in frame:
            parser = ColumnParser(frame, batch.origin, headers)
            if self.options.timeframe is None:
                timeframe = self._infer_timeframe(parser, time_column)
                frame = frame.with_columns(timeframe=pl.lit(timeframe.name))
            else:
                timeframe = parse_timeframe(self.options.timeframe)
            if time_column == "ts" and self.parse_options.stamp is None and timeframe.ns > DAY:
                self._validate_bar_dates(parser, timeframe)
        return replace(batch, frame=frame, headers=headers, has_open_times=self.parse_options.stamp == "open")

    def _validate_bar_dates(self, parser: ColumnParser, timeframe: Timeframe) -> None:
        if are_period_ends(parse_local_times(parser, "ts").ns, timeframe):
            raise InputError(
                f"{self.file.origin} seems to date its {timeframe.name} bars by their last day: "
                "give --stamp close, or --stamp open if they start on those dates"
            )

    def _infer_timeframe(self, parser: ColumnParser, column: str) -> Timeframe:
        times = parse_local_times(parser, column)
        has_instruments = "instrument" in parser.frame
        instruments, distinct = parser.parse_categories("instrument") if has_instruments else (None, [])
        deltas = compute_time_deltas(instruments if len(distinct) > 1 else None, times.ns)
        timeframe = self._inferred_timeframe or infer_timeframe(deltas, bool(times.is_date.all()))
        if timeframe is None or (deltas < min(timeframe.ns, DAY - HOUR)).any():
            raise InputError(
                f"{self.file.origin} does not say how long its bars are, and their spacing leaves it open: "
                "give --timeframe, such as 1m"
            )
        self._inferred_timeframe = timeframe
        return timeframe


def parse_local_times(parser: ColumnParser, column: str) -> ParsedTimes:
    """Parse `column` before its venue is known. Times without a zone are taken as UTC."""
    dtype = parser.frame.schema[column]
    if dtype == pl.Date:
        days = parser.frame[column].to_physical().cast(pl.Int64)
        return ParsedTimes(days * DAY, days.is_not_null())
    return parser.parse_times(column, Calendar(), "UTC" if dtype == pl.Datetime else None)


def is_time_field(name: str) -> bool:
    return name in _OTHER_TIMES or bool((field := find_field(name)) and field.is_time)


def _is_number(name: str) -> bool:
    if is_level_field(name):
        return True
    return name in _OTHER_NUMBERS or bool((field := find_field(name)) and field.polars_type == pl.Float64)


def _keep_runs_whole(frames: Iterable[pl.DataFrame], column: str, origin: str) -> Iterator[pl.DataFrame]:
    """Yield the rows of `frames`, split only where the value of `column` changes."""
    remainder: list[pl.DataFrame] = []
    for frame in filter(len, frames):
        frame = pl.concat([*remainder, frame], how="vertical_relaxed")
        run_length = frame[column].rle().struct.field("len")[-1]
        if run_length > MAX_ROWS_PER_TS:
            raise InputError(f"{origin} has more than the limit of {MAX_ROWS_PER_TS:,} rows with one time")
        remainder = [frame.tail(run_length)]
        if run_length < len(frame):
            yield frame.head(-run_length)
    yield from remainder


def _get_error_headers(layout: Layout) -> dict[str, str]:
    """Return the column label that errors cite for each field, including fields derived from another."""
    aliases = [("ts", "received"), ("ts", "start"), ("ratio", "split"), ("amount", "dividend")]
    derived = {name: layout.columns[alias] for name, alias in aliases if alias in layout.columns}
    return derived | layout.columns
