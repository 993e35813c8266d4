"""Keeps bytes fetched from object storage on the local disk, within a bound that all processes share."""

import contextlib
import fcntl
import os
import shutil
import struct
import threading
import time
from pathlib import Path

import xxhash
from pydantic import ByteSize, TypeAdapter, ValidationError

from dataservice.sources.file import Span
from dataservice_client.errors import ConfigError

FORMAT = 1

_VARIABLE = "DATASERVICE_OBJECT_CACHE_SIZE"
_LEDGER = struct.Struct("<qd")  # Bytes in use, and when they were last counted.
_BLOCK = 4096
_SWEEP_SECONDS = 600
_IDLE_SECONDS = 6 * 3600


class ObjectCache:
    """An entry is a checksum and the bytes. It is named after the object's ETag, so it is never stale.

    A full cache admits nothing until some entries have gone unused for hours: under a shuffle, replacing the least
    recently used would miss more. Any failure of the disk is a miss.
    """

    def __init__(self, state_dir: Path) -> None:
        self._folder = f"{state_dir}/objects/v{FORMAT}"
        self._limit = 0
        try:
            self._limit = int(TypeAdapter(ByteSize).validate_python(os.environ.get(_VARIABLE, "10GiB")))
            os.makedirs(self._folder, exist_ok=True)
            disk = shutil.disk_usage(self._folder)
            if _VARIABLE not in os.environ:
                self._limit = min(self._limit, disk.free // 4)
        except ValidationError:
            raise ConfigError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}; give a size such as 50GiB, or 0") from None
        except OSError:
            self._limit = 0

    def get(self, span: Span) -> bytes | None:
        if self._limit:
            path = self._path(span)
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                checksum, data = file.read(8), file.read(span[2])
                if xxhash.xxh3_64_digest(data) == checksum and len(data) == span[2]:
                    os.utime(file.fileno())
                    return data
        return None

    def put(self, span: Span, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._limit and self._reserve(_blocks(len(data) + 8)):
                path = self._path(span)
                partial = f"{path}.{os.getpid()}.{threading.get_ident()}"
                try:
                    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                except FileNotFoundError:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                try:
                    os.writev(descriptor, [xxhash.xxh3_64_digest(data), data])
                finally:
                    os.close(descriptor)
                os.replace(partial, path)

    def _path(self, span: Span) -> str:
        file, start, length = span
        name = xxhash.xxh3_128_hexdigest(os.fsencode(f"{file.path}\0{file.size} {file.stamp} {start} {length}"))
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def _reserve(self, size: int) -> bool:
        ledger = os.open(f"{self._folder}/ledger", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            saved = os.pread(ledger, _LEDGER.size, 0)
            used, counted = _LEDGER.unpack(saved) if len(saved) == _LEDGER.size else (-1, 0.0)
            now = time.time()
            if used < 0 or (used + size > self._limit and not 0 <= now - counted < _SWEEP_SECONDS):
                used, counted = self._sweep(now), now
            fits: bool = used + size <= self._limit
            os.pwrite(ledger, _LEDGER.pack(used + size * fits, counted), 0)
            return fits
        finally:
            os.close(ledger)

    def _sweep(self, now: float) -> int:
        """Remove idle entries, and any past the bound, and return the bytes that remain."""
        used = 0
        for path in Path(self._folder).glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                size = _blocks(status.st_size)
                if now - status.st_mtime > _IDLE_SECONDS or used + size > self._limit:
                    path.unlink()
                else:
                    used += size
        return used


def _blocks(size: int) -> int:
    return size + -size % _BLOCK
