"""Rows of one size that lie at regular steps in files."""

import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.config.context import is_url
from dataservice.hashing import Indices
from dataservice.sources.file import File, Span
from dataservice.sources.index import checksum
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_MAPPED_FILES = 32  # Each map holds descriptors, and with more files a batch has few rows from any one.
_REMOTE_BLOCK_BYTES = (
    64 << 10
)  # A request for this much costs no more than one for a row, and the cache keeps the rest.
_SAMPLED_BYTES = 4096


@dataclass(frozen=True)
class Part:
    file: File
    offset: int
    rows: int
    fortran: bool = False


class MappedRows:
    """The parts' rows, end to end. `step` is the distance between rows in bytes, if they overlap or leave gaps."""

    def __init__(
        self, storage: Storage, parts: list[Part], dtype: np.dtype[Any], shape: tuple[int, ...], step: int | None = None
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self._storage, self._parts = storage, parts
        self._row_bytes = dtype.itemsize * math.prod(shape)
        self._step = step or self._row_bytes
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self._remote = any(is_url(part.file.path) for part in parts)
        self._maps: dict[int, tuple[Any, Array]] = {}
        limits.check("the size of one sample in bytes", self._row_bytes, limits.ARRAY_BYTES)
        for number, part in enumerate(parts):
            if not storage.has_ranges(part.file):
                raise ConfigError(f"the server of {part.file.path} does not answer range requests; download the file")
            if part.fortran and not self._is_mapped(number):
                raise ConfigError(f"{part.file.path} is in Fortran order; save np.ascontiguousarray of it")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps": {}}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> Array:
        """Return a C-contiguous copy of these rows."""
        if len(self._parts) == 1 and self._is_mapped(0):
            return self._take_mapped(0, indices)
        taken = np.empty((len(indices), *self.shape), self.dtype)
        for number, where, rows in self._by_part(indices):
            if self._is_mapped(number):
                taken[where] = self._take_mapped(number, rows)
                continue
            blocks: dict[Span, bytes] = {}
            for at, row in zip(where.tolist(), rows.tolist(), strict=True):
                span, offset = self._span(number, row)
                if span not in blocks:
                    blocks[span] = self._storage.read(*span)
                taken[at] = np.ndarray(self.shape, self.dtype, blocks[span], offset)
        return taken

    def prefetch(self, indices: Indices) -> None:
        if self._remote:
            parts = self._by_part(indices)
            self._storage.prefetch(self._span(number, row)[0] for number, _, rows in parts for row in rows.tolist())

    def locate(self, index: int) -> str:
        number, _, rows = next(self._by_part(np.array([index])))
        return f"{self._parts[number].file.path}, row {rows[0]}"

    def fingerprint(self) -> list[Any]:
        """Describe the rows wherever they lie. Files of equal shape are told apart by how the first one begins."""
        first = self._parts[0]
        start = self._storage.read(first.file, first.offset, min(_SAMPLED_BYTES, first.file.size - first.offset))
        return [self.dtype.str, self.shape, self._step, self._starts, checksum(start)]

    def _is_mapped(self, number: int) -> bool:
        return len(self._parts) <= _MAPPED_FILES and not is_url(self._parts[number].file.path)

    def _by_part(self, indices: Indices) -> Iterator[tuple[int, Array, Array]]:
        numbers = np.searchsorted(self._starts, indices, "right") - 1
        order = np.argsort(numbers, kind="stable")
        for where in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
            number = int(numbers[where[0]])
            yield number, where, indices[where] - self._starts[number]

    def _span(self, number: int, row: int) -> tuple[Span, int]:
        """Return what to read for a row, and where in that it lies."""
        part = self._parts[number]
        block = max(1, _REMOTE_BLOCK_BYTES // max(1, self._step)) if is_url(part.file.path) else 1
        first = row - row % block
        length = (min(block, part.rows - first) - 1) * self._step + self._row_bytes
        return (part.file, part.offset + first * self._step, length), (row - first) * self._step

    def _take_mapped(self, number: int, rows: Array) -> Array:
        part = self._parts[number]
        if number not in self._maps:
            self._maps[number] = self._map(part)
        opened, mapped = self._maps[number]
        # Before, because touching a page past a shortened file's end is a SIGBUS; after, for a write meanwhile.
        self._storage.check(part.file, opened.fileno())
        taken = np.ascontiguousarray(
            mapped.take(rows, 0) if mapped.flags.c_contiguous and mapped.flags.aligned else mapped[rows]
        )
        self._storage.check(part.file, part.file.path)
        return taken

    def _map(self, part: Part) -> tuple["_Descriptor", Array]:
        opened = _Descriptor(self._storage.descriptor(part.file))
        self._storage.check(part.file, opened.fileno())
        data = mmap.mmap(opened.fileno(), part.file.size, access=mmap.ACCESS_READ)
        shape = (part.rows, *self.shape)
        if self._step != self._row_bytes:
            return opened, np.ndarray(shape, self.dtype, data, part.offset, (self._step, self.dtype.itemsize))
        return opened, np.ndarray(shape, self.dtype, data, part.offset, order="F" if part.fortran else "C")


class _Descriptor:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def __del__(self, close: Any = os.close) -> None:
        close(self._descriptor)
