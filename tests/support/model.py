"""A brute-force reference implementation in plain Python, for a venue that never closes."""

import math
import statistics
from collections import defaultdict
from decimal import Decimal
from itertools import pairwise
from operator import attrgetter

import msgspec

from replay import Bar, CorporateAction, Flag, Funding, Instrument, Membership, Quote, Trade
from replay.events import TIE_ORDER
from replay.timeframes import parse_timeframe
from replay.times import MINUTE
from tests.support.markets import NEWS

PRICES = ("open", "high", "low", "close")


def get_length_ns(timeframe):
    return parse_timeframe(timeframe).ns


def get_key_fields(event):
    return ("ts", "story_id") if event.kind == NEWS.name else event.spec.primary_key


def get_primary_key(event):
    return event.kind, event.instrument, *(getattr(event, name) for name in get_key_fields(event))


def get_sort_key(event):
    key_values = [
        str(getattr(event, name)) for name in get_key_fields(event) if name not in ("ts", "timeframe")
    ]
    timeframe = get_length_ns(event.timeframe) if hasattr(event, "timeframe") else 0
    ids = [(0, int(part), part) if part.isdigit() else (1, 0, part) for part in key_values]
    return (
        event.available_at,
        (*TIE_ORDER, NEWS.event_class).index(type(event)),
        timeframe,
        event.instrument,
        event.ts,
        ids,
        event.revision,
    )


def fold_events(events, as_of):
    latest = {
        get_primary_key(event): event
        for event in sorted(events, key=get_sort_key)
        if event.available_at <= as_of
    }
    return [event for event in latest.values() if not event.retracted]


def compute_available_at(kind, row):
    if kind == "bar":
        close = row["ts"] + get_length_ns(row["timeframe"])
        return max(row.get("available_at") or close, close)
    return row.get("available_at") or row["ts"] + (5 * MINUTE if kind == "funding" else 0)


def build_imported_events(rows):
    """Return the events of (kind, row) pairs, none of which is an undated correction."""
    classes = {event.kind: event for event in (Bar, Trade, Quote, Funding, CorporateAction, NEWS.event_class)}
    histories = defaultdict(list)
    for kind, row in rows:
        defaults = {"source": "user", "revision": 0, "retracted": False}
        event = classes[kind](**defaults | row | {"available_at": compute_available_at(kind, row)})
        histories[get_primary_key(event)].append(event)
    events = []
    for history in histories.values():
        revisions, previous = [], None
        for event in sorted(history, key=get_sort_key):
            if previous:
                missing = [name for name in event.__struct_fields__ if getattr(event, name) is None]
                event = msgspec.structs.replace(event, **{name: getattr(previous, name) for name in missing})
            if not previous or not is_same_value(event, previous):
                revisions.append(msgspec.structs.replace(event, revision=len(revisions)))
            previous = event
        events += revisions
    return events


def is_same_value(event, other):
    both_retracted = event.retracted and other.retracted
    return (
        both_retracted
        or msgspec.structs.replace(event, available_at=other.available_at, revision=other.revision) == other
    )


def build_stream(rows, thresholds, timeframes=()):
    """Return all events, by evaluating every rule at each time at which a result could change."""
    events = build_imported_events(rows)
    bars = [event for event in events if isinstance(event, Bar)]
    times = {event.available_at for event in events}
    times |= {bar.ts + 3 * get_length_ns(bar.timeframe) for bar in bars}
    times |= {
        (bar.ts // get_length_ns(name) + 1) * get_length_ns(name) for bar in bars for name in timeframes
    }
    revisions, current, counts = [], {}, defaultdict(int)
    for now in sorted(times):
        current_events = fold_events(events, now)
        vendor_keys = {get_primary_key(bar) for bar in bars if bar.available_at <= now}
        state = {
            get_primary_key(event): event
            for event in derive_events(current_events, now, thresholds, timeframes, vendor_keys)
        }
        for key in {*state, *current} - vendor_keys:
            event = state.get(key) or msgspec.structs.replace(current[key], retracted=True)
            if key not in current or not is_same_value(event, current[key]):
                revisions.append(msgspec.structs.replace(event, available_at=now, revision=counts[key]))
                counts[key] += 1
        current = state
    renumbered = [
        msgspec.structs.replace(event, revision=event.revision + counts[get_primary_key(event)])
        for event in events
    ]
    return sorted([*renumbered, *revisions], key=get_sort_key)


def derive_events(current_events, now, thresholds, timeframes, vendor_keys):
    """Return the flags and constructed bars at `now`. `vendor_keys` identifies the vendor bars so far."""
    return [
        *_derive_flags(current_events, now, thresholds),
        *_construct_bars(current_events, now, timeframes, vendor_keys),
    ]


def _group_series(current_events):
    series = defaultdict(list)
    for bar in sorted((event for event in current_events if isinstance(event, Bar)), key=lambda bar: bar.ts):
        series[bar.instrument, bar.timeframe].append(bar)
    return series


def _make_flag(bar, check):
    return Flag(0, bar.instrument, bar.ts, "check", 0, False, bar.timeframe, check)


def _derive_flags(current_events, now, thresholds):
    series = _group_series(current_events)
    for (instrument, timeframe), bars in series.items():
        length_ns = get_length_ns(timeframe)
        splits = [
            event
            for event in current_events
            if isinstance(event, CorporateAction)
            and event.instrument == instrument
            and event.action == "split"
        ]
        returns = [None]
        for previous, bar in pairwise(bars):
            ratio = math.prod(
                split.ratio for split in splits if previous.ts + length_ns <= split.ts < bar.ts + length_ns
            )
            returns.append(math.log(bar.close * ratio / previous.close))
        for index, bar in enumerate(bars):
            if (
                bar.high < max(bar.open, bar.close)
                or bar.low > min(bar.open, bar.close)
                or (bar.volume or 0) < 0
            ):
                yield _make_flag(bar, "invalid")
            run = bars[max(index + 1 - thresholds.stale_bars, 0) : index + 1]
            if len(run) == thresholds.stale_bars and all(
                other.close == bar.close and other.volume is not None and other.volume >= 0 for other in run
            ):
                yield _make_flag(bar, "stale")
            if index and bar.ts - bars[index - 1].ts >= 2 * length_ns:
                yield _make_flag(bar, "gap")
                yield _make_flag(bars[index - 1], "gap")
                start = bars[index - 1].ts
                peers = [
                    other
                    for (_, name), other in series.items()
                    if name == timeframe and any(one.ts == start for one in other)
                ]
                shared = [other for other in peers if not any(start < one.ts < bar.ts for one in other)]
                if len(peers) >= 2 and len(shared) / len(peers) >= thresholds.downtime_share:
                    yield _make_flag(bar, "downtime")
            window = returns[max(index - thresholds.window, 1) : index]
            if len(window) < thresholds.min_returns or not (
                sigma := math.sqrt(math.fsum(value * value for value in window) / len(window))
            ):
                continue
            if abs(returns[index]) > thresholds.outlier_sigmas * sigma:
                yield _make_flag(bar, "outlier")
                volumes = [
                    other.volume
                    for other in bars[max(index - thresholds.window, 0) : index]
                    if other.volume is not None
                ]
                is_low_volume = (
                    volumes
                    and bar.volume is not None
                    and bar.volume < thresholds.bad_print_volume * statistics.median(volumes)
                )
                net_return = abs(returns[index] + returns[index + 1]) if index + 1 < len(bars) else math.inf
                if (
                    is_low_volume
                    and net_return < thresholds.bad_print_reversal * abs(returns[index])
                    and now >= bar.ts + 3 * length_ns
                ):
                    yield _make_flag(bar, "bad_print")


def _sum_exactly(values):
    return None if None in values else float(sum(Decimal(str(value)) for value in values))


def _construct_bars(current_events, now, timeframes, vendor_keys):
    for name in timeframes:
        bucket_ns, candidates_by_bucket = get_length_ns(name), defaultdict(list)
        for (instrument, timeframe), bars in _group_series(current_events).items():
            if get_length_ns(timeframe) < bucket_ns and bucket_ns % get_length_ns(timeframe) == 0:
                for start in {bar.ts // bucket_ns * bucket_ns for bar in bars}:
                    candidates_by_bucket[instrument, start].append(
                        [bar for bar in bars if start <= bar.ts < start + bucket_ns]
                    )
        for (instrument, start), candidates in candidates_by_bucket.items():
            if start + bucket_ns > now or ("bar", instrument, name, start) in vendor_keys:
                continue
            parts = max(
                candidates,
                key=lambda bars: (
                    len(bars) * get_length_ns(bars[0].timeframe),
                    -get_length_ns(bars[0].timeframe),
                ),
            )
            prices = (
                parts[0].open,
                max(bar.high for bar in parts),
                min(bar.low for bar in parts),
                parts[-1].close,
            )
            sums = (
                _sum_exactly([getattr(bar, field) for bar in parts]) for field in ("volume", "quote_volume")
            )
            bar = Bar(0, instrument, start, "constructed", 0, False, name, *prices, *sums, None, len(parts))
            yield bar
            if len(parts) * get_length_ns(parts[0].timeframe) < bucket_ns:
                yield _make_flag(bar, "partial")


class CompanyModel:
    """Which company each symbol is and what each action did, from the events available at `as_of`.

    A company's id is its first symbol, with the time from which it held that (None if from the start).
    """

    def __init__(self, events, as_of):
        current_events = [event for event in fold_events(events, as_of) if event.ts <= as_of]
        current_events.sort(key=lambda event: event.ts)
        self._events, self.as_of = events, as_of
        self._listings = [event for event in current_events if isinstance(event, Instrument)]
        self._memberships = [event for event in current_events if isinstance(event, Membership)]
        self._symbols = {event.instrument for event in events}
        self.bars = defaultdict(list)
        """By company, ordered by `ts`."""
        for bar in (event for event in current_events if isinstance(event, Bar)):
            self.bars[self.get_company(bar.instrument, bar.ts)].append(bar)
        self.actions = self._resolve_actions(
            [event for event in current_events if isinstance(event, CorporateAction)]
        )
        """By company, each action once."""

    def get_company(self, symbol, time):
        """Return the company that held `symbol` at `time`."""
        company, is_delisted = (symbol, None), False
        # Where a symbol is released and taken at one time, taking it comes last.
        for event in sorted(self._listings, key=lambda event: (event.ts, event.instrument == symbol)):
            if event.ts > time or symbol not in (event.instrument, event.previous_id):
                continue
            if event.previous_id == symbol or (event.state == "listed" and is_delisted):
                company = symbol, event.ts
            elif event.state == "renamed":
                company = self.get_company(event.previous_id, event.ts - 1)
            is_delisted = event.state == "delisted"
        return company

    def get_symbol(self, company, time):
        """Return the symbol that `company` held at `time`, or None."""
        return next((symbol for symbol in self._symbols if self.get_company(symbol, time) == company), None)

    def is_delisted(self, company):
        delistings = (event for event in self._listings if event.state == "delisted")
        return any(self.get_company(event.instrument, event.ts) == company for event in delistings)

    def get_owner(self, symbol, ex_date, announced_at):
        """Return the company of an action that was listed under `symbol`."""
        announcer = self.get_company(symbol, announced_at - 1)
        is_announcers = announced_at <= ex_date and self.get_symbol(announcer, ex_date)
        return announcer if is_announcers else self.get_company(symbol, ex_date)

    def _resolve_actions(self, actions):
        announced_at = {
            get_primary_key(event): event.available_at for event in self._events if event.revision == 0
        }

        def select_one_group(actions, get_key):
            groups = _group_by(actions, get_key).items()
            return min(
                groups,
                key=lambda group: (
                    -len(group[1]),
                    min(announced_at[get_primary_key(one)] for one in group[1]),
                    group[0],
                ),
            )[1]

        def get_identity(action):
            owner = self.get_owner(action.instrument, action.ts, announced_at[get_primary_key(action)])
            return owner, action.ts, action.action, action.subtype

        resolved = defaultdict(list)
        for (company, *_), listings in _group_by(actions, get_identity).items():
            distinct = [
                action
                for equal in _group_by(listings, attrgetter("source", "ratio", "amount")).values()
                for action in select_one_group(equal, attrgetter("instrument"))
            ]
            resolved[company] += select_one_group(distinct, attrgetter("source"))
        return resolved

    def compute_split_factor(self, company, start, end):
        """Return how many shares one share becomes through the ex-dates in (`start`, `end`]."""
        actions = self.actions[company]
        return math.prod(one.ratio for one in actions if one.action == "split" and start < one.ts <= end)

    def sum_dividends(self, company, start, end):
        """Return by ex-date in (`start`, `end`] the total amount for one share of the day before."""
        dividends = [
            one for one in self.actions[company] if one.action == "dividend" and start < one.ts <= end
        ]
        return {
            ts: sum(one.amount for one in group)
            for ts, group in _group_by(dividends, attrgetter("ts")).items()
        }

    def compute_dividend_factor(self, company, start, end):
        """Return the factor by which the dividends in (`start`, `end`] multiply a price at `start`."""
        factor = 1
        for ex_date, amount in self.sum_dividends(company, start, end).items():
            bar = [bar for bar in self.bars[company] if bar.ts < ex_date][-1]
            factor *= 1 - amount * self.compute_split_factor(company, bar.ts, ex_date - 1) / bar.close
        return factor

    def compute_log_return(self, company, earlier_bar, bar):
        return math.log(
            bar.close * self.compute_split_factor(company, earlier_bar.ts, bar.ts) / earlier_bar.close
        )

    def compute_holding_value(self, company, bought_at):
        """Return the value of one share bought at `bought_at`, with its dividends before `as_of`."""
        last_bar = self.bars[company][-1]
        return last_bar.close * self.compute_split_factor(company, bought_at, last_bar.ts) + sum(
            amount * self.compute_split_factor(company, bought_at, ex_date - 1)
            for ex_date, amount in self.sum_dividends(company, bought_at, self.as_of - 1).items()
        )

    def list_members(self):
        """Return the members' current symbols. A non-member's exit ends the last entry under its symbol."""
        entries = {}
        for event in sorted(self._memberships, key=attrgetter("ts", "member")):
            company = self.get_company(event.instrument, event.ts - (not event.member))
            if event.member:
                entries[company] = event.instrument
            elif not entries.pop(company, None):
                for former_holder in [key for key in entries if entries[key] == event.instrument][-1:]:
                    del entries[former_holder]
        return sorted(filter(None, (self.get_symbol(company, self.as_of) for company in entries)))


def _group_by(items, get_key):
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups
