"""Linux's statx call in a compiled loop, which runs without the GIL. Its struct is the same on every architecture."""

import ctypes
import os
import stat

import numba
import numpy as np
from numba import types

from dataservice_client.wire import Array

_AT_SYMLINK_NOFOLLOW = 0x100
_WANTED = 0x1 | 0x40 | 0x80 | 0x200  # STATX_TYPE, MTIME, CTIME and SIZE
_REGULAR = stat.S_IFREG
_AVAILABLE = hasattr(ctypes.CDLL(None), "statx")
_statx = types.ExternalFunction("statx", types.intc(types.intc, types.uintp, types.intc, types.uintc, types.uintp))


def _loop(folder: int, names: int, starts: Array, flags: int, status: Array, stats: Array) -> None:
    for row in range(len(starts)):
        if _statx(folder, names + starts[row], flags, _WANTED, status.ctypes.data) == 0:
            fields = status.view(np.uint32)
            if fields[0] & _WANTED == _WANTED and status.view(np.uint16)[14] & 0xF000 == _REGULAR:
                stats[row, 0] = status[5]
                stats[row, 1] = status[14] * 1_000_000_000 + fields[30]
                stats[row, 2] = status[12] * 1_000_000_000 + fields[26]


try:
    _compiled = numba.njit(nogil=True, cache=True)(_loop)
except RuntimeError:  # No directory can hold the cache.
    _compiled = numba.njit(nogil=True)(_loop)


def stat_regular_files(folder: str, names: bytes, *, follow: bool) -> Array:
    """Return the size, mtime and ctime of each NUL-ended name, or -1 for one that the caller must look at itself."""
    text = np.frombuffer(names, np.uint8)
    starts = np.concatenate([[0], np.flatnonzero(text == 0)[:-1] + 1])
    stats = np.full((len(starts), 3), -1, np.int64)
    if _AVAILABLE:
        descriptor = os.open(folder, os.O_PATH)
        try:
            flags = 0 if follow else _AT_SYMLINK_NOFOLLOW
            _compiled(descriptor, text.ctypes.data, starts, flags, np.zeros(32, np.int64), stats)
        finally:
            os.close(descriptor)
    return stats
