"""`replay serve`."""

import socket
import sys
from typing import Annotated

from cyclopts import Parameter, validators

from replay.api import Lake
from replay.cli.app import DEFAULT_LAKE, LakeOption, VersionOption
from replay.errors import InputError, ReplayError


def serve(
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    allow_host: list[str] | None = None,
    version: VersionOption = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Serve a read-only page about the lake, with JSON, /healthz and /metrics. It has no login.

    Parameters
    ----------
    host
        The address to listen on. Any but loopback shows the lake to whoever can reach it.
    port
        0 selects a free port.
    allow_host
        A name by which browsers reach the server, besides --host and localhost. Repeatable.
    """
    try:
        import uvicorn

        from replay.monitor.server import make_app
    except ModuleNotFoundError as error:
        raise ReplayError(f'`replay serve` needs {error.name}: in the clone, pip install ".[web]"') from None
    for name in (host, *(allow_host or ())):
        if not name or "*" in name:
            raise InputError(f"{name!r} is not a host name or address")
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    app = make_app(Lake(lake, version), [name, *(allow_host or ())])
    # Bind here, to report a port in use in one line and to print the port that 0 selects.
    with socket.create_server((host, port), family=family) as listener:
        print(f"serving {lake} at http://{name}:{listener.getsockname()[1]}/", file=sys.stderr, flush=True)
        # Of uvicorn's two parsers, only h11 bounds a request's size.
        config = uvicorn.Config(
            app, http="h11", log_level="warning", ws="none", server_header=False, timeout_graceful_shutdown=5
        )
        uvicorn.Server(config).run([listener])
