"""The options and the reporting that all backfill commands share."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from ingest.backfill.engine import BackfillConfig, backfill
from ingest.backfill.series import Series
from ingest.delivery import Options
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.errors import InputError


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class BackfillOptions:
    """A command takes these as one parameter, and ends with `return shared.run(series)`."""

    start: Annotated[str | None, Parameter(name="--from")] = None
    """The start, such as 2024-01-01. Required, except for lists of instruments."""
    end: Annotated[str | None, Parameter(name="--to")] = None
    """The end, which is not included, or "now"."""
    tz: str | None = None
    """The zone of --from and --to if they have no offset. Default: the venue's."""
    fill_gaps: bool = False
    """Also fetch again what `replay gaps` lists."""
    overlap: str = "1d"
    """The duration at the end of the covered range to fetch again, for corrections."""
    replace: bool = False
    """Fetch everything again, and replace the stored rows instead of revising them."""
    known_at: str | None = None
    """When these rows became known, for a vendor's restatement of many stored rows."""
    backdate: bool = False
    """Assign available_at by rule, even in a range that the recorder has already delivered."""
    lag: str | None = None
    """The source's delay, such as 15m. The lake remembers it for this source, kind and venue."""
    workers: int = BackfillConfig.workers
    """The number of concurrent downloads."""
    rate: float | None = None
    """The maximum number of requests per second. Default: within the vendor's limit."""
    retries: int = BackfillConfig.retries
    """The number of retries after a transient failure."""
    commit_every: str = "10s"
    """The maximum time that a download waits for a batched commit."""
    lake: LakeOption = DEFAULT_LAKE

    def run(self, series: Sequence[Series], rate: float | None = None) -> int:
        """Backfill `series`, print the result, and return the exit status. `rate` is the vendor's limit."""
        if not (self.start and self.end) and not all(item.is_snapshot for item in series):
            raise InputError("pass --from and --to, such as --from 2024-01-01 --to now")
        logging.getLogger("stamina").setLevel(logging.ERROR)
        config = BackfillConfig(
            workers=self.workers,
            rate=rate if self.rate is None else self.rate,
            retries=self.retries,
            overlap=self.overlap,
            fill_gaps=self.fill_gaps,
            commit_every=self.commit_every,
            progress=True,
        )
        options = Options(
            tz=self.tz, lag=self.lag, known_at=self.known_at, backdate=self.backdate, replace=self.replace
        )
        result = backfill(self.lake, series, self.start or "0", self.end or "now", config, options)
        print(result, file=sys.stderr)
        return 1 if result.failures else 0
