"""The result of a backfill."""

from collections import Counter
from dataclasses import dataclass, field

from ingest.delivery import Report
from ingest.transaction.coverage import Span, merge_spans
from replay.errors import sanitize_line

_MAX_LISTED_SPANS = 3


@dataclass
class BackfillResult:
    versions: list[int] = field(default_factory=list)
    added: Counter[str] = field(default_factory=Counter)
    """New events, by kind."""
    counts: Counter[str] = field(default_factory=Counter)
    """Row counts by outcome, such as "already stored"."""
    notes: list[str] = field(default_factory=list)
    """Warnings, such as where the vendor's rows conflict with stored ones."""
    pending: dict[str, list[Span]] = field(default_factory=dict)
    """By series, the spans that the vendor has not published. The next run requests them again."""
    failures: list[str] = field(default_factory=list)
    """A line for each span that failed. The next run retries it."""

    def add_report(self, report: Report) -> None:
        self.versions += [] if report.version is None else [report.version]
        self.added.update(report.added)
        self.counts.update(report.counts)
        self.notes += report.notes

    def __str__(self) -> str:
        total = str(Report(self.versions[-1] if self.versions else None, self.added, self.counts))
        if len(self.versions) > 1:
            total = total.replace("version", f"{len(self.versions)} versions, {self.versions[0]} to", 1)
        lines = [total, *self.notes]
        for label, spans in self.pending.items():
            lines.append(f"pending, not published: {label}, {_format_spans(merge_spans(spans))}")
        lines += [f"failed: {failure}" for failure in self.failures]
        return "\n".join(map(sanitize_line, lines))


def _format_spans(spans: list[Span]) -> str:
    listed, omitted = ", ".join(map(str, spans[:_MAX_LISTED_SPANS])), spans[_MAX_LISTED_SPANS:]
    return f"{listed} and {len(omitted)} more spans" if omitted else listed
