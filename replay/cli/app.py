"""The options and the error handling that the `replay` and `ingest` commands share."""

import errno
import logging
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated
lazy from importlib import metadata

from cyclopts import App, CycloptsError, Parameter

from replay.cli.options import OptionsFile
from replay.cli.output import Format
from replay.errors import ReplayError, format_hint, sanitize_line

LakeOption = Annotated[
    str, Parameter(name="--lake", env_var="REPLAY_LAKE", help="The lake: a directory or s3://bucket/prefix.")
]
VersionOption = Annotated[
    str | None, Parameter(name="--version", help="Read this version or tag, not the newest.")
]
AsOfOption = Annotated[
    str, Parameter(name="--as-of", help='Show what was known at this time: ISO 8601, or "now".')
]
ZoneOption = Annotated[
    str | None, Parameter(name="--tz", help="The zone of times without an offset (default UTC).")
]
FormatOption = Annotated[
    Format | None, Parameter(name="--format", help="Default: table on a terminal, else jsonl.")
]
InstrumentsOption = Annotated[
    list[str] | None, Parameter(name="--instrument", help="A name or a glob. Repeatable.")
]
TimeframesOption = Annotated[
    list[str] | None, Parameter(name="--timeframe", help="Of bars and flags. Repeatable.")
]
SourcesOption = Annotated[
    list[str] | None, Parameter(name="--source", help="Such as constructed. Repeatable.")
]

DEFAULT_LAKE = "lake"


def make_app(name: str, help: str, commands: Mapping[str, tuple[str, str]]) -> App:
    """`commands` maps each name to its `module:function`, imported only when it runs, and its summary."""
    app = App(
        name=name,
        help=help,
        version_flags=[],
        default_parameter=Parameter(negative=(), json_list=False),
        config=OptionsFile(name, commands),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for command, (target, summary) in commands.items():
        app.command(target, name=command, help=summary)
    app.register_install_completion_command()
    return app


def run_app(app: App, argv: Sequence[str] | None) -> int:
    """Run a command and return its exit status. A user error prints one line, without a traceback."""
    logging.basicConfig(format=f"{app.name[0]}: %(message)s")
    # aiokafka logs each retry. Outages are reported through the `replay` logger instead.
    logging.getLogger("aiokafka").propagate = False

    def print_line(message: object, *location: object) -> None:
        print(f"{app.name[0]}: {sanitize_line(str(message))}", file=sys.stderr)

    try:
        arguments = list(sys.argv[1:] if argv is None else argv)
        # With a value, --version selects a version of the lake.
        if arguments == ["--version"]:
            print(f"pit-replay {metadata.version('pit-replay')}")
            return 0
        first = next(iter(arguments), "-")
        # With a default command, the parser would report the options instead.
        if not first.startswith("-") and first not in app:
            raise CycloptsError(msg=f"unknown command {first!r}{format_hint(first, app)}")
        with warnings.catch_warnings():
            warnings.showwarning = print_line  # type: ignore[assignment]
            status = app(argv, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (ReplayError, CycloptsError, OSError) as error:
        if isinstance(error, OSError) and (error.errno == errno.EPIPE or "Broken pipe" in str(error)):
            # The reader closed the pipe. Without this, the flush at exit would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        print_line(error)
        return 2 if isinstance(error, CycloptsError) else 1
    return status if isinstance(status, int) else 0
