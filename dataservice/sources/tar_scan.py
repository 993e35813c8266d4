"""Finds the members of a tar file, and refuses one that is damaged or cut short."""

import errno
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, Self

from dataservice_client.errors import ConfigError

_SMALL_BYTES = 64
_PIECE_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    start: int
    size: int
    label: bytes | None
    """The contents of a small `.cls` file."""


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        # tarfile takes a damaged header for the end of the archive, or skips it, without a word.
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from error


class _Forward:
    """Lets tarfile seek ahead in a stream, and passes on every byte of it."""

    def __init__(self, stream: BinaryIO, copy: Callable[[bytes], Any]) -> None:
        self._stream, self._copy, self._position = stream, copy, 0

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _PIECE_BYTES:
            raise tarfile.ReadError(f"a header declares {size} bytes")
        data = self._stream.read(size)
        self._copy(data)
        self._position += len(data)
        return data

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a header points backwards")
        while self._position < position and self.read(min(_PIECE_BYTES, position - self._position)):
            pass


def members(path: str, stream: BinaryIO, copy: Callable[[bytes], Any] | None) -> Iterator[Member]:
    """Yield the files in a tar, or in several joined together. With `copy`, the stream is read in order into that."""
    source: Any = _Forward(stream, copy) if copy else stream
    seen: dict[str, Member] = {}
    end = 0
    try:
        with tarfile.TarFile(fileobj=source, tarinfo=_Header, ignore_zeros=True, encoding="utf-8") as archive:
            while (entry := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                if entry.size < 0 or archive.offset <= end:
                    raise tarfile.ReadError(f"{entry.name} has a negative size")
                end = archive.offset
                if entry.islnk() and entry.linkname in seen:
                    yield seen[entry.linkname]._replace(name=entry.name)
                elif entry.isreg() and not entry.issparse():
                    is_label = entry.name.lower().endswith(".cls") and entry.size <= _SMALL_BYTES
                    label = source.read(entry.size) if is_label else None
                    seen[entry.name] = Member(entry.name, entry.offset_data, entry.size, label)
                    yield seen[entry.name]
                elif not entry.isdir():
                    raise ConfigError(f"{path}: {entry.name} is a link or a special file; make the shard with tar -h")
            if archive.offset <= end:
                raise tarfile.ReadError("it has no end marker")
    except ConfigError:
        raise
    except (tarfile.TarError, ValueError, IndexError, OverflowError, MemoryError, RecursionError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # That one is a seek to an absurd offset.
            raise
        raise ConfigError(f"{path} is not a tar file, or is damaged or cut short: {error}", file=path) from error
