"""The sample cache's file: which section owns which part of it.

All that it knows lies in the file, so any processes may share it, and any of them may die at any moment. A section
is one dataset version under one deterministic prefix. The header's lock is taken once for several megabytes, never
for a sample. A task holds a shared lock on its section, which keeps it from being evicted meanwhile.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from dataservice.engine.memory_files import free_pages, make_huge, map_aligned, memory_file
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

MAGIC = b"dataservice-cache/1"
GRANULES, SECTIONS = 1 << 16, 255
_SECTION = np.dtype(
    [("key", "S32"), ("generation", "<u8"), ("table", "<i8"), ("length", "<i8"), ("made", "<f8"), ("used", "<f8")]
)
_HEADER = np.dtype([("magic", "S32"), ("sections", _SECTION, SECTIONS), ("owners", "u1", GRANULES)])
START = 1 << 17
_TABLES_ONLY = 256 << 20
_LOCK_SECONDS = 1.0


def _magic(size: int) -> bytes:
    """The size decides the layout, so a file that was cut short is not mistaken for a smaller cache."""
    return (b"%s %x" % (MAGIC, size)).ljust(32, b"\0")


def _stored_size(path: Path) -> int:
    """Return the capacity of the cache file, or 0 if there is no sound one."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return size - START if file.read(32) == _magic(size) else 0
    return 0


class CacheFile:
    def __init__(self, fd: int, *, on_disk: bool = False, stores: bool = True) -> None:
        self.fd, self.on_disk, self.stores = fd, on_disk, stores
        self.size = os.fstat(fd).st_size
        self.granule = -(-(self.size - START) // (GRANULES * mmap.PAGESIZE)) * mmap.PAGESIZE
        self.mapped = map_aligned(fd, self.size)
        self.repair()
        header: Any = np.frombuffer(self.mapped, _HEADER, 1)[0]
        self.sections: Array = header["sections"]
        self._owners: Array = header["owners"][: (self.size - START) // self.granule]

    @classmethod
    def in_memory(cls, size: int) -> "CacheFile":
        """With a size of 0 it keeps no samples, and only notes which files have decoded soundly."""
        return cls(memory_file("cache", START + max(size or _TABLES_ONLY, mmap.PAGESIZE)), stores=size > 0)

    @classmethod
    def in_folder(cls, folder: Path, size: int | None) -> "CacheFile":
        """Open the folder's cache. By default it keeps its size, and a new one may take half of the free space."""
        path = folder / "samples.cache"
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(folder / "samples.lock"):
                found = _stored_size(path)
                if not found or size not in (None, found):
                    path.unlink(missing_ok=True)  # A server that still uses the old file keeps it.
                size = max(size or found or shutil.disk_usage(folder).free // 2, mmap.PAGESIZE)
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                if os.fstat(fd).st_uid != os.geteuid():
                    raise ConfigError(f"{path} belongs to another user; choose another --cache-dir")
                os.ftruncate(fd, START + size)
                return cls(fd, on_disk=True)
        except PermissionError as error:
            raise ConfigError(f"cannot use --cache-dir {folder}: {error}") from error

    def repair(self) -> None:
        """Start afresh if the file is new, cut short or of another format."""
        with self._header():
            self._repair()

    def _repair(self) -> None:
        if os.fstat(self.fd).st_size != self.size or os.pread(self.fd, 32, 0) != _magic(self.size):
            os.ftruncate(self.fd, self.size)
            self._free(START, self.size - START)
            if os.pwrite(self.fd, _magic(self.size).ljust(START, b"\0"), 0) < START:
                raise OSError("no space is left for the cache's header")

    def _free(self, start: int, size: int) -> None:
        free_pages(self.fd, start, size)

    @property
    def capacity(self) -> int:
        return self.size - START if self.stores else 0

    @property
    def used(self) -> int:
        # Not through the mapping, which would kill the server if somebody had cut the file short.
        owners = os.pread(self.fd, GRANULES, _HEADER.itemsize - GRANULES) if self.stores else b""
        return int(np.count_nonzero(np.frombuffer(owners, np.uint8))) * self.granule

    @contextlib.contextmanager
    def locked(self, byte: int = 0, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        fcntl.lockf(self.fd, mode, 1, byte)
        try:
            yield
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, byte)

    @contextlib.contextmanager
    def _header(self) -> Iterator[None]:
        """Lock the header, or raise TimeoutError: its holder may belong to another server that is suspended."""
        give_up = time.monotonic() + _LOCK_SECONDS
        with contextlib.ExitStack() as held:
            while True:
                try:
                    held.enter_context(self.locked(0, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    break
                except (BlockingIOError, PermissionError):
                    if time.monotonic() > give_up:
                        raise TimeoutError(errno.ETIMEDOUT, "another process keeps the cache locked") from None
                    time.sleep(0.0005)
            yield

    def find_section(self, key: bytes, length: int) -> int | None:
        """Return the number of the section with this key, making it if there is room for its table."""
        size = 8 * length
        if not 0 < size <= (self.size - START) // 4:
            return None
        with self._header():
            self._repair()
            tables = self.sections["table"]
            sound = (self.sections["length"] == length) & (tables >= START) & (tables <= self.size - size)
            for found in np.flatnonzero((self.sections["key"] == key) & sound):
                return int(found)
            if not (self.sections["key"] == b"").any() and not self._evict(None):
                return None
            number = int(np.argmax(self.sections["key"] == b""))
            self._clear(number)  # Of whatever a process left as it died.
            if not (room := self._claim(number, size, size)):
                return None
            # Written, not left as a hole: on a full disk, touching a hole through a mapping is fatal.
            for at in range(0, size, 1 << 24):
                if os.pwrite(self.fd, bytes(count := min(1 << 24, size - at)), room[0] + at) < count:
                    return None
            self.sections[number] = b"", secrets.randbits(64), room[0], length, time.time(), time.time()
            self.sections["key"][number] = key
            return number

    def claim(self, number: int, least: int) -> tuple[int, int] | None:
        """Return the start and end of a run of at least `least` bytes for one process to fill."""
        run = None
        with contextlib.suppress(OSError), self._header():
            run = self._claim(number, least, max(least, min(8 << 20, (self.size - START) // 128)))
        if run and not self.on_disk:
            make_huge(self.mapped, *run)
        return run

    def _claim(self, number: int, least: int, wanted: int) -> tuple[int, int] | None:
        while (first := self._owners.tobytes().find(bytes(-(-least // self.granule)))) < 0:
            if least > self.size - START or not self._evict(number):
                return None
        run = self._owners[first : first - (-wanted // self.granule)]
        count = int(np.argmax(run != 0)) or len(run)
        run[:count] = number + 1
        return START + first * self.granule, START + (first + count) * self.granule

    def _evict(self, keep: int | None) -> bool:
        """Drop the section that has been idle longest.

        A section is idle once it has rested as long as it had worked, up to ten minutes. So a validation pass does
        not displace the training set, and yesterday's data makes way at once.
        """
        used, made = self.sections["used"], self.sections["made"]
        with np.errstate(all="ignore"):
            resting = np.abs(time.time() - used) < np.clip(used - made, 1, 600)
        named = self.sections["key"] != b""
        # Room whose section has no key was left by a process as it died, or by damage to the header.
        idle = np.where(named, ~resting, np.bincount(self._owners, minlength=SECTIONS + 1)[1:] > 0)
        for number in map(int, np.lexsort((used, named))):
            if number != keep and idle[number]:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    with self.locked(number + 1, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        self._clear(number)
                    return True
        return False

    def _clear(self, number: int) -> None:
        self.sections["key"][number] = b""
        self.sections["generation"][number] = 0
        owned = self._owners == number + 1
        edges = np.flatnonzero(np.diff(owned, prepend=False, append=False)) * self.granule
        for start, end in edges.reshape(-1, 2).tolist():
            self._free(START + start, end - start)
        self._owners[owned] = 0
