"""Calling the C library, which differs from system to system."""

import contextlib
import ctypes
from typing import Any

_NAMES = (None, "ucrtbase")  # POSIX finds the process's own without a name, and Windows needs one


def call(function: str, *arguments: Any) -> None:
    """Call a `function` of the C library if this system has it. That suits those that only give advice or flush."""
    for name in _NAMES:
        with contextlib.suppress(OSError, TypeError):
            library = ctypes.CDLL(name)
            break
    else:
        return
    if hasattr(library, function):
        getattr(library, function)(*arguments)
