"""`ingest sec`."""

import logging
import sys
from typing import Annotated

from cyclopts import Parameter

from ingest.backfill import BackfillConfig
from ingest.sources.edgar import fundamentals
from replay.cli.app import DEFAULT_LAKE, LakeOption


def sec(
    *,
    symbol: list[str],
    user_agent: Annotated[str, Parameter(env_var="SEC_USER_AGENT")] = "",
    venue: str = "US",
    endpoint: str | None = None,
    retries: int = BackfillConfig.retries,
    backdate: bool = False,
    lake: LakeOption = DEFAULT_LAKE,
) -> int:
    """Fetch all the figures that companies have filed. Each restatement is a revision at its filing.

    Parameters
    ----------
    symbol
        TICKER or VENUE:TICKER. Add =CIK where the ticker is not the company's today. Repeatable.
    user_agent
        Your name and email address, which the SEC requires.
    venue
        The venue of symbols that name none.
    endpoint
        A base URL that overrides both of the SEC's. Default: REPLAY_SEC_ENDPOINT.
    retries
        The number of retries after a transient error.
    backdate
        Assign available_at by the filing date even within the range that was recorded live.
    """
    logging.getLogger("stamina").setLevel(logging.ERROR)
    result = fundamentals(
        lake,
        symbol,
        user_agent=user_agent,
        venue=venue,
        endpoint=endpoint,
        retries=retries,
        backdate=backdate,
        progress=True,
    )
    print(result, file=sys.stderr)
    return 1 if result.failures else 0
