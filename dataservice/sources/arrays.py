"""NumPy files, a row a sample."""

import io
import math
import tokenize
import warnings
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dataservice import hashing, limits
from dataservice.config.context import Context
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice.sources.file import File
from dataservice.sources.index import checksum
from dataservice.sources.mapped_rows import MappedRows, Part
from dataservice.sources.patterns import Paths, find
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_Header = tuple[tuple[int, ...], bool, np.dtype[Any], int]

_HEADER_BYTES = 16 << 10
_FINGERPRINTED_LABELS = 1 << 24


class Arrays(Source):
    """Memory-mapped `.npy` files whose first axis counts the samples.

    `fields` maps each field's name to its file, or to several that are joined end to end. A field keeps its dtype and
    the rest of its shape, except that an integer `label` becomes int64. Image transforms work on a field `image` of
    uint8 N×H×W×3.
    """

    def __init__(
        self, fields: Annotated[dict[str, Paths], Field(min_length=1, max_length=256)], *, context: Context
    ) -> None:
        storage, versions = Storage(context), []
        self._fields: dict[str, MappedRows] = {}
        for name in sorted(fields, key=lambda name: name != "image"):
            inputs = find(storage, fields[name], (".npy",))
            self._fields[name] = _rows(storage, inputs.files())
            versions.append(inputs.version)
        lengths = {name: len(rows) for name, rows in self._fields.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigError(f"the fields must have the same number of rows, but have {lengths}")
        (self._length,) = set(lengths.values())
        self._has_text = any(rows.dtype.kind in "US" for rows in self._fields.values())
        labels = self.labels() if self._length <= _FINGERPRINTED_LABELS else None
        described = {name: rows.fingerprint() for name, rows in self._fields.items()}
        self.fingerprint = hashing.digest("Arrays", described, None if labels is None else checksum(labels))
        self.version = hashing.digest(self.fingerprint, list(self._fields), versions)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        columns = {name: self._take(name, np.array([index])) for name in self._fields}
        return {name: rows.tolist()[0] if rows.dtype.kind in "US" else rows[0] for name, rows in columns.items()}

    def read_columns(self, indices: Indices) -> dict[str, Array] | None:
        if self._has_text:
            return None
        self.prefetch(indices)
        return {name: self._take(name, indices) for name in self._fields}

    def prefetch(self, indices: Indices) -> None:
        for rows in self._fields.values():
            rows.prefetch(indices)

    def locate(self, index: int) -> str:
        return next(iter(self._fields.values())).locate(index)

    def labels(self, column: str = "label") -> Array | None:
        if column not in self._fields or self._fields[column].shape:
            return None
        return self._take(column, np.arange(self._length))

    def _take(self, name: str, indices: Indices) -> Array:
        rows = self._fields[name]
        size = len(indices) * rows.dtype.itemsize * math.prod(rows.shape)
        limits.check(f"the size of the field {name!r} in bytes", size, limits.BATCH_BYTES)
        is_class = name == "label" and rows.dtype.kind in "iu" and not rows.shape
        return rows.take(indices).astype(np.int64 if is_class else rows.dtype.newbyteorder("="), copy=False)


def npy_header(storage: Storage, file: File) -> _Header:
    """Return a `.npy` file's shape, whether it is in Fortran order, its dtype, and where its values begin."""
    try:
        shape, *_ = header = _header(storage.read(file, 0, min(file.size, _HEADER_BYTES)), file.size)
    except ValueError as error:
        raise ConfigError(f"cannot read {file.path}: {error}", file=file.path) from error
    if not shape or 0 in shape[1:]:
        raise ConfigError(f"{file.path} has the shape {shape}; its first axis must count samples that are not empty")
    return header


def from_npy(data: bytes) -> Array:
    """Return the array in a `.npy` file's bytes, or raise ValueError."""
    shape, fortran, dtype, offset = _header(data[:_HEADER_BYTES], len(data))
    array: Array = np.ndarray(shape, dtype, data, offset, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def _header(start: bytes, size: int) -> _Header:
    stream = io.BytesIO(start)
    try:
        version = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # Of headers that Python 2 wrote.
            shape, fortran, dtype = read(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, MemoryError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(f"it is not a .npy file ({error}); save each array with np.save") from error
    if dtype.kind not in "biufcUS" or dtype.char in "gG" or not dtype.itemsize:
        raise ValueError(f"it holds {dtype}; only numbers and text are read, and never pickled objects")
    if len(shape) > 16 or not all(0 <= side < 1 << 48 for side in shape):
        raise ValueError(f"its shape is {shape}")
    if (needed := stream.tell() + math.prod(shape) * dtype.itemsize) > size:
        raise ValueError(f"it is cut short: its header needs {needed} bytes and it has {size}")
    return shape, fortran and len(shape) > 1, dtype, stream.tell()


def _rows(storage: Storage, files: list[File]) -> MappedRows:
    headers = [npy_header(storage, file) for file in files]
    first, _, first_dtype, _ = headers[0]
    parts = []
    for file, (shape, fortran, dtype, offset) in zip(files, headers, strict=True):
        if (shape[1:], dtype) != (first[1:], first_dtype):
            raise ConfigError(
                f"{file.path} has rows of {dtype} {shape[1:]}, and {files[0].path} of {first_dtype} {first[1:]}"
            )
        parts.append(Part(file, offset, shape[0], fortran))
    return MappedRows(storage, parts, first_dtype, first[1:])
