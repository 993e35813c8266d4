"""One section of the sample cache: a table with an entry for each sample, and the records that they point to."""

import contextlib
import fcntl
import os
import pickle
import struct
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from dataservice.engine import pickling
from dataservice.engine.cache_file import START, CacheFile
from dataservice.engine.disk_reads import DiskReads
from dataservice.hashing import Indices
from dataservice_client.finish import image_key
from dataservice_client.wire import Array, Bytes

ABSENT, SOUND = 0, 1
"""Entries without a record. SOUND says that the sample's image has decoded whole without an error."""
_RECORD = struct.Struct("<QIIII40x")  # Checksum; the image's height, width and channels; the size of the pickled rest.
_SHAPE = np.arange(2, 5)
_PAGE_BITS = 22  # An entry is a record's offset in units of 64 bytes, then its size in pages.
MISS: Any = object()


class Section:
    def __init__(self, file: CacheFile, key: str, length: int, cpus: int = 1) -> None:
        # Small pages cost half as much through `pwrite`, which also survives a full disk. But it holds the file's
        # lock, for which more than a few workers would queue.
        self._through_mapping = not file.on_disk and cpus > 4
        self._file, self._key, self._length = file, key.encode(), length
        self._number, self._generation = 0, -1
        self._table: Array | None = None
        self._at = self._end = 0
        self._retry_at = 0.0
        self.buffer: Bytes = file.mapped.view()
        self.buffer.flags.writeable = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep the section from being evicted. Its methods, and what they return, are for use within this."""
        sections = self._file.sections
        if sections["generation"][self._number] != self._generation:
            self._attach()
        with self._file.locked(self._number + 1, fcntl.LOCK_SH):
            if sections["generation"][self._number] == self._generation:
                sections["used"][self._number] = time.time()
            else:
                self._table = None
            yield

    def _attach(self) -> None:
        self._table, self._generation, self._at, self._end = None, -1, 0, 0
        if time.monotonic() < self._retry_at:
            return
        with contextlib.suppress(OSError):
            if (number := self._file.find_section(self._key, self._length)) is not None:
                found = self._file.sections[number].copy()
                if found["key"] == self._key:
                    self._number, self._generation = number, int(found["generation"])
                    self._table = np.ndarray(self._length, np.int64, self._file.mapped, int(found["table"]))
                    return
        self._retry_at = time.monotonic() + 1

    def entries(self, indices: Indices) -> Indices:
        return np.zeros_like(indices) if self._table is None else self._table[indices]

    def entry(self, index: int) -> int:
        return ABSENT if self._table is None else int(self._table[index])

    def images(self, entries: Indices) -> tuple[Indices, Indices] | None:
        """If every entry is an image in memory, return where in `buffer` each starts, and its shape."""
        if self._file.on_disk or entries.min() <= SOUND:
            return None
        starts = entries >> _PAGE_BITS << 6
        shapes = self.buffer[: len(self.buffer) // 4 * 4].view(np.uint32)[(starts >> 2)[:, None] + _SHAPE]
        return (starts + _RECORD.size, shapes.astype(np.int64)) if shapes[:, 0].all() else None

    def prefetch(self, entries: Indices) -> None:
        if self._file.on_disk:
            DiskReads.of(self._file).start(map(_extent, entries[entries > SOUND].tolist()))

    def get(self, index: int, entry: int) -> Any:
        """Return a sample, whose image is a read-only view, or MISS. One stored `bare` comes back as its image."""
        if entry <= SOUND:
            return MISS
        start, size = _extent(entry)
        record = (
            DiskReads.of(self._file).take((start, size)) if self._file.on_disk else self.buffer[start : start + size]
        )
        if self._file.on_disk and not self._intact(index, record):
            self._note(index, ABSENT)
            return MISS
        _, height, width, channels, rest = _RECORD.unpack_from(record.data)
        shape = (height, width, channels) if channels else (height, width)
        image = np.ndarray(shape, np.uint8, record, _RECORD.size)
        if not rest:
            return image
        try:
            sample = pickle.loads(record.data[_RECORD.size + image.size :][:rest])
        except Exception:  # A class that it names may have gone since.
            return MISS
        if height:
            sample[image_key(sample)] = image
        return sample

    def _intact(self, index: int, record: Bytes) -> bool:
        if len(record) < _RECORD.size:
            return False
        checksum, height, width, channels, rest = _RECORD.unpack_from(record.data)
        end = _RECORD.size + height * width * max(channels, 1) + rest
        return end <= len(record) and bool(checksum == self._checksum(index, [record.data[8:end]]))

    def _checksum(self, index: int, parts: list[Any]) -> int:
        running = xxhash.xxh3_64(self._key, seed=index)
        for part in parts:
            running.update(part)
        return running.intdigest()

    def admits(self) -> bool:
        return self._file.stores and time.monotonic() >= self._retry_at

    def put(self, index: int, sample: Any, *, bare: bool) -> None:
        """Keep a sample, or with `bare` its image alone, if there is room. Otherwise note that it is sound."""
        if self._table is None or self._table[index] > SOUND:
            return
        self._note(index, SOUND)
        if not self.admits():
            return
        field = image_key(sample) if type(sample) is dict else None
        image = None if field is None else sample[field]
        if type(image) is not np.ndarray or image.dtype != np.uint8 or image.ndim not in (2, 3) or not image.size:
            image = np.empty((0, 0), np.uint8)
        try:
            rest = b"" if bare and image.size else pickling.dumps({**sample, field: None} if image.size else sample)
        except Exception:  # Such a sample is simply made again each time.
            return
        size = _RECORD.size + image.size + len(rest)
        if size >= 1 << 32 or not self._make_room(size):
            return
        described = (*image.shape, 0)[:3]
        parts: list[Any] = [
            _RECORD.pack(0, *described, len(rest))[8:],
            np.ascontiguousarray(image).reshape(-1).data,
            rest,
        ]
        checksum = self._checksum(index, parts) if self._file.on_disk else 0
        if self._write([checksum.to_bytes(8, "little"), *parts]) == size:
            # The entry comes last, so a worker that dies here leaves nothing that points to half a record.
            self._note(index, self._at >> 6 << _PAGE_BITS | -(-size >> 12))
            self._at += -(-size // 64) * 64

    def _write(self, parts: list[Any]) -> int:
        """Write at the start of this process's run, and return how many bytes there was room for."""
        if not self._through_mapping:
            try:
                return os.pwritev(self._file.fd, parts, self._at)
            except OSError:
                return 0
        at = self._at
        for part in parts:
            self._file.mapped.data[at : (at := at + len(part))] = part
        return at - self._at

    def _note(self, index: int, entry: int) -> None:
        if self._table is not None:
            self._table[index] = entry

    def _make_room(self, size: int) -> bool:
        if self._at + size <= self._end:
            return True
        run = self._file.claim(self._number, size)
        if run is None:
            # Full. Nothing of this section makes way: under a shuffle, the newcomer is no likelier to be read next.
            self._retry_at = time.monotonic() + 0.5
            return False
        self._at, self._end = self._at if run[0] == self._end and self._at >= START else run[0], run[1]
        return True


def _extent(entry: int) -> tuple[int, int]:
    return entry >> _PAGE_BITS << 6, (entry & (1 << _PAGE_BITS) - 1) << 12
