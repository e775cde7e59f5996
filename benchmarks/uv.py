"""Finds uv, for work that needs an environment of its own."""

import shutil
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
TOOLS = CHECKOUT / ".tools"
NO_UV = "uv is neither on the PATH nor in .tools/, where `make install` puts it"


def find_uv() -> str | None:
    return shutil.which("uv") or shutil.which("uv", path=TOOLS / "uv" / "bin")
