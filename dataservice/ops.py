"""slice_scatter: NumPy's slice assignment into a copy, under Paddle's and torch's signatures."""

import reprlib
from collections.abc import Sequence
from typing import Any, overload

from dataservice_client import exact
from dataservice_client.errors import ConfigError
from dataservice_client.scatter_arguments import Call, bind
from dataservice_client.wire import Array


@overload
def slice_scatter(
    x: Any,
    value: Any,
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    strides: Sequence[int],
    *,
    name: str | None = None,
) -> Array: ...


@overload
def slice_scatter(
    input: Any, src: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array: ...


def slice_scatter(*arguments: Any, name: str | None = None, **keywords: Any) -> Array:
    """Return a NumPy copy of `x` with one strided region replaced by `value`.

    Takes Paddle's arguments, `x, value, axes, starts, ends, strides` (and ignores its `name`), or torch's, `input,
    src, dim=0, start=None, end=None, step=1`. Slices and broadcasting are NumPy's. A value that the dtype of `x`
    cannot hold is a ConfigError, though floats may round to another width.
    """
    call = bind(arguments, keywords)
    result = exact.to_array(call.x, call.names[0]).copy()
    assign(call._replace(x=result, value=exact.to_array(call.value, call.names[1])))
    return result


def assign(call: Call) -> None:
    """Write the array `call.value` into the array `call.x` itself."""
    x, value = call.x, call.value
    x_name, value_name, axes_name, *_ = call.names
    parts: dict[int, slice] = {}
    for axis, part in call.slices:
        if not -x.ndim <= axis < x.ndim:
            raise ConfigError(f"{axes_name}: axis {reprlib.repr(axis)} is out of range, as {x_name} has {x.ndim} axes")
        if axis % x.ndim in parts:
            raise ConfigError(f"{axes_name}: axis {axis % x.ndim} is named twice")
        parts[axis % x.ndim] = part
    region = x[*(parts.get(axis, slice(None)) for axis in range(x.ndim)), ...]
    sides = (1,) * (value.ndim - region.ndim) + region.shape
    if any(side not in (1, wanted) for side, wanted in zip(value.shape[::-1], sides[::-1], strict=False)):
        raise ConfigError(
            f"{value_name} has the shape {value.shape}, which does not broadcast to the slice's shape {region.shape}"
        )
    region[...] = exact.cast(value, x.dtype, value_name)
