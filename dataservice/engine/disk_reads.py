"""Reads records from a disk cache, ahead of need.

One that is larger than memory is read past the page cache. There, every page that is read would push another out,
which costs ten times the CPU of a direct read and gains nothing.
"""

import contextlib
import mmap
import os
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar

import numpy as np

from dataservice.engine.budget import memory_limit
from dataservice.engine.cache_file import CacheFile
from dataservice_client.wire import Bytes

Extent = tuple[int, int]
_BLOCK = 4096
_HELD_BYTES = 128 << 20
_RECORDS_A_CALL = 8


class DiskReads:
    """One for each cache file in each process."""

    _instances: ClassVar["weakref.WeakKeyDictionary[CacheFile, DiskReads]"] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, file: CacheFile) -> "DiskReads":
        if file not in cls._instances or cls._instances[file]._pid != os.getpid():
            cls._instances[file] = cls(file)
        return cls._instances[file]

    def __init__(self, file: CacheFile) -> None:
        self._pid, self._file = os.getpid(), weakref.proxy(file)
        self._threads = ThreadPoolExecutor(4, "dataservice-disk")
        self._started: dict[Extent, tuple[Future[None], Bytes]] = {}
        self._direct_fd: int | None = None
        self._direct, self._decided_at = False, -1e9
        with contextlib.suppress(OSError, AttributeError):  # Not every system or file system has it.
            self._direct_fd = os.open(f"/proc/self/fd/{file.fd}", os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(file, os.close, self._direct_fd)  # No sooner, as closing it drops this process's locks.

    def start(self, extents: Iterable[Extent]) -> None:
        if time.monotonic() - self._decided_at > 1:
            self._decided_at = time.monotonic()
            self._direct = self._direct_fd is not None and self._file.used > memory_limit()
        room, group = _HELD_BYTES // 2, []
        for extent in dict.fromkeys(extents):
            start, size = extent
            room -= size
            if extent in self._started or start < 0:
                continue
            if self._direct and room >= 0:
                group.append((extent, _aligned(size + _BLOCK)))
            elif hasattr(os, "posix_fadvise"):
                with contextlib.suppress(OSError):
                    os.posix_fadvise(self._file.fd, start, size, os.POSIX_FADV_WILLNEED)
        for first in range(0, len(group), _RECORDS_A_CALL):
            reading = self._threads.submit(self._read, records := group[first : first + _RECORDS_A_CALL])
            self._started.update({extent: (reading, buffer) for extent, buffer in records})
        held = sum(size for _, size in self._started)
        while held > _HELD_BYTES:  # Read for tasks that were then cancelled.
            held -= (oldest := next(iter(self._started)))[1]
            del self._started[oldest]

    def _read(self, records: list[tuple[Extent, Bytes]]) -> None:
        for (start, _), buffer in records:
            os.preadv(self._direct_fd or -1, [buffer.data], start - start % _BLOCK)

    def take(self, extent: Extent) -> Bytes:
        """Return a copy of a record, which cannot change once it has been checked. It is empty if unreadable."""
        start, size = extent
        reading, buffer = self._started.pop(extent, (None, None))
        if reading is not None and buffer is not None and not reading.exception():
            buffer.flags.writeable = False
            return buffer[start % _BLOCK :]
        try:
            return np.frombuffer(os.pread(self._file.fd, min(size, 1 << 31), start), np.uint8)
        except (OSError, OverflowError):
            return np.empty(0, np.uint8)


def _aligned(size: int) -> Bytes:
    raw = np.empty(size + mmap.PAGESIZE, np.uint8)
    start = -raw.ctypes.data % mmap.PAGESIZE
    return raw[start : start + size]
