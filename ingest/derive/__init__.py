"""Derived events (flags, constructed bars, memberships): one code path for imports and live recording."""

from ingest.derive.derivation import derive_events

__all__ = ["derive_events"]
