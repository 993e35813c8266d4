"""Joins values of unequal size by padding them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.imaging import Encoded
from dataservice.transforms.joining import Mismatch, fields_of, in_field, join, like, numeric_arrays, positions_of
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError
from dataservice_client.finish import Allocate
from dataservice_client.wire import BFLOAT16, Array

# Fields that go token by token with `input_ids`, and what marks a padded place in each.
_BESIDE_TOKENS = {"labels": -100, "attention_mask": 0, "token_type_ids": 0, "position_ids": 0, "special_tokens_mask": 1}
_IMAGES = ("image", "img")
_PIXEL_MAPS = ("mask", "masks")


@dataclass(frozen=True)
class Padder:
    """The rules that `PadCollate` describes."""

    fields: frozenset[str] | None
    listed: frozenset[str]
    values: dict[str, float]
    value: float
    multiple: int
    length: int | None
    left: bool
    axis: int
    lengths: bool
    masks: bool

    def join(self, samples: list[Any], allocate: Allocate) -> Any:
        first = samples[0]
        has_parts = isinstance(first, tuple) or (isinstance(first, list) and not _are_numbers(first))
        if not has_parts and _can_pad(samples):
            padded, extras = self._pad("0", samples, described=True, picture=_is_picture(first))
            return (padded, *extras.values()) if extras else padded
        seen: set[str] = set()
        batch = self._join(samples, seen, allocate)
        if unknown := {*(self.fields or ()), *self.listed, *self.values} - seen:
            raise ConfigError(f"PadCollate names the fields {sorted(unknown)}, but the samples have {sorted(seen)}")
        return batch

    def _join(self, values: Sequence[Any], seen: set[str], allocate: Allocate) -> Any:
        first, kinds = values[0], set(map(type, values))
        if isinstance(first, Mapping):
            columns: Mapping[Any, Sequence[Any]] = fields_of(values, kinds)
        elif isinstance(first, tuple | list):
            columns = dict(enumerate(positions_of(values, kinds)))
        else:
            return join(values, allocate)
        seen.update(map(str, columns))
        if "input_ids" in columns:
            seen.update(_BESIDE_TOKENS)
        batch, added = {}, {}
        for key, column in columns.items():
            name = str(key)
            if name in self.listed or (self._may_pad(name) and _are_lists_of_others(column)):
                batch[key] = list(column)
            elif self._may_pad(name) and _can_pad(column):
                described = not ("input_ids" in columns and name in _BESIDE_TOKENS) and name not in _PIXEL_MAPS
                picture = name in (*_IMAGES, *_PIXEL_MAPS) or (key == 0 and _is_picture(column[0]))
                batch[key], extras = in_field(key, self._pad, name, column, described, picture)
                added.update(extras)
            else:
                batch[key] = in_field(key, self._join, column, seen, allocate)
        if isinstance(first, Mapping):
            return batch | {name: value for name, value in added.items() if name not in batch}
        return (*batch.values(), *added.values()) if added else like(first, list(batch.values()))

    def _may_pad(self, name: str) -> bool:
        return self.fields is None or name in self.fields

    def _pad(self, name: str, values: Sequence[Any], described: bool, picture: bool) -> tuple[Array, dict[str, Array]]:
        """Return the padded array and, if it is to be `described`, its lengths and mask by their field names."""
        arrays, dtype = numeric_arrays(values)
        model = next((row for row, array in enumerate(arrays) if array.size), 0)
        rank = arrays[model].ndim
        spatial = picture and rank > 1
        axes = _spatial_axes(name, arrays[model].shape) if spatial else [self.axis % rank]
        sizes = _sizes(arrays, model, list(range(rank)) if name == "masks" else axes)
        shape = sizes.max(axis=0).tolist()
        for axis in axes:
            shape[axis] = self._rounded(sizes[:, axis], fixed=None if spatial else self.length)

        value, dtype = self._filler(name, dtype)
        limits.check(
            "the padded batch's size in bytes", len(arrays) * math.prod(shape) * dtype.itemsize, limits.BATCH_BYTES
        )
        padded = np.full((len(arrays), *shape), value, dtype) if value else np.zeros((len(arrays), *shape), dtype)
        left = self.left and not spatial
        for target, array in zip(padded, arrays, strict=True):
            if array.size:
                target[tuple([slice(-size, None) if left else slice(size) for size in array.shape])] = array
        return padded, self._describe(name, sizes[:, axes], [shape[axis] for axis in axes], left) if described else {}

    def _rounded(self, sizes: Array, fixed: int | None) -> int:
        longest = int(sizes.max())
        if fixed and longest > fixed:
            reason = "{0} has the length {longest}, more than pad_to_length={fixed}; truncate it first"
            raise Mismatch(reason, int(sizes.argmax()), longest=longest, fixed=fixed)
        return fixed or -(-longest // self.multiple) * self.multiple

    def _filler(self, name: str, dtype: np.dtype[Any]) -> tuple[float, np.dtype[Any]]:
        value = self.values.get(name, _BESIDE_TOKENS.get(name, self.value))
        if name == "labels" and value < 0 and dtype.kind in "bu":
            dtype = np.dtype(np.int64)
        if dtype.kind in "iu":
            fits = np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
        elif dtype.kind == "b" or dtype == BFLOAT16:
            fits = value == 0 or (value == 1 and dtype.kind == "b")
        else:
            fits = abs(value) <= float(np.finfo(dtype).max)
        if not fits:
            raise Mismatch(
                "{dtype} cannot hold the pad_value {value}; give this field its own", dtype=dtype, value=value
            )
        return value, dtype

    def _describe(self, name: str, sizes: Array, shape: list[int], left: bool) -> dict[str, Array]:
        extras = {}
        if self.lengths:
            extras[f"{name}_lengths" if len(shape) == 1 else f"{name}_sizes"] = (
                sizes[:, 0] if len(shape) == 1 else sizes
            )
        if self.masks:
            width = 8 if name == "input_ids" else 1
            limits.check("the mask's size in bytes", len(sizes) * math.prod(shape) * width, limits.BATCH_BYTES)
            places = [np.arange(side, dtype=np.min_scalar_type(side))[:: -1 if left else 1] for side in shape]
            inside = [place < sizes[:, at, None].astype(place.dtype) for at, place in enumerate(places)]
            mask = inside[0] if len(shape) == 1 else inside[0][:, :, None] & inside[1][:, None]
            if name == "input_ids":
                extras["attention_mask"] = mask.astype(np.int64)
            else:
                extras[f"{name}_mask"] = mask
        return extras


def _sizes(arrays: list[Array], model: int, free: list[int]) -> Array:
    """Return the shapes as rows. They may differ from that of `model` only on the `free` axes."""
    wanted = arrays[model].shape
    nothing = tuple(0 if axis in free else size for axis, size in enumerate(wanted))
    shapes = [nothing if array.shape == (0,) else array.shape for array in arrays]
    fixed = [axis for axis in range(len(wanted)) if axis not in free]
    for row, shape in enumerate(shapes):
        if len(shape) != len(wanted) or (fixed and any(shape[axis] != wanted[axis] for axis in fixed)):
            reason = "{0} has the shape {one} and {1} has {other}, but only the axes {free} are padded; see `axis`"
            raise Mismatch(reason + " and `listed`", model, row, one=wanted, other=shape, free=free)
    return np.array(shapes, np.int64)


def _spatial_axes(name: str, shape: tuple[int, ...]) -> list[int]:
    channels_last = name != "masks" and len(shape) == 3 and shape[2] <= 4 and (shape[0] > 4 or shape[2] == 3)
    return [0, 1] if channels_last else [len(shape) - 2, len(shape) - 1]


def _is_picture(value: Any) -> bool:
    """Whether a value that has no field name to go by is an image."""
    return isinstance(value, Encoded) or ((array := as_array(value)) is not None and array.ndim == 3)


def _are_numbers(items: Sequence[Any]) -> bool:
    return all(isinstance(item, int | float | np.number) for item in items)


def _first_item(values: Sequence[Any]) -> Any:
    """Return the first thing in some lists that is not itself a list, or 0 if they are all empty."""
    for value in values:
        while isinstance(value, list | tuple) and value:
            value = value[0]
        if not isinstance(value, list | tuple):
            return value
    return 0


def _is_numeric(item: Any) -> bool:
    return isinstance(item, int | float) or (not isinstance(item, str | bytes) and as_array(item) is not None)


def _are_lists_of_others(values: Sequence[Any]) -> bool:
    return isinstance(values[0], list) and not _is_numeric(_first_item(values))


def _can_pad(values: Sequence[Any]) -> bool:
    first = values[0]
    if isinstance(first, list):
        return _is_numeric(_first_item(values))
    if isinstance(first, tuple):
        return _are_numbers(first)
    return isinstance(first, Encoded) or ((array := as_array(first)) is not None and array.ndim > 0)
