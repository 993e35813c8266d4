"""The default rules that join one field's values into a batch."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.imaging import Encoded
from dataservice_client.arrays import as_array
from dataservice_client.errors import CollateError
from dataservice_client.finish import Allocate
from dataservice_client.wire import BFLOAT16, CODES, Array, Stack

_PYTHON_DTYPES: dict[type, np.dtype[Any]] = {int: np.dtype("i8"), float: np.dtype("f8"), bool: np.dtype("?")}
_dtype_of = attrgetter("dtype")
_LARGE_BYTES = 64 << 10  # From here on, a Python step for each sample costs less than touching fresh memory.


class Mismatch(Exception):
    """Why one field cannot be joined. `{0}` and `{1}` in the reason stand for the samples at `rows`."""

    def __init__(self, reason: str, *rows: int, **values: Any) -> None:
        self.reason, self.rows, self.values = reason, rows, values
        self.path: list[Any] = []

    def explained(self, indices: Sequence[int] | None) -> CollateError:
        samples = [row if indices is None else int(indices[row]) for row in self.rows]
        names = [f"the batch's sample {n}" if indices is None else f"sample {n}" for n in samples]
        field = ".".join(map(str, reversed(self.path)))
        subject = f"the field {field!r}" if self.path else "the samples"
        reason = self.reason.format(*names, **self.values)
        return CollateError(f"cannot collate {subject}: {reason}", field=field, samples=samples)


def in_field(name: Any, join: Callable[..., Any], *arguments: Any) -> Any:
    """Call `join`, and add `name` to the path of a mismatch within it."""
    try:
        return join(*arguments)
    except Mismatch as mismatch:
        mismatch.path.append(name)
        raise


def _unlike(values: Sequence[Any], row: int) -> Mismatch:
    one, other = type(values[0]).__name__, type(values[row]).__name__
    return Mismatch("{0} has the type {one} and {1} has {other}", 0, row, one=one, other=other)


def array_of(value: Any) -> Array | None:
    return value.decode() if isinstance(value, Encoded) else as_array(value)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype == BFLOAT16


def numeric_arrays(values: Sequence[Any]) -> tuple[list[Array], np.dtype[Any]]:
    """Return each value as an array, and the dtype that torch would join them in."""
    arrays, typed, plain = [], set(), set()
    for row, value in enumerate(values):
        if (array := array_of(value)) is not None:
            typed.add(array.dtype)
        elif isinstance(value, int | float | list | tuple | range):
            array = _from_python(value, row)
            if array.size:
                plain.add(np.dtype("f4") if array.dtype == "f8" and type(values[0]) is not float else array.dtype)
        elif row:
            raise _unlike(values, row)
        else:
            reason = "{0} has the type {kind}, which cannot be batched; convert it, or remove it with DropFields"
            raise Mismatch(reason, row, kind=type(value).__name__)
        if not _is_numeric(array.dtype):
            raise Mismatch("{0} is an array of {dtype}, not of numbers; use a list", row, dtype=array.dtype)
        arrays.append(array)
    dtypes = typed | plain or {np.dtype("i8")}
    inexact = {dtype for dtype in dtypes if dtype.kind in "fc"}
    if len(dtypes) == 1 or BFLOAT16 not in dtypes:
        joined = np.result_type(*(inexact or dtypes))
        if inexact or joined.kind != "f":
            return arrays, joined
    row = next(row for row, array in enumerate(arrays) if array.dtype != arrays[0].dtype)
    raise Mismatch("{0} is {a} and {1} is {b}, and no dtype holds both", 0, row, a=arrays[0].dtype, b=arrays[row].dtype)


def _from_python(value: Any, row: int) -> Array:
    try:
        array = np.asarray(value, np.int64 if type(value) is int else None)
    except OverflowError:
        raise Mismatch("{0} has an integer that does not fit in int64", row) from None
    except ValueError:
        raise Mismatch("{0} has a list of unequal lists", row) from None
    return array


def stack(values: Sequence[Any], kinds: set[type], allocate: Allocate | None) -> Any:
    """Stack numbers, arrays, tensors or PIL images, whose types are `kinds`, on a new first axis.

    With no `allocate`, large ones are left as a `Stack`, for the frame's writer to copy.
    """
    try:
        small = len(kinds) == 1 and getattr(values[0], "nbytes", 0) < _LARGE_BYTES
        if small and (stacked := _stack_alike(values, type(values[0]))) is not None:
            return stacked
    except (ValueError, OverflowError, RuntimeError):
        pass  # The slow way finds the samples at fault.
    arrays, dtype = numeric_arrays(values)
    for row, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            reason = "{0} has the shape {one} and {1} has {other}; make them equal, or use the collate_fn PadCollate"
            raise Mismatch(reason, 0, row, one=arrays[0].shape, other=array.shape)
    limits.check("a batch's size in bytes", len(arrays) * arrays[0].size * dtype.itemsize, limits.BATCH_BYTES)
    if allocate is None and arrays[0].nbytes >= _LARGE_BYTES and all(array.dtype == dtype for array in arrays):
        return Stack(arrays) if dtype in CODES else np.stack(arrays)
    out = (allocate or np.empty)((len(arrays), *arrays[0].shape), dtype)
    for row, array in enumerate(arrays):
        out[row] = array
    return out


def _stack_alike(values: Sequence[Any], kind: type) -> Array | None:
    """Stack values of one common type, without a Python step for each."""
    if kind in _PYTHON_DTYPES:
        return np.fromiter(values, _PYTHON_DTYPES[kind], len(values))
    if kind is np.ndarray:
        dtypes = set(map(_dtype_of, values))
        dtype = dtypes.pop()
        return np.array(values, dtype) if not dtypes and dtype.kind in "biufc" and dtype.isnative else None
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        stacked = torch.stack(values)
        return as_array(stacked) if stacked.dtype is torch.bfloat16 else stacked.numpy(force=True)
    if issubclass(kind, np.number | np.bool_) and not issubclass(kind, np.timedelta64):
        return np.fromiter(values, kind, len(values))
    return None


def fields_of(samples: Sequence[Any], kinds: set[type]) -> dict[Any, list[Any]]:
    """Turn mappings that have the same keys into a list of values for each key."""
    first = samples[0]
    if kinds == {dict} and len(set(map(len, samples))) == 1:
        try:
            return {name: list(map(itemgetter(name), samples)) for name in first}
        except KeyError:
            pass
    for row, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise _unlike(samples, row)
        for having, lacking in ((0, row), (row, 0)):
            for name in samples[having]:
                if name not in samples[lacking]:
                    mismatch = Mismatch("{0} has it and {1} does not", having, lacking)
                    mismatch.path.append(name)
                    raise mismatch
    return {name: [sample[name] for sample in samples] for name in first}


def positions_of(samples: Sequence[Any], kinds: set[type]) -> list[tuple[Any, ...]]:
    """Turn sequences of one length into a tuple of values for each position."""
    if not all(issubclass(kind, tuple | list) for kind in kinds) or len(set(map(len, samples))) > 1:
        for row, sample in enumerate(samples):
            if not isinstance(sample, tuple | list):
                raise _unlike(samples, row)
            if len(sample) != len(samples[0]):
                reason = "{0} has {one} items and {1} has {other}; make them equal, or use the collate_fn PadCollate"
                raise Mismatch(reason, 0, row, one=len(samples[0]), other=len(sample))
    return list(zip(*samples, strict=True))


def like(sample: Any, parts: list[Any]) -> Any:
    """Return `parts` as the kind of sequence that `sample` is."""
    if hasattr(sample, "_make"):
        return sample._make(parts)
    return tuple(parts) if isinstance(sample, tuple) else parts


def join(values: Sequence[Any], allocate: Allocate | None) -> Any:
    """Collate by the default rules, which the first value chooses."""
    first, kinds = values[0], set(map(type, values))
    if type(first) in _PYTHON_DTYPES or type(first) is np.ndarray:
        return stack(values, kinds, allocate)
    if isinstance(first, (str, bytes)):
        return values
    if isinstance(first, (tuple, list)):
        return like(first, [in_field(at, join, part, allocate) for at, part in enumerate(positions_of(values, kinds))])
    if isinstance(first, (dict, Mapping)):
        joined = {name: in_field(name, join, part, allocate) for name, part in fields_of(values, kinds).items()}
        return OrderedDict(joined) if isinstance(first, OrderedDict) else joined
    return stack(values, kinds, allocate)
