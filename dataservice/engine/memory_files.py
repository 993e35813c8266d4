"""Sparse files in memory, which processes share, and the pages behind them."""

import ctypes
import mmap
import os
import sys
import tempfile

import numpy as np

from dataservice_client.wire import Bytes

HUGE_PAGE = mmap.PAGESIZE**2 // 8
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64


def memory_file(name: str, size: int) -> int:
    """Return a sparse file that has no name, so that nothing is left behind, and takes no room in /dev/shm."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create(f"dataservice-{name}")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return fd


def free_pages(fd: int, start: int, size: int) -> None:
    """Give a range of a sparse file back to the system, where it can take one."""
    if sys.platform == "linux":
        _LIBC.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(size))


def map_aligned(fd: int, size: int) -> Bytes:
    """Map a file at a multiple of `HUGE_PAGE`, which huge pages need and not every kernel chooses by itself."""
    # The file goes over part of an untouched mapping, whose owner unmaps both in the end.
    reserved = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(reserved, np.uint8).ctypes.data
    address += -address % HUGE_PAGE
    if _LIBC.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = reserved  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), np.uint8)


def make_huge(mapped: Bytes, start: int, end: int) -> None:
    """Ask for the huge pages of a memory file that begin within a range. Their contents stay as they are.

    They cost a quarter as much to fill as small ones. Unlike the usual advice, this works where huge pages are off
    for shared memory, as they are by default. Before Linux 6.1, or with no huge page to be had, it does nothing.
    """
    first, last = (-(-edge // HUGE_PAGE) * HUGE_PAGE for edge in (start, min(end, len(mapped) - HUGE_PAGE + 1)))
    if sys.platform == "linux" and first < last:
        mapped[first:last:HUGE_PAGE].max()  # The kernel passes over a stretch in which no page exists yet.
        _LIBC.madvise(ctypes.c_void_p(mapped.ctypes.data + first), ctypes.c_size_t(last - first), _MADV_COLLAPSE)
