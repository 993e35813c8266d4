"""Makes arrays and changes their dtype without ever changing a value in silence. Floats may round to other floats."""

import math
import reprlib
from itertools import chain
from typing import Any

import numpy as np

from .arrays import as_array
from .errors import ConfigError, LimitExceeded
from .wire import BFLOAT16, Array

MAX_AXES = 32
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def check_axes(count: int, name: str) -> None:
    if count > MAX_AXES:
        raise LimitExceeded(f"{name} has {count} axes or more; the limit is {MAX_AXES}")


def to_array(given: Any, name: str) -> Array:
    """Return an array, a tensor, a number or nested lists of numbers as an array."""
    if (array := as_array(given)) is not None:
        if array.dtype.kind not in "biufc" and array.dtype != BFLOAT16:
            raise ConfigError(f"{name} is an array of {array.dtype}, not of numbers")
        return array
    items = [given]
    shape: list[int] = []
    while True:
        kinds = set(map(type, items))
        if any(hasattr(kind, "tolist") for kind in kinds):
            items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
            kinds = set(map(type, items))
        if not kinds & {list, tuple, range}:
            return from_numbers(items, name).reshape(shape)
        if kinds - {list, tuple, range} or len(set(map(len, items))) > 1:
            raise ConfigError(f"{name} is ragged: its lists differ in length or depth along axis {len(shape)}")
        shape.append(len(items[0]))
        check_axes(len(shape), name)
        items = list(chain.from_iterable(items))


def from_numbers(items: list[Any], name: str, *, floats: bool = False) -> Array:
    """Return a flat list in the first of bool, int64, uint64, float64 and complex128 that suits all of it.

    With `floats`, an integer is only a way to write a float, and so may round.
    """
    kinds = set(map(type, items))
    if str in kinds:
        items = [NOT_FINITE.get(item, item) if type(item) is str else item for item in items]
        kinds = set(map(type, items))
    if others := kinds - {bool, int, float, complex}:
        raise ConfigError(f"{name} holds {reprlib.repr(next(n for n in items if type(n) in others))}, not a number")
    if kinds == {bool}:
        return np.array(items, bool)
    if int in kinds and kinds <= {bool, int} and not floats and (integers := _integers(items)) is not None:
        return integers
    try:
        array = np.array(items, np.complex128 if complex in kinds else np.float64)
    except OverflowError:
        raise ConfigError(f"{name} holds an integer too large for any dtype") from None
    if floats or int not in kinds:
        return array
    for at in np.flatnonzero(np.abs(array.real) >= 2**53).tolist():
        if type(items[at]) is int and items[at] != array.item(at):
            whole = complex not in kinds and np.isfinite(array).all() and (array == np.trunc(array)).all()
            if whole and (integers := _integers(list(map(int, items)))) is not None:
                return integers
            raise ConfigError(f"{name}: no dtype holds {reprlib.repr(items[at])} exactly, together with the rest")
    return array


def _integers(items: list[int]) -> Array | None:
    low, high = min(items), max(items)
    if low >= -(1 << 63) and high < 1 << 63:
        return np.array(items, np.int64)
    return np.array(items, np.uint64) if low >= 0 and high < 1 << 64 else None


def widened(array: Array) -> Array:
    """Return bfloat16 as float32, which NumPy can compute with, and anything else as it is."""
    if array.dtype != BFLOAT16:
        return array
    bits = array.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def _rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype != BFLOAT16:
        return values.astype(dtype)
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16).view(BFLOAT16)


def cast(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    """Return `array` in `dtype`, or raise a ConfigError that names the first value that `dtype` cannot hold."""
    if array.dtype == dtype:
        return array
    given = values = widened(array).reshape(-1)

    def refuse(wrong: Array, cause: str) -> None:
        if wrong.any():
            at = int(wrong.argmax())
            raise ConfigError(
                f"{name} holds {given[at]!s} (element {at}), which {dtype_name(dtype)} cannot hold: {cause}"
            )

    if values.dtype.kind == "c" and dtype.kind != "c":
        refuse(values.imag != 0, "it has an imaginary part")
        values = values.real
    with np.errstate(all="ignore"):
        result = _rounded(values, dtype)
        if values.dtype.kind == "b":
            pass
        elif dtype.kind in "biu":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if values.dtype.kind == "f":
                refuse(values != np.trunc(values), "it is not an integer")
                values = values.astype(np.promote_types(values.dtype, np.float64), copy=False)
            # As a float, `high` itself may round up; the power of two above it cannot.
            refuse((values < low) | (values >= high + 1), f"the range is {low} to {high}")
        else:
            stored = widened(result)
            refuse(np.isinf(stored.real) & ~np.isinf(values.real), "it would overflow to infinity")
            if values.dtype.kind == "c":
                refuse(np.isinf(stored.imag) & ~np.isinf(values.imag), "it would overflow to infinity")
            elif values.dtype.kind in "iu":
                past = stored.real >= float(np.iinfo(values.dtype).max + 1)
                refuse(past | (stored.real.astype(values.dtype) != values), "the integer would be rounded")
    return result.reshape(array.shape)
