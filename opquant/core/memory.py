"""Giving freed memory back to the system."""

import torch

from opquant.core import c_library, spill


def release() -> None:
    """Return the pages of spilled tensors to the system, and freed heap memory too where the C library is glibc.

    glibc keeps freed tensors below 32 MB for reuse, and takes new memory for larger ones, so the two add up.
    """
    spill.page_out()
    c_library.call("malloc_trim", 0)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether `error`, or an error that caused it, says that memory ran out.

    torch has no error class for that on the CPU, so the message is checked too.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
