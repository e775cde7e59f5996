"""Maps a file's columns to event fields, and infers the kind of its rows."""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile

import polars as pl

from ingest.delivery import Options
from ingest.parsing.coercion import AVAILABILITY_COLUMNS
from ingest.sources.files.layout import Layout
from ingest.sources.files.parse_options import ParseOptions
from ingest.sources.files.volumes import choose_volumes
from replay.errors import InputError, format_hint
from replay.events import Event
from replay.kinds import FIELDS, KINDS, Kind, get_field, get_kind
from replay.parsing.tables.table import InputTable, normalize_header

# The normalized headers that map to each field, after its own name, in order of preference.
_SYNONYMS = {
    "instrument": "symbol ticker pair tscode",
    "ts": "exdate exdividenddate exeffdate effectivedate periodend opentime timeopen fundingtime "
    "timestamp unix unixtimestamp unixtime epoch datetime "
    "timeutc dateutc datetimeutc timestamputc gmttime localtime tsevent t",
    "open": "openprice o",
    "high": "highprice h",
    "low": "lowprice l",
    "close": "closeprice closelast last c",
    "volume": "vol basevolume totalvolume tradedvolume totaltradedquantity tottrdqty sharestraded v",
    "quote_volume": "quoteassetvolume turnover tottrdval",
    "trades": "count tradecount numberoftrades nooftrades totaltrades transactions",
    "bid": "bidprice bidpx bestbid bestbidprice",
    "ask": "askprice askpx bestask bestaskprice offer offerprice",
    "bid_size": "bidsz bidqty bidquantity bidamount bidvolume bidvol bestbidsize bestbidqty",
    "ask_size": "asksz askqty askquantity askamount askvolume askvol bestasksize bestaskqty offersize",
    "mark_price": "mark",
    "open_interest": "oi sumopeninterest",
    "open_interest_value": "sumopeninterestvalue",
    "received": "receivedat receivetime recvtime receipttime receipttimestamp tsrecv localtimestamp",
    "trade_id": "id",
    "size": "qty quantity",
    "rate": "fundingrate",
    "announced": "announcedat announcementdate declarationdate filed filingdate",
    "pay_date": "paymentdate",
    "amount": "cashamount",
    "state": "status",
    "previous_id": "previoussymbol previousticker oldsymbol oldticker",
    "date": "day tradedate tradingdate tradingday",
    "suffix": "",
    "time": "tradetime",
    "close_time": "",
    "kind": "",
    # Actions beside the bars, as Quandl, yfinance and Alpha Vantage list them.
    "dividend": "dividends exdividend dividendamount divcash",
    "split": "stocksplits splitratio splitcoefficient splitfactor",
    # Index changes and intervals.
    "add": "added additions addedticker",
    "remove": "removed removals deletions removedticker",
    "start": "startdate starttime dateadded",
    "end": "enddate endtime dateremoved",
}
_HEADERS = {
    name: [normalize_header(name), *_SYNONYMS.get(name, "").split()]
    for name in (*FIELDS, *AVAILABILITY_COLUMNS, *_SYNONYMS)
}
_COMMON_FIELDS = (*Event.__struct_fields__, *AVAILABILITY_COLUMNS, "date", "time", "kind")
_VENDOR_HEADERS = {"calctime", "lastfundingrate", "windowstart", "siptimestamp"}
_KIND_SIGNATURES = {
    name: [required]
    for name, kind in KINDS.items()
    if (required := {*kind.required_values}) and "state" not in required
} | {
    "bar": [{"open", "high"}, {"low", "close"}],
    "corporate_action": [{"action"}],
    "fundamental": [{"metric"}],
    "option_adjustment": [{"memo"}],
    "flag": [{"check"}],
    "universe": [{"member"}, {"add", "remove"}, {"start", "end"}],
    "trade": [{"price", "size"}, {"price", "volume"}, {"price", "amount"}, {"price", "quantity"}],
    "quote": [{"bid"}, {"ask"}],
    "book": [{"is_snapshot"}],
    "mark_price": [{"price", "index_price"}, {"mark_price"}],
    "open_interest": [{"open_interest"}],
}
_SECONDARY_KINDS = {"quote", "mark_price", "open_interest"}
"""Kinds whose values often accompany the rows of another kind."""
_EXTRA_FIELDS = {
    "bar": {"close_time", "dividend", "split"},
    "book": {"side", "price", "size"},
    "universe": {"add", "remove", "start", "end"},
}
_FALLBACK_COLUMNS = {
    "bar": [
        ("ts", "start"),
        ("close_time", "end"),
        ("timeframe", "interval"),
        ("close", "price"),
        ("volume", "size"),
    ],
    "trade": [("size", "quantity"), ("size", "volume"), ("size", "amount")],
    "book": [("size", "quantity"), ("size", "volume"), ("size", "amount")],
    "mark_price": [("price", "mark_price")],
    "open_interest": [("quantity", "open_interest"), ("value", "open_interest_value")],
    "corporate_action": [("ratio", "split"), ("amount", "dividend"), ("action", "type")],
    "fundamental": [("ts", "end"), ("period_start", "start")],
}
_KIND_BY_TIME_HEADER = dict.fromkeys(("exdate", "exdividenddate", "exeffdate"), "corporate_action")
_KIND_BY_TIME_HEADER["fundingtime"] = "funding"
"""Time headers that are specific to one kind. Rows of another kind may have them beside their own time."""
_ACTION_BY_FIELD = {"ratio": "split", "amount": "dividend"}
_SKIP = ("", "-", "_", "skip")
_ROW_NUMBER = r"^\s*[0-9]{1,7}\s*$"
_TIME_OF_DAY = r"^\s*([0-9]{1,2}:[0-9]{2}|[0-9]{1,6}\s*$)"


@dataclass(frozen=True, eq=False)
class _HeaderIndex:
    """The fields that a file may have, each with its normalized headers in order of preference."""

    keys_by_field: dict[str, list[str]]
    custom_fields: dict[str, str]
    """The stored name of each user-defined field, by its label."""

    @cached_property
    def fields_by_key(self) -> dict[str, str]:
        return {key: name for name, keys in self.keys_by_field.items() for key in keys}

    @cached_property
    def known_keys(self) -> set[str]:
        return {*self.fields_by_key, *_VENDOR_HEADERS}

    def find_field(self, header: str) -> str | None:
        return self.custom_fields.get(header) or self.fields_by_key.get(normalize_header(header))

    def get_label(self, name: str) -> str:
        return get_field(name).label if name in self.custom_fields.values() else name

    def resolve_field(self, name: str) -> str:
        if (field := self.find_field(name)) is None:
            hint = format_hint(name, [*self.custom_fields, *self.keys_by_field])
            raise InputError(f"--columns: {name!r} is no field{hint} (- skips a column)")
        return field


_BUILT_IN_INDEX = _HeaderIndex(_HEADERS, {})


def _build_header_index(kind: Kind | None) -> _HeaderIndex:
    """A user-defined `kind` has the common fields and its own, whose names take precedence over synonyms."""
    if kind is None:
        return _BUILT_IN_INDEX
    own = {field.label: name for name, field in kind.fields.items() if field.label != name}
    own_keys = {name: [normalize_header(label)] for label, name in own.items()}
    taken = {key for [key] in own_keys.values()} - {*map(normalize_header, Event.__struct_fields__)}
    common = {name: [key for key in _HEADERS[name] if key not in taken] for name in _COMMON_FIELDS}
    return _HeaderIndex(own_keys | common, own)


def _parse_column_pairs(parse_options: ParseOptions, index: _HeaderIndex) -> tuple[dict[str, str], list[str]]:
    """Return the header of each field in `columns` (FIELD=HEADER or HEADER=FIELD), and those to skip."""
    pairs, skipped = {}, []
    for pair in (parse_options.columns or "").split(","):
        name, is_pair, header = map(str.strip, pair.partition("="))
        if is_pair and "-" in (name, header):
            skipped.append(header if name == "-" else name)
        elif is_pair:
            if not index.find_field(name) and index.find_field(header):
                name, header = header, name
            pairs[index.resolve_field(name)] = header
        elif "=" in (parse_options.columns or ""):
            raise InputError(f"--columns takes names in order or FIELD=HEADER pairs, not both: {pair!r}")
    return pairs, skipped


def is_header(cells: list[str], parse_options: ParseOptions, custom_kind: Kind | None = None) -> bool:
    index = _build_header_index(custom_kind)
    keys = {normalize_header(cell) for cell in cells} - {""}
    explicit_keys = map(normalize_header, _parse_column_pairs(parse_options, index)[0].values())
    known = keys & index.known_keys | keys.intersection(explicit_keys)
    return len({key for key in known if len(key) > 1 or len(known) > 3 or custom_kind}) >= 2


def infer_named_layout(
    table: InputTable, options: Options, parse_options: ParseOptions, custom_kind: Kind | None = None
) -> Layout:
    """Return the layout of a file whose fields are named by its headers or by `parse_options.columns`.

    `custom_kind` is the kind that `parse_options` names, if it is user-defined.
    """
    index = _build_header_index(custom_kind)
    pairs, skipped_headers = _parse_column_pairs(parse_options, index)
    skipped = [_find_label(table, header) for header in skipped_headers]
    is_positional = parse_options.columns is not None and not pairs and not skipped
    if is_positional:
        columns, empty_labels = _map_by_position(table, parse_options.columns or "", index)
        skipped = list(table.headers)
    elif table.has_header or parse_options.columns:
        explicit = {name: _find_label(table, header) for name, header in pairs.items()}
        explicit = _map_custom_fields(table, index, [*skipped, *explicit.values()]) | explicit
        columns = _map_by_header(table, explicit, skipped, index)
        # An unnamed first column is a data frame's index. An unnamed last one must be empty.
        last = list(table.headers)[-1:] if table.has_header else []
        empty_labels = [label for label in last if not table.headers[label] and label not in columns.values()]
    else:
        example = "ts,open,high,low,close,volume"
        raise InputError(f"{table.origin} has no header: give its columns, as --columns {example}")
    _choose_time(table, columns)
    if not columns.keys() & {"ts", "close_time", "start", "end", "add"}:
        raise InputError(
            f"{table.origin} has no column ts among {_format_headers(table)}: "
            "name the time column, as --columns ts=HEADER"
        )
    kind = custom_kind.name if custom_kind else _infer_kind(table, columns, parse_options)
    is_ts_inferred = not is_positional and "ts" not in pairs and "ts" in columns
    if kind and is_ts_inferred and _KIND_BY_TIME_HEADER.get(normalize_header(columns["ts"]), kind) != kind:
        foreign = [label for label in table.headers if normalize_header(label) in _KIND_BY_TIME_HEADER]
        others = _map_by_header(table, explicit, [*skipped, *foreign], index)
        _choose_time(table, others)
        columns = others if others.keys() & {"ts", "close_time", "start", "end"} else columns
    is_plain_date = is_ts_inferred and normalize_header(columns.get("ts", "")) == "date"
    if kind == "fundamental" and is_plain_date and "end" in columns:
        # Beside the period's end, a plain date is another day, such as the filing date.
        del columns["ts"]
    if kind == "universe" and "ts" not in columns and {"instrument", "add"} <= columns.keys():
        # Beside a ticker, `added` and `removed` are dates.
        renames = {"add": "start", "remove": "end"}
        columns = {renames.get(name, name): label for name, label in columns.items()}
    if kind == "bar" and not is_positional and "volume" not in pairs:
        choose_volumes(table, columns, options, skipped)
    if kind == "mark_price" and "mark_price" in columns and "price" not in pairs:
        columns.pop("price", None)
    for name, fallback in _FALLBACK_COLUMNS.get(kind or "", ()):
        if fallback in columns:
            columns.setdefault(name, columns[fallback])
    if kind == "bar" and is_positional and not table.has_header:
        # A value after what was a trailing comma means that a column was added, not always at the end.
        empty_labels += takewhile(lambda label: table.sample[label][0] is None, reversed(table.headers))
    if kind is not None:
        allowed = {
            *(custom_kind or KINDS[kind]).fields,
            *AVAILABILITY_COLUMNS,
            *_EXTRA_FIELDS.get(kind, ()),
            "time",
            "kind",
            "suffix",
        }
        columns = {name: label for name, label in columns.items() if name in allowed}
    if "ts" in columns:
        columns.pop("close_time", None)
    is_export = {"available_at", "revision"} <= columns.keys()
    layout = Layout(
        "named columns", kind, columns, skipped_labels=skipped, empty_labels=empty_labels, is_export=is_export
    )
    value_fields = columns.keys() & _ACTION_BY_FIELD
    if kind == "corporate_action" and "action" not in columns and len(value_fields) == 1:
        layout.constants["action"] = _ACTION_BY_FIELD[value_fields.pop()]
    return layout


def _map_custom_fields(table: InputTable, index: _HeaderIndex, excluded: Container[str]) -> dict[str, str]:
    """Map the headers that equal a field's label, or its stored name, as in an export of several kinds."""
    labels = {header: label for label, header in table.headers.items() if label not in excluded}
    matches = {name: labels.get(name) or labels.get(label) for label, name in index.custom_fields.items()}
    return {name: label for name, label in matches.items() if label}


def _map_by_position(table: InputTable, names: str, index: _HeaderIndex) -> tuple[dict[str, str], list[str]]:
    field_names, labels = [name.strip() for name in names.split(",")], list(table.headers)
    if len(field_names) > len(labels):
        raise InputError(f"--columns names {len(field_names)} columns, and {table.origin} has {len(labels)}")
    columns: dict[str, str] = {}
    for name, label in zip(field_names, labels, strict=False):
        if (
            name.lower() not in _SKIP
            and columns.setdefault(field := index.resolve_field(name), label) != label
        ):
            raise InputError(f"--columns names {index.get_label(field)} twice")
    return columns, labels[len(field_names) :]


def _find_label(table: InputTable, header: str) -> str:
    """Return the label of the column with this `header` or 1-based position."""
    labels = list(table.headers)
    matches = [label for label in labels if label == header]
    matches += [label for label in labels if normalize_header(label) == normalize_header(header)]
    matches += labels[int(header) - 1 : int(header)] if re.fullmatch("[1-9][0-9]{0,4}", header) else []
    if not matches:
        raise InputError(f"{table.origin} has no column {header!r}{format_hint(header, labels)}")
    return matches[0]


def _map_by_header(
    table: InputTable, explicit: dict[str, str], skipped: Container[str], index: _HeaderIndex
) -> dict[str, str]:
    labels: dict[str, list[str]] = {}
    for label, header in table.headers.items():
        if label not in explicit.values() and label not in skipped:
            labels.setdefault(normalize_header(header), []).append(label)
    columns = {}
    for name, key in _match_fields(index, frozenset(labels)):
        if name not in explicit:
            matches = labels[key]
            if not all(table.sample[label].equals(table.sample[matches[0]]) for label in matches[1:]):
                advice = f"choose by position, as --columns {index.get_label(name)}=5"
                raise InputError(f"{table.origin} has two columns for {index.get_label(name)}: {advice}")
            columns[name] = matches[0]
    columns.pop("suffix", None)
    if explicit.keys() & {"date", "close_time"}:
        columns.pop("ts", None)
    return columns | explicit


@lru_cache(maxsize=16)
def _match_fields(index: _HeaderIndex, keys: frozenset[str]) -> list[tuple[str, str]]:
    """Return each field that has a normalized header among `keys`, with the one that it prefers."""
    matches = {name: [key for key in own if key in keys] for name, own in index.keys_by_field.items()}
    return [(name, own[0]) for name, own in matches.items() if own]


def _choose_time(table: InputTable, columns: dict[str, str]) -> None:
    """Set `columns["ts"]`, and keep `time` only if it holds the time of day for a date in `ts`."""
    date, time = columns.pop("date", None), columns.pop("time", None)
    head = table.sample.head(100)
    is_time_of_day = time and (head.schema[time] == pl.Time or _contains_pattern(head[time], _TIME_OF_DAY))
    if time and is_time_of_day and date and "ts" not in columns:
        columns |= {"ts": date, "time": time}
    elif time and is_time_of_day and "ts" in columns:
        columns |= {} if _contains_pattern(head[columns["ts"]], ":|[0-9]{9}") else {"time": time}
    elif "ts" not in columns and (ts := time or date):
        columns["ts"] = ts
    elif not columns.keys() & {"ts", "close_time", "start"}:
        index = [label for label, header in table.headers.items() if header in ("", "__index_level_0__")]
        if index and table.has_header and not _contains_pattern(head[index[0]], _ROW_NUMBER):
            columns["ts"] = index[0]


def _contains_pattern(values: pl.Series, pattern: str) -> bool:
    return values.cast(pl.String).str.contains(pattern).any()


def _infer_kind(table: InputTable, columns: dict[str, str], parse_options: ParseOptions) -> str | None:
    if parse_options.kind is not None or parse_options.name is not None:
        return get_kind(parse_options.kind or "universe").name
    if "kind" in columns:
        return None
    kinds = [kind for kind, sets in _KIND_SIGNATURES.items() if any(map(set(columns).issuperset, sets))]
    if "state" in columns and not kinds:
        states = table.sample[columns["state"]].cast(pl.String).str.strip_chars().str.to_lowercase()
        kinds = ["status" if states.is_in(["open", "halted", "outage"]).any() else "instrument"]
    has_ex_dates = re.match("ex.*date", normalize_header(columns.get("ts", "")))
    if has_ex_dates and not kinds and columns.keys() & _ACTION_BY_FIELD:
        kinds = ["corporate_action"]
    kinds = ["book"] if "book" in kinds else [kind for kind in kinds if kind not in _SECONDARY_KINDS] or kinds
    if len(kinds) > 1 and "member" not in columns:
        kinds = [kind for kind in kinds if kind != "universe"]
    if len(kinds) == 1 or {*kinds} == {"bar", "trade"}:
        return min(kinds)
    problem = f"could be {' or '.join(kinds)} rows" if kinds else "are those of no kind"
    raise InputError(
        f"{table.origin}: the columns {_format_headers(table)} {problem}; give --kind or --columns"
    )


def _format_headers(table: InputTable) -> str:
    return ", ".join(list(table.headers)[:12])[:200]


def select_columns(layout: Layout, chunk: pl.DataFrame) -> pl.DataFrame:
    """Return `line` and the columns of `layout` under their field names."""
    return pl.DataFrame(
        [chunk["line"], *(chunk[label].alias(name) for name, label in layout.columns.items())]
    )


def join_split_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Add `time` to the date in `ts`, and `suffix` to the symbol."""
    if "suffix" in frame and "instrument" in frame:
        symbol, suffix = (pl.col(name).cast(pl.String).str.strip_chars() for name in ("instrument", "suffix"))
        frame = frame.with_columns(symbol + ("." + suffix.replace("", None)).fill_null(""))
    if "time" not in frame:
        return frame
    time_of_day = pl.col("time").cast(pl.String).str.strip_chars()
    if frame.select(time_of_day.str.contains("^[0-9]{5,6}$").any()).item():
        time_of_day = time_of_day.str.zfill(6)
    date = pl.col("ts").cast(pl.String).str.strip_chars().str.replace(r"[ T]00:00(:00(\.0+)?)?$", "")
    return frame.with_columns(ts=pl.concat_str(date, time_of_day.fill_null("(no time)"), separator=" "))
