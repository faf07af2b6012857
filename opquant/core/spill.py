"""Keeping a large model's tensors in scratch files, so that only those in use take memory.

A *spilled* tensor is an ordinary one whose storage is mapped from a file without a name. Reading it brings its pages
into the process, and `page_out` gives them back. The file goes when the tensor does, or when the process is killed.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opquant.core import c_library
from opquant.core.errors import first_line
from opquant.core.files import NoRoomError

MOST_HELD = 2**28  # weights of a model that is not spilled; its few copies then take at most 3 GB

_LEAST_BYTES = 2**16  # smaller tensors add up to little, and each mapping takes a few pages
_MOST_RESIDENT = 2**28  # bytes of spilled tensors that may have been read before their pages are given back
_BYTES_AT_ONCE = 2**26
_MADV_DONTNEED = 4  # Linux's, as is the next
_MADV_PAGEOUT = 21  # unlike MADV_DONTNEED, it is harmless on memory of any kind

_storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]()  # those that are spilled, by address
_resident = 0


def spilled(tensor: Tensor, is_mapped: bool = False) -> Tensor:
    """Return a contiguous copy of `tensor` in a file of the temporary folder, or `tensor` if that would save nothing.

    If `tensor` itself `is_mapped` from a file, such as a checkpoint, its pages are given back as they are copied.
    """
    if not tensor.is_cpu or tensor.nbytes < _LEAST_BYTES or is_spilled(tensor) or os.name != "posix":
        return tensor
    try:
        # Writing through the mapping would end the process if the disk were full.
        with tempfile.NamedTemporaryFile(prefix="opquant-") as file:
            for part in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_BYTES_AT_ONCE):
                file.write(part.numpy().data)
                if is_mapped:
                    _advise(part.data_ptr(), part.nbytes, _MADV_PAGEOUT)
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    except (OSError, RuntimeError) as error:
        raise NoRoomError(
            f"The weights of a large model are kept in {tempfile.gettempdir()}, which fails: {first_line(error)}. Free "
            "some space there, or name a folder on another disk in the environment variable TMPDIR."
        ) from error
    _storages[mapped.data_ptr()] = mapped.untyped_storage()
    return mapped.view(tensor.shape).detach()


def is_spilled(tensor: Tensor) -> bool:
    """Tell whether `tensor` is one that `spilled` has made."""
    return bool(_storages) and type(tensor) in (Tensor, torch.nn.Parameter) and tensor.data_ptr() in _storages


def note_read(tensor: Tensor) -> None:
    """Count a read of `tensor`, and give back the pages of all spilled tensors once those reads add up."""
    global _resident
    if is_spilled(tensor):
        if _resident > _MOST_RESIDENT:
            page_out()
        _resident += tensor.nbytes


class NotingReads(TorchFunctionMode):
    """A mode that counts the reads of spilled tensors by a model's own code."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ != "__get__":
            for argument in args:
                note_read(argument)
        return function(*args, **kwargs or {})


def page_out() -> None:
    """Take the pages of all spilled tensors out of the process. They stay in the system's cache while it has room."""
    global _resident
    _resident = 0
    for storage in list(_storages.values()):  # held, since the advice would wipe other memory at its address
        _advise(storage.data_ptr(), storage.nbytes(), _MADV_DONTNEED)


def _advise(address: int, size: int, advice: int) -> None:
    if sys.platform == "linux":  # other systems take a file's pages back only when memory runs short
        start = address - address % mmap.PAGESIZE
        c_library.call("madvise", ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), advice)
