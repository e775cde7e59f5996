"""The command: runs suites and prints their rows as one Markdown table."""

import sys
import tempfile
import traceback
from pathlib import Path
from typing import Annotated

import cyclopts
from cyclopts.validators import Number

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.suites import list_suites, load_suite

app = cyclopts.App(name="python -m benchmarks", help_epilogue=f"Suites: {', '.join(list_suites())}.")


@app.default
def main(
    *suites: str,
    scale: Annotated[float, cyclopts.Parameter(validator=Number(gt=0, lte=1))] = 1.0,
    repeats: Annotated[int, cyclopts.Parameter(validator=Number(gte=1))] = 5,
    scratch: cyclopts.types.ExistingDirectory | None = None,
) -> int:
    """Measure pit-replay beside its peers. A missed target is reported; only a broken suite fails the run.

    Parameters
    ----------
    suites
        The suites to run; all of them if none is named.
    scale
        The share of each workload to use. The targets are set for 1.
    repeats
        How many times each side runs. The best time counts.
    scratch
        Where to write. Name a real disk if the system's temporary directory is in memory.
    """
    if unknown := set(suites) - set(list_suites()):
        sys.exit(f"unknown suite {min(unknown)!r} (the suites are {', '.join(list_suites())})")

    print(report.describe_hardware(), f"Scale {scale:g}, best of {repeats} alternating runs.\n")
    print(report.HEADER, flush=True)
    failed = False
    with tempfile.TemporaryDirectory(prefix="pit-replay-bench-", dir=scratch) as directory:
        bench = Bench(Path(directory), scale, repeats)
        for name in suites or list_suites():
            try:
                for row in load_suite(name)(bench):
                    print(row.to_markdown(), flush=True)
            except Exception as error:  # One broken suite should not cost the figures of the others.
                traceback.print_exc()
                print(report.SkippedRow(name, f"FAILED: {type(error).__name__}").to_markdown(), flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    app()
