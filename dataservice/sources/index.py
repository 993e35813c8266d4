"""Saved indexes: immutable files of named arrays, which every worker maps.

A file holds its arrays one after another, then a JSON table of them, then a trailer with two checksums and the format
version. It is `indexes/<family>/<version>.index` in the state directory: the family says which dataset, and the
version which state of its files.
"""

import contextlib
import fcntl
import json
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from dataservice import hashing
from dataservice.config.context import Context, progress
from dataservice_client.errors import DatasetChanged, StorageError
from dataservice_client.wire import Array

FORMAT = 1
"""Raise it when the layout changes, and also when any source would build another index from the same files."""

_MAGIC = b"DSINDEX%c" % FORMAT
_TRAILER = struct.Struct("<QQQ8s")  # Length of the table, its checksum, the checksum of the arrays, magic.
_ALIGNMENT = 64
_KEPT_VERSIONS = 3
_KEPT_SECONDS = 30 * 86_400
_ALWAYS_CHECKED_BYTES = 512 << 20


def checksum(*parts: bytes | Array) -> str:
    """Digest bulk data, many times faster than `hashing.digest`."""
    return hashing.digest(
        *(xxhash.xxh3_128_hexdigest(part if isinstance(part, bytes) else part.tobytes()) for part in parts)
    )


class IndexWriter:
    """What a `build` function fills. `meta` takes a few JSON values."""

    def __init__(self, file: BinaryIO) -> None:
        self.meta: dict[str, Any] = {}
        self._file = file
        self._sum = xxhash.xxh3_64()
        self._size = 0
        self._arrays: dict[str, tuple[int, str, tuple[int, ...]]] = {}

    def add(self, name: str, values: Array | bytes) -> None:
        """Store an array of numbers, or bytes as an array of uint8."""
        array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.ascontiguousarray(values)
        self._write(bytes(-self._size % _ALIGNMENT))
        self._arrays[name] = (self._size, array.dtype.str, array.shape)
        self._write(array.reshape(-1).view(np.uint8).data)

    def append(self, name: str, data: bytes | memoryview) -> int:
        """Extend an array of bytes, and return where `data` starts in it. No other array may intervene."""
        if name not in self._arrays:
            self.add(name, b"")
        start = self._arrays[name][0]
        before = self._size - start
        self._write(data)
        self._arrays[name] = (start, "|u1", (self._size - start,))
        return before

    def add_records(self, name: str, records: Iterable[bytes]) -> None:
        """Store byte strings of any lengths, for `Index.record`."""
        ends = [0]
        self.add(name, b"")
        ends.extend(self.append(name, record) + len(record) for record in records)
        self.add(f"{name}.bounds", np.array(ends, np.int64))

    def _write(self, data: bytes | memoryview) -> None:
        self._size += self._file.write(data)
        self._sum.update(data)

    def _finish(self) -> None:
        sealed = int(time.time()) - 2  # In the past, so that any later write shows.
        table = json.dumps({"arrays": self._arrays, "meta": self.meta, "sealed": sealed}).encode()
        self._file.write(
            table + _TRAILER.pack(len(table), xxhash.xxh3_64_intdigest(table), self._sum.intdigest(), _MAGIC)
        )
        self._file.flush()
        os.utime(self._file.fileno(), (sealed, sealed))
        if self._size > _ALWAYS_CHECKED_BYTES:  # The checksum shows what a power cut did to a smaller one.
            os.fsync(self._file.fileno())


class _Mapping:
    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            # The map keeps a duplicate of the descriptor, and with it the lock that holds off pruning.
            fcntl.flock(file, fcntl.LOCK_SH)
            self.modified = os.fstat(file.fileno()).st_mtime
            self.map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length, table_sum, self.sum, magic = _TRAILER.unpack(self.map[-_TRAILER.size :])
        self.size = len(self.map) - _TRAILER.size - length
        text = self.map[self.size : -_TRAILER.size] if magic == _MAGIC and self.size >= 0 else b""
        if not text or xxhash.xxh3_64_intdigest(text) != table_sum:
            raise ValueError("its table is damaged")
        self.table = json.loads(text)
        self.arrays: dict[str, Array] = {
            name: np.ndarray(shape, dtype, self.map, start)
            for name, (start, dtype, shape) in self.table["arrays"].items()
        }

    def check(self, *, small_too: bool) -> None:
        """Compare the checksum if the file was written to since it was sealed, or if that is quick and wanted."""
        wanted = self.modified != self.table["sealed"] or (small_too and self.size <= _ALWAYS_CHECKED_BYTES)
        if wanted and xxhash.xxh3_64_intdigest(memoryview(self.map)[: self.size]) != self.sum:
            raise ValueError("its arrays are damaged")


class Index:
    """A saved index. It pickles as its path, and maps the file when an array is first asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def ensure(cls, context: Context, family: Any, version: str, build: Callable[[IndexWriter], None]) -> "Index":
        """Return the index of this version, calling `build` only if no sound one is saved.

        `family` is JSON that stays the same when the files change, such as the source's type and arguments. `version`
        must cover everything that `build` depends on.
        """
        folder = context.state_dir / "indexes" / hashing.digest(family)
        index = cls(folder / f"{version}.index")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _turn(FileLock(folder / "lock")):
                if not index._is_sound():
                    _write(index.path, build)
                status = index.path.stat()
                os.utime(index.path, ns=(time.time_ns(), status.st_mtime_ns))  # Its ctime now says when it was used.
                index._mapping  # noqa: B018
        except OSError as error:
            raise StorageError(f"cannot build the index in {folder}: {error}") from error
        _prune(folder)
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path,)

    def __getitem__(self, name: str) -> Array:
        """Return a read-only array."""
        return self._mapping.arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self._mapping.arrays

    @property
    def meta(self) -> dict[str, Any]:
        meta: dict[str, Any] = self._mapping.table["meta"]
        return meta

    def record(self, name: str, row: int) -> bytes:
        """Return one of the byte strings that `add_records` stored."""
        arrays = self._mapping.arrays
        bounds = arrays[f"{name}.bounds"]
        return arrays[name][bounds.item(row) : bounds.item(row + 1)].tobytes()

    @cached_property
    def _mapping(self) -> _Mapping:
        try:
            mapping = _Mapping(self.path)
            mapping.check(small_too=False)
        except (FileNotFoundError, ValueError, struct.error) as error:
            raise DatasetChanged(f"the index {self.path} is gone or damaged ({error}); refresh the dataset") from error
        return mapping

    def _is_sound(self) -> bool:
        try:
            _Mapping(self.path).check(small_too=True)
        except (FileNotFoundError, ValueError, struct.error):
            return False
        return True


def _turn(lock: FileLock) -> contextlib.AbstractContextManager[Any]:
    """Wait for whoever is building, and show meanwhile that this process has not hung."""
    while True:
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            progress("waiting for another process to build the index", 0)


def _write(path: Path, build: Callable[[IndexWriter], None]) -> None:
    # One writer a family holds the lock, so the next overwrites whatever a killed one left here.
    partial = path.with_name("partial")
    try:
        with open(partial, "wb", buffering=1 << 20) as file:
            writer = IndexWriter(file)
            build(writer)
            writer._finish()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _prune(family: Path) -> None:
    """Remove this family's older versions, and any index long unused, unless some process has it mapped."""
    used = {}
    for path in family.parent.glob("*/*.index"):
        with contextlib.suppress(OSError):
            used[path] = path.stat().st_ctime
    versions = sorted((path for path in used if path.parent == family), key=used.__getitem__)
    for path in {*versions[:-_KEPT_VERSIONS], *(path for path in used if time.time() - used[path] > _KEPT_SECONDS)}:
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
