"""The fetched ranges of `ts` of each series, which are stored in the lake's state."""

from collections.abc import Iterable
from typing import NamedTuple

from replay.lake.state import LakeState
from replay.times import to_text


class Span(NamedTuple):
    """The `ts` from `start` up to but not including `end`."""

    start: int
    end: int

    def __str__(self) -> str:
        return " to ".join(to_text(time).removesuffix("T00:00:00Z") for time in self)

    def intersect_span(self, other: Span) -> Span:
        return Span(max(self.start, other.start), min(self.end, other.end))

    @property
    def is_empty(self) -> bool:
        return self.start >= self.end


class CoverageKey(NamedTuple):
    """Identifies a series in the coverage."""

    source: str
    variant: str
    kind: str
    timeframe: str
    instrument: str
    """VENUE:* means every instrument of the venue."""

    @property
    def text(self) -> str:
        return "|".join(self)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the union of `spans` as sorted spans that neither overlap nor are adjacent."""
    result: list[Span] = []
    for span in sorted(span for span in spans if not span.is_empty):
        if result and span.start <= result[-1].end:
            result[-1] = Span(result[-1].start, max(result[-1].end, span.end))
        else:
            result.append(span)
    return result


def subtract_spans(spans: Iterable[Span], excluded: Iterable[Span]) -> list[Span]:
    result, remaining = [], merge_spans(excluded)[::-1]
    for start, end in merge_spans(spans):
        while remaining and remaining[-1].start < end:
            result.append(Span(start, remaining[-1].start))
            start = max(start, remaining[-1].end)
            if start >= end:
                break
            remaining.pop()
        result.append(Span(start, end))
    return merge_spans(result)


def list_coverage_keys(state: LakeState) -> list[CoverageKey]:
    max_splits = len(CoverageKey._fields) - 1
    return [CoverageKey(*text.split("|", max_splits)) for text in state.feature_metadata.coverage]


def get_coverage(state: LakeState, key: CoverageKey) -> list[Span]:
    return [Span(*pair) for pair in state.feature_metadata.coverage.get(key.text, ())]


def add_coverage(state: LakeState, key: CoverageKey, spans: Iterable[Span]) -> None:
    _set_coverage(state, key, merge_spans([*get_coverage(state, key), *spans]))


def remove_coverage(state: LakeState, key: CoverageKey, spans: Iterable[Span]) -> None:
    _set_coverage(state, key, subtract_spans(get_coverage(state, key), spans))


def _set_coverage(state: LakeState, key: CoverageKey, spans: list[Span]) -> None:
    # The transaction shares the old mapping with its base version, so it is not changed in place.
    coverage = state.feature_metadata.coverage | {key.text: [(span.start, span.end) for span in spans]}
    if not spans:
        del coverage[key.text]
    state.feature_metadata.coverage = coverage
