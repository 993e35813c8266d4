"""Arrays as JSON: `{dtype, shape, data}` with flat data, or nested lists."""

import math
import reprlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from . import exact, wire
from .errors import ConfigError, LimitExceeded
from .wire import Array

DTYPES = {exact.dtype_name(dtype): dtype for dtype in (*wire.DTYPES.values(), np.dtype("c16"))}

_PIECE = 1 << 16


def check_size(shape: tuple[int, ...] | list[int], dtype: np.dtype[Any], name: str, limit: int) -> None:
    """Refuse a shape past `limit` bytes. Empty axes count as 1, as a value may still be broadcast along the others."""
    exact.check_axes(len(shape), name)
    if math.prod(min(side, limit + 1) or 1 for side in shape) * dtype.itemsize > limit:
        raise LimitExceeded(f"{name} has the shape {reprlib.repr(list(shape))}; the array size limit is {limit} bytes")


def parse(given: Any, name: str, limit: int) -> Array:
    """Return the array that a parsed JSON value stands for."""
    if not isinstance(given, dict):
        return exact.to_array(given, name)
    if given.keys() != {"dtype", "shape", "data"}:
        raise ConfigError(f"{name} must have the keys dtype, shape and data, not {reprlib.repr(list(given))}")
    dtype, shape, data = DTYPES.get(str(given["dtype"])), given["shape"], given["data"]
    if dtype is None:
        raise ConfigError(f"{name}.dtype is {reprlib.repr(given['dtype'])}; choose from {', '.join(DTYPES)}")
    if type(shape) is not list or not all(type(side) is int and side >= 0 for side in shape):
        raise ConfigError(f"{name}.shape must be a list of integers from 0 up, not {reprlib.repr(shape)}")
    check_size(shape, dtype, name, limit)
    if type(data) is not list or len(data) != math.prod(shape):
        found = f"{len(data)} elements" if type(data) is list else reprlib.repr(data)
        raise ConfigError(f"{name}.data must be a flat list of {math.prod(shape)} for the shape {shape}, not {found}")
    if dtype.kind == "c":
        pairs = (item if type(item) is list and len(item) == 2 else (item, 0) for item in data)
        values = (
            exact.from_numbers(list(chain.from_iterable(pairs)), f"{name}.data", floats=True).astype("f8").view("c16")
        )
    else:
        values = exact.from_numbers(data, f"{name}.data", floats=dtype.kind not in "biu")
    return exact.cast(values, dtype, f"{name}.data").reshape(shape)


def write(array: Array) -> Iterator[bytes]:
    """Yield the array as strict JSON, in which NaN and the infinities can only be strings."""
    yield f'{{"dtype":"{exact.dtype_name(array.dtype)}","shape":{wire.to_json(array.shape)},"data":['.encode()
    flat = array.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = exact.widened(flat[start : start + _PIECE])
        if piece.dtype.kind == "c":
            piece = np.stack([piece.real, piece.imag], axis=1)
        text = wire.to_json(piece.tolist())[1:-1]
        text = text.replace("NaN", '"NaN"').replace("Infinity", '"Infinity"').replace('-"', '"-')
        yield f"{',' if start else ''}{text}".encode()
    yield b"]}"
