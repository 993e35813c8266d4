"""Takes a collated batch apart again, into each row's named fields. It goes by shapes, as any collate may have run."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dataservice_client.arrays import as_array
from dataservice_client.frameworks import Delivery

_FIELDS, _DEPTH = 32, 4


def row_of(batch: Any, row: int, size: int) -> Any:
    """Return one of a batch's `size` samples."""
    if isinstance(batch, list | tuple) and all(_is_column(part, size) for part in batch):
        parts = [_part(part, row, size) for part in batch]
        return dict(zip(batch._fields, parts, strict=True)) if hasattr(batch, "_fields") else tuple(parts)
    return _part(batch, row, size)


def _is_column(value: Any, size: int) -> bool:
    """Tell the columns of `(images, targets)` from the items of a plain list of samples."""
    if isinstance(value, Mapping):
        return all(_is_column(part, size) for part in value.values())
    if isinstance(value, list | tuple):
        return (len(value) == size and len(set(map(type, value))) == 1) or all(_is_column(v, size) for v in value)
    return isinstance(value, np.ndarray) and value.shape[:1] == (size,)


def _part(value: Any, row: int, size: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _part(part, row, size) for name, part in value.items()}
    if isinstance(value, np.ndarray):
        return value[row] if value.shape[:1] == (size,) else value
    if isinstance(value, list | tuple):
        stacked = all(isinstance(part, np.ndarray) and part.ndim == 4 and len(part) == size for part in value)
        return value[row] if len(value) == size and not stacked else [_part(part, row, size) for part in value]
    return value


def fields_of(sample: Any) -> dict[str, Any]:
    """Return a sample's leaves by name, as NumPy arrays where they are tensors, and without PadCollate's padding."""
    fields: dict[str, Any] = {}
    for path, value in itertools.islice(_leaves(sample, ()), _FIELDS):
        name = path[-1] if path else "0"
        fields[".".join(path) if name in fields else name] = _plain(value)
    return _unpadded(fields)


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    parts: Any = None
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple) and value:
        views = all(getattr(part, "ndim", 0) == 3 or hasattr(part, "convert") for part in value[:_FIELDS])
        mixed = not all(type(part) is type(value[0]) and isinstance(part, int | float) for part in value[:_FIELDS])
        if views or (not path and (mixed or isinstance(value, tuple))):
            parts = zip(getattr(value, "_fields", itertools.count()), value, strict=False)
    if parts is None or len(path) >= _DEPTH:
        yield path, value
        return
    for name, part in parts:
        yield from _leaves(part, (*path, str(name)))


def _plain(value: Any) -> Any:
    if hasattr(value, "convert") and value.mode not in ("L", "RGB"):
        value = value.convert("RGB")
    array = as_array(value)
    return value if array is None else Delivery().tensor(array)


def _unpadded(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in list(fields.items()):
        if name not in fields or not isinstance(value, np.ndarray) or not value.ndim:
            continue
        length, keep = fields.pop(f"{name}_lengths", None), fields.get(f"{name}_mask")
        if keep is None and name in ("input_ids", "labels"):
            keep = fields.get("attention_mask")
        if name in ("image", "img", "mask", "masks"):  # Padded below and to the right, as the model will see them.
            fields.pop(f"{name}_mask", None)
        elif isinstance(keep, np.ndarray) and keep.shape == value.shape[:1]:
            fields[name] = value[keep.astype(bool)]
            fields.pop(f"{name}_mask", None)
        elif isinstance(length, np.ndarray) and not length.ndim and length.dtype.kind in "iu":
            fields[name] = value[: int(length)]
    return fields
