"""Reads a file whether or not it is compressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from dataservice.config.context import progress
from dataservice.sources.extras import require
from dataservice.sources.file import File
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError, LimitExceeded

_EXPANSION = 200


def check_expansion(storage: Storage, file: File, unpacked: int) -> None:
    """Keep a request from filling the disk with a small file that unpacks to a huge one."""
    if not storage.context.trusted and unpacked > max(1 << 30, _EXPANSION * file.size):
        raise LimitExceeded(
            f"{file.path} unpacks to more than {_EXPANSION} times its size, the limit for a request; "
            "name it in the server's config"
        )


def _zstandard(stream: BinaryIO) -> Any:
    return require("pyarrow", "tables", "a Zstandard file").CompressedInputStream(stream, "zstd")


_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _zstandard,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def with_compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + packed for suffix in suffixes for packed in ("", ".gz", ".bz2", ".xz", ".zst"))


@contextlib.contextmanager
def open_unpacked(storage: Storage, file: File) -> Iterator[BinaryIO]:
    """Open a file's contents. The stream can seek only if the file is not compressed."""
    with storage.open(file) as stream:
        start = stream.read(10)
        stream.seek(0)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
        yield io.BufferedReader(_Unpacked(storage, file, opener(stream)), 1 << 18) if opener else stream


class _Unpacked(io.RawIOBase):
    def __init__(self, storage: Storage, file: File, stream: Any) -> None:
        self._storage, self._file, self._stream, self._done = storage, file, stream, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._done

    def readinto(self, buffer: Any) -> int:
        path = self._file.path
        try:
            count: int = self._stream.readinto(buffer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ConfigError(f"{path} is damaged or cut short: {error}", file=path) from error
        self._done += count
        check_expansion(self._storage, self._file, self._done)
        progress(f"unpacking {path}", self._done)
        return count
