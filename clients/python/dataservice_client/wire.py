"""Safetensors files, written and parsed without I/O. A stream is such files end to end."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ProtocolError

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

MEDIA_TYPE = "application/x-safetensors"
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
MAX_FRAME_BYTES = 4 << 30
ALIGNMENT = 64  # What JAX needs to adopt a buffer without a copy.

# NumPy has no bfloat16, so its bits travel under a dtype that nothing can mistake for numbers.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"U{size * 8}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{size * 8}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{size * 8}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": BFLOAT16,
    "C64": np.dtype("<c8"),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Stack:
    """Arrays of one shape and dtype that stand for their stack, and are copied only when it is written."""

    def __init__(self, rows: list[Array]) -> None:
        self.rows, self.shape, self.dtype = rows, (len(rows), *rows[0].shape), rows[0].dtype
        self.itemsize, self.nbytes = rows[0].itemsize, len(rows) * rows[0].nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.stack(self.rows)


def lay_out(tensors: dict[str, Array], metadata: dict[str, str]) -> tuple[bytes, list[Array]]:
    """Return a file's header, length prefix included, and its tensors in the order that they follow it.

    The format allows no gaps, so tensors go widest first, which aligns each to its own item size. Among equals the
    largest goes last, and the header is padded so that this last tensor starts on a multiple of `ALIGNMENT`
    wherever the others' sizes allow it.
    """
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[1].nbytes))
    entries: dict[str, Any] = {"__metadata__": metadata}
    start = end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = to_json(entries).encode()
    text += b" " * (-(8 + len(text) + start - start % 8) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, [tensor for _, tensor in ordered]


def write(header: bytes, tensors: list[Array], out: Bytes) -> None:
    """Write a laid-out file, or its first tensors, to the start of `out`."""
    at = len(header)
    out.data[:at] = header
    for tensor in tensors:
        place = np.ndarray(tensor.shape, tensor.dtype, out, at)
        if isinstance(tensor, Stack):
            np.stack(tensor.rows, out=place)
        else:
            place[...] = tensor
        at += tensor.nbytes


def file_size(header: bytes, tensors: list[Array]) -> int:
    return len(header) + sum(tensor.nbytes for tensor in tensors)


def join(header: bytes, tensors: list[Array]) -> bytes:
    return b"".join([header, *(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data for tensor in tensors)])


def dump(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    return join(*lay_out(tensors, metadata))


@dataclass(slots=True)
class Header:
    """A checked header. `size` counts the bytes that follow it; `last` is where the last tensor starts."""

    metadata: dict[str, str]
    entries: dict[str, tuple[np.dtype[Any], list[int], int]]
    size: int
    last: int

    def tensors(self, payload: Any) -> dict[str, Array]:
        """Return views of `payload`, which is any buffer of `size` bytes."""
        try:
            return {name: np.ndarray(shape, dtype, payload, at) for name, (dtype, shape, at) in self.entries.items()}
        except (ValueError, OverflowError) as error:
            raise ProtocolError(f"a tensor has an impossible shape: {error}") from error


def header_size(prefix: bytes) -> int:
    size = int.from_bytes(prefix, "little")
    if size > MAX_HEADER_BYTES:
        raise ProtocolError(f"a frame declares a header of {size} bytes; the limit is {MAX_HEADER_BYTES}")
    return size


def parse_header(text: bytes, limit: int = MAX_FRAME_BYTES) -> Header:
    """Check every size in a header against the others and against `limit`, before anything is allocated."""
    try:
        declared = json.loads(text)
        metadata = declared.pop("__metadata__", None) or {}
        if not all(type(value) is str for value in metadata.values()):
            raise ValueError("metadata values must be strings")
        entries, start, end = {}, 0, 0
        for name, entry in sorted(declared.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = DTYPES[entry["dtype"]], entry["shape"]
            if type(shape) is not list or len(shape) > 64 or not all(type(n) is int and n >= 0 for n in shape):
                raise ValueError(f"tensor {name!r} has a bad shape")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"tensor {name!r} lies at {entry['data_offsets']}, not at {[start, end]}")
            entries[name] = dtype, shape, start
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ProtocolError(f"not a safetensors header: {error!r}") from error
    if end > limit:
        raise ProtocolError(f"a frame declares {end} bytes; the limit is {limit}")
    return Header(metadata, entries, end, start)


def read_header(read: Callable[[int], bytes]) -> Header:
    """Take one header from `read`, which returns exactly the bytes asked for or raises."""
    return parse_header(read(header_size(read(8))))


def load(data: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the tensors, as views of the buffer `data`, and the metadata of one whole file."""
    view = memoryview(data)
    start = 8 + header_size(bytes(view[:8]))
    header = parse_header(bytes(view[8:start]))
    if start + header.size != len(view):
        raise ProtocolError(f"the safetensors file has {len(view)} bytes, but declares {start + header.size}")
    return header.tensors(view[start:]), header.metadata
