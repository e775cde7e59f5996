"""Raises `KeyboardInterrupt` at a chosen point of the project's code."""

import sys
from pathlib import Path

import ingest
import replay

PACKAGE_DIRECTORIES = tuple(f"{Path(package.__file__).parent}/" for package in (ingest, replay))


def call_with_interrupt(function, point_index, path_prefixes=PACKAGE_DIRECTORIES):
    """Call `function` and interrupt it at its point `point_index`. Return the interrupt, or None.

    The points are where CPython runs signal handlers: at the start of a function and after a call. Only those
    in files with one of `path_prefixes`, or in a function that such a file calls, are counted.
    """
    remaining_count = point_index

    def count_point(frame, event, argument):
        nonlocal remaining_count
        if event == "call":
            # An exception in a finalizer is discarded.
            is_point = frame.f_code.co_name not in ("__del__", "<genexpr>")
            frame = frame if frame.f_code.co_filename.startswith(path_prefixes) else frame.f_back
        else:
            is_point = event == "c_return" and argument.__name__ != "__enter__"
        if is_point and frame.f_code.co_filename.startswith(path_prefixes):
            remaining_count -= 1
            if remaining_count < 0:
                raise KeyboardInterrupt

    try:
        sys.setprofile(count_point)
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return None
