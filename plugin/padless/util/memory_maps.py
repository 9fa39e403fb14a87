"""Mapping files into memory without keeping them open.

Python's own `mmap` holds a file descriptor for as long as the map lives. A loader may map thousands of files, and a
process is often allowed 1,024 descriptors.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import numpy.typing as npt

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


class _MappedBytes:
    """The pages of a file. An array that is made from this keeps it alive, and they are unmapped when it is gone."""

    def __init__(self, descriptor: int, size: int, path: Path) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # A thread may read them until the end.


def map_array(path: Path, dtype: npt.DTypeLike) -> np.ndarray:
    """Map a file as a read-only array, in pages that all processes share."""
    with path.open("rb", buffering=0) as file:
        size, item_size = os.fstat(file.fileno()).st_size, np.dtype(dtype).itemsize
        if size == 0:  # An empty file cannot be mapped.
            return np.empty(0, dtype)
        if size % item_size:
            raise ValueError(f"its {size:,} bytes are not a multiple of {item_size}")
        return np.asarray(_MappedBytes(file.fileno(), size, path)).view(dtype)
