"""Giving freed memory back to the system."""

import ctypes
import platform


def release() -> None:
    """glibc keeps freed tensors below 32 MB for reuse, and takes new memory for larger ones, so the two add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
