"""The `.idx` file that describes a Megatron `.bin`."""

import struct
from typing import Any

import numpy as np

from dataservice.sources.file import File
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, documents.
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}


class MegatronIndex:
    """Its header, then each sequence's length as int32, then each one's offset in the `.bin` as int64."""

    def __init__(self, storage: Storage, file: File, tokens: File) -> None:
        self._storage, self._file, self._tokens = storage, file, tokens
        header = storage.read(file, 0, min(file.size, _HEADER.size)).ljust(_HEADER.size, b"\xff")
        magic, version, code, self.count, _ = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1:
            raise ConfigError(f"{file.path} is not a Megatron index in the mmap format, version 1")
        if code not in _DTYPES:
            raise ConfigError(f"{file.path} has the dtype code {code}, which is not an integer type")
        if _HEADER.size + 12 * self.count > file.size:
            raise ConfigError(f"{file.path} is cut short: it should describe {self.count} sequences")
        self.dtype: np.dtype[Any] = np.dtype(_DTYPES[code])
        end = 0
        if self.count:
            (length,) = struct.unpack("<i", storage.read(file, _HEADER.size + 4 * self.count - 4, 4))
            (offset,) = struct.unpack("<q", storage.read(file, _HEADER.size + 12 * self.count - 8, 8))
            end = offset + length * self.dtype.itemsize
        if end != tokens.size:
            raise ConfigError(f"{file.path} describes {end} bytes, but {tokens.path} has {tokens.size}")

    def sequences(self) -> tuple[Array, Array]:
        """Return each sequence's offset in bytes and length in tokens."""
        with self._storage.open(self._file) as stream:
            stream.seek(_HEADER.size)
            lengths = np.frombuffer(stream.read(4 * self.count), "<i4")
            offsets = np.frombuffer(stream.read(8 * self.count), "<i8")
        room = self._tokens.size - lengths.astype(np.int64) * self.dtype.itemsize
        for row in np.flatnonzero((lengths < 0) | (offsets < 0) | (offsets > room)):
            raise ConfigError(f"{self._file.path} is damaged: sequence {row} lies outside {self._tokens.path}")
        return offsets, lengths
