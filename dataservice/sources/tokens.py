"""Text that is already tokenized."""

import math
import struct
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import hashing, limits
from dataservice.config.context import Context
from dataservice.hashing import Indices
from dataservice.sources.arrays import npy_header
from dataservice.sources.base import Source
from dataservice.sources.file import MISSING, File, Span
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.listing import FileTable, Listing
from dataservice.sources.mapped_rows import MappedRows, Part
from dataservice.sources.megatron import MegatronIndex
from dataservice.sources.patterns import Paths, described, expand
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_Count = Annotated[int, Field(ge=1, le=1 << 27)]

_HEADED = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # llm.c's shards, which begin with 256 int32.
_HEAD_BYTES = 1024
_SAMPLED_BYTES = 16 << 10


class Tokens(Source):
    """Token files: Megatron `.bin`/`.idx` pairs, `.npy`, llm.c shards, or bare integers. Gives `tokens`, as int64.

    `path` names the files; a Megatron pair by either file or their common prefix. Each file is cut into rows of
    `sequence_length` tokens that start `stride` apart (default: end to end); the tokens after its last whole row are
    not read. With no `sequence_length`, each sequence of a Megatron index is a sample. `dtype` is that of bare files,
    by default uint16.
    """

    def __init__(
        self,
        path: Paths,
        sequence_length: _Count | None = None,
        stride: _Count | None = None,
        dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"] | None = None,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        inputs = described(storage, [_token_file(storage, one) for one in expand(storage, path, (".bin", ".npy"))])
        files = inputs.files()
        sidecars = Listing.of(storage, "/", [file.path.removesuffix(".bin") + ".idx" for file in files])
        indexes = [
            None if sidecar.size == MISSING else MegatronIndex(storage, sidecar, file)
            for file, sidecar in zip(files, sidecars.files(), strict=True)
        ]
        layouts = [_layout(storage, file, index, dtype) for file, index in zip(files, indexes, strict=True)]
        self._dtype = layouts[0][0]
        for file, (other, _, _) in zip(files, layouts, strict=True):
            if other != self._dtype:
                raise ConfigError(f"{file.path} holds {other}, and {files[0].path} holds {self._dtype}")
        state = hashing.digest(inputs.version, sidecars.version)
        self._rows: MappedRows | None = None
        if sequence_length is None:
            if stride is not None or None in indexes:
                raise ConfigError("give sequence_length; only Megatron files without a stride can do without it")
            self._index = Index.ensure(context, ["Tokens", inputs.root, path], state, _builder(inputs, indexes))
            self._files = FileTable(storage, self._index, inputs)
            self._length, contents = len(self._index["lengths"]), self._index.meta["lengths"]
        else:
            stride = stride or sequence_length
            parts = [
                Part(file, offset, max(0, (count - sequence_length) // stride + 1))
                for file, (_, offset, count) in zip(files, layouts, strict=True)
            ]
            self._rows = MappedRows(storage, parts, self._dtype, (sequence_length,), stride * self._dtype.itemsize)
            self._length, contents = len(self._rows), self._rows.fingerprint()
            if not self._length:
                most = max(count for _, _, count in layouts)
                raise ConfigError(f"sequence_length is {sequence_length}, but the longest file has {most} tokens")
        self.fingerprint = hashing.digest("Tokens", inputs.fingerprint, contents)
        self.version = hashing.digest(self.fingerprint, state)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        if self._rows is not None:
            return {"tokens": self._rows.take(np.array([index]))[0].astype(np.int64)}
        return {"tokens": np.frombuffer(self._files.storage.read(*self._span(index)), self._dtype).astype(np.int64)}

    def read_columns(self, indices: Indices) -> dict[str, Array] | None:
        if self._rows is None:
            return None
        limits.check("the size of the batch in bytes", len(indices) * self._rows.shape[0] * 8, limits.BATCH_BYTES)
        self._rows.prefetch(indices)
        return {"tokens": self._rows.take(indices).astype(np.int64, copy=False)}

    def lengths(self, field: str | None = None) -> Array | None:
        """Return every sample's number of tokens."""
        if field not in (None, "tokens"):
            return None
        return self._index["lengths"] if self._rows is None else np.broadcast_to(self._rows.shape[0], self._length)

    def prefetch(self, indices: Indices) -> None:
        if self._rows is not None:
            self._rows.prefetch(indices)
        elif self._files.is_slow:
            self._files.storage.prefetch(map(self._span, indices.tolist()))

    def locate(self, index: int) -> str:
        if self._rows is not None:
            return self._rows.locate(index)
        file, offset, _ = self._span(index)
        return f"{file.path}, byte {offset}"

    def _span(self, index: int) -> Span:
        file = self._files[int(self._index["ends"].searchsorted(index, "right"))]
        return file, self._index["offsets"].item(index), self._index["lengths"].item(index) * self._dtype.itemsize


def _token_file(storage: Storage, path: str) -> str:
    if path.endswith(".idx"):
        return path.removesuffix(".idx") + ".bin"
    is_prefix = not path.endswith((".bin", ".npy")) and storage.stat(path).size == MISSING
    return f"{path}.bin" if is_prefix and storage.stat(f"{path}.bin").size != MISSING else path


def _layout(
    storage: Storage, file: File, index: MegatronIndex | None, given: str | None
) -> tuple[np.dtype[Any], int, int]:
    """Return a file's dtype, where its tokens begin, and how many there are."""
    start = b"" if index else storage.read(file, 0, min(file.size, _SAMPLED_BYTES))
    if index:
        dtype, offset, count = index.dtype, 0, file.size // index.dtype.itemsize
    elif start.startswith(np.lib.format.MAGIC_PREFIX):
        shape, fortran, dtype, offset = npy_header(storage, file)
        if dtype.kind not in "iu" or fortran:
            raise ConfigError(f"{file.path} must hold integers in C order, and holds {dtype}")
        count = math.prod(shape)
    elif len(start) >= _HEAD_BYTES and (headed := _HEADED.get(struct.unpack_from("<ii", start))):
        dtype, offset, count = np.dtype(headed), _HEAD_BYTES, struct.unpack_from("<i", start, 8)[0]
        if offset + count * dtype.itemsize != file.size:
            raise ConfigError(f"{file.path} should hold {count} tokens, but it has {file.size} bytes")
    else:
        dtype, offset = np.dtype(given or "uint16").newbyteorder("<"), 0
        count, extra = divmod(file.size, dtype.itemsize)
        if extra:
            raise ConfigError(f"{file.path} has {file.size} bytes, which is not a whole number of {dtype}; set dtype")
        if not given and _looks_wider(start):
            raise ConfigError(f"{file.path} seems to hold tokens wider than uint16; set dtype, such as uint32")
    if given and dtype.name != given:
        raise ConfigError(f"dtype is {given}, but {file.path} says that it holds {dtype}")
    return dtype, offset, count


def _looks_wider(start: bytes) -> bool:
    """Read as uint16, wider tokens are each followed by their high half, which is next to nothing."""
    pairs = np.frombuffer(start, "<u2", len(start) // 4 * 2).reshape(-1, 2)
    return len(pairs) >= 16 and pairs[:, 1].max() < 4 and pairs[:, 0].max() >= 16


def _builder(inputs: Listing, indexes: list[MegatronIndex | None]) -> Any:
    def build(writer: IndexWriter) -> None:
        offsets, lengths = zip(*(index.sequences() for index in indexes if index), strict=True)
        inputs.save(writer)
        writer.add("ends", np.cumsum([len(part) for part in lengths]))
        writer.add("offsets", np.concatenate(offsets))
        writer.add("lengths", np.concatenate(lengths))
        writer.meta["lengths"] = checksum(*lengths)

    return build
